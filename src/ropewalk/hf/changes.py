"""`extend`, `patch` and `restore`."""

import inspect
import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from transformers import GenerationMixin

from ropewalk.attention.method import END, Method
from ropewalk.errors import RopeError, integer
from ropewalk.hf import batching, fused, planning, saving
from ropewalk.hf.attention import route, unroute
from ropewalk.hf.caches import CACHE
from ropewalk.hf.edits import Edits, Weak, own_forward
from ropewalk.hf.extension import Extension
from ropewalk.hf.parts import Parts, locate, whole_model
from ropewalk.hf.planning import Choice
from ropewalk.hf.probe import TOKENS, Site, Survey
from ropewalk.hf.seam import Seam, skip_tables, whole_forward
from ropewalk.readers.sources import as_mapping
from ropewalk.scaling import Scaling

Model = TypeVar("Model")

_changing = threading.RLock()


@dataclass(frozen=True)
class Wanted:
    """All that has been asked of a model. Each change starts again from the stock model, so none can stack."""

    length: int | None = None
    scaling: Choice | None = None
    fused: bool = False
    sinks: bool = False


class Change(NamedTuple):
    """How a model came by its extension."""

    wanted: Wanted
    choice: Choice | None
    """The method that `wanted.scaling` stood for."""
    stock_config: Mapping[str, Any]
    """Of the decoder."""
    edits: Edits
    sites: dict[int, Site]
    widths: dict[int, int]
    """The head size of each layer that attends."""
    windows: dict[int, int | None]
    """Its sliding window, if it has one."""
    wrapper: Weak
    """The outermost module that was passed, such as a SentenceTransformer."""


def extend(model: Model, length: int, scaling: str | Scaling | Method | None = None) -> Model:
    """Let a transformers model take sequences of up to `length` tokens. Changes `model`, and returns it."""
    if not isinstance(scaling, str | Scaling | Method | None):
        raise TypeError(f"scaling must be a method's name, NearFar(...) or a scheme, got {type(scaling).__name__}")
    change(model, length=integer("length", length, minimum=TOKENS), scaling=scaling)
    return model


def patch(model: Model) -> Model:
    """Compute a transformers model's own RoPE with the fused kernels, forward and backward. Returns `model`."""
    change(model, fused=True)
    return model


def restore(model: Model) -> Model:
    """Undo `extend` and `patch`, and return `model`. A model that was never changed stays as it is."""
    with _changing:
        for module in whole_model(model).modules():
            if (seam := Seam.on(module)) is not None:
                batching.retire_managers(whole_model(model))
                with seam.gate.change():
                    _undo(seam, module)
                    seam.remove()
    return model


def change(model: Any, **asked: Any) -> Seam:
    """Add to what is wanted of a model. It is tried on a twin first, and no call sees the model until it is whole."""
    parts = locate(model)
    with _changing:
        seam = Seam.on(parts.decoder)
        old = seam.change if seam else None
        wanted = replace(old.wanted if old else Wanted(), **asked)
        outer = old.wrapper.get() if old else None
        if outer is not None and any(module is model for module in outer.modules()):
            model = outer
        changing = old is None or old.wanted != wanted or (model is not outer and "length" in asked)
        if changing:
            batching.retire_managers(parts.model)
        if seam is None:
            survey, choice, extension = _rehearse(parts, parts.twin, wanted)
            seam = Seam(parts)
            with seam.gate.change():
                try:
                    _install(seam, model, survey, wanted, choice, extension)
                except BaseException:
                    seam.remove()
                    raise
        elif changing:
            with seam.gate.change():
                before = seam.extension, seam.routed, seam.change
                _undo(seam, parts.decoder)
                try:
                    survey, choice, extension = _rehearse(parts, lambda: seam.stock_twin(parts), wanted)
                    _install(seam, model, survey, wanted, choice, extension)
                except BaseException:
                    seam.extension, seam.routed, seam.change = before
                    seam.change.edits.redo()
                    if seam.routed:
                        route(parts.decoder.config)
                    raise
        return seam


def _undo(seam: Seam, decoder: Any) -> None:
    unroute(decoder.config)
    seam.change.edits.undo()
    seam.extension, seam.routed, seam.change = None, False, None


def _rehearse(parts: Parts, twin: Any, wanted: Wanted) -> tuple[Survey, Choice | None, Extension]:
    """Work out the change, and see that it takes effect in a twin."""
    survey = Survey.of(parts, twin)
    choice, extension = None, Extension(survey.tables, causal=survey.causal)
    if wanted.length is not None:
        choice = planning.choose(survey, wanted.length, wanted.scaling)
        extension = planning.plan(survey, wanted.length, choice)
    if wanted.sinks:
        planning.require_attention(survey, "a SinkCache cannot move its keys")
    if wanted.fused:
        ropes = extension.ropes or tuple(survey.reading.layers)
        extension = replace(extension, tables=fused.fused_tables(survey), ropes=ropes)
    if extension.ropes is not None:
        changed = survey.twin()
        seam = Seam(changed)
        _edit_layers(Edits(), changed, survey, wanted, extension)
        seam.extension = replace(extension, layers={})
        survey.verify(changed, extension.ropes_at(TOKENS))
    return survey, choice, extension


def _install(seam: Seam, wrapper: Any, survey: Survey, wanted: Wanted, choice: Any, extension: Extension) -> None:
    (model, decoder, rotary), edits = survey.parts, Edits()
    stock_config, routed = as_mapping(decoder.config), wanted.sinks or extension.unchanged_length < END
    widths = {index: seen.k.shape[-1] for index, seen in survey.seen.items()}
    windows = {index: seen.window for index, seen in survey.seen.items()}
    try:
        seam.extension = extension
        _edit_layers(edits, survey.parts, survey, wanted, extension)
        if wanted.length or wanted.sinks:
            edits.own_configs(model, rotary)
            _keep_cache_in_generate(model, edits, extension)
            if model is not decoder and extension.causal:
                edits.set_method(model, "forward", whole_forward, own_forward(model))
            if hasattr(type(model), "init_continuous_batching"):
                edits.set_method(model, "init_continuous_batching", batching.init_manager, seam)
        if wanted.length:
            saving.describe(survey, extension, choice, edits)
            saving.lengthen_wrappers(wrapper, wanted.length, edits)
        seam.change = Change(wanted, choice, stock_config, edits, survey.sites, widths, windows, Weak(wrapper))
        seam.routed = routed
        if routed:
            route(decoder.config)
    except BaseException:
        edits.undo()
        seam.extension = None
        raise


def _edit_layers(edits: Edits, parts: Parts, survey: Survey, wanted: Wanted, extension: Extension) -> None:
    for module in parts.attention:
        if wanted.fused:
            edits.set_forward(module, fused.fused_forward)
        own = survey.reading.layers[module.layer_idx]
        new = extension.ropes and extension.ropes[module.layer_idx]
        if own and new and new.softmax_scale_factor != own.softmax_scale_factor:
            if not hasattr(module, "scaling"):
                raise RopeError(
                    f"the softmax scale of {type(module).__name__} must follow the scaling, and was not found"
                )
            edits.set(module, "scaling", module.scaling * new.softmax_scale_factor / own.softmax_scale_factor)
    if extension.ropes is not None or wanted.sinks:
        edits.set_forward(parts.rotary, skip_tables, extension.ropes is not None)


def _keep_cache_in_generate(model: Any, edits: Edits, extension: Extension) -> None:
    """The Phi families throw their cache away where LongRoPE would switch its factors, even if it never does."""
    own = getattr(type(model), "prepare_inputs_for_generation", None)
    if own is not None and "original_max_position_embeddings" in inspect.unwrap(own).__code__.co_names:
        switches = extension.length is None or (extension.ropes is not None and extension.rotations is None)
        edits.set_method(model, "prepare_inputs_for_generation", _prepare_inputs, switches)


def _prepare_inputs(switches: bool, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not switches or hasattr(kwargs.get(CACHE), "ropewalk_call"):
        return GenerationMixin.prepare_inputs_for_generation(model, *args, **kwargs)
    inputs = type(model).prepare_inputs_for_generation(model, *args, **kwargs)
    if inputs.get(CACHE) is None:  # some releases then pass only the last token, and lose all before it
        inputs = type(model).prepare_inputs_for_generation(model, *args, **kwargs | {"next_sequence_length": None})
    return inputs
