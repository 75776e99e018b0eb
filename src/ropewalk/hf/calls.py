"""The state of one forward pass of a decoder under a method, and the attention of each of its layers."""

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
from ropewalk.hf.extension import Extension, LayerMethod, identity_rope
from ropewalk.hf.masks import LazyMask
from ropewalk.hf.rotary import LayerRopes, require_within
from ropewalk.hf.sequences import SubBatch, TokenSequence
from ropewalk.rope import Rope

FEW_QUERIES = 64
"""With no more queries a dense mask is small, so layers without a method keep their own attention in a long call."""


class _Current(threading.local):
    call: "DecoderCall | None" = None


current = _Current()
"""The call that this thread is running, for the rotary hook and the attention function to find."""


class DecoderCall:
    """One forward pass. It is "long" if it reaches positions at which the method acts.

    A decoder makes its masks (`add_mask`) and calls its rotary module (`set_positions`) before any layer runs. Bad
    input is refused there, while the cache is unchanged. Each layer then asks `handles`, and if so calls `attend`.
    """

    def __init__(self, extension: Extension, inputs: dict[str, Any], implementation: str) -> None:
        self.extension, self.implementation = extension, implementation
        self.layers = dict(extension.layers)
        cache = inputs.get(CACHE)
        self.past = 0 if cache is None else int(cache.get_seq_length())
        self.stored_positions = getattr(cache, "ropewalk_positions", None) if self.past else None
        self.attention_mask, self.cu_seqlens = inputs.get("attention_mask"), inputs.get("cu_seq_lens_q")
        self.masks = [mask for mask in masks.masks_in(self.attention_mask) if getattr(mask, "ndim", 4) != 2]
        for mask in self.masks:
            if isinstance(mask, LazyMask):
                mask.call = self
        self.padding = getattr(cache, "ropewalk_padding", self.past) if self.past else 0
        """The largest number of padding columns in any row."""
        self.ropes: LayerRopes | None = None
        """The ropes of this call, if they depend on its length, as LongRoPE's do."""
        self.cached_ropes = getattr(cache, "ropewalk_ropes", None)
        self.has_positions = self.long = self.checkpointed = self.refused = False
        self.sequences: list[TokenSequence] = []
        self._sub_batches: dict[Any, list[SubBatch]] = {}

    def add_mask(self, mask: LazyMask) -> None:
        """Take note of a mask that the decoder has made."""
        mask.call = self
        if mask.window == 0:  # some families make a sliding mask even if no layer uses it
            return
        self.masks.append(mask)
        if self.long:
            with self.checking():
                self.check_mask(mask)

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Mark an error inside as a refusal: no layer has run, so the cache needs no roll-back."""
        self.refused = True
        yield
        self.refused = False

    def finish(self) -> None:
        """Let go of the masks. They point back here, and a cycle would keep them until the collector runs."""
        self.masks, self.attention_mask = [], None

    def tag_cache(self, cache: Any) -> None:
        """Store on the cache what later calls need to know of this one."""
        cache.ropewalk_tag, cache.ropewalk_padding = self.extension.cache_tag, self.padding
        record_positions(cache, self.stored_positions)
        if not self.past:
            cache.ropewalk_ropes = self.ropes

    def set_positions(self, rows: int, position_ids: Tensor) -> None:
        """Split the batch into sequences by its `position_ids`, and check them."""
        self.has_positions, self.rows, self.num_queries = True, rows, position_ids.shape[-1]
        given = position_ids.detach().cpu().numpy()
        # A multimodal model may put the plain text positions before its three axes.
        positions = given[-3:] if given.ndim == 3 else np.atleast_2d(given)[None]
        positions = np.broadcast_to(positions, (len(positions), rows, self.num_queries))
        # After a long video, the text may go on from an earlier position.
        earlier = 0 if self.stored_positions is None else int(self.stored_positions[..., : self.past].max())
        self.long = self.is_long(max(int(positions.max()), earlier))
        try:
            if positions.dtype.kind == "f" and (positions % 1).any():
                raise RopeError("position_ids must be whole numbers past the trained length")
            is_token = masks.token_columns(self.attention_mask, rows, self.past, self.past + self.num_queries)
            self._count_padding(is_token)
            self.sequences, self.stored_positions = sequences.find_sequences(
                positions.astype(np.int64), is_token, self.past, self.stored_positions
            )
        except RopeError:
            if self.long:
                raise
            self.stored_positions = None  # the stock model takes this, and a longer call will not follow on from it
            return require_within(int(positions.max()) + 1, self.extension.length)
        require_within(max((s.origin + s.length for s in self.sequences), default=0), self.extension.length)
        if self.long:
            self.check_long()
        return None

    def _count_padding(self, is_token: Any) -> None:
        prepared = any(isinstance(mask, Tensor) for mask in self.masks)
        if prepared and is_token is not None and (~is_token[:, : self.past]).sum(axis=1).max() > self.padding:
            raise RopeError("a prepared attention mask hides cached tokens, which cannot be told from padding")
        self.padding = 0 if is_token is None else int((~is_token).sum(axis=1).max())

    def is_long(self, furthest: int) -> bool:
        """Whether the method acts on a call that reaches this position."""
        return furthest >= self.extension.unchanged_length

    def check_long(self) -> None:
        """Raise unless a call that the method acts on can be honoured."""
        require_supported(self.implementation)
        if (
            self.past
            and self.ropes is not None
            and self.ropes != (self.cached_ropes or self.extension.ropes_at(self.past))
        ):
            raise RopeError(
                "this cache was begun with LongRoPE's short factors, and the sequence now needs the long ones: "
                "run it again from an empty cache, as `generate` does"
            )
        if self.cu_seqlens is not None and np.diff(self.cu_seqlens.tolist()).tolist() != [
            s.new for s in self.sequences
        ]:
            raise RopeError(
                "cu_seq_lens_q does not cut the tokens where position_ids start again from 0: pass those too"
            )
        for mask in self.masks:
            self.check_mask(mask)

    def check_mask(self, mask: Any) -> None:
        """Raise unless a long call can obey this mask."""
        if self.checkpointed and not isinstance(mask, LazyMask):
            raise RopeError("past the trained length, gradient checkpointing needs a 2-D attention_mask or none")
        if isinstance(mask, LazyMask) and int(mask.arguments["q_offset"]) != self.past:
            raise RopeError("the layers of this cache hold different numbers of tokens: start from an empty cache")
        for _, _, _, tokens in self.sub_batches(mask):
            if tokens.causal and tokens.visible is not None:
                ahead = tokens.visible[1] - np.arange(tokens.keys - tokens.queries, tokens.keys)
                if ahead.max() > max(self.extension.unchanged_length, 1):
                    raise RopeError(
                        f"the attention mask lets a token see {ahead.max() - 1} tokens ahead, which is too far"
                    )

    def sub_batches(self, mask: Any, layer: int | None = None) -> list[SubBatch]:
        """The sub-batches that attention is computed on, in the layers that get this mask."""
        if id(mask) not in self._sub_batches:
            simple, causal = masks.is_causal(mask) or masks.is_bidirectional(mask), self.extension.causal
            mask_keys = None if simple else masks.visible_keys(mask, self.num_queries, self.past + self.num_queries)
            if simple and mask is not None:
                causal = masks.is_causal(mask)
            self._sub_batches[id(mask)] = sequences.sub_batches(
                self.sequences, self.past, masks.key_offset(mask), mask_keys, causal
            )
        return self._sub_batches[id(mask)]

    def handles(self, index: int, mask: Any) -> bool:
        """Whether ropewalk computes this layer's attention."""
        if not self.long or index in self.layers:
            return self.long
        # The model's own attention would need a mask of tokens by tokens here.
        dense = self.implementation in ("eager", "sdpa") and isinstance(mask, LazyMask)
        return dense and self.num_queries > FEW_QUERIES

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Any:
        """What transformers' attention functions return: `[B, S, H, D]` values, and the weights or None."""
        layer = self.layers.get(module.layer_idx) or LayerMethod(PLAIN, identity_rope(q.shape[3]), None)
        work = self.sub_batches(mask, module.layer_idx)
        if k.shape[2] < max((_stop(sub_batch.keys) for sub_batch in work), default=0):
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

    def _softmax(self, q: Tensor, layer: LayerMethod, options: dict[str, Any]) -> Softmax:
        rate = options.get("dropout")
        return Softmax(
            scale=(options.get("scaling") or q.shape[3] ** -0.5) * layer.gain,
            cap=None if self.implementation == "sdpa" else options.get("softcap"),  # transformers' SDPA ignores it
            sinks=options.get("s_aux"),
            dropout=partial(torch.nn.functional.dropout, p=rate) if rate else None,
        )


def require_supported(implementation: str) -> None:
    """Raise for an attention function that may do more than attend, such as share the work between devices."""
    if implementation not in ("eager", "sdpa", "flex_attention") and "flash" not in implementation:
        raise RopeError(
            f"the attention implementation {implementation!r} cannot be combined with this method: "
            'load the model with attn_implementation="sdpa", or use a static method such as scaling="yarn"'
        )


def _stop(index: Any) -> int:
    return int(index.stop if isinstance(index, slice) else index[-1] + 1)


def _attend(
    method: Method, rope: Rope, softmax: Softmax, work: list[SubBatch], q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    rows, heads, count, _ = q.shape
    if (
        count == 1
        and all(isinstance(x.keys, slice) and x.tokens.is_plain for x in work)
        and attention.can_decode(rope, softmax, q, k, v)
    ):
        spans = [(0, 0)] * rows
        for own, _, keys, _ in work:
            spans[own] = [(keys.start, keys.stop)] * (own.stop - own.start)  # type: ignore[union-attr]
        return attention.decode(method, rope, softmax, spans, q, k, v)
    out = q.new_zeros(rows, count, heads, v.shape[3]).transpose(1, 2)
    for own, queries, keys, tokens in work:
        query_index, key_index = (
            (own, slice(None), x if isinstance(x, slice) else torch.from_numpy(x)) for x in (queries, keys)
        )
        part = out[query_index]
        attention.attend_sequence(method, rope, softmax, tokens, q[query_index], k[key_index], v[key_index], part)
        if not isinstance(queries, slice):
            out[query_index] = part
    return out
