"""Static methods, models with a scaling of their own, and saving."""

import math

import numpy as np
import pytest
import torch
from hf.common import chunked, close, differs, left_padded, logits
from hf.tiny import CACHE, TRAINED, build, rope, tokens
from transformers import AutoModelForCausalLM, DynamicCache

import ropewalk as rw
from ropewalk.methods import Native

ORIGINAL = "original_max_position_embeddings"
LLAMA31 = {
    "head_dim": 128, "max_position_embeddings": 131072,
    **rope("llama3", 5e5, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **{ORIGINAL: 8192}),
}  # fmt: skip
STOCK = {
    "yarn": rope("yarn", factor=3.0, **{ORIGINAL: TRAINED}),
    "linear": rope("linear", factor=3.0),
    "ntk": rope(base=1e4 * 3 ** (16 / 14)),
    "llama3": rope("llama3", factor=3.0, low_freq_factor=1.0, high_freq_factor=4.0, **{ORIGINAL: TRAINED}),
    rw.YaRN(5, TRAINED, beta_fast=4): rope("yarn", factor=5.0, beta_fast=4, **{ORIGINAL: TRAINED}),
}


def running(model, *kind):
    """The frequencies and the amplitude of the rotary module that the model runs."""
    cos, sin = model.get_decoder().rotary_emb(torch.zeros(1, dtype=torch.float64), torch.tensor([[1]]), *kind)
    return torch.atan2(sin, cos)[0, 0].chunk(2)[0].numpy(), torch.hypot(cos, sin).mean().item()


def reloaded(model, folder):
    model.save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize("scaling", STOCK, ids=str)
def test_static_methods_are_stock_and_save_as_stock(scaling, tmp_path):
    model, ids = rw.extend(build(), 96, scaling), tokens(96)
    expected = logits(build(**STOCK[scaling], max_position_embeddings=96), ids)
    close(logits(model, ids), expected)
    close(logits(reloaded(model, tmp_path), ids), expected)
    with pytest.raises(rw.RopeError, match="past the length=96"):
        logits(model, tokens(97))


@pytest.mark.parametrize("patched", [False, True])
def test_fine_tuning_follows_the_stock_model(patched):
    ids, histories = tokens(64, rows=2), []
    ours = rw.extend(rw.patch(build()) if patched else build(), 96, "yarn")
    for model in (ours, build(**STOCK["yarn"], max_position_embeddings=96)):
        model.train().gradient_checkpointing_enable()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
        histories.append([])
        for _ in range(4):
            loss = model(ids, labels=ids).loss
            optimizer.zero_grad(), loss.backward(), optimizer.step()
            histories[-1].append(loss.item())
    assert histories[0] == pytest.approx(histories[1], rel=1e-5)
    assert histories[0][-1] < 0.9 * histories[0][0]


def test_partial_rotary_survives(tmp_path):
    model, ids = rw.extend(build("gpt_neox"), 96, "yarn"), tokens(60)
    stock = build("gpt_neox", **rope("yarn", factor=3.0, partial_rotary_factor=0.25, **{ORIGINAL: TRAINED}))
    close(logits(model, ids), logits(stock, ids))
    assert reloaded(model, tmp_path).config.rope_parameters["partial_rotary_factor"] == 0.25


def test_llama31_keeps_its_own_scaling(tmp_path):
    model = build(**LLAMA31)
    native, _ = running(rw.extend(model, 262144))
    assert native[63] == pytest.approx(3.068926e-7, rel=1e-6)
    blended, amplitude = running(rw.extend(model, 262144, "yarn"))
    assert (blended[0], blended[63], amplitude) == pytest.approx((1, 3.068926e-7 / 2, 1 + 0.1 * math.log(2)), rel=1e-6)
    assert reloaded(model, tmp_path).config.rope_parameters == LLAMA31["rope_parameters"]
    np.testing.assert_array_equal(running(rw.from_pretrained(tmp_path))[0], blended)


def test_patched_llama31_turns_its_slowest_pair_at_the_scaled_rate():
    model, ids = rw.patch(build(**LLAMA31)), tokens(1)
    with torch.no_grad():
        keys = [model(ids, position_ids=torch.tensor([[p]]))[CACHE].layers[0].keys[0, 0, 0] for p in (0, 10**6)]
    start, turned = (torch.complex(key[63], key[127]) for key in keys)
    assert (turned / start).angle().item() == pytest.approx(0.3068926, rel=1e-5)


def test_sliding_layers_with_their_own_settings_are_left_alone():
    model = rw.extend(build("olmo3"), 8 * TRAINED, "yarn")
    assert running(model, "full_attention")[1] == pytest.approx(1.207944)
    sliding, amplitude = running(model, "sliding_attention")
    assert amplitude == pytest.approx(1)
    np.testing.assert_allclose(sliding, running(build("olmo3"), "sliding_attention")[0], rtol=1e-5)


def test_latent_attention_gets_the_new_softmax_scale():
    model = rw.extend(build("deepseek_v3"), 20 * TRAINED, "yarn")
    assert model.config.rope_parameters["factor"] == 40
    assert model.model.layers[1].self_attn.scaling == pytest.approx(24**-0.5 * 1.873854)


def test_a_scheme_from_the_same_origin_replaces_the_models_own():
    native = Native((rw.Rope(64, scaling=rw.YaRN(4, 1024)),), declared_length=1024)
    assert native.trained_length == 4096
    for scaling in (rw.YaRN(8, 1024), "yarn"):
        assert native.steps(8192, scaling) == [(8192, (rw.Rope(64, scaling=rw.YaRN(8, 1024)),))]


def test_dynamic_ntk_keeps_no_state_between_requests():
    model = rw.extend(build(**rope("dynamic", factor=2.0)), 96)
    first = logits(model, tokens(16))
    close(first, logits(build(), tokens(16)))
    close(logits(model, tokens(90)), logits(rw.extend(build(), 96), tokens(90)))
    assert torch.equal(logits(model, tokens(16)), first)


def phi(short):
    factors = rope("longrope", short_factor=[short] * 8, long_factor=[4.0] * 8)
    return build("phi3", max_position_embeddings=4 * TRAINED, **factors)


def test_longrope_never_switches_in_mid_generation(tmp_path):
    model, always_long = rw.extend(phi(short=1.0), 64, "stepwise"), phi(short=4.0)
    rows = [tokens(length, seed=length)[0] for length in (TRAINED - 6, 5)]
    (ids, mask), cache = left_padded(rows), DynamicCache()
    options = {"max_new_tokens": 10, "output_logits": True, "return_dict_in_generate": True, CACHE: cache}
    run = model.generate(ids, attention_mask=mask, **options)
    assert cache.get_seq_length() == TRAINED + 3
    for index, row in enumerate(rows):
        whole = run.sequences[index : index + 1, ids.shape[1] - len(row) :]
        close(torch.stack(run.logits, dim=1)[index], logits(always_long, whole)[0, len(row) - 1 : -1])
    close(logits(reloaded(model, tmp_path), ids), logits(model, ids))


def test_longrope_within_its_original_length_keeps_the_short_factors():
    ids = tokens(20)
    close(logits(rw.extend(phi(short=1.0), TRAINED, "yarn"), ids), logits(phi(short=1.0), ids))
    differs(logits(rw.extend(phi(short=1.0), TRAINED + 1, "yarn"), ids), logits(phi(short=1.0), ids))


@pytest.mark.parametrize("length", [64, 256])
def test_by_default_longrope_switches_as_stock_does(length):
    model = rw.extend(phi(short=1.0), length)
    for count in (10, 60, TRAINED):
        close(logits(model, tokens(count)), logits(phi(short=1.0), tokens(count)))
    run = model.generate(tokens(30), max_new_tokens=6, output_logits=True, return_dict_in_generate=True)
    close(run.logits[-1], logits(phi(short=1.0), run.sequences)[:, -2])


def test_keys_with_the_short_factors_are_not_carried_past_the_maximum():
    model = rw.extend(phi(short=1.0), 160)
    with pytest.raises(rw.RopeError, match="begun with LongRoPE's short factors"):
        chunked(model, tokens(150), [20, 130])


@pytest.mark.parametrize("method", [None, "stepwise"])
def test_longrope_goes_on_past_its_maximum(method):
    model, ids = rw.extend(phi(short=1.0), 160, method), tokens(150)
    whole, stock = logits(model, ids), logits(phi(short=4.0), ids)
    close(whole[:, :128], stock[:, :128])
    differs(whole, stock)
    close(chunked(model, ids, 33)[0], whole)


def test_patch_follows_a_length_dependent_rope_as_stock_does():
    for make in (lambda: phi(short=1.0), lambda: build(**rope("dynamic", factor=2.0))):
        model, stock = rw.patch(make()), make()
        for length in (100, 50, 20, 50):
            close(logits(model, tokens(length)), logits(stock, tokens(length)))


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", rope("dynamic", factor=2.0)),
        ("phi3", rope("longrope", short_factor=[1.0] * 8, long_factor=[4.0] * 8) | {"max_position_embeddings": 128}),
    ],
)
def test_saving_at_a_short_length_keeps_the_models_own_long_range(tmp_path, family, keys):
    rw.extend(build(family, **keys), 32).save_pretrained(tmp_path)
    assert rw.load(tmp_path) == rw.load(build(family, **keys).config)


@pytest.mark.parametrize("filled_by", [(64, "yarn"), (128, "linear"), (128,), None])
def test_a_static_method_refuses_a_cache_from_another(filled_by):
    model = rw.extend(build(), *filled_by) if filled_by else build()
    _, cache = chunked(model, tokens(10), 10)
    with pytest.raises(rw.RopeError, match="start from an empty cache"):
        chunked(rw.extend(model, 128, "yarn"), tokens(1), 1, cache)
    assert cache.get_seq_length() == 10


def test_a_generation_past_a_static_length_is_refused_on_the_host(monkeypatch):
    model = rw.extend(build(), 40, "yarn")
    monkeypatch.setattr(
        "ropewalk.hf.decoder.check_positions", lambda positions, length: positions
    )  # as if left to a device
    with pytest.raises(rw.RopeError, match="needs 41 positions"):
        model.generate(tokens(38), max_new_tokens=9)
