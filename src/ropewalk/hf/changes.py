"""`extend`, `patch` and `restore`."""

import copy
import inspect
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from transformers import GenerationMixin

from ropewalk.errors import RopeError, integer
from ropewalk.hf import saving
from ropewalk.hf.attention import attention_forward, query_projection
from ropewalk.hf.edits import Edits
from ropewalk.hf.stepping import Stepper
from ropewalk.hf.survey import TOKENS, Parts, Survey, locate, whole_model
from ropewalk.hf.tables import Rotary, Stage
from ropewalk.scaling import LongRoPE, Scaling
from ropewalk.writers.config import native_context

Model = TypeVar("Model")

_STATE = "_ropewalk"


@dataclass(frozen=True)
class Wanted:
    """All that has been asked of a model. Each change starts again from the stock model, so none can stack."""

    length: int | None = None
    scaling: str | Scaling | None = None
    fused: bool = False
    sinks: bool = False


class State(NamedTuple):
    """What a changed model carries."""

    wanted: Wanted
    edits: Edits
    rotary: Rotary
    stepper: Stepper


def extend(model: Model, length: int, scaling: str | Scaling | None = None) -> Model:
    """Let a transformers causal model take sequences of up to `length` tokens. Changes `model`, and returns it.

    By default nothing changes up to the trained length. Past it, YaRN's factor rises in steps of 2 ** (1 / 8) and the
    cached keys are converted at each, so a token's logits depend neither on how the input is chunked nor on the
    other rows of its batch. A second call replaces the first.

    Args:
        model: any loaded decoder whose layers share one rotary module.
        length: the longest sequence, prompt and output together. A longer one raises `RopeError`.
        scaling: "yarn", "linear", "ntk" or "llama3", which are static and can be fine-tuned and saved; "dynamic"
            (NTK) or "stepwise"; or a scheme. It goes on top of the model's own scaling. By default "stepwise",
            except that a model with dynamic NTK keeps that, with a consistent cache.
    """
    parts = _generating(locate(model))
    _change(parts, length=integer("length", length, minimum=TOKENS), scaling=scaling)
    return model


def patch(model: Model) -> Model:
    """Compute a transformers model's own RoPE with the fused kernels, forward and backward. Returns `model`."""
    _change(locate(model), fused=True)
    return model


def restore(model: Model) -> Model:
    """Undo `extend` and `patch`, and return `model`. A model that was never changed stays as it is."""
    for module in whole_model(model).modules():
        if (state := vars(module).get(_STATE)) is not None:
            state.edits.undo()
    return model


def prepare_for_sinks(model: Any, capacity: int) -> tuple[Any, Stage, Stepper, int]:
    """Ready a model for a cache of `capacity` tokens: its config, the stage to run in, and how far that reaches."""
    parts = _generating(locate(model))
    config, state = parts.decoder.config, _state(parts)
    if state and state.wanted.length:
        stage = next((s for s in state.rotary.stages if s.end and s.end >= capacity), state.rotary.stages[-1])
        layers, reach = stage.layers, stage.end or 0
    else:
        native = native_context(config.to_dict())
        layers, reach = native.layers, native.trained_length
        switches = [s.original_length for rope in layers if rope and isinstance(s := rope.scaling, LongRoPE)]
        reach = min([reach, *(switch for switch in switches if switch >= capacity)])
    if capacity > reach:
        raise RopeError(f"sinks + window is {capacity}, past this model's {reach} positions: choose a smaller window")
    if any(rope and rope.query_scaling for rope in layers) or getattr(config, "attn_temperature_tuning", False):
        raise RopeError(
            "this model scales its queries by their absolute position, which a SinkCache lets grow for ever"
        )
    state = _change(parts, sinks=True)
    stage = Stage(state.rotary.tables, [rope and rope.at_length(capacity) for rope in layers], None)
    return parts.decoder.config, stage, state.stepper, reach


def _generating(parts: Parts) -> Parts:
    model = parts.model
    if model.base_model is model and not model.can_generate():
        raise RopeError(f"{type(model).__name__} is only the inner part of a model: pass the whole, with its head")
    return parts


def _state(parts: Parts) -> State | None:
    state: State | None = vars(parts.decoder).get(_STATE)
    return state


def _change(parts: Parts, **asked: Any) -> State:
    old = _state(parts)
    wanted = replace(old.wanted if old else Wanted(), **asked)
    if old and old.wanted == wanted:
        return old
    edits = Edits()
    if old:
        old.edits.undo()
    try:
        return _install(Survey.of(parts), wanted, edits)
    except BaseException:
        edits.undo()
        if old:
            old.edits.redo()
        raise


def _install(survey: Survey, wanted: Wanted, edits: Edits) -> State:
    model, decoder, rotary_module = survey.parts
    stages = _stages(survey, wanted)
    stepped = len(stages) > 1
    if wanted.fused and not survey.fusable:
        raise RopeError(f"{type(model).__name__} cannot be patched: its layers do not all rotate in one known way")
    if (stepped or wanted.sinks) and survey.obstacle:
        remedy = "a SinkCache cannot move them" if wanted.sinks else 'use a static method, such as scaling="yarn"'
        raise RopeError(f"the cached keys of {type(model).__name__} cannot be converted ({survey.obstacle}): {remedy}")
    if stepped or wanted.sinks:
        survey.require_divisible()

    rotary = Rotary(survey.tables, survey.reading.layers, stages, wanted.fused)
    stepper = Stepper(decoder, stages if wanted.length else [], survey.sites)
    edits.set_forward(rotary_module, rotary)
    for module in survey.attention:
        softmax = _rescale_softmax(survey, module, stages, edits)
        if wanted.fused or softmax:
            edits.set_forward(module, attention_forward, wanted.fused, softmax)
    if stepped or wanted.sinks:
        edits.set_forward(decoder, stepper)
    if wanted.length or wanted.sinks:
        _keep_cache_in_generate(model, edits, always=bool(wanted.length))
    if wanted.length:
        saving.describe(survey, stages, edits)
    if stages and (stages[0].end or TOKENS) >= TOKENS:
        survey.verify(stages[0].layers)
    elif wanted.fused and not stages:
        survey.verify(survey.native)
    state = State(wanted, edits, rotary, stepper)
    edits.set(decoder, _STATE, state)
    return state


def _stages(survey: Survey, wanted: Wanted) -> list[Stage]:
    """No stages leave the choice to the model's own rope, call by call."""
    native = survey.reading.layers
    fixed = not any(rope and rope.depends_on_length for rope in native)
    if wanted.length is None:
        return [Stage(survey.tables, native, None)] if wanted.fused and fixed else []
    context = native_context(survey.parts.decoder.config.to_dict())
    if None in survey.tables:  # one table for all layers
        context = replace(context, local=frozenset())
    steps = context.steps(wanted.length, wanted.scaling)
    stages = [Stage(survey.tables, step.layers, step.end) for step in steps]
    if fixed and survey.exact and not wanted.fused and list(stages[0].layers) == native:
        stages[0].stock = copy.deepcopy(survey.parts.rotary)
    return stages


def _rescale_softmax(survey: Survey, module: Any, stages: list[Stage], edits: Edits) -> tuple[int, float] | None:
    """Set a latent attention layer's softmax scale, or if it varies by stage, return what `attention_forward` needs."""
    layer = module.layer_idx
    if (rope := survey.reading.layers[layer]) is None:
        return None
    factors = {scaled.softmax_scale_factor for stage in stages if (scaled := stage.layers[layer])}
    if factors <= {rope.softmax_scale_factor}:
        return None
    query_projection(module)
    if len(stages) > 1:
        return layer, rope.softmax_scale_factor
    edits.set(module, "scaling", module.scaling * factors.pop() / rope.softmax_scale_factor)
    return None


def _keep_cache_in_generate(model: Any, edits: Edits, always: bool) -> None:
    """The Phi families throw their cache away where LongRoPE would switch its factors, which here it never does."""
    own = getattr(type(model), "prepare_inputs_for_generation", None)
    if own is not None and "original_max_position_embeddings" in inspect.unwrap(own).__code__.co_names:
        edits.set(model, "prepare_inputs_for_generation", partial(_prepare_inputs, always, model))


def _prepare_inputs(always: bool, model: Any, /, *args: Any, inputs_embeds: Any = None, **kwargs: Any) -> Any:
    keep = always or any(hasattr(value, "drive") for value in kwargs.values())
    prepare = (GenerationMixin if keep else type(model)).prepare_inputs_for_generation
    return prepare(model, *args, inputs_embeds=inputs_embeds, **kwargs)
