"""`to_config`: the way back, and what transformers makes of it."""

import json

import numpy as np
import pytest
import torch
from transformers import GPTNeoXConfig
from transformers.models.gpt_neox.modeling_gpt_neox import GPTNeoXRotaryEmbedding

import ropewalk as rw

SHORT, LONG = np.linspace(1, 2, 32), np.linspace(1, 30, 32)

ROPES = [
    rw.Rope(64, 5e5),
    rw.Rope(64, scaling=rw.Linear(4)),
    rw.Rope(64, scaling=rw.DynamicNTK(2, 4096)),
    rw.Rope(64, 5e5, rw.Llama3(8, 1024, 2, 6)),
    rw.Rope(64, 1e6, rw.Proportional(0.25, 2)),
    rw.Rope(64, scaling=rw.YaRN(4, 1024)),
    rw.Rope(64, scaling=rw.YaRN(4, 1024, beta_fast=16, beta_slow=2, truncate=False, amplitude=1.5)),
    rw.Rope(64, scaling=rw.YaRN(4, 1024, mscale=0.7, mscale_all_dim=0.5)),
    rw.Rope(64, scaling=rw.LongRoPE(SHORT, LONG, 1024, 4096)),
    rw.Rope(64, scaling=rw.LongRoPE(SHORT, LONG, 1000, 4097, 1.2, 1.2)),
    rw.Rope(64, scaling=rw.YaRN(4, 1024), rotary_dim=16),
    rw.Rope(98, rotary_dim=2),  # 98 * (2 / 98) is just under 2
]
SAME_FREQUENCIES = [
    rw.Rope(64, scaling=rw.NTK(8), rotary_dim=32),
    rw.Rope(64, scaling=rw.YaRN(4, 1024, mscale=0.7)),
    rw.Rope(64, scaling=rw.YaRN(4, 1024, mscale=0, mscale_all_dim=1)),
]


def read_back(rope, model_type="llama", **keys):
    parameters = json.loads(json.dumps(rope.to_config()))
    keys |= {"head_dim": rope.head_dim, "max_position_embeddings": 4096, "rope_parameters": parameters}
    return rw.load({"model_type": model_type, **keys})


@pytest.mark.parametrize(
    "rope",
    [
        *ROPES,
        rw.Rope(64, axes=rw.mrope([8, 12, 12])),
        rw.Rope(64, scaling=rw.YaRN(4, 1024), axes=rw.mrope([11, 11, 10], interleaved=True)),
        rw.Rope(64, scaling=rw.YaRN(4, 1024), query_scaling=(0.1, 1024)),
        rw.Rope(64, query_scaling=(0.1, 512)),
    ],
)
def test_round_trip(rope):
    assert read_back(rope) == rope


def test_round_trip_with_the_softmax_factor():
    yarn = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "mscale": 1, "mscale_all_dim": 1}
    rope = rw.load({"model_type": "deepseek_v3", "rope_scaling": yarn})
    assert read_back(rope, "deepseek_v3") == rope


@pytest.mark.parametrize("length", [16, 9000])
@pytest.mark.parametrize("rope", ROPES + SAME_FREQUENCIES)
def test_transformers_and_the_reader_get_the_same_frequencies(rope, length):
    sizes = {"hidden_size": rope.head_dim, "num_attention_heads": 1, "max_position_embeddings": 4096}
    module = GPTNeoXRotaryEmbedding(GPTNeoXConfig(**sizes, rotary_pct=1.0, rope_parameters=rope.to_config()))
    module(torch.zeros(1), torch.tensor([[length - 1]]))
    fixed, again = rope.at_length(length), read_back(rope).at_length(length)
    for inv_freq, amplitude in [(module.inv_freq, module.attention_scaling), (again.inv_freq, again.amplitude)]:
        np.testing.assert_allclose(inv_freq, fixed.inv_freq, rtol=5e-6)
        assert amplitude == pytest.approx(fixed.amplitude)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"reverse": True}, "reverse"),
        ({"rotary_start": 32}, "rotary_start"),
        ({"scaling": rw.Custom(SHORT)}, "Custom"),
        ({"scaling": rw.DynamicYaRN(1024)}, "DynamicYaRN"),
        ({"scaling": rw.YaRN(4, ramp=(2, 9))}, "ramp"),
        ({"scaling": rw.YaRN(4, 1024, extrapolation_factor=0.5)}, "extrapolation_factor"),
        ({"scaling": rw.LongRoPE(SHORT, LONG, 1024, 4096, 1.0, 1.2)}, "amplitudes"),
        ({"scaling": rw.Proportional(0.5), "rotary_dim": 32}, "Proportional"),
        ({"scaling": rw.YaRN(4, 1024), "query_scaling": (0.1, 512)}, "query_scaling"),
        ({"softmax_scale_factor": 2}, "softmax_scale_factor"),
        ({"axes": rw.axial([32, 32])}, "axes"),
        ({"axes": (1, 2) * 12 + (0,) * 8}, "axes"),
    ],
)
def test_what_cannot_be_expressed_is_refused(arguments, named):
    with pytest.raises(rw.RopeError, match=f"cannot express.*{named}"):
        rw.Rope(64, **arguments).to_config()
