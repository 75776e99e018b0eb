"""One call of a decoder under a method: what it holds, and the attention of each of its layers."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ropewalk.attention import torch as attention
from ropewalk.attention.blocks import Softmax
from ropewalk.attention.method import PLAIN, Method
from ropewalk.errors import RopeError
from ropewalk.hf import masks, sequences
from ropewalk.hf.caches import CACHE, record_positions
from ropewalk.hf.extension import Extension, Layer, unturned
from ropewalk.hf.masks import Mask
from ropewalk.hf.rotary import Layers, require_within
from ropewalk.hf.sequences import Piece, Sequence
from ropewalk.rope import Rope

FEW_QUERIES = 64
"""Up to here a stock mask is small, so layers without a method keep their own attention in a long call too."""


class _Current(threading.local):
    call: "Call | None" = None


current = _Current()


class Call:
    """The decoder makes its masks and calls its rotary module before any layer runs. All refusals come by then."""

    def __init__(self, extension: Extension, inputs: dict[str, Any], implementation: str) -> None:
        self.extension, self.implementation = extension, implementation
        self.layers = dict(extension.layers)
        cache = inputs.get(CACHE)
        self.past = 0 if cache is None else int(cache.get_seq_length())
        self.record = getattr(cache, "ropewalk_positions", None) if self.past else None
        self.given, self.boundaries = inputs.get("attention_mask"), inputs.get("cu_seq_lens_q")
        self.masks = [mask for mask in masks.masks_in(self.given) if getattr(mask, "ndim", 4) != 2]
        for mask in self.masks:
            if isinstance(mask, Mask):
                mask.call = self
        self.padding = getattr(cache, "ropewalk_padding", self.past) if self.past else 0
        """The most columns without a token that any row has."""
        self.ropes: Layers | None = None
        """Those of this call, if they follow its length."""
        self.cached_ropes = getattr(cache, "ropewalk_ropes", None)
        self.placed = self.long = self.checkpointed = self.refused = False
        self.sequences: list[Sequence] = []
        self._pieces: dict[Any, list[Piece]] = {}

    def add_mask(self, mask: Mask) -> None:
        """Hear of a mask that the decoder has made."""
        mask.call = self
        if mask.window == 0:  # made by habit, in a model without sliding layers
            return
        self.masks.append(mask)
        if self.long:
            with self.checking():
                self.check_mask(mask)

    @contextmanager
    def checking(self) -> Iterator[None]:
        """An error in here comes before any layer has run, so the cache is as it was."""
        self.refused = True
        yield
        self.refused = False

    def finish(self) -> None:
        """Let go of the masks. They point back here, and a cycle would keep them until the collector runs."""
        self.masks, self.given = [], None

    def stamp(self, cache: Any) -> None:
        """Leave on a cache what later calls need to know of this one."""
        cache.ropewalk_stamp, cache.ropewalk_padding = self.extension.stamp, self.padding
        record_positions(cache, self.record)
        if not self.past:
            cache.ropewalk_ropes = self.ropes

    def place(self, rows: int, position_ids: Tensor) -> None:
        """Hear where the tokens are."""
        self.placed, self.rows, self.count = True, rows, position_ids.shape[-1]
        given = position_ids.detach().cpu().numpy()
        # A multimodal model may put the plain text positions before its three axes.
        positions = given[-3:] if given.ndim == 3 else np.atleast_2d(given)[None]
        positions = np.broadcast_to(positions, (len(positions), rows, self.count))
        # After a long video, the text may go on from an earlier position.
        earlier = 0 if self.record is None else int(self.record[..., : self.past].max())
        self.long = self.is_long(max(int(positions.max()), earlier))
        try:
            if positions.dtype.kind == "f" and (positions % 1).any():
                raise RopeError("position_ids must be whole numbers past the trained length")
            real = masks.real_columns(self.given, rows, self.past, self.past + self.count)
            self._count_padding(real)
            self.sequences, self.record = sequences.find_sequences(
                positions.astype(np.int64), real, self.past, self.record
            )
        except RopeError:
            if self.long:
                raise
            self.record = None  # the stock model takes this, and a longer call will not follow on from it
            return require_within(int(positions.max()) + 1, self.extension.length)
        require_within(max((s.origin + s.length for s in self.sequences), default=0), self.extension.length)
        if self.long:
            self.check_long()
        return None

    def _count_padding(self, real: Any) -> None:
        prepared = any(isinstance(mask, Tensor) for mask in self.masks)
        if prepared and real is not None and (~real[:, : self.past]).sum(axis=1).max() > self.padding:
            raise RopeError("a prepared attention mask hides cached tokens, which cannot be told from padding")
        self.padding = 0 if real is None else int((~real).sum(axis=1).max())

    def is_long(self, furthest: int) -> bool:
        """Whether the method acts on a call that reaches this position."""
        return furthest >= self.extension.unchanged_length

    def check_long(self) -> None:
        """Raise unless a call that the method acts on can be honoured."""
        require_known(self.implementation)
        if (
            self.past
            and self.ropes is not None
            and self.ropes != (self.cached_ropes or self.extension.ropes_at(self.past))
        ):
            raise RopeError(
                "this cache was begun with LongRoPE's short factors, and the sequence now needs the long ones: "
                "run it again from an empty cache, as `generate` does"
            )
        if self.boundaries is not None and np.diff(self.boundaries.tolist()).tolist() != [
            s.new for s in self.sequences
        ]:
            raise RopeError(
                "cu_seq_lens_q does not cut the tokens where position_ids start again from 0: pass those too"
            )
        for mask in self.masks:
            self.check_mask(mask)

    def check_mask(self, mask: Any) -> None:
        """Raise unless a long call can obey this mask."""
        if self.checkpointed and not isinstance(mask, Mask):
            raise RopeError("past the trained length, gradient checkpointing needs a 2-D attention_mask or none")
        if isinstance(mask, Mask) and int(mask.arguments["q_offset"]) != self.past:
            raise RopeError("the layers of this cache hold different numbers of tokens: start from an empty cache")
        for _, _, _, tokens in self.pieces(mask):
            if tokens.causal and tokens.visible is not None:
                ahead = tokens.visible[1] - np.arange(tokens.keys - tokens.queries, tokens.keys)
                if ahead.max() > max(self.extension.unchanged_length, 1):
                    raise RopeError(
                        f"the attention mask lets a token see {ahead.max() - 1} tokens ahead, which is too far"
                    )

    def pieces(self, mask: Any, layer: int | None = None) -> list[Piece]:
        """The work of the layers that get this mask."""
        if id(mask) not in self._pieces:
            simple, causal = masks.is_causal(mask) or masks.is_open(mask), self.extension.causal
            sight = None if simple else masks.sight_of(mask, self.count, self.past + self.count)
            if simple and mask is not None:
                causal = masks.is_causal(mask)
            self._pieces[id(mask)] = sequences.pieces(self.sequences, self.past, masks.key_offset(mask), sight, causal)
        return self._pieces[id(mask)]

    def takes(self, index: int, mask: Any) -> bool:
        """Whether ropewalk computes this layer's attention."""
        if not self.long or index in self.layers:
            return self.long
        # The model's own attention would need a mask of tokens by tokens here.
        dense = self.implementation in ("eager", "sdpa") and isinstance(mask, Mask)
        return dense and self.count > FEW_QUERIES

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Any:
        """What transformers' attention functions return: `[B, S, H, D]` values, and the weights or None."""
        layer = self.layers.get(module.layer_idx) or Layer(PLAIN, unturned(q.shape[3]), None)
        work = self.pieces(mask, module.layer_idx)
        if k.shape[2] < max((_stop(piece.keys) for piece in work), default=0):
            raise RopeError(
                f"layer {module.layer_idx} got {k.shape[2]} keys, fewer than its cache and its mask tell of"
            )
        dtype = torch.get_autocast_dtype(q.device.type) if torch.is_autocast_enabled(q.device.type) else q.dtype
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
        run = partial(_attend, layer.method, layer.rope, self._softmax(q, layer, options), work, q, k)
        weights = None
        if self.implementation == "eager" and options.get("output_attentions", module.config.output_attentions):
            # The weights are the attention to values that are one-hot.
            weights = run(torch.eye(k.shape[2], dtype=dtype, device=k.device).expand(*k.shape[:3], -1))
        return run(v).transpose(1, 2), weights

    def _softmax(self, q: Tensor, layer: Layer, options: dict[str, Any]) -> Softmax:
        rate = options.get("dropout")
        return Softmax(
            scale=(options.get("scaling") or q.shape[3] ** -0.5) * layer.gain,
            cap=None if self.implementation == "sdpa" else options.get("softcap"),  # which has no cap, at any length
            sinks=options.get("s_aux"),
            dropout=partial(torch.nn.functional.dropout, p=rate) if rate else None,
        )


def require_known(implementation: str) -> None:
    """Raise for an attention function that may do more than attend, such as share the work between devices."""
    if implementation not in ("eager", "sdpa", "flex_attention") and "flash" not in implementation:
        raise RopeError(
            f"the attention implementation {implementation!r} cannot be combined with this method: "
            'load the model with attn_implementation="sdpa", or use a static method such as scaling="yarn"'
        )


def _stop(index: Any) -> int:
    return int(index.stop if isinstance(index, slice) else index[-1] + 1)


def _attend(method: Method, rope: Rope, softmax: Softmax, work: list[Piece], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    rows, heads, count, _ = q.shape
    if (
        count == 1
        and all(isinstance(x.keys, slice) and x.tokens.is_plain for x in work)
        and attention.can_decode(softmax, q, k, v)
    ):
        spans = [(0, 0)] * rows
        for piece in work:
            spans[piece.rows] = [(piece.keys.start, piece.keys.stop)] * (piece.rows.stop - piece.rows.start)  # type: ignore[union-attr]
        return attention.decode(method, rope, softmax, spans, q, k, v)
    out = q.new_zeros(rows, count, heads, v.shape[3]).transpose(1, 2)
    for own, queries, keys, tokens in work:
        asking, seen = ((own, slice(None), x if isinstance(x, slice) else torch.from_numpy(x)) for x in (queries, keys))
        part = out[asking]
        attention.attend_sequence(method, rope, softmax, tokens, q[asking], k[seen], v[seen], part)
        if not isinstance(queries, slice):
            out[asking] = part
    return out
