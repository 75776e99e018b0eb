"""From what a user asks for, and what the probes found, to the `Extension` that does it."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

from ropewalk.attention.method import END, Method
from ropewalk.attention.nearfar import NearFar
from ropewalk.attention.stepwise import Stepwise
from ropewalk.errors import RopeError
from ropewalk.hf.calls import require_known
from ropewalk.hf.extension import Extension, Layer
from ropewalk.hf.probe import Survey
from ropewalk.hf.rotary import placed
from ropewalk.methods import MAX_LENGTH, Native, Step
from ropewalk.readers.sources import as_mapping
from ropewalk.scaling import Scaling
from ropewalk.writers.config import native_context

Choice = str | Scaling | Method


def context_of(survey: Survey) -> Native:
    """The model as it was trained."""
    context = native_context(as_mapping(survey.parts.decoder.config))
    return replace(context, local=frozenset()) if None in survey.tables else context  # one table for all layers


def choose(survey: Survey, length: int, scaling: Choice | None) -> Choice:
    """The method that `scaling` stands for in this model, as a value where it is not a scheme's name."""
    if length > MAX_LENGTH:
        raise RopeError(f"length={length} is past the limit of {MAX_LENGTH}")
    trained = context_of(survey).trained_length
    if scaling is None and survey.obstacle and length > trained:
        warnings.warn(
            f"{type(survey.parts.model).__name__} cannot take near-far attention ({survey.obstacle}), so it gets "
            'static YaRN, which changes short inputs too. Pass scaling="yarn" to choose that yourself',
            stacklevel=6,
        )
        return "yarn"
    if isinstance(scaling, NearFar) and scaling.trained_length > trained:
        raise RopeError(f"{scaling!r} counts on more than the {trained} tokens that this model was trained to")
    return NearFar(trained) if scaling is None or scaling == "nearfar" else scaling


def plan(survey: Survey, length: int, choice: Choice) -> Extension:
    """The extension to `length` by a method that `choose` gave."""
    context = context_of(survey)
    if isinstance(choice, Method):
        extension = _under_method(survey, context, length, choice)
    else:
        extension = _in_steps(survey, length, context.steps(length, choice))
    if extension.unchanged_length < END:
        require_known(survey.implementation)
    return extension


def require_attention(survey: Survey, remedy: str) -> None:
    """Raise unless a method can act on the model's attention."""
    if survey.obstacle:
        raise RopeError(
            f"the attention of {type(survey.parts.model).__name__} cannot be changed ({survey.obstacle}): {remedy}"
        )


_STATIC = 'use a static method, such as scaling="yarn"'


def _under_method(survey: Survey, context: Native, length: int, method: Method) -> Extension:
    trained, layers = context.trained_length, {}
    if length > method.unchanged_length:
        require_attention(survey, _STATIC)

        for index, site in survey.sites.items():
            window, own = survey.seen[index].window, context.layers[index]
            if own is not None and (window is None or window > method.unchanged_length):
                rope = placed(own.at_length(trained), site.channels)
                layers[index] = Layer(method, rope, survey.kind_of(index))
    maskless_from = method.unchanged_length if length > method.unchanged_length else END
    # transformers' own dynamic scaling would go on past the trained length, and keeps state between calls.
    varies = any(rope and rope.depends_on_length for rope in context.layers)
    ropes = context.layers if varies else None
    return Extension(survey.tables, ropes, length, layers, False, survey.causal, trained, maskless_from)


def _in_steps(survey: Survey, length: int, steps: Sequence[Step]) -> Extension:
    """The model's tables are those of the first step. Attention turns queries and keys on from there."""
    first, layers = steps[0].layers, {}
    if len(steps) > 1:
        require_attention(survey, _STATIC)
        for index, site in survey.sites.items():
            if (own := first[index]) is not None and any(step.layers[index] != own for step in steps):
                method = Stepwise.of(own, [(step.end, step.layers[index]) for step in steps], site.normalised)
                layers[index] = Layer(method, placed(own, site.channels), survey.kind_of(index))
    stock = list(first) == survey.reading.layers
    rescaled = list(first) != survey.native
    return Extension(survey.tables, None if stock else first, length, layers, rescaled, survey.causal)
