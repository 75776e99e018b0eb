"""`check` on ports that take several position axes, and on ports that misread positions outright."""

from dataclasses import replace

import numpy as np
import pytest

import ropewalk as rw

QWEN2 = rw.Rope(128, 1e6, axes=rw.mrope([16, 24, 24]))
QWEN3 = rw.Rope(128, 1e6, rw.YaRN(4, 32768), axes=rw.mrope([24, 20, 20], interleaved=True))
FLUX = rw.Rope(128, axes=rw.axial([16, 56, 56]), pairing="interleaved")
STOPPED = rw.Rope(16, scaling=rw.Proportional(0.75), axes=rw.mrope([2, 3, 3]))


def port(rope, where=lambda positions: positions):
    def fn(x, positions):
        positions = where(positions).astype(np.float32)
        own = positions[list(rope.axis_of_pair)].T if positions.ndim == 2 else positions[:, None]
        angles = own * rope.inv_freq.astype(np.float32)
        return rope.amplitude * rw.rotate(x, angles=angles, layout="thd", pairing=rope.pairing)

    return fn


def kinds(result):
    return [fault.kind for fault in result.faults]


@pytest.mark.parametrize("rope", [QWEN2, QWEN3, FLUX, STOPPED])
def test_a_right_port_passes(rope):
    for fn in (port(rope), lambda x, positions: rope(x, positions=positions, layout="thd")):
        result = rw.check(fn, rope, axes=True)
        assert result.ok and not result.notes


@pytest.mark.parametrize(
    ("rope", "fn", "expected"),
    [
        (QWEN3, port(replace(QWEN3, axes=rw.mrope([24, 20, 20]))), ["axes chunked"]),
        (QWEN3, port(replace(QWEN3, axes=QWEN2.axes)), ["axes chunked", "sections"]),
        (QWEN2, port(replace(QWEN2, axes=QWEN3.axes)), ["axes interleaved", "sections"]),
        (QWEN2, port(replace(QWEN2, axes=rw.mrope([24, 20, 20]))), ["sections"]),
        (QWEN2, port(QWEN2, lambda p: p[[0, 2, 1]]), ["axes swapped"]),
        (QWEN3, port(QWEN3, lambda p: p[[0, 0, 0]]), ["axes ignored"]),
        (QWEN2, port(QWEN2, lambda p: (p + p[::-1]) / 2), ["axes mixed"]),
        (FLUX, port(FLUX, lambda p: p[::-1]), ["axes swapped"]),
        (FLUX, port(replace(FLUX, axes=rw.axial([44, 42, 42]))), ["sections"]),
        (FLUX, port(replace(FLUX, base=256), lambda p: p[[0, 2, 1]]), ["axes swapped", "base"]),
    ],
)
def test_faults_are_named(rope, fn, expected):
    assert kinds(rw.check(fn, rope, axes=True)) == expected


def test_the_result_says_when_axes_were_not_checked():
    result = rw.check(port(replace(QWEN3, axes=QWEN2.axes)), QWEN3)
    assert result.ok and "axes were not checked" in str(result)
    with pytest.raises(rw.RopeError, match="needs a rope with axes"):
        rw.check(port(QWEN2), rw.Rope(128), axes=True)


def test_transformers_qwen3_vl():
    import torch
    from transformers.models.qwen3_vl import modeling_qwen3_vl as model

    config = model.Qwen3VLTextConfig()
    rotary = model.Qwen3VLTextRotaryEmbedding(config)

    def fn(x, positions):
        return model.apply_rotary_pos_emb(x[None], x[None], *rotary(x, positions[:, None]), unsqueeze_dim=2)[0][0]

    with torch.no_grad():
        assert rw.check(fn, rw.load(config), framework="torch", axes=True)
        assert "axes interleaved" in kinds(rw.check(fn, rw.load(config, axes=QWEN2.axes), framework="torch", axes=True))


@pytest.mark.parametrize("scaling", [None, rw.YaRN(4, 32768), rw.Llama3(8, 8192)])
@pytest.mark.parametrize("stride", [2, 4])
def test_multiplied_positions(scaling, stride):
    rope = rw.Rope(64, 1e6, scaling)
    assert str(rw.check(port(rope, lambda p: stride * p), rope)) == f"positions scaled: each is multiplied by {stride}"


def test_a_port_that_soon_raises():
    fn = port(rw.Rope(64), lambda positions: np.arange(16)[positions])
    assert kinds(rw.check(fn, rw.Rope(64))) == ["too short"]
    assert rw.check(fn, rw.Rope(64), length=16)
