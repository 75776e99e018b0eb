"""What transformers' own attention layers do with positions, measured on a tiny random model.

The model runs twice with attention's output held at zero, so that every layer sees the same input both times: once
with the rotary function bypassed, and once as it is. The queries and keys that reach attention are kept. A `Rope` is
right for a layer if it turns the first pair into the same scores as the second, whatever order the channels end in.
"""

import inspect
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch

from ropewalk import Rope

from .tiny import build_model, inputs_for

POSITIONS = np.array([[0, 1, 7, 90, 800, 2000], [0, 5, 2, 1500, 40, 333], [0, 9, 1900, 3, 700, 61]])
"""`[axes, tokens]`. Models with one axis take the first row."""


class AttentionInput(NamedTuple):
    """One layer's attention input. Each array is `[2, tokens, head_dim]`: a query head and its key head."""

    before: np.ndarray
    after: np.ndarray
    softmax_scale: float


class Observation(NamedTuple):
    """One model."""

    layers: list[AttentionInput | None]
    """None for a layer without softmax self-attention."""
    positions: np.ndarray
    sections: list[int] | None
    """The `mrope_section` that the rotary module ended up with."""


def observe(values: dict[str, Any], axes: int = 0) -> Observation:
    """Run the model that a config.json describes. `axes` is for multi-axis models without an `mrope_section`."""
    model = build_model(values)
    sections = next((m.mrope_section for m in model.modules() if getattr(m, "mrope_section", None)), None)
    sections = next(iter(sections.values())) if isinstance(sections, dict) else sections
    positions = POSITIONS[: axes or 3, None] if axes or sections else POSITIONS[:1]
    stacks = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]
    stack = getattr(model, "layers", None) or max(stacks, key=lambda layers: ("Attention" in repr(layers), len(layers)))
    # A block with several attention layers counts as that many.
    if isinstance(getattr(stack[0], "self_attn", None), torch.nn.ModuleList):
        stack = [attention for layer in stack for attention in layer.self_attn]
    # Small positions leave out any query scale. They are not all 0, which a recurrent layer takes for a new sequence.
    before, after = _run(model, stack, positions.clip(0, 1), bypass=True), _run(model, stack, positions, bypass=False)
    layers = [AttentionInput(before[n][0], *after[n]) if n in after else None for n in range(len(stack))]
    return Observation(layers, positions.reshape(-1, positions.shape[-1]), sections)


def _run(model: Any, stack: Any, positions: np.ndarray, bypass: bool) -> dict[int, tuple[np.ndarray, float]]:
    tokens, placed = positions.shape[-1], {"position_ids": torch.tensor(positions)}
    with torch.no_grad(), _watching(model, stack, tokens, bypass) as seen, ExitStack() as undo:
        own_positions = (
            "position_ids" not in inspect.signature(model.forward).parameters or "depth" in model.config.model_type
        )
        if own_positions:  # such a model counts from 0, so the positions go straight to its rotary module
            hook = model.rotary_emb.register_forward_pre_hook(lambda _, args, __: (args[:1], placed), with_kwargs=True)
            undo.enter_context(hook)
        model(**inputs_for(model, tokens), **({} if own_positions else placed))
    return seen


@contextmanager
def _watching(model: Any, stack: Any, tokens: int, bypass: bool) -> Iterator[dict[int, tuple[np.ndarray, float]]]:
    seen: dict[int, tuple[np.ndarray, float]] = {}
    entered: list[int] = []

    def attend(query: Any, key: Any, value: Any, scale: float | None) -> Any:
        if entered and entered[-1] not in seen and key.shape[2] >= tokens:
            heads = torch.stack([query[0, 0], key[0, 0, :tokens]]).double().numpy()
            seen[entered[-1]] = heads, float(scale or 1)
        return query.new_zeros(*query.shape[:-1], value.shape[-1])

    def eager(module: Any, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        return attend(query, key, value, kwargs.get("scaling")).transpose(1, 2).contiguous(), None

    source = inspect.getmodule(type(model))
    with ExitStack() as undo:
        for number, layer in enumerate(stack):
            undo.enter_context(layer.register_forward_pre_hook(lambda *_, number=number: entered.append(number)))
        # The oldest models predate the shared attention interface.
        for kind in {type(module) for module in model.modules() if hasattr(module, "_attn")}:
            undo.enter_context(patch.object(kind, "_attn", lambda _, q, k, v, *a, **kw: (attend(q, k, v, 1), None)))
        sdpa = "torch.nn.functional.scaled_dot_product_attention"
        undo.enter_context(patch(sdpa, lambda q, k, v, *args, **kwargs: attend(q, k, v, kwargs.get("scale"))))
        undo.enter_context(patch.object(source, "eager_attention_forward", eager, create=True))
        for name, function in list(vars(source).items()):
            if bypass and re.match(r"_?apply_\w*rot", name):
                undo.enter_context(patch.object(source, name, _bypassed(function)))
        yield seen


def _bypassed(function: Any) -> Any:
    def unrotated(*args: Any, **kwargs: Any) -> Any:
        inputs = (*args, *kwargs.values())
        return inputs[:2] if isinstance(function(*args, **kwargs), tuple) else inputs[0]

    return unrotated


def rotates(seen: AttentionInput | None) -> bool:
    """Whether a layer's scores depend on position."""
    return seen is not None and not explains(None, seen, POSITIONS)


def explains(rope: Rope | None, seen: AttentionInput | None, positions: np.ndarray, latent: bool = False) -> bool:
    """Whether `rope` gives the layer's scores. With `latent` it covers the head's last channels alone."""
    if seen is None:
        return rope is None
    turned = seen.before.copy()
    if rope is not None:
        offset = turned.shape[-1] - rope.head_dim
        # Moonshine pads its heads with zeros after rotating.
        if offset < 0 or (offset and not latent and turned[..., -offset:].any()):
            return False
        rope = rope.at_length(int(positions.max()) + 1)
        start, pairs = rope.rotary_start + (offset if latent else 0), np.arange(rope.rotary_dim // 2)
        x, y = (pairs, pairs + len(pairs)) if rope.pairing == "half" else (2 * pairs, 2 * pairs + 1)
        axis = np.array(rope.axis_of_pair or 0 * pairs) if len(positions) > 1 else 0 * pairs
        angles = positions[axis].T * rope.inv_freq * (-1 if rope.reverse else 1)
        points = rope.amplitude * np.exp(1j * angles) * (turned[..., start + x] + 1j * turned[..., start + y])
        turned[..., start + x], turned[..., start + y] = points.real, points.imag
        if rope.query_scaling:
            turned[0] *= rope.query_scale(positions[0])[:, None]
    expected, found = (heads[0] @ heads[1].T for heads in (turned, seen.after))
    if rope is None:  # a layer that does not rotate may still scale each query by its position
        expected, found = (scores / np.linalg.norm(scores, axis=1, keepdims=True) for scores in (expected, found))
    return bool(np.abs(expected - found).max() < 1e-3 * np.abs(found).max())


def agrees(ropes: Sequence[Rope | None], observed: Observation, latent: bool) -> bool:
    """Whether `ropes` explain every layer."""
    return len(ropes) == len(observed.layers) and all(
        explains(rope, seen, observed.positions, latent) for rope, seen in zip(ropes, observed.layers, strict=True)
    )
