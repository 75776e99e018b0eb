"""Attention under a method on PyTorch tensors: flash attention for prompts, and the decoding kernels."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from ropewalk.attention import blocks
from ropewalk.attention.blocks import Backend, PartialAttention, Softmax, Tokens
from ropewalk.attention.bounds import KeyBounds, Span, by_sequence
from ropewalk.attention.method import Method
from ropewalk.attention.schedule import schedule_at, schedule_up_to
from ropewalk.engines.cpu import decode_launch
from ropewalk.engines.cpu.decode_launch import Buffer
from ropewalk.engines.decoding import Schedule, has_kernel
from ropewalk.engines.shapes import dtype_name
from ropewalk.errors import RopeError
from ropewalk.frameworks.torch import FRAMEWORK, kernels, private
from ropewalk.rope import Rope


def _is_traced(*tensors: Tensor) -> bool:
    """Whether autograd or a tracer must see the operations. Neither a kernel nor flash's log-sum-exp allows that."""
    if private.transformed(tensors) or private.dispatch_modes():
        return True
    if any(type(x) not in (Tensor, torch.nn.Parameter) for x in tensors):
        return True
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


class TorchBackend(Backend):
    """Flash attention wherever it applies. With gradients, a tile is computed again in the backward pass."""

    def __init__(self, softmax: Softmax, q: Tensor, k: Tensor, v: Tensor) -> None:
        super().__init__(FRAMEWORK.namespace(q), softmax)
        self.width = -(-max(q.shape[3], v.shape[3]) // 8) * 8
        plain = softmax.cap is None and softmax.dropout is None and not _is_traced(q, k, v)
        self.flash = private.flash_attention(q.device, q.dtype, self.width) if plain else None
        self.recompute = torch.is_grad_enabled() and not private.transformed((q, k, v))

    def tile_sizes(self, q: Tensor, k: Tensor) -> tuple[int, int]:
        queries, keys = super().tile_sizes(q, k)
        if self.flash is None:
            return (queries, keys) if q.is_cpu else (4 * queries, 2 * keys)
        # A tile's temporary arrays stay below the size of the keys, as long as that leaves it worth a call.
        queries = k.shape[2] * k.shape[1] // (8 * q.shape[1])
        return (max(queries, 256), max(k.shape[2] // 2, 1024)) if q.is_cpu else (max(queries, 2048), k.shape[2])

    def compute_tile(self, function: Callable[..., Any], *arrays: Tensor) -> Any:
        if self.recompute and any(x.requires_grad for x in arrays):
            return checkpoint(function, *arrays, use_reentrant=False, preserve_rng_state=bool(self.softmax.dropout))
        return function(*arrays)

    def attend_keys(
        self, q: Tensor, k: Tensor, v: Tensor, gain: float, sharpness: float, visible: Any
    ) -> PartialAttention:
        (batch, heads, count, _), groups, channels = q.shape, k.shape[1], v.shape[3]
        causal = visible is not None and _is_triangle(visible[0], visible[1], k.shape[2])
        if self.flash is None or not (causal or visible is None):
            return super().attend_keys(q, k, v, gain, sharpness, visible)
        q, k, v = (x if x.shape[3] == self.width else pad(x, (0, self.width - x.shape[3])) for x in (q, k, v))
        q, k, v = (x if x.stride(3) == 1 else x.contiguous() for x in (q, k, v))
        if not causal:
            q = q.reshape(batch, groups, -1, self.width)
        elif groups < heads:
            k, v = (x.repeat_interleave(heads // groups, dim=1) for x in (k, v))
        values, lse = self.flash(q, k, v, is_causal=causal, scale=self.softmax.scale * gain * sharpness)[:2]
        values = values[..., :channels].to(lse.dtype, memory_format=torch.contiguous_format)
        return PartialAttention(values.reshape(batch, heads, count, channels), lse.reshape(batch, heads, count, 1))

    def row_max(self, logits: Tensor) -> Tensor:
        return logits.detach().amax(dim=-1, keepdim=True)

    def merge(self, first: PartialAttention, second: PartialAttention) -> PartialAttention:
        share = torch.sigmoid(second.lse - first.lse)
        return PartialAttention(torch.lerp(first.values, second.values, share), torch.logaddexp(first.lse, second.lse))


def _is_triangle(first: Any, last: Any, keys: int) -> bool:
    return len(last) == keys and first.max() <= 0 and np.array_equal(last, np.arange(1, keys + 1))


def attend(method: Method, rope: Rope, softmax: Softmax, bounds: KeyBounds, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """A checked call on `[B, H, S, D]` tensors."""
    if not q.device == k.device == v.device:
        raise RopeError(f"q, k and v are on {q.device}, {k.device} and {v.device}: move them to one device")
    (rows, heads, queries, _), capacity = q.shape, k.shape[2]
    if can_decode(rope, softmax, q, k, v):
        if q.is_cpu or bounds.on_host:
            return decode(method, rope, softmax, bounds.spans(rows, capacity), q, k, v)
        return decode(method, rope, softmax, bounds, q, k, v)
    out = q.new_zeros(rows, queries, heads, v.shape[3]).transpose(1, 2)
    for tokens, own, keys in by_sequence(bounds.spans(rows, capacity), queries) if out.numel() else ():
        attend_sequence(method, rope, softmax, tokens, q[own], k[keys], v[keys], out[own])
    return out


def attend_sequence(
    method: Method, rope: Rope, softmax: Softmax, tokens: Tokens, q: Tensor, k: Tensor, v: Tensor, out: Tensor
) -> None:
    """Write the attention of rows that all hold sequences like `tokens` to `out`."""
    if tokens.is_plain and _has_kernel(softmax, q, k, v) and (gpu := gpu_kernels(q.device)):
        schedule = schedule_up_to(method, rope, tokens.keys, tokens.keys - tokens.queries)
        if gpu.takes_prompt(schedule, q, v):
            gpu.attend(schedule, softmax.scale, softmax.cap, _sinks(softmax), q, k, v, out)
            return
    with torch.autocast("cuda" if q.is_cuda else "cpu", enabled=False):  # it would round the logits to 16 bits
        blocks.attend(TorchBackend(softmax, q, k, v), method, rope, tokens, q, k, v, out)


def can_decode(rope: Rope, softmax: Softmax, q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether `decode` takes these `[B, H, S, D]` tensors."""
    if q.shape[2] != 1 or not _has_kernel(softmax, q, k, v):
        return False
    gpu, group = gpu_kernels(q.device), q.shape[1] // k.shape[1]
    return not gpu or gpu.takes_token(rope._fixed().geometry, group, v.shape[3], q.itemsize, q.device)


def _sinks(softmax: Softmax) -> Tensor | None:
    return None if softmax.sinks is None else softmax.sinks.detach().float().contiguous()


def _has_kernel(softmax: Softmax, q: Tensor, k: Tensor, v: Tensor) -> bool:
    return (
        0 not in (q.numel(), k.numel())
        and softmax.dropout is None
        and has_kernel(dtype_name(q.dtype), q.shape[3], v.shape[3])
        and q.stride(3) == k.stride(3) == v.stride(3) == 1
        and kernels.can_run((q, k, v))
        and not _is_traced(q, k, v, *([] if softmax.sinks is None else [softmax.sinks]))
    )


def decode(
    method: Method, rope: Rope, softmax: Softmax, spans: Sequence[Span] | KeyBounds, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    """One query for each row, whose keys are the columns in its span. On a GPU, the kernel reads `KeyBounds` itself."""
    if isinstance(spans, KeyBounds):
        schedule = schedule_up_to(method, rope, 1 << (k.shape[2] - 1).bit_length())
    else:
        schedule = schedule_at(method, rope, spans)
    out = q.new_empty((*q.shape[:3], v.shape[3]))
    launch = gpu.decode if (gpu := gpu_kernels(q.device)) else _decode_on_cpu
    launch(schedule, spans, softmax.scale, softmax.cap, _sinks(softmax), q, k, v, out)
    return out


@lru_cache(maxsize=64)
def gpu_kernels(device: torch.device) -> Any:
    """The module that launches the Triton kernels, or None for the CPU."""
    return None if device.type == "cpu" else import_module("ropewalk.engines.gpu.attention_launch")


def _decode_on_cpu(
    schedule: Schedule, spans: Any, scale: float, cap: float | None, sinks: Tensor | None, *arrays: Tensor
) -> None:
    size = arrays[0].itemsize
    buffers = [Buffer(x, x.data_ptr(), x.shape, [size * stride for stride in x.stride()]) for x in arrays]
    logits = None if sinks is None else sinks.numpy()
    decode_launch.decode(schedule, spans, scale, cap, logits, dtype_name(arrays[0].dtype), buffers, openmp=True)
