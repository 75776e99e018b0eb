"""Small GGUF files for tests."""

import math

import numpy as np
import pytest

gguf = pytest.importorskip("gguf")

SHAPE = {
    "block_count": 4, "context_length": 131072, "embedding_length": 512, "attention.head_count": 4,
    "rope.freq_base": 1e4,
}  # fmt: skip
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 32768}


def write_gguf(path, architecture="llama", keys=(), tensors=(), general=(), **options):
    """`keys` get the architecture's prefix, and None removes one. Heads have 128 channels unless they say otherwise."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    prefixed = {f"{architecture}.{key}": value for key, value in {**SHAPE, **dict(keys)}.items() if value is not None}
    for key, value in {**prefixed, **dict(general)}.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in dict(tensors).items():
        writer.add_tensor(f"{name}.weight", np.asarray(values, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def llama3_divisors(factor=8, original_length=8192):
    """For 128 channels and base 500000, in float32 as converters compute them."""
    turns = original_length * np.float32(5e5) ** -np.arange(0, 1, 1 / 64, np.float32) / (2 * math.pi)
    kept = ((turns - 1) / 3).clip(0, 1)
    return 1 / (kept + (1 - kept) / factor)
