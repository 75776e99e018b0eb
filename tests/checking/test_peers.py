"""`check` on other libraries' real rotations, each in its own framework."""

from dataclasses import replace

import numpy as np
import pytest

import ropewalk as rw

FACTORS = np.geomspace(1, 30, 32).tolist()
LENGTHS = {"original_max_position_embeddings": 4096}
SCHEMES = [
    ({"rope_type": "default"}, None),
    ({"rope_type": "linear", "factor": 8.0}, rw.Linear(8)),
    ({"rope_type": "yarn", "factor": 8.0, **LENGTHS}, rw.YaRN(8, 4096)),
    ({"rope_type": "yarn", "factor": 8.0, "truncate": False, **LENGTHS}, rw.YaRN(8, 4096, truncate=False)),
    (
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **LENGTHS},
        rw.Llama3(8, 4096),
    ),
    ({"rope_type": "dynamic", "factor": 2.0}, rw.DynamicNTK(2, 32768)),
    (
        {"rope_type": "longrope", "factor": 8.0, "short_factor": [1.0] * 32, "long_factor": FACTORS, **LENGTHS},
        rw.LongRoPE([1] * 32, FACTORS, 4096, 32768),
    ),
]


def kinds(result):
    return [fault.kind for fault in result.faults]


def llama(parameters, apply=None, module_dtype="float32", dtype="float32"):
    torch = pytest.importorskip("torch")
    code = pytest.importorskip("transformers.models.llama.modeling_llama")
    config = code.LlamaConfig(
        head_dim=64, max_position_embeddings=32768, rope_parameters={"rope_theta": 5e5, **parameters}
    )
    rotary = code.LlamaRotaryEmbedding(config).to(getattr(torch, module_dtype))

    def fn(x, positions):
        x = x[None].to(getattr(torch, dtype))
        return (apply or code.apply_rotary_pos_emb)(x, x, *rotary(x, positions[None]), unsqueeze_dim=2)[0][0]

    return fn


@pytest.mark.parametrize(("parameters", "scheme"), SCHEMES)
def test_transformers_passes_as_itself_and_fails_as_another(parameters, scheme):
    rope, fn = rw.Rope(64, 5e5, scheme), llama(parameters)
    assert kinds(rw.check(fn, rope, framework="torch")) == []
    assert kinds(rw.check(fn, replace(rope, base=1e4, pairing="interleaved"), framework="torch")) == ["pairing", "base"]


def test_transformers_in_bfloat16():
    rope = rw.Rope(64, 5e5)
    assert kinds(rw.check(llama({}, dtype="bfloat16"), rope, framework="torch")) == []
    assert kinds(rw.check(llama({}, module_dtype="bfloat16"), rope, framework="torch")) == [
        "frequencies in low precision"
    ]


def test_deepseek_reorders_its_output():
    code = pytest.importorskip("transformers.models.deepseek_v3.modeling_deepseek_v3")
    fn = llama({}, apply=code.apply_rotary_pos_emb_interleave)
    result = rw.check(fn, rw.Rope(64, 5e5, pairing="interleaved"), framework="torch")
    assert result.ok
    assert "reordered" in str(result)
    assert kinds(rw.check(fn, rw.Rope(64, 5e5), framework="torch")) == ["pairing"]


@pytest.mark.parametrize("traditional", [False, True])
def test_mlx_fast_rope(traditional):
    mx = pytest.importorskip("mlx.core")

    def fn(x, positions):  # each token is a batch row with its own offset
        return mx.fast.rope(x[:, :, None], 32, traditional=traditional, base=1e6, scale=0.25, offset=positions)[:, :, 0]

    rope = rw.Rope(64, 1e6, rw.Linear(4), rotary_dim=32, pairing="interleaved" if traditional else "half")
    assert kinds(rw.check(fn, rope, framework="mlx")) == []
    assert kinds(rw.check(lambda x, p: fn(x, p).astype(mx.bfloat16), rope, framework="mlx")) == []
    assert kinds(rw.check(fn, replace(rope, rotary_dim=64), framework="mlx")) == ["slice"]
    assert kinds(rw.check(fn, replace(rope, scaling=rw.Linear(2)), framework="mlx")) == ["scaling with another factor"]


def test_jax_clamps_an_index_past_its_table():
    jnp = pytest.importorskip("jax.numpy")
    rope = rw.Rope(16)
    table = jnp.exp(1j * jnp.arange(512)[:, None] * jnp.asarray(rope.inv_freq, jnp.float32))

    @pytest.importorskip("jax").jit  # one compilation for each shape, instead of one for each operation too
    def fn(x, positions):
        turned = (x[..., :8] + 1j * x[..., 8:]) * table[positions][:, None]
        return jnp.concatenate([turned.real, turned.imag], -1)

    assert str(rw.check(fn, rope, framework="jax")) == "positions clamped: every one past 511 is treated as 511"
