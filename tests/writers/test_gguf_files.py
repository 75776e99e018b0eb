"""`ropewalk extend` from GGUF to GGUF, read back by the `gguf` package's own reader."""

import errno
import random
import shutil
import tracemalloc

import numpy as np
import pytest
from gguf_writing import YARN, gguf, llama3_divisors, write_gguf

import ropewalk as rw

TENSORS = {f"blk.{index}.attn_q": np.random.default_rng(index).normal(size=(3, 7 + index)) for index in range(5)}
LENGTH = {"context_length": 4096}
WINDOW = LENGTH | {"block_count": 6, "attention.sliding_window": 512}
LATENT = YARN | {"rope.dimension_count": 64, "rope.freq_base": 1e4, "rope.scaling.yarn_log_multiplier": 0.1}
SCALED = {
    "llama.context_length": 16384,
    "llama.rope.scaling.type": "yarn",
    "llama.rope.scaling.factor": 4,
    "llama.rope.scaling.original_context_length": 4096,
}


def contents(path):
    reader = gguf.GGUFReader(path)
    fields = {
        name: field.contents() if name in SCALED else (field.types, [part.tobytes() for part in field.parts])
        for name, field in reader.fields.items()
        if name != "GGUF.kv_count"
    }
    return fields, [(t.name, t.tensor_type, t.shape.tolist(), t.data.tobytes()) for t in reader.tensors]


@pytest.mark.parametrize("seed", range(12))
def test_nothing_but_the_scaling_changes(extend, tmp_path, seed):
    chance, source = random.Random(seed), tmp_path / "model.gguf"
    writer = gguf.GGUFWriter(source, "llama", endianess=chance.choice(list(gguf.GGUFEndian)))
    writer.add_custom_alignment(chance.choice([8, 32, 4096]))
    additions = [
        lambda: writer.add_context_length(4096),
        lambda: writer.add_block_count(2),
        lambda: writer.add_key_length(64),
        lambda: writer.add_name("x" * chance.randrange(1, 3000)),
        lambda: writer.add_token_list([b"\xff not UTF-8", b""]),
        lambda: writer.add_rope_scaling_type(gguf.RopeScalingType.NONE),
    ]
    for add in chance.sample(additions, len(additions)):
        add()
    if seed % 4:
        quantised = np.frombuffer(chance.randbytes(3 * 34), np.uint8).reshape(3, 34)
        writer.add_tensor("q.weight", quantised, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
        writer.add_tensor("k.weight", np.arange(5, dtype=np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    fields, tensors = contents(source)
    output = chance.choice([source, tmp_path / "long.gguf"])
    assert "Copying tensors" in extend(source, "16k", "-o", output, "--force").err
    assert contents(output) == (fields | SCALED, tensors)


@pytest.mark.parametrize("output", ["long.gguf", "long-00001-of-00003.gguf", "long/"])
def test_a_split_file_from_any_part(extend, tmp_path, output):
    write_gguf(tmp_path / "model.gguf", keys=LENGTH, tensors=TENSORS, split_max_tensors=2)
    first, *others = sorted(tmp_path.iterdir())
    extend(others[0], "16k", "-o", f"{tmp_path}/{output}")
    new_first, *new_others = sorted(set(tmp_path.rglob("*-0000?-of-00003.gguf")) - {first, *others})
    fields, tensors = contents(first)
    assert contents(new_first) == (fields | SCALED, tensors)
    assert all(new.samefile(old) for new, old in zip(new_others, others, strict=True))


@pytest.mark.parametrize(
    ("architecture", "keys", "arguments", "first", "last"),
    [
        ("llama", LENGTH, "16k --beta-slow 2", *[rw.YaRN(4, 4096, beta_slow=2)] * 2),
        ("llama", YARN, "256k", *[rw.YaRN(8, 32768)] * 2),
        ("llama", YARN | {"rope.scaling.yarn_attn_factor": 1.138629436}, "256k", *[rw.YaRN(8, 32768)] * 2),
        ("llama", YARN | {"rope.scaling.yarn_beta_fast": 8.0}, "256k --beta-fast 32", *[rw.YaRN(8, 32768)] * 2),
        ("llama", LENGTH | {"rope.scale_linear": 2.0}, "8k --method linear", *[rw.Linear(4)] * 2),
        ("gemma3", WINDOW, "16k", None, rw.YaRN(4, 4096)),
        ("gemma3", WINDOW | {"rope.scaling.factor": 8.0}, "8k --method linear", None, rw.Linear(16)),
        ("deepseek2", LATENT, "256k",
         *[rw.YaRN(8, 32768, mscale_all_dim=1)] * 2),
    ],
)  # fmt: skip
def test_the_files_own_scaling_is_taken_into_account(extend, tmp_path, architecture, keys, arguments, first, last):
    extend(write_gguf(tmp_path / "model.gguf", architecture, keys), *arguments.split(), "-o", tmp_path / "long.gguf")
    layers = rw.load_layers(tmp_path / "long.gguf")
    assert (layers[0].scaling, layers[-1].scaling) == (first, last)


def test_memory_does_not_grow_with_the_file(extend, tmp_path):
    vocabulary = {"tokenizer.ggml.tokens": [f"token{index}" for index in range(20_000)]}
    source = write_gguf(tmp_path / "model.gguf", tensors={"token_embd": np.zeros(2**23)}, general=vocabulary)
    extend(source, "256k")
    tracemalloc.start()
    try:
        extend(source, "256k", "-o", tmp_path / "long.gguf")
        assert tracemalloc.get_traced_memory()[1] < source.stat().st_size / 6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("keys", "arguments", "message"),
    [
        (LENGTH, "16k -o model.gguf", "--force"),
        (LENGTH, "16k -o long.json", "end long.json in .gguf"),
        (LENGTH, "4k -o long.gguf", "already reaches 4096"),
        (YARN | {"context_length": 32768}, "64k -o long.gguf", "already reaches 131072"),
        (LENGTH, "16k -o long.gguf --method stepwise", "static scaling only"),
        (LENGTH, "16k -o long.gguf --method llama3", "no setting for Llama3"),
        ({"context_length": None}, "16k -o long.gguf", "trained length is unknown"),
        (LENGTH | {"rope.scaling.factor": 2.0}, "16k -o long.gguf", "use --method linear"),
        (LENGTH | {"rope.scaling.factor": 2.0}, "16k", "use --method linear"),
        (YARN, "256k -o long.gguf --method linear", "model's own YaRN"),
    ],
)
def test_a_refusal_writes_nothing(extend, snapshot, tmp_path, monkeypatch, keys, arguments, message):
    monkeypatch.chdir(tmp_path)
    source, before = write_gguf(tmp_path / "model.gguf", keys=keys, tensors=TENSORS), snapshot()
    result = extend(source, *arguments.split(), status=2)
    assert message in result.err and not result.out and snapshot() == before


def test_longrope_is_refused(extend, tmp_path):
    factors = {"rope_factors_short": np.ones(64), "rope_factors_long": np.linspace(1, 32, 64)}
    source = write_gguf(tmp_path / "model.gguf", "phi3", {"rope.scaling.original_context_length": 4096}, factors)
    assert "model's own LongRoPE" in extend(source, "256k", status=2).err


@pytest.mark.parametrize(("keep", "message"), [(0, "no file"), (-40, "cut off")])
def test_an_incomplete_part_is_refused(extend, snapshot, tmp_path, keep, message):
    tensors = {"rope_freqs": llama3_divisors()} | TENSORS  # with these in the first part, reading needs no other
    write_gguf(tmp_path / "model.gguf", tensors=tensors, split_max_tensors=2)
    first, *_, last = sorted(tmp_path.iterdir())
    last.write_bytes(last.read_bytes()[:keep]) if keep else last.unlink()
    before = snapshot()
    assert message in extend(first, "256k", "-o", tmp_path / "long.gguf", status=2).err and snapshot() == before


@pytest.mark.parametrize(("error", "status"), [(OSError(errno.ENOSPC, "No space left"), 2), (KeyboardInterrupt, 130)])
def test_a_failed_copy_leaves_the_source_whole(extend, snapshot, tmp_path, monkeypatch, error, status):
    def fail(source, target, size):
        target.write(source.read(10))
        raise error

    source, before = write_gguf(tmp_path / "model.gguf", tensors=TENSORS), snapshot()
    monkeypatch.setattr(shutil, "copyfileobj", fail)
    extend(source, "256k", "-o", source, "--force", status=status)
    assert snapshot() == before


def test_an_architecture_that_llama_cpp_never_scales_is_refused(extend, tmp_path):
    assert "ignores the base" in extend(write_gguf(tmp_path / "model.gguf", "cogvlm"), "256k", status=2).err


def test_an_absurd_count_of_parts_is_refused(extend, tmp_path):
    tensors, general = {"rope_freqs": llama3_divisors()}, {"split.count": 10**5}
    assert (
        "limit" in extend(write_gguf(tmp_path / "model.gguf", tensors=tensors, general=general), "256k", status=2).err
    )
