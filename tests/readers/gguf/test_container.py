"""GGUF files as bytes: large, split, cut off or damaged."""

import struct
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from gguf_writing import YARN, gguf, llama3_divisors, write_gguf

import ropewalk as rw

LLAMA3 = rw.Rope(128, 5e5, rw.Llama3(8, 8192), pairing="interleaved")
VOCABULARY = {"tokenizer.ggml.tokens": ["a", "bc"], "tokenizer.ggml.scores": [0.0, 1.0]}


def llama3(path, general=VOCABULARY, **options):
    tensors = {"output": np.ones(8), "rope_freqs": llama3_divisors()}
    return write_gguf(path, "llama", {"rope.freq_base": 5e5}, tensors, general, **options)


def peak_bytes(path):
    tracemalloc.start()
    try:
        assert rw.load(path).head_dim == 128
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_either_byte_order_and_any_file_name(tmp_path):
    assert rw.load(llama3(tmp_path / "big.gguf", endianess=gguf.GGUFEndian.BIG)) == LLAMA3
    assert rw.load(llama3(tmp_path / "sha256-0123")) == LLAMA3


def test_a_large_vocabulary_is_stepped_over(tmp_path):
    tokens = [f"token{index}" for index in range(150_000)]
    general = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": [1] * 150_000, "template": "x" * 10**6}
    rw.load(llama3(tmp_path / "small.gguf"))
    assert peak_bytes(llama3(tmp_path / "large.gguf", general)) < 500_000


@pytest.mark.skipif(sys.platform != "linux", reason="reads resident memory as Linux reports it")
def test_memory_does_not_grow_with_the_weights(tmp_path):
    path = tmp_path / "model.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(1)
    writer.add_key_length(128)
    writer.add_tensor_info("output.weight", (2**16, 2**15), np.dtype(np.float32), 2**33)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with pytest.raises(rw.RopeError, match="cut off"):
        rw.load(path)
    with path.open("r+b") as file:
        file.truncate(2**33 + 4096)  # sparse, so it takes no disk
    code = f"import ropewalk; ropewalk.load({str(path)!r}); print(open('/proc/self/status').read().split('VmHWM:')[1])"
    kilobytes = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.split()[0]
    assert int(kilobytes) < 200_000


def test_a_split_model_is_read_from_any_part(tmp_path):
    llama3(tmp_path / "model.gguf", split_max_tensors=1)
    first, second = sorted(tmp_path.iterdir())
    assert rw.load(first) == rw.load(second) == LLAMA3
    second.unlink()
    with pytest.raises(rw.RopeError, match=second.name):
        rw.load(first)


def test_every_cut_is_noticed(tmp_path):
    data = llama3(tmp_path / "model.gguf").read_bytes()
    for size in range(4, len(data)):
        (tmp_path / "cut.gguf").write_bytes(data[:size])
        with pytest.raises(rw.RopeError, match="cut off"):
            rw.load(tmp_path / "cut.gguf")


def header(tensors=0, keys=1):
    return struct.pack("<4sIQQ", b"GGUF", 3, tensors, keys)


def array(kind, count):
    return header() + struct.pack("<Q1sIIQ", 1, b"k", 9, kind, count)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b"<html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"GGUF" + struct.pack("<I", 99) + bytes(16), "version 99"),
        (header(keys=0), "general.architecture"),
        (header(keys=2**60), "limit"),
        (header(tensors=2**60, keys=0), "limit"),
        (header() + struct.pack("<Q", 2**63), "cut off"),
        (array(8, 2**60), "limit"),
        (array(8, 2) + struct.pack("<Q", 2**64 - 1), "cut off"),
        (array(0, 2**60), "cut off"),
        (array(9, 1), "array of arrays"),
        (array(77, 1), "not a valid GGUF"),
    ],
)
def test_damaged_files(tmp_path, data, message):
    (tmp_path / "model.gguf").write_bytes(data)
    with pytest.raises(rw.RopeError, match=message):
        rw.load(tmp_path / "model.gguf")


def outcome(path):
    try:
        ropes = rw.load_layers(path)
    except rw.RopeError:
        return "refused"
    assert all(np.isfinite(rope.at_length(9999).inv_freq).all() for rope in set(ropes) if rope)
    return "read"


@pytest.mark.filterwarnings("error")
def test_random_bytes_give_a_rope_or_a_rope_error(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "model.gguf"
    data = np.fromfile(write_gguf(path, "llama", YARN, {"rope_freqs": llama3_divisors()}, VOCABULARY), np.uint8)
    outcomes = set()
    for _ in range(1500):
        damaged = data.copy()
        damaged[rng.integers(len(data), size=2)] = rng.choice([0, 1, 8, 9, 127, 255, rng.integers(256)], 2)
        damaged.tofile(path)
        outcomes.add(outcome(path))
    assert outcomes == {"read", "refused"}


@pytest.mark.filterwarnings("error")
def test_random_values_give_a_rope_or_a_rope_error(tmp_path):
    rng = np.random.default_rng(0)
    groups = (gguf.Keys.Rope, gguf.Keys.Attention)
    names = [key.removeprefix("{arch}.") for group in groups for key in vars(group).values() if "{arch}" in str(key)]
    names = [name for name in names if any(word in name for word in ("rope", "sliding", "head_count", "key_l", "temp"))]
    names += ["block_count", "context_length", "full_attention_interval", "nextn_predict_layers"]
    values = [
        0,
        1,
        2,
        64,
        -1,
        2**31 - 1,
        0.0,
        0.5,
        1.0,
        -2.0,
        1e-45,
        3e38,
        np.inf,
        True,
        "none",
        [0, 0],
        [16] * 4,
        ["a"],
    ]
    architectures = ["llama", "deepseek2", "gemma3", "step35", "qwen35", "glm4", "mistral3", "phi3", "cohere2", "grok"]
    tensors = [{}, {}, {"rope_freqs": [1e30] * 64}, {"rope_factors_short": [1] * 64, "rope_factors_long": [2] * 64}]

    def pick(options):
        return options[rng.integers(len(options))]

    outcomes = set()
    for _ in range(1000):
        keys = {**pick([{}, YARN]), "rope.dimension_count": 128, **{pick(names): pick(values) for _ in range(3)}}
        outcomes.add(outcome(write_gguf(tmp_path / "model.gguf", pick(architectures), keys, pick(tensors))))
    assert outcomes == {"read", "refused"}
