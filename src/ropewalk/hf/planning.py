"""From a length, a method and a `ModelProbe` to the `Extension` that implements them."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

from ropewalk.attention.method import END, Method
from ropewalk.attention.nearfar import NearFar
from ropewalk.attention.stepwise import Stepwise
from ropewalk.errors import RopeError
from ropewalk.hf.calls import require_supported
from ropewalk.hf.extension import Extension, LayerMethod
from ropewalk.hf.probe import ModelProbe
from ropewalk.hf.rotary import on_channels
from ropewalk.methods import Native, Step
from ropewalk.readers.sources import as_mapping
from ropewalk.scaling import Scaling
from ropewalk.writers.config import native_context

Choice = str | Scaling | Method


def native_of(probe: ModelProbe) -> Native:
    """The model's RoPE settings and length before any extension."""
    native = native_context(as_mapping(probe.parts.decoder.config))
    return replace(native, local=frozenset()) if None in probe.tables else native  # one table for all layers


def choose(probe: ModelProbe, length: int, scaling: Choice | None) -> Choice:
    """Resolve the default method and "nearfar" for this model. A scheme's name stays a name."""
    trained = native_of(probe).trained_length
    if scaling is None and probe.why_no_method and length > trained:
        warnings.warn(
            f"{type(probe.parts.model).__name__} cannot take near-far attention ({probe.why_no_method}), so it gets "
            'static YaRN, which changes short inputs too. Pass scaling="yarn" to choose that yourself',
            stacklevel=6,
        )
        return "yarn"
    if isinstance(scaling, NearFar) and scaling.trained_length > trained:
        raise RopeError(f"{scaling!r} counts on more than the {trained} tokens that this model was trained to")
    return NearFar(trained) if scaling is None or scaling == "nearfar" else scaling


def plan(probe: ModelProbe, length: int, choice: Choice) -> Extension:
    """The extension to `length` by a method that `choose` gave."""
    native = native_of(probe)
    if isinstance(choice, Method):
        extension = _under_method(probe, native, length, choice)
    else:
        extension = _in_steps(probe, length, native.steps(length, choice))
    if extension.unchanged_length < END:
        require_supported(probe.implementation)
    return extension


def require_attention(probe: ModelProbe, remedy: str) -> None:
    """Raise unless a method can act on the model's attention."""
    if probe.why_no_method:
        raise RopeError(
            f"the attention of {type(probe.parts.model).__name__} cannot be changed ({probe.why_no_method}): {remedy}"
        )


_STATIC = 'use a static method, such as scaling="yarn"'


def _under_method(probe: ModelProbe, native: Native, length: int, method: Method) -> Extension:
    trained, layers = native.trained_length, {}
    if length > method.unchanged_length:
        require_attention(probe, _STATIC)

        for index, placement in probe.placements.items():
            window, own = probe.attention_inputs[index].window, native.layers[index]
            if own is not None and (window is None or window > method.unchanged_length):
                rope = on_channels(own.at_length(trained), placement.channels)
                layers[index] = LayerMethod(method, rope, probe.layer_type_of(index))
    maskless_from = method.unchanged_length if length > method.unchanged_length else END
    # transformers' own dynamic scaling would go on past the trained length, and keeps state between calls.
    varies = any(rope and rope.depends_on_length for rope in native.layers)
    ropes = native.layers if varies else None
    return Extension(probe.tables, ropes, length, layers, False, probe.causal, trained, maskless_from)


def _in_steps(probe: ModelProbe, length: int, steps: Sequence[Step]) -> Extension:
    """The rotary module gives the first step's rope. For later steps, attention rotates queries and keys further."""
    first, layers = steps[0].layers, {}
    if len(steps) > 1:
        require_attention(probe, _STATIC)
        for index, placement in probe.placements.items():
            if (own := first[index]) is not None and any(step.layers[index] != own for step in steps):
                method = Stepwise.of(own, [(step.end, step.layers[index]) for step in steps], placement.normalised)
                layers[index] = LayerMethod(method, on_channels(own, placement.channels), probe.layer_type_of(index))
    stock = list(first) == probe.reading.layers
    rescaled = list(first) != probe.native
    return Extension(probe.tables, None if stock else first, length, layers, rescaled, probe.causal)
