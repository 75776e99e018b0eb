"""`extend`, `patch` and `restore`: probe a model, try the change on a clone, install it, and undo it."""

import inspect
import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from transformers import GenerationMixin

from ropewalk.attention.method import END
from ropewalk.errors import RopeError, integer
from ropewalk.hf import batching, fused, planning, saving
from ropewalk.hf.attention import route, unroute
from ropewalk.hf.caches import CACHE
from ropewalk.hf.decoder import DecoderHooks, model_forward, rotary_forward
from ropewalk.hf.edits import Edits, WeakRef, instance_forward
from ropewalk.hf.extension import Extension
from ropewalk.hf.parts import Parts, locate, whole_model
from ropewalk.hf.planning import Choice
from ropewalk.hf.probe import PROBE_TOKENS, ModelProbe, Placement
from ropewalk.readers.sources import as_mapping

Model = TypeVar("Model")

_changing = threading.RLock()


@dataclass(frozen=True)
class Settings:
    """All that has been asked of a model. Each change applies these to the stock model anew, so changes never stack."""

    length: int | None = None
    scaling: Choice | None = None
    fused: bool = False
    sinks: bool = False


class AppliedChange(NamedTuple):
    """What was done to a model, and what saving, `SinkCache` and `restore` need to know of it."""

    settings: Settings
    choice: Choice | None
    """The method that `settings.scaling` stood for."""
    stock_config: Mapping[str, Any]
    """The decoder's config before the change."""
    edits: Edits
    placements: dict[int, Placement]
    head_dims: dict[int, int]
    """The head size of each layer that attends."""
    windows: dict[int, int | None]
    """Its sliding window, if it has one."""
    wrapper: WeakRef
    """The outermost module that was passed, such as a SentenceTransformer."""


def extend(model: Any, length: int, scaling: Choice | None = None) -> None:
    """`ropewalk.extend` for a transformers model."""
    change(model, length=integer("length", length, minimum=PROBE_TOKENS), scaling=scaling)


def patch(model: Model) -> Model:
    """Compute a transformers model's own RoPE with the fused kernels, forward and backward. Returns `model`."""
    change(model, fused=True)
    return model


def restore(model: Any) -> None:
    """`ropewalk.restore` for a transformers model."""
    with _changing:
        for module in whole_model(model).modules():
            if (hooks := DecoderHooks.of(module)) is not None:
                batching.invalidate_managers(whole_model(model))
                with hooks.lock.exclusive():
                    _undo(hooks, module)
                    hooks.remove()


def change(model: Any, **asked: Any) -> DecoderHooks:
    """Update a model's `Settings` and apply them. A failure leaves it as it was, and no call sees it half changed."""
    parts = locate(model)
    with _changing:
        hooks = DecoderHooks.of(parts.decoder)
        old = hooks.change if hooks else None
        settings = replace(old.settings if old else Settings(), **asked)
        outer = old.wrapper.get() if old else None
        if outer is not None and any(module is model for module in outer.modules()):
            model = outer
        changing = old is None or old.settings != settings or (model is not outer and "length" in asked)
        if changing:
            batching.invalidate_managers(parts.model)
        if hooks is None:
            probe, choice, extension = _dry_run(parts, parts.clone, settings)
            hooks = DecoderHooks(parts)
            with hooks.lock.exclusive():
                try:
                    _install(hooks, model, probe, settings, choice, extension)
                except BaseException:
                    hooks.remove()
                    raise
        elif changing:
            with hooks.lock.exclusive():
                before = hooks.extension, hooks.routed, hooks.change
                _undo(hooks, parts.decoder)
                try:
                    probe, choice, extension = _dry_run(parts, lambda: hooks.stock_clone(parts), settings)
                    _install(hooks, model, probe, settings, choice, extension)
                except BaseException:
                    hooks.extension, hooks.routed, hooks.change = before
                    hooks.change.edits.redo()
                    if hooks.routed:
                        route(parts.decoder.config)
                    raise
        return hooks


def _undo(hooks: DecoderHooks, decoder: Any) -> None:
    unroute(decoder.config)
    hooks.change.edits.undo()
    hooks.extension, hooks.routed, hooks.change = None, False, None


def _dry_run(parts: Parts, clone: Any, settings: Settings) -> tuple[ModelProbe, Choice | None, Extension]:
    """Work out the extension, and check on a clone that it takes effect."""
    probe = ModelProbe.of(parts, clone)
    choice, extension = None, Extension(probe.tables, causal=probe.causal)
    if settings.length is not None:
        choice = planning.choose(probe, settings.length, settings.scaling)
        extension = planning.plan(probe, settings.length, choice)
    if settings.sinks:
        planning.require_attention(probe, "a SinkCache cannot move its keys")
    if settings.fused:
        ropes = extension.ropes or tuple(probe.reading.layers)
        extension = replace(extension, tables=fused.fused_tables(probe), ropes=ropes)
    if extension.ropes is not None:
        changed = probe.clone()
        hooks = DecoderHooks(changed)
        _edit_layers(Edits(), changed, probe, settings, extension)
        hooks.extension = replace(extension, layers={})
        probe.verify(changed, extension.ropes_at(PROBE_TOKENS))
    return probe, choice, extension


def _install(
    hooks: DecoderHooks, wrapper: Any, probe: ModelProbe, settings: Settings, choice: Any, extension: Extension
) -> None:
    (model, decoder, rotary), edits = probe.parts, Edits()
    stock_config, routed = as_mapping(decoder.config), settings.sinks or extension.unchanged_length < END
    head_dims = {index: layer.k.shape[-1] for index, layer in probe.attention_inputs.items()}
    windows = {index: layer.window for index, layer in probe.attention_inputs.items()}
    try:
        hooks.extension = extension
        _edit_layers(edits, probe.parts, probe, settings, extension)
        if settings.length or settings.sinks:
            edits.copy_configs(model, rotary)
            _keep_cache_in_generate(model, edits, extension)
            if model is not decoder and extension.causal:
                edits.set_method(model, "forward", model_forward, instance_forward(model))
            if hasattr(type(model), "init_continuous_batching"):
                edits.set_method(model, "init_continuous_batching", batching.init_manager, hooks)
        if settings.length:
            saving.update_config(probe, extension, choice, edits)
            saving.update_max_seq_length(wrapper, settings.length, edits)
        hooks.change = AppliedChange(
            settings, choice, stock_config, edits, probe.placements, head_dims, windows, WeakRef(wrapper)
        )
        hooks.routed = routed
        if routed:
            route(decoder.config)
    except BaseException:
        edits.undo()
        hooks.extension = None
        raise


def _edit_layers(edits: Edits, parts: Parts, probe: ModelProbe, settings: Settings, extension: Extension) -> None:
    for module in parts.attention:
        if settings.fused:
            edits.set_forward(module, fused.fused_forward)
        own = probe.reading.layers[module.layer_idx]
        new = extension.ropes and extension.ropes[module.layer_idx]
        if own and new and new.softmax_scale_factor != own.softmax_scale_factor:
            if not hasattr(module, "scaling"):
                raise RopeError(
                    f"the softmax scale of {type(module).__name__} must follow the scaling, and was not found"
                )
            edits.set(module, "scaling", module.scaling * new.softmax_scale_factor / own.softmax_scale_factor)
    if extension.ropes is not None or settings.sinks:
        edits.set_forward(parts.rotary, rotary_forward, extension.ropes is not None)


def _keep_cache_in_generate(model: Any, edits: Edits, extension: Extension) -> None:
    """The Phi families throw their cache away where LongRoPE would switch its factors, even if it never does."""
    own = getattr(type(model), "prepare_inputs_for_generation", None)
    if own is not None and "original_max_position_embeddings" in inspect.unwrap(own).__code__.co_names:
        switches = extension.length is None or (extension.ropes is not None and extension.table_builders is None)
        edits.set_method(model, "prepare_inputs_for_generation", _prepare_inputs, switches)


def _prepare_inputs(switches: bool, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not switches or hasattr(kwargs.get(CACHE), "ropewalk_call"):
        return GenerationMixin.prepare_inputs_for_generation(model, *args, **kwargs)
    inputs = type(model).prepare_inputs_for_generation(model, *args, **kwargs)
    if inputs.get(CACHE) is None:  # some releases then pass only the last token, and lose all before it
        inputs = type(model).prepare_inputs_for_generation(model, *args, **kwargs | {"next_sequence_length": None})
    return inputs
