"""Finding out how a model rotates and attends, by running a twin of it on a few tokens."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ropewalk.errors import RopeError
from ropewalk.hf import attention
from ropewalk.hf.calls import Call, current
from ropewalk.hf.edits import own_forward
from ropewalk.hf.extension import Extension
from ropewalk.hf.masks import Mask, is_open
from ropewalk.hf.parts import Parts, read_rotating
from ropewalk.hf.rotary import (
    EXACT,
    STYLES,
    Channels,
    Kind,
    Rotation,
    Table,
    as_tuple,
    placed,
    rotary_arguments,
    rotations,
    stock_tables,
    tables_agree,
    unit_positions,
)
from ropewalk.readers import Reading
from ropewalk.rope import Rope
from ropewalk.scaling import Custom

TOKENS = 11
"""The length of the trial runs: no model has this many heads, so the token axis stands out."""
ROUNDED = 0.01
"""How far `.to(bfloat16)` may have moved a model's frequencies."""

_KNOWN_TENSORS = ("s_aux", "position_ids", "cache_position")


class Seen(NamedTuple):
    """What reached one layer's attention function."""

    q: Tensor
    k: Tensor
    v: Tensor
    window: int | None
    causal: bool


class Site(NamedTuple):
    """Where a layer's attention function finds the rotated channels."""

    channels: Channels
    normalised: bool
    """Whether a norm after the rotation takes the amplitude out again."""


class _Probe(Call):
    """A call that records each layer, and checks that ropewalk's attention can stand in for the model's."""

    def __init__(self, survey: "Survey", inputs: dict[str, Any], implementation: str, compare: bool) -> None:
        super().__init__(Extension({}), inputs, implementation)
        self.survey, self.compare = survey, compare
        self.seen: dict[int, Seen] = {}
        self.place(1, inputs["position_ids"])

    def takes(self, index: int, mask: Any) -> bool:
        return True

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Any:
        index = module.layer_idx
        if not isinstance(mask, Mask):
            raise RopeError(f"layer {index} makes an attention mask of its own")
        for name, value in options.items():
            if isinstance(value, Tensor) and name not in _KNOWN_TENSORS:
                raise RopeError(f"the attention of layer {index} also takes {name}")
        self.seen[index] = Seen(q, k, v, mask.window, not is_open(mask) and getattr(module, "is_causal", True))
        if self.compare:
            # Random arrays: in 16 bits, a real model's large logits would amplify rounding past any tolerance.
            draw = torch.Generator().manual_seed(0)
            q, k, v = (torch.randn(x.shape, generator=draw, device="cpu").to(x) for x in (q, k, v))
        stock = attention.stock_attention(self.implementation, module, q, k, v, mask, options)
        if self.compare and not self.survey.close(super().attend(module, q, k, v, mask, options)[0], stock[0]):
            raise RopeError(f"layer {index} does not attend by a plain softmax")
        return stock


@dataclass
class Survey:
    """What the probes found. Building one leaves the model as it was."""

    parts: Parts
    twin: Callable[[], Parts]
    """Makes a twin of the stock model."""
    reading: Reading
    tables: dict[Kind, Table] = field(default_factory=dict)
    exact: bool = True
    """False if the model's own frequencies have been rounded to 16 bits."""
    seen: dict[int, Seen] = field(default_factory=dict)
    sites: dict[int, Site] = field(default_factory=dict)
    obstacle: str | None = None
    """Why no method can act on the model's attention."""

    @classmethod
    def of(cls, parts: Parts, twin: Callable[[], Parts]) -> "Survey":
        """Raises `RopeError` unless the model does what its config says, in a way that can be changed."""
        survey = cls(parts, twin, read_rotating(parts.decoder.config))
        with survey.failures():
            if any(buffer.is_meta for buffer in parts.rotary.buffers()):
                raise RopeError("it is on the meta device, where it cannot be probed: load its weights first")
            for module in parts.attention:
                if not isinstance(own_forward(module), MethodType | None):  # a twin could not follow it
                    raise RopeError(f"other code has replaced the forward of its {type(module).__name__}: undo that")
            survey._find_tables()
            survey._find_sites()
        return survey

    @property
    def native(self) -> list[Rope | None]:
        """The model's own rope in each layer, for a short sequence."""
        return [rope and rope.at_length(TOKENS) for rope in self.reading.layers]

    @property
    def implementation(self) -> str:
        return attention.implementation(self.parts.decoder.config)

    @property
    def causal(self) -> bool:
        return all(seen.causal for seen in self.seen.values())

    def kind_of(self, layer: int) -> Kind:
        """Which table a layer gets."""
        return None if None in self.tables else next(g.kind for g in self.reading.groups if layer in g.layers)

    def rotary_on_cpu(self) -> nn.Module:
        """A copy of the stock rotary module."""
        rotary = self.twin().rotary
        rotary._forward_hooks.clear()
        for name, buffer in rotary.named_buffers(recurse=False):
            rotary.register_buffer(name, buffer.to("cpu", copy=True))
        return rotary

    @contextmanager
    def failures(self) -> Iterator[None]:
        """Model code that was never meant for a probe can fail in any way."""
        try:
            yield
        except Exception as error:
            raise RopeError(f"{type(self.parts.model).__name__} is not supported: {_cause(error)}") from error

    def close(self, first: Tensor, second: Tensor) -> bool:
        """Whether two results differ by no more than rounding."""
        tolerance = 1e-3 if self.exact and second.dtype.itemsize > 2 else 0.04
        first, second = first.float(), second.float()
        return first.shape == second.shape and bool((first - second).norm() <= tolerance * second.norm())

    def run(self, twin: Parts, ropes: Sequence[Rope | None] | None = None, call: Any = None) -> list[Tensor]:
        """Each attention module's output for a few tokens, under `ropes` if given.

        The outputs are not passed on, so that no layer's input depends on the rotation.
        """
        outputs: list[Tensor] = []

        def silence(module: nn.Module, args: Any, output: Any) -> Any:
            if not isinstance(output, tuple):
                return None
            outputs.append(output[0])
            return torch.zeros_like(output[0]), *output[1:]

        def tables(module: nn.Module, args: Any, kwargs: Any, stock: Any) -> Any:
            x, positions, kind = rotary_arguments(*args, **kwargs)
            return found[kind](x, positions) if kind in found else None

        found = rotations(self.tables, ropes) if ropes else {}
        twin.rotary.register_forward_hook(tables, with_kwargs=True)
        for module in twin.attention:
            module.register_forward_hook(silence)
        # A dynamic scheme writes to its buffers.
        twin.rotary._buffers.update({name: x.clone() for name, x in twin.rotary.named_buffers(recurse=False)})
        own = attention.implementation(twin.decoder.config)
        # Other functions may compile, or need a GPU.
        twin.decoder.config._attn_implementation = own = own if own == "sdpa" else "eager"
        positions = torch.arange(TOKENS, device=twin.decoder.get_input_embeddings().weight.device)[None]
        inputs = {"input_ids": positions + 3, "position_ids": positions, "use_cache": False}
        outer = current.call
        try:
            if call is not None:
                attention.route(twin.decoder.config)
                current.call = call(inputs, own)
            # Unlike a call, `forward` runs none of the user's hooks on the decoder.
            with torch.no_grad():
                twin.decoder.forward(**inputs)
        finally:
            if current.call is not None and current.call is not outer:
                current.call.finish()
            current.call = outer
        return outputs

    def verify(self, changed: Parts, ropes: Sequence[Rope | None]) -> None:
        """Raise unless a changed twin attends to a few tokens as the stock model does with these ropes' tables."""
        with self.failures():
            stock = self.twin()
            for ours, theirs in zip(changed.attention, stock.attention, strict=True):
                vars(theirs).update({name: vars(ours)[name] for name in vars(ours).keys() & {"scaling"}})
            for index, pair in enumerate(zip(self.run(changed), self.run(stock, ropes), strict=True)):
                if not self.close(*pair):
                    raise RopeError(f"the change did not take effect in attention layer {index}")

    def _find_tables(self) -> None:
        kinds: list[Kind] = []
        twin = self.twin()
        twin.rotary.register_forward_hook(
            lambda module, args, kwargs, output: kinds.append(rotary_arguments(*args, **kwargs)[2]), with_kwargs=True
        )
        self.run(twin)
        rotary, native = self.rotary_on_cpu(), self.native
        for group in self.reading.groups:
            kind, rope = group.kind if any(kinds) else None, native[group.layers[0]]
            if rope is None:
                continue
            if kind not in self.tables:
                self.tables[kind] = self._probe_table(rotary, kind, group.layers[0], rope)
            if rope != native[self.tables[kind].layer]:
                raise RopeError("layers that share their cos and sin have different settings in its config")

    def _probe_table(self, rotary: nn.Module, kind: Kind, layer: int, rope: Rope) -> Table:
        half = stock_tables(rotary, torch.zeros(1, dtype=torch.bfloat16, device="cpu"), unit_positions(rope), kind)
        for style in STYLES:
            table = Table(layer, style, float32=as_tuple(half)[0].dtype != torch.bfloat16)
            if tables_agree(rotary, kind, Rotation(table, rope), ROUNDED):
                self.exact = self.exact and tables_agree(rotary, kind, Rotation(table, rope), EXACT)
                return table
        raise RopeError(f"its config describes {rope!r}, but its code rotates otherwise; was the config edited?")

    def _observe(self, ropes: Sequence[Rope | None], compare: bool) -> dict[int, Seen]:
        calls: list[_Probe] = []

        def begin(inputs: dict[str, Any], implementation: str) -> _Probe:
            calls.append(_Probe(self, inputs, implementation, compare))
            return calls[0]

        self.run(self.twin(), ropes, begin)
        return calls[0].seen

    def _find_sites(self) -> None:
        """Run with very different ropes, and see which conversion of the queries and keys gives the new ones."""
        native = self.native
        other = [
            r and replace(r, scaling=Custom((0.5 * r.inv_freq + 0.25).tolist(), 1.5 * r.amplitude)) for r in native
        ]
        rotating = [index for index, rope in enumerate(native) if rope]
        try:
            self.seen, after = self._observe(native, compare=True), self._observe(other, compare=False)
            if missing := [index for index in rotating if index not in self.seen]:
                raise RopeError(f"layer {missing[0]} does not use transformers' attention interface")
        except Exception as error:
            self.obstacle = _cause(error)
            outputs = zip(self.run(self.twin(), native), self.run(self.twin(), other), strict=True)
            if sum(not torch.equal(*pair) for pair in outputs) != len(rotating):
                raise RopeError(
                    "the layers that follow its rotary module are not the ones that its config names"
                ) from None
            return
        for index, before in self.seen.items():
            rope, follows = native[index], not torch.equal(before.k, after[index].k)
            if follows != (rope is not None):
                raise RopeError(
                    f"the keys of layer {index} {'follow' if follows else 'do not follow'} its rotary module, "
                    "against what its config says"
                )
            if rope is not None:
                site = next(
                    (s for s in _sites(rope, before.k) if self._converts(s, before, after[index], rope, other[index])),
                    None,
                )
                if site is None:
                    self.obstacle = f"layer {index} changes its keys after rotating them"
                else:
                    self.sites[index] = site

    def _converts(self, site: Site, before: Seen, after: Seen, source: Rope, target: Any) -> bool:
        if site.normalised:
            target = replace(target, scaling=Custom(target.inv_freq.tolist(), source.amplitude))
        source, target = placed(source, site.channels), placed(target, site.channels)
        turned = [source.convert(x, to=target, layout="bhsd") for x in before[:2]]
        # Only the rotated channels: in some real models the others are a thousand times as large.
        inside = slice(site.channels.rotary_start, site.channels.rotary_start + source.rotary_dim)
        pairs = [*zip(turned, after[:2], strict=True)]
        return all(self.close(a, b) and self.close(a[..., inside], b[..., inside]) for a, b in pairs) and self.close(
            before.v, after.v
        )


def _sites(rope: Rope, keys: Tensor) -> list[Site]:
    width = keys.shape[-1]
    return [
        Site(Channels(width, start, pairing), normalised)
        for normalised in (False, True)
        for start in dict.fromkeys((0, width - rope.rotary_dim))
        for pairing in ("half", "interleaved")
        if width >= rope.rotary_dim
    ]


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, RopeError) else f"a trial run raised {error!r}"
