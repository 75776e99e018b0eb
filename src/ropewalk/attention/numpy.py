"""Attention under a method on NumPy arrays: matrix products for prompts, and the decoding kernel."""

from typing import Any

import numpy as np

from ropewalk.attention import blocks
from ropewalk.attention.blocks import Backend, Softmax
from ropewalk.attention.bounds import KeyBounds, by_sequence
from ropewalk.attention.method import Method
from ropewalk.attention.schedule import schedule_at
from ropewalk.engines.cpu import decode_launch
from ropewalk.engines.cpu.decode_launch import Buffer
from ropewalk.engines.decoding import has_kernel
from ropewalk.engines.shapes import dtype_name
from ropewalk.frameworks.numpy import FRAMEWORK
from ropewalk.rope import Rope


def attend(method: Method, rope: Rope, softmax: Softmax, bounds: KeyBounds, q: Any, k: Any, v: Any) -> Any:
    """A checked call on `[B, H, S, D]` arrays."""
    spans, dtype = bounds.spans(len(q), k.shape[2]), dtype_name(q.dtype)
    out = np.zeros_like(q, shape=(*q.shape[:3], v.shape[3]))
    if not out.size:
        return out
    arrays = q, k, v, out
    if (
        q.shape[2] == 1
        and has_kernel(dtype, q.shape[3], v.shape[3])
        and all(x.strides[3] == x.itemsize for x in arrays)
    ):
        buffers = [Buffer(x, x.ctypes.data, x.shape, x.strides) for x in arrays]
        schedule = schedule_at(method, rope, spans)
        decode_launch.decode(schedule, spans, softmax.scale, None, None, dtype, buffers, openmp=False)
        return out
    backend = Backend(FRAMEWORK.namespace(), softmax)
    for tokens, queries, keys in by_sequence(spans, q.shape[2]):
        blocks.attend(backend, method, rope, tokens, q[queries], k[keys], v[keys], out[queries])
    return out
