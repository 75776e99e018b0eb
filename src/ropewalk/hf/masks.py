"""Attention masks that are built only when needed, and the keys that a mask lets each query see."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers.masking_utils import (
    ALL_MASK_ATTENTION_FUNCTIONS,
    bidirectional_mask_function,
    causal_mask_function,
    sdpa_mask,
)

from ropewalk.attention.blocks import Integers
from ropewalk.errors import RopeError

MASK_ELEMENTS = 1 << 22
"""How many elements of a mask are evaluated at a time."""


class LazyMask:
    """The arguments of transformers' mask function. Layers get this in place of a tensor of tokens by tokens."""

    ndim = 4  # so that a decoder passes on one that `generate` has prepared

    def __init__(self, implementation: str, arguments: dict[str, Any]) -> None:
        self.implementation, self.arguments = implementation, arguments
        if isinstance(offset := arguments["q_offset"], Tensor):  # a static cache goes on counting in it
            arguments["q_offset"] = offset.clone()
        self.call: Any = None
        """The decoder call that uses it. A checkpointed layer finds that again here, in the backward pass."""

    @cached_property
    def stock(self) -> Any:
        """The mask that the model's own attention takes."""
        function = ALL_MASK_ATTENTION_FUNCTIONS.get(self.implementation)
        return function and function(**self.arguments)

    @property
    def window(self) -> int | None:
        """The size of a sliding window or a chunk."""
        return self.arguments.get("local_size")

    def rows(self, start: int, stop: int) -> Tensor:
        """`[B, 1, stop - start, keys]`: which keys these queries see."""
        arguments: dict[str, Any] = self.arguments | {
            "q_length": stop - start,
            "q_offset": self.arguments["q_offset"] + start,
        }
        arguments |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return cast(Tensor, sdpa_mask(**arguments))


def masks_in(attention_mask: Any) -> list[Any]:
    """The masks in a decoder's `attention_mask`, which may hold one for each kind of layer."""
    return [
        mask
        for mask in (attention_mask.values() if isinstance(attention_mask, Mapping) else [attention_mask])
        if mask is not None
    ]


def token_columns(attention_mask: Any, rows: int, past: int, total: int) -> NDArray[np.bool_] | None:
    """`[B, total]`: which columns hold a token and not padding, by a decoder's `attention_mask`. None if all do."""
    mask = max(
        masks_in(attention_mask),
        key=lambda mask: np.inf if isinstance(mask, LazyMask) else mask.shape[-1],
        default=None,
    )
    if isinstance(mask, LazyMask):
        mask = mask.arguments["attention_mask"]
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.ndim not in (2, 4):
        raise RopeError(f"attention_mask must be a tensor of 2 or 4 dimensions, got {type(mask).__name__}")
    if mask.shape[-1] < total or mask.shape[0] not in (1, rows):
        raise RopeError(
            f"attention_mask has shape {tuple(mask.shape)} for {rows} rows of {past} + {total - past} tokens"
        )
    if mask.ndim == 4:
        # A query on padding may be left wholly open, which then says nothing about the keys.
        allowed = _allowed(mask[:, 0, :, :total]).expand(-1, total - past, -1)
        mask = (allowed & ~allowed.all(-1, keepdim=True)).any(1) | allowed[:, -1]
    is_token: NDArray[np.bool_] = mask[:, :total].cpu().bool().numpy()
    return None if is_token.all() else np.broadcast_to(is_token, (rows, total))


class VisibleKeys(NamedTuple):
    """The keys that each query sees, in columns of the whole sequence. Each is `[B or 1, Q]`."""

    first: Integers
    stop: Integers
    tokens: Integers
    """How many keys it sees from `first` to `stop`."""


def key_offset(mask: Any) -> int:
    """The column of a layer's first key. A sliding cache has dropped those before it."""
    return int(mask.arguments["kv_offset"]) if isinstance(mask, LazyMask) else 0


def is_causal(mask: Any) -> bool:
    """Whether each query is known to see all tokens up to itself."""
    return mask is None or (isinstance(mask, LazyMask) and mask.arguments["mask_function"] is causal_mask_function)


def is_bidirectional(mask: Any) -> bool:
    """Whether each query is known to see all tokens."""
    return isinstance(mask, LazyMask) and mask.arguments["mask_function"] is bidirectional_mask_function


def visible_keys(mask: Any, queries: int, total: int) -> VisibleKeys:
    """Evaluate a mask, a few queries at a time, so that it never exists whole."""
    if isinstance(mask, Tensor):
        if mask.ndim != 4 or mask.shape[1] != 1 or mask.shape[2] not in (1, queries) or mask.requires_grad:
            raise RopeError(f"a prepared attention mask must be [batch, 1, {queries}, keys], got {tuple(mask.shape)}")
        if mask.is_floating_point() and not ((mask == 0) | (mask <= -1e4)).all():
            raise RopeError("the attention mask adds a bias to some logits: it may only let keys in or shut them out")
    elif not isinstance(mask, LazyMask):
        raise RopeError(f"an attention mask of type {type(mask).__name__} cannot be read: pass a 2-D padding mask")
    offset, parts, step = key_offset(mask), [], max(MASK_ELEMENTS // total, 1)
    for start in range(0, queries, step):
        stop = min(start + step, queries)
        rows = (
            mask.rows(start, stop) if isinstance(mask, LazyMask) else mask.expand(-1, -1, queries, -1)[:, :, start:stop]
        )
        seen = _allowed(rows[:, 0, :, : total - offset]).to(torch.uint8)
        parts.append(torch.stack([offset + seen.argmax(-1), total - seen.flip(-1).argmax(-1), seen.sum(-1)]))
    return VisibleKeys(*torch.cat(parts, dim=-1).cpu().numpy())


def _allowed(mask: Tensor) -> Tensor:
    """A prepared mask is either true, or zero, where attention is allowed."""
    return mask if mask.dtype == torch.bool else mask == 0
