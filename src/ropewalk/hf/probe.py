"""Finding out how a model rotates and attends, by running a clone of it on a few tokens."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ropewalk.errors import RopeError
from ropewalk.hf import attention
from ropewalk.hf.calls import DecoderCall, current
from ropewalk.hf.edits import instance_forward
from ropewalk.hf.extension import Extension
from ropewalk.hf.masks import LazyMask, is_bidirectional
from ropewalk.hf.parts import Parts, read_rotating
from ropewalk.hf.rotary import (
    EXACT_RTOL,
    ROUNDED_RTOL,
    STYLES,
    LayerType,
    RotaryChannels,
    TableBuilder,
    TableFormat,
    as_tuple,
    on_channels,
    rotary_arguments,
    stock_tables,
    table_builders,
    tables_agree,
    unit_positions,
)
from ropewalk.readers import Reading
from ropewalk.rope import Rope
from ropewalk.scaling import Custom

PROBE_TOKENS = 11
"""The length of the trial runs: no model has this many heads, so the token axis stands out."""

_KNOWN_TENSORS = ("s_aux", "position_ids", "cache_position")


class AttentionInputs(NamedTuple):
    """What one layer's attention function was called with."""

    q: Tensor
    k: Tensor
    v: Tensor
    window: int | None
    causal: bool


class Placement(NamedTuple):
    """Where the rotated channels lie in the queries and keys that reach a layer's attention function."""

    channels: RotaryChannels
    normalised: bool
    """Whether a norm after the rotation takes the amplitude out again."""


class _RecordingCall(DecoderCall):
    """A call that records each layer, and checks that ropewalk's attention can stand in for the model's."""

    def __init__(self, probe: "ModelProbe", inputs: dict[str, Any], implementation: str, compare: bool) -> None:
        super().__init__(Extension({}), inputs, implementation)
        self.probe, self.compare = probe, compare
        self.attention_inputs: dict[int, AttentionInputs] = {}
        self.set_positions(1, inputs["position_ids"])

    def handles(self, index: int, mask: Any) -> bool:
        return True

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Any:
        index = module.layer_idx
        if not isinstance(mask, LazyMask):
            raise RopeError(f"layer {index} makes an attention mask of its own")
        for name, value in options.items():
            if isinstance(value, Tensor) and name not in _KNOWN_TENSORS:
                raise RopeError(f"the attention of layer {index} also takes {name}")
        self.attention_inputs[index] = AttentionInputs(
            q, k, v, mask.window, not is_bidirectional(mask) and getattr(module, "is_causal", True)
        )
        if self.compare:
            # Random arrays: in 16 bits, a real model's large logits would amplify rounding past any tolerance.
            draw = torch.Generator().manual_seed(0)
            q, k, v = (torch.randn(x.shape, generator=draw, device="cpu").to(x) for x in (q, k, v))
        stock = attention.stock_attention(self.implementation, module, q, k, v, mask, options)
        if self.compare and not self.probe.close(super().attend(module, q, k, v, mask, options)[0], stock[0]):
            raise RopeError(f"layer {index} does not attend by a plain softmax")
        return stock


@dataclass
class ModelProbe:
    """What trial runs have shown of a model, and the means to make more. They leave the model as it was."""

    parts: Parts
    clone: Callable[[], Parts]
    """Makes a clone of the stock model."""
    reading: Reading
    tables: dict[LayerType, TableFormat] = field(default_factory=dict)
    exact: bool = True
    """False if the model's own frequencies have been rounded to 16 bits."""
    attention_inputs: dict[int, AttentionInputs] = field(default_factory=dict)
    placements: dict[int, Placement] = field(default_factory=dict)
    why_no_method: str | None = None
    """Why no method can act on the model's attention."""

    @classmethod
    def of(cls, parts: Parts, clone: Callable[[], Parts]) -> "ModelProbe":
        """Raises `RopeError` unless the model does what its config says, in a way that can be changed."""
        probe = cls(parts, clone, read_rotating(parts.decoder.config))
        with probe.errors_as_unsupported():
            if any(buffer.is_meta for buffer in parts.rotary.buffers()):
                raise RopeError("it is on the meta device, where it cannot be probed: load its weights first")
            for module in parts.attention:
                if not isinstance(instance_forward(module), MethodType | None):  # a clone would call the original
                    raise RopeError(f"other code has replaced the forward of its {type(module).__name__}: undo that")
            probe._find_tables()
            probe._find_placements()
        return probe

    @property
    def native(self) -> list[Rope | None]:
        """The model's own rope in each layer, for a short sequence."""
        return [rope and rope.at_length(PROBE_TOKENS) for rope in self.reading.layers]

    @property
    def implementation(self) -> str:
        return attention.implementation(self.parts.decoder.config)

    @property
    def causal(self) -> bool:
        return all(layer.causal for layer in self.attention_inputs.values())

    def layer_type_of(self, layer: int) -> LayerType:
        """The key in `tables` of the cos and sin that a layer gets."""
        return None if None in self.tables else next(g.kind for g in self.reading.groups if layer in g.layers)

    def rotary_on_cpu(self) -> nn.Module:
        """A copy of the stock rotary module."""
        rotary = self.clone().rotary
        rotary._forward_hooks.clear()
        for name, buffer in rotary.named_buffers(recurse=False):
            rotary.register_buffer(name, buffer.to("cpu", copy=True))
        return rotary

    @contextmanager
    def errors_as_unsupported(self) -> Iterator[None]:
        """Turn any error into a `RopeError`: model code can fail in any way under a probe."""
        try:
            yield
        except Exception as error:
            raise RopeError(f"{type(self.parts.model).__name__} is not supported: {_cause(error)}") from error

    def close(self, first: Tensor, second: Tensor) -> bool:
        """Whether two results differ by no more than rounding."""
        tolerance = 1e-3 if self.exact and second.dtype.itemsize > 2 else 0.04
        first, second = first.float(), second.float()
        return first.shape == second.shape and bool((first - second).norm() <= tolerance * second.norm())

    def attention_outputs(
        self, clone: Parts, ropes: Sequence[Rope | None] | None = None, call: Any = None
    ) -> list[Tensor]:
        """Each attention module's output for a few tokens, under `ropes` if given.

        The outputs are not passed on, so that no layer's input depends on the rotation.
        """
        outputs: list[Tensor] = []

        def record_and_zero(module: nn.Module, args: Any, output: Any) -> Any:
            if not isinstance(output, tuple):
                return None
            outputs.append(output[0])
            return torch.zeros_like(output[0]), *output[1:]

        def tables(module: nn.Module, args: Any, kwargs: Any, stock: Any) -> Any:
            x, positions, layer_type = rotary_arguments(*args, **kwargs)
            return found[layer_type](x, positions) if layer_type in found else None

        found = table_builders(self.tables, ropes) if ropes else {}
        clone.rotary.register_forward_hook(tables, with_kwargs=True)
        for module in clone.attention:
            module.register_forward_hook(record_and_zero)
        # A dynamic scheme writes to its buffers.
        clone.rotary._buffers.update({name: x.clone() for name, x in clone.rotary.named_buffers(recurse=False)})
        own = attention.implementation(clone.decoder.config)
        # Other functions may compile, or need a GPU.
        clone.decoder.config._attn_implementation = own = own if own == "sdpa" else "eager"
        positions = torch.arange(PROBE_TOKENS, device=clone.decoder.get_input_embeddings().weight.device)[None]
        inputs = {"input_ids": positions + 3, "position_ids": positions, "use_cache": False}
        outer = current.call
        try:
            if call is not None:
                attention.route(clone.decoder.config)
                current.call = call(inputs, own)
            # Unlike a call, `forward` runs none of the user's hooks on the decoder.
            with torch.no_grad():
                clone.decoder.forward(**inputs)
        finally:
            if current.call is not None and current.call is not outer:
                current.call.finish()
            current.call = outer
        return outputs

    def verify(self, changed: Parts, ropes: Sequence[Rope | None]) -> None:
        """Raise unless a changed clone attends to a few tokens as the stock model does with these ropes' tables."""
        with self.errors_as_unsupported():
            stock = self.clone()
            for ours, theirs in zip(changed.attention, stock.attention, strict=True):
                vars(theirs).update({name: vars(ours)[name] for name in vars(ours).keys() & {"scaling"}})
            for index, pair in enumerate(
                zip(self.attention_outputs(changed), self.attention_outputs(stock, ropes), strict=True)
            ):
                if not self.close(*pair):
                    raise RopeError(f"the change did not take effect in attention layer {index}")

    def _find_tables(self) -> None:
        layer_types: list[LayerType] = []
        clone = self.clone()
        clone.rotary.register_forward_hook(
            lambda module, args, kwargs, output: layer_types.append(rotary_arguments(*args, **kwargs)[2]),
            with_kwargs=True,
        )
        self.attention_outputs(clone)
        rotary, native = self.rotary_on_cpu(), self.native
        for group in self.reading.groups:
            layer_type, rope = group.kind if any(layer_types) else None, native[group.layers[0]]
            if rope is None:
                continue
            if layer_type not in self.tables:
                self.tables[layer_type] = self._probe_table(rotary, layer_type, group.layers[0], rope)
            if rope != native[self.tables[layer_type].layer]:
                raise RopeError("layers that share their cos and sin have different settings in its config")

    def _probe_table(self, rotary: nn.Module, layer_type: LayerType, layer: int, rope: Rope) -> TableFormat:
        half = stock_tables(
            rotary, torch.zeros(1, dtype=torch.bfloat16, device="cpu"), unit_positions(rope), layer_type
        )
        for style in STYLES:
            table = TableFormat(layer, style, float32=as_tuple(half)[0].dtype != torch.bfloat16)
            if tables_agree(rotary, layer_type, TableBuilder(table, rope), ROUNDED_RTOL):
                self.exact = self.exact and tables_agree(rotary, layer_type, TableBuilder(table, rope), EXACT_RTOL)
                return table
        raise RopeError(f"its config describes {rope!r}, but its code rotates otherwise; was the config edited?")

    def _observe(self, ropes: Sequence[Rope | None], compare: bool) -> dict[int, AttentionInputs]:
        calls: list[_RecordingCall] = []

        def begin(inputs: dict[str, Any], implementation: str) -> _RecordingCall:
            calls.append(_RecordingCall(self, inputs, implementation, compare))
            return calls[0]

        self.attention_outputs(self.clone(), ropes, begin)
        return calls[0].attention_inputs

    def _find_placements(self) -> None:
        """Run with very different ropes, and see which conversion of the queries and keys gives the new ones."""
        native = self.native
        other = [
            r and replace(r, scaling=Custom((0.5 * r.inv_freq + 0.25).tolist(), 1.5 * r.amplitude)) for r in native
        ]
        rotating = [index for index, rope in enumerate(native) if rope]
        try:
            self.attention_inputs, after = self._observe(native, compare=True), self._observe(other, compare=False)
            if missing := [index for index in rotating if index not in self.attention_inputs]:
                raise RopeError(f"layer {missing[0]} does not use transformers' attention interface")
        except Exception as error:
            self.why_no_method = _cause(error)
            outputs = zip(
                self.attention_outputs(self.clone(), native), self.attention_outputs(self.clone(), other), strict=True
            )
            if sum(not torch.equal(*pair) for pair in outputs) != len(rotating):
                raise RopeError(
                    "the layers that follow its rotary module are not the ones that its config names"
                ) from None
            return
        for index, before in self.attention_inputs.items():
            rope, follows = native[index], not torch.equal(before.k, after[index].k)
            if follows != (rope is not None):
                raise RopeError(
                    f"the keys of layer {index} {'follow' if follows else 'do not follow'} its rotary module, "
                    "against what its config says"
                )
            if rope is not None:
                placement = next(
                    (
                        s
                        for s in _candidate_placements(rope, before.k)
                        if self._converts(s, before, after[index], rope, other[index])
                    ),
                    None,
                )
                if placement is None:
                    self.why_no_method = f"layer {index} changes its keys after rotating them"
                else:
                    self.placements[index] = placement

    def _converts(
        self, placement: Placement, before: AttentionInputs, after: AttentionInputs, source: Rope, target: Any
    ) -> bool:
        if placement.normalised:
            target = replace(target, scaling=Custom(target.inv_freq.tolist(), source.amplitude))
        source, target = on_channels(source, placement.channels), on_channels(target, placement.channels)
        turned = [source.convert(x, to=target, layout="bhsd") for x in before[:2]]
        # Only the rotated channels: in some real models the others are a thousand times as large.
        inside = slice(placement.channels.rotary_start, placement.channels.rotary_start + source.rotary_dim)
        pairs = [*zip(turned, after[:2], strict=True)]
        return all(self.close(a, b) and self.close(a[..., inside], b[..., inside]) for a, b in pairs) and self.close(
            before.v, after.v
        )


def _candidate_placements(rope: Rope, keys: Tensor) -> list[Placement]:
    width = keys.shape[-1]
    return [
        Placement(RotaryChannels(width, start, pairing), normalised)
        for normalised in (False, True)
        for start in dict.fromkeys((0, width - rope.rotary_dim))
        for pairing in ("half", "interleaved")
        if width >= rope.rotary_dim
    ]


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, RopeError) else f"a trial run raised {error!r}"
