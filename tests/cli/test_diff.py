"""`ropewalk diff`."""

import json
import re
import sys

import numpy as np
import pytest
from gguf_writing import YARN, llama3_divisors, write_gguf

import ropewalk as rw
from ropewalk.cli import main

SHAPE = {"num_hidden_layers": 4, "head_dim": 128, "hidden_size": 512, "num_attention_heads": 4, "rope_theta": 5e5}
BASE = {"rope.freq_base": 5e5}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
ORIGINAL = "original_max_position_embeddings"
QWEN = {"rope_type": "yarn", "factor": 4, ORIGINAL: 32768}
LONG = np.geomspace(1, 50, 64).tolist()


@pytest.fixture
def diff(tmp_path, monkeypatch, capsys):
    """Runs the command on two sources: a dict is a config, and a tuple holds the arguments of `write_gguf`."""

    def save(name, source):
        if isinstance(source, tuple):
            return write_gguf(tmp_path / f"{name}.gguf", *source)
        if isinstance(source, dict):
            (tmp_path / name).write_text(json.dumps({"model_type": "llama", **SHAPE, **source}))
            return tmp_path / name
        return source

    def run(a, b):
        monkeypatch.setattr(sys, "argv", ["ropewalk", "diff", str(save("a", a)), str(save("b", b))])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ({}, ("llama", BASE)),
        ({}, {"num_hidden_layers": 80}),
        ({"num_hidden_layers": None}, ("llama", BASE)),
        ({"rope_scaling": {**LLAMA3, ORIGINAL: 8192}}, ("llama", BASE, {"rope_freqs": llama3_divisors()})),
        ({"rope_scaling": {**LLAMA3, ORIGINAL: 2048}}, ("llama", BASE, {"rope_freqs": llama3_divisors(8, 2048)})),
        ({"model_type": "qwen2", "rope_scaling": QWEN}, ("qwen2", BASE | YARN)),
        ({"model_type": "smollm3"}, ("smollm3", BASE)),
        (
            {"model_type": "gemma3_text", "num_hidden_layers": 12, "rope_scaling": {"type": "linear", "factor": 8}},
            ("gemma3", {**BASE, "block_count": 12, "attention.sliding_window": 512, "rope.scaling.factor": 8.0}),
        ),
        (
            {"model_type": "deepseek_v2", "head_dim": None, "qk_rope_head_dim": 64,
             "rope_scaling": {**QWEN, "mscale": 0.707, "mscale_all_dim": 0.707}},
            ("deepseek2", {**BASE, **YARN, "rope.dimension_count": 64, "rope.scaling.yarn_log_multiplier": 0.0707}),
        ),
        (
            {"model_type": "phi3", "max_position_embeddings": 131072, ORIGINAL: 4096,
             "rope_scaling": {"type": "longrope", "short_factor": [1] * 64, "long_factor": LONG}},
            ("phi3", {**BASE, "rope.scaling.original_context_length": 4096, "rope.scaling.attn_factor": 1.190238},
             {"rope_factors_short": [1] * 64, "rope_factors_long": LONG}),
        ),
    ],
)  # fmt: skip
def test_alike(diff, a, b):
    for status, text in (diff(a, b), diff(b, a)):
        assert status == 0, text
        assert "rotate alike" in text


@pytest.mark.parametrize(
    ("a", "b", "pattern"),
    [
        ({"rope_scaling": {**LLAMA3, ORIGINAL: 8192}}, ("llama", BASE), "pairs 29-63: .*Llama3.*no scaling in B"),
        ({}, {"model_type": "helium"}, "pairing: half in A, interleaved in B"),
        ({"model_type": "helium"}, ("qwen2", BASE), "pairing: interleaved in A, half in B"),
        ({}, ("command-r", BASE), "pairing"),
        (("llama", BASE), ("qwen2", BASE), "pairing"),
        ({}, {"head_dim": 64}, "head_dim: 128 in A, 64 in B"),
        ({}, ("smollm3", BASE), "layers 3\n  only A rotates"),
        ({"model_type": "smollm3"}, ("smollm3", {**BASE, "block_count": 8}), "A has 4 layers and B has 8"),
        ({"rope_scaling": QWEN}, {"rope_scaling": {**QWEN, "attention_factor": 1}}, "amplitude: 1.138629 in A, 1 in B"),
        ({"rope_scaling": {**QWEN, "truncate": False}}, ("llama", BASE | YARN), "truncate=False"),
        ({"max_position_embeddings": 2048, "rope_scaling": {"type": "dynamic", "factor": 2}}, {}, "longer than 2048"),
        ({}, ("qwen2vl", {**BASE, "rope.dimension_sections": [16, 24, 24, 0]}), r"chunked \[16, 24, 24\] in B"),
        ({}, ("mistral3", {**BASE, "attention.temperature_scale": 0.1}), "query scaling.*from position 131072"),
        (
            ("deepseek2", {**YARN, "rope.dimension_count": 64, "rope.scaling.yarn_log_multiplier": 0.1}),
            ("deepseek2", {**YARN, "rope.dimension_count": 64, "rope.scaling.yarn_log_multiplier": 0.0707}),
            "softmax scale factor",
        ),
    ],
)  # fmt: skip
def test_different(diff, a, b, pattern):
    status, text = diff(a, b)
    assert status == 1
    assert re.search(pattern, text), text


def test_the_position_is_the_first_at_which_an_angle_is_a_tenth_of_a_radian_off(diff):
    position = int(re.search(r"from position (\d+)", diff({}, {"rope_theta": 5.01e5})[1])[1])
    gap = np.abs(rw.Rope(128, 5e5).inv_freq - rw.Rope(128, 5.01e5).inv_freq).max()
    assert (position - 1) * gap < 0.1 <= position * gap


@pytest.mark.parametrize("source", ["./missing[red]\x1b[31m.json", ("mamba",), ("\x1b[31m",), {"model_type": "gpt2"}])
def test_an_error_is_one_plain_line(diff, source):
    status, text = diff({}, source)
    assert (status, text.count("\n"), "\x1b" in text) == (2, 1, False)
