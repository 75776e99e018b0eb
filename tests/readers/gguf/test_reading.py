"""What GGUF files mean."""

import numpy as np
import pytest
from gguf_writing import YARN, gguf, llama3_divisors, write_gguf

import ropewalk as rw
from ropewalk.readers import read
from ropewalk.readers.gguf.architectures import ARCHITECTURES, REFUSED

WINDOW = {"attention.sliding_window": 512}
LONGROPE = {"rope_factors_short": [1] * 48, "rope_factors_long": [4] * 48}
PHI = {"rope.dimension_count": 96, "rope.scaling.original_context_length": 4096, "rope.scaling.attn_factor": 1.190238}
DEEPSEEK = {
    **YARN, "rope.scaling.factor": 40.0, "rope.scaling.original_context_length": 4096, "rope.dimension_count": 64,
    "attention.key_length": 576,
}  # fmt: skip


@pytest.fixture
def file(tmp_path):
    return lambda *arguments, **options: write_gguf(tmp_path / "model.gguf", *arguments, **options)


@pytest.mark.parametrize(
    ("architecture", "keys", "rope"),
    [
        ("llama", {"rope.freq_base": None}, rw.Rope(128, pairing="interleaved")),
        ("qwen3", {"attention.key_length": 64, "rope.freq_base": 1e6}, rw.Rope(64, 1e6)),
        ("gptneox", {"rope.dimension_count": 32}, rw.Rope(128, rotary_dim=32)),
        ("qwen2", {"rope.scaling.factor": 2.0}, rw.Rope(128, scaling=rw.Linear(2))),
        ("qwen2", {"rope.scale_linear": 2.0}, rw.Rope(128, scaling=rw.Linear(2))),
        ("qwen2", {"rope.scaling.factor": 0.0}, rw.Rope(128)),
        ("qwen2", {"rope.scaling.factor": 2.0, "rope.scaling.type": "none"}, rw.Rope(128)),
        ("qwen2", {**YARN, "rope.scaling.type": "YaRN"}, rw.Rope(128, scaling=rw.YaRN(4, 32768))),
        ("grok", YARN, rw.Rope(128, scaling=rw.YaRN(4, 32768, beta_fast=8))),
        ("hunyuan_vl", {"rope.scaling.alpha": 1000.0}, rw.Rope(128, scaling=rw.NTK(1000))),
        ("qwen2vl", {"rope.dimension_sections": [16, 24, 24, 0]}, rw.Rope(128, axes=rw.mrope([16, 24, 24]))),
        ("qwen3vl", {"rope.dimension_sections": [24, 20, 20, 0]}, rw.Rope(128, axes=rw.mrope([24, 20, 20], True))),
        ("glm4", {}, rw.Rope(128, pairing="interleaved")),
        ("glm4", {"rope.dimension_sections": [16, 24, 24, 0]}, rw.Rope(128, axes=rw.mrope([16, 24, 24]))),
        ("minicpm3", {"attention.key_length": 96, "rope.dimension_count": 32}, rw.Rope(32)),
        ("deepseek2-ocr", {"rope.dimension_count": 0}, rw.Rope(128)),
        ("lfm2", {"attention.head_count_kv": [0, 2, 0, 2]}, rw.Rope(128)),
        ("plamo2", {"attention.head_count": [0, 8, 0, 8]}, rw.Rope(64)),
    ],
)
def test_keys(file, architecture, keys, rope):
    assert rw.load(file(architecture, keys)) == rope


def test_llama3_is_in_a_tensor(file):
    rope = rw.load(file("llama", {"rope.freq_base": 5e5}, {"rope_freqs": llama3_divisors()}))
    assert rope == rw.Rope(128, 5e5, rw.Llama3(8, 8192), pairing="interleaved")
    assert rope.inv_freq[63] == pytest.approx(3.068926e-7, rel=1e-6)


def test_other_divisors_multiply_with_the_keys(file):
    divisors = llama3_divisors(original_length=2048)
    rope = rw.load(file("exaone", {**YARN, "rope.scaling.attn_factor": 2.0}, {"rope_freqs": divisors}))
    yarn = rw.Rope(128, scaling=rw.YaRN(4, 32768))
    np.testing.assert_allclose(rope.inv_freq, yarn.inv_freq / divisors, rtol=1e-7)
    assert rope.amplitude == pytest.approx(2 * 1.138629)


@pytest.mark.parametrize("keys", [PHI, {**PHI, "rope.scaling.type": "longrope"}])
def test_longrope(file, keys):
    rope, plain = rw.load(file("phi3", keys, LONGROPE)), rw.Rope(96).inv_freq
    np.testing.assert_array_equal(rope.at_length(4096).inv_freq, plain)
    np.testing.assert_array_equal(rope.at_length(4097).inv_freq, plain / 4)
    assert rope.at_length(1).amplitude == rope.at_length(4097).amplitude == 1.190238


@pytest.mark.parametrize(
    ("architecture", "multiplier", "amplitude", "softmax"),
    [
        ("deepseek2", 0.1, 1, 1.873854),
        ("deepseek2", 0.0707, 1, 1.589626),
        ("deepseek2", None, 1.368888, 1),
        ("mistral4", 0.1, 1, 1.873854),
        ("mistral3", 1.0, 1, 1),
    ],
)
def test_log_multiplier(file, architecture, multiplier, amplitude, softmax):
    rope = rw.load(file(architecture, {**DEEPSEEK, "rope.scaling.yarn_log_multiplier": multiplier}))
    assert (rope.amplitude, rope.softmax_scale_factor) == pytest.approx((amplitude, softmax))
    assert rope.head_dim == (576 if architecture == "mistral3" else 64)


def test_query_scaling(file):
    assert rw.load(file("mistral3", {**YARN, "attention.temperature_scale": 0.1})).query_scaling == (0.1, 32768)


def test_keys_that_llama_cpp_ignores_are_read_and_pointed_out(file):
    keys = {**YARN, "rope.scaling.yarn_truncate": False, "rope.scaling.yarn_beta_fast": 16.0}
    reading = read(file("gpt-oss", keys))
    assert reading.shared().scaling == rw.YaRN(4, 32768, beta_fast=16, truncate=False)
    assert ["beta_fast" in reading.notes[0], "truncate" in reading.notes[1]] == [True, True]
    assert len(read(file("mistral3", keys)).notes) == 1


@pytest.mark.parametrize(
    ("architecture", "stored", "amplitude"),
    [("qwen3", 1.1386294, 1.138629), ("qwen3", 0.8782489, 1), ("grok", 1.0, 1.138629)],
)
def test_yarn_attn_factor(file, architecture, stored, amplitude):
    rope = rw.load(file(architecture, {**YARN, "rope.scaling.yarn_attn_factor": stored}))
    assert rope.amplitude == pytest.approx(amplitude)


@pytest.mark.parametrize(
    ("architecture", "keys", "pattern"),
    [
        ("smollm3", {}, "rrr-rrr-"),
        ("smollm3", {"attention.rope_pattern": [True, False] * 4}, "r-r-r-r-"),
        ("llama4", {}, "rrr-rrr-"),
        ("llama4", {"attention.sliding_window": 0}, "rrrrrrrr"),
        ("cohere2", WINDOW, "rrr-rrr-"),
        ("exaone4", {}, "rrrrrrrr"),
        ("exaone4", {**WINDOW, "attention.sliding_window_pattern": [True, False] * 4}, "r-r-r-r-"),
        ("smallthinker", WINDOW, "-rrr-rrr"),
        ("qwen3next", {}, "---r---r"),
        ("qwen3next", {"full_attention_interval": 2}, "-r-r-r-r"),
        ("granitehybrid", {"rope.scaling.finetuned": False}, "--------"),
        ("glm4moe", {"nextn_predict_layers": 1}, "rrrrrrr"),
    ],
)
def test_layers_that_rotate(file, architecture, keys, pattern):
    ropes = rw.load_layers(file(architecture, {"block_count": 8, **keys}))
    assert "".join("r" if rope else "-" for rope in ropes) == pattern


def test_gemma3_scales_only_its_full_layers(file):
    path = file("gemma3", {**WINDOW, "block_count": 7, "rope.freq_base": 1e6, "rope.scaling.factor": 8.0})
    assert rw.load_layers(path) == [*[rw.Rope(128)] * 5, rw.Rope(128, 1e6, rw.Linear(8)), rw.Rope(128)]
    with pytest.raises(rw.RopeError, match="load_layers"):
        rw.load(path)


def test_olmo3_keeps_its_base_in_sliding_layers(file):
    ropes = rw.load_layers(file("olmo2", {**WINDOW, **YARN, "rope.freq_base": 5e5}))
    assert ropes == [*[rw.Rope(128, 5e5)] * 3, rw.Rope(128, 5e5, rw.YaRN(4, 32768))]


def test_gemma4_has_two_head_sizes_and_pairs_that_stand_still(file):
    keys = {
        "attention.sliding_window_pattern": [True, False] * 2, "rope.freq_base": 1e6, "rope.freq_base_swa": 2e4,
        "attention.key_length": 512, "attention.key_length_swa": 256, "rope.dimension_count": 512,
        "rope.dimension_count_swa": 256,
    }  # fmt: skip
    ropes = rw.load_layers(file("gemma4", keys, {"rope_freqs": [1] * 64 + [1e30] * 192}))
    assert ropes == [rw.Rope(256, 2e4), rw.Rope(512, 1e6, rw.Proportional(0.25))] * 2


def test_step35_halves_its_full_layers(file):
    path = file("step35", {"attention.sliding_window_pattern": [False, True] * 2}, {"rope_freqs": [2] * 32 + [1] * 32})
    assert rw.load_layers(path)[:2] == [rw.Rope(128, scaling=rw.PerPair([2] * 32), rotary_dim=64), rw.Rope(128)]


def test_origins_and_lengths(file):
    (group,) = read(file("phi2", {**YARN, "rope.freq_base": None}), reverse=True).groups
    assert (group.trained_length, group.extended_length) == (32768, 131072)
    assert group.origins["factor"] == (4, "phi2.rope.scaling.factor")
    assert group.origins["base"] == (10000, "llama.cpp's default")
    assert group.origins["reverse"] == (True, "override")


def test_overrides(file):
    assert rw.load(file("novel", YARN), pairing="half", head_dim=64) == rw.Rope(64, scaling=rw.YaRN(4, 32768))
    assert rw.load(file("phi3", {"rope.scaling.type": "longrope"}), scaling=None) == rw.Rope(128)
    assert rw.load(file("deepseek2", DEEPSEEK), head_dim=192, rotary_start=128).rotary_dim == 64
    assert rw.load(file(), pairing=None, base=None) == rw.load(file())
    with pytest.raises(TypeError, match="paring"):
        rw.load(file(), paring="half")


@pytest.mark.parametrize(
    ("architecture", "keys", "tensors", "message"),
    [
        ("novel", {}, {}, "pairing="),
        ("mamba", {}, {}, "does not use RoPE"),
        ("baichuan", {"block_count": 40}, {}, "does not use RoPE"),
        ("clip", {}, {}, "projector"),
        ("llama", {"rope.freq_bass": 1.0}, {}, "freq_bass.*rope.freq_base"),
        ("llama", {"rope.freq_base": "big"}, {}, "freq_base must be a number"),
        ("llama", {"rope.freq_base": float("nan")}, {}, "freq_base must be finite"),
        ("llama", {"rope.scaling.type": "cubic"}, {}, "cubic"),
        ("llama", {"block_count": None}, {}, "no llama.block_count"),
        ("llama", {"block_count": 10**9}, {}, "limit"),
        ("llama", {"attention.key_length": 10**9}, {}, "limit"),
        ("llama", {"attention.head_count": None}, {}, "head_dim="),
        ("llama", {"attention.head_count": [4, 4]}, {}, "2 entries for 4 layers"),
        ("llama", {"rope.freq_base_swa": 100.0}, {}, "sliding_window_pattern"),
        ("llama", {}, {"rope_freqs": [1] * 3}, "3 entries for 64"),
        ("llama", {}, {"rope_freqs": [0] * 64}, "positive"),
        ("phi3", {"rope.scaling.type": "longrope"}, {}, "rope_factors_long"),
        ("phi3", PHI, {"rope_factors_long": [4] * 48}, "rope_factors_short"),
        ("qwen2", {**YARN, "rope.scaling.yarn_attn_factor": 1.0}, {}, "ambiguous"),
        ("qwen2", {**YARN, "rope.scaling.original_context_length": None}, {}, "before or after YaRN"),
        ("qwen3", {"rope.freq_base": None}, {}, "no qwen3.rope.freq_base.*pass base="),
        ("gemma3n", {"rope.freq_base": None, **WINDOW}, {}, "no gemma3n.rope.freq_base.*config.json$"),
        ("novel", {"rope.freq_base": None}, {}, "may not use RoPE.*base= and pairing="),
        ("novel", WINDOW, {}, "sliding layers rotate: read the config.json$"),
        ("novel", {"attention.max_alibi_bias": 8.0}, {}, "does not use RoPE"),
        ("llama", {"attention.max_alibi_bias": 8.0}, {}, "ALiBi"),
        ("llama", {"attention.rope_theta": 5e5}, {}, "attention.rope_theta.*may bear on positions"),
        ("gemma4", {"attention.sliding_window_pattern": [True, False] * 2}, {}, "lacks the tensor rope_freqs"),
        ("phi3", PHI, {}, "lacks the tensor rope_factors_long"),
        ("llama4", {"no_rope_interval": 2}, {}, "no_rope_interval"),
        ("gemma3", {"rope.local.freq_base": 1e4, "rope.freq_base_swa": 2e4}, {}, "local.freq_base.*disagrees"),
        ("laguna", {"rope.swa.scaling.factor": 2.0}, {}, "swa.scaling.factor"),
        ("qwen2vl", {}, {}, "dimension_sections"),
        ("qwen2vl", {"rope.section_order": "zyxt"}, {}, "axes="),
    ],
)
def test_refusals(file, architecture, keys, tensors, message):
    with pytest.raises(rw.RopeError, match=message):
        rw.load(file(architecture, keys, tensors))


def test_the_table_has_every_architecture_of_the_gguf_package():
    # llama.cpp names gptj, but cannot run it.
    assert set(gguf.MODEL_ARCH_NAMES.values()) - {*ARCHITECTURES, *REFUSED} <= {"gptj"}
    assert not ARCHITECTURES.keys() & REFUSED.keys()


@pytest.mark.parametrize(
    ("architecture", "plain", "ignored", "note"),
    [
        ("cogvlm", {}, {"rope.freq_base": 5e5}, "base 10000 and no scaling"),
        ("cogvlm", {}, YARN, "base 10000 and no scaling"),
        ("glm-dsa", DEEPSEEK, {"rope.scaling.yarn_log_multiplier": 0.1}, "yarn_log_multiplier"),
    ],
)
def test_a_key_that_one_architecture_ignores_has_a_note(file, architecture, plain, ignored, note):
    assert note not in str(read(file(architecture, plain)).notes)
    assert note in str(read(file(architecture, plain | ignored)).notes)
