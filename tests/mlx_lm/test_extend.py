"""`extend` on mlx-lm models, against transformers on the same weights with the dense reference as its attention."""

import copy
import functools
import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
import transformers
from attention import dense
from hf import tiny
from numpy.testing import assert_allclose, assert_array_equal
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import ropewalk as rw
from ropewalk.extension import extend, restore

mx = pytest.importorskip("mlx.core")
mlx_lm = pytest.importorskip("mlx_lm")

from mlx import nn  # noqa: E402
from mlx.utils import tree_flatten  # noqa: E402
from mlx_lm.models import cache as caches  # noqa: E402
from mlx_lm.models import llama  # noqa: E402
from mlx_lm.models.base import scaled_dot_product_attention  # noqa: E402
from mlx_lm.utils import load_model  # noqa: E402

NEAR_FAR = rw.NearFar(tiny.TRAINED, window=4, block=8, reach=20, sinks=2, sharpening=0.5)
TOKENS = tiny.tokens(60)
X = mx.array(TOKENS.numpy())
LLAMA3 = tiny.rope("llama3", factor=2.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=16)


def older_keys(config):
    """mlx-lm reads the keys that checkpoints had before `rope_parameters`."""
    rope = config.rope_parameters
    if "rope_type" not in rope:
        return {"rope_theta": rope["full_attention"]["rope_theta"], "sliding_window_pattern": 2}
    base, share = rope["rope_theta"], rope.get("partial_rotary_factor", 1.0)
    keys = {"rope_theta": base, "rotary_emb_base": base, "partial_rotary_factor": share, "rotary_pct": share}
    return keys | {"rope_scaling": None if rope["rope_type"] == "default" else rope}


@pytest.fixture
def build(tmp_path):
    """A transformers model, and mlx-lm's from its saved weights."""

    def both(family="llama", **changes):
        model = tiny.build(family, "eager", **changes)
        weights = model.state_dict()
        if family == "gpt_oss":  # mlx-lm expects its experts as they are published
            for name in [name for name in weights if name.endswith("_proj")]:
                weights[f"{name}.weight"] = weights.pop(name).mT.contiguous()
        model.save_pretrained(tmp_path, state_dict=weights)
        return model, load_model(tmp_path, model_config=older_keys(model.config))[0]

    return both


@pytest.fixture
def model(build):
    return build()[1]


def oracle(model, method):
    """Logits of stock transformers, with the dense reference in each layer that rotates and sees far."""
    ropes = rw.load_layers(model.config)

    def attention(module, q, k, v, mask, scaling, sliding_window=None, s_aux=None, **_):
        rope, distance = ropes[module.layer_idx], torch.arange(q.shape[2])[:, None] - torch.arange(q.shape[2])
        visible = (distance >= 0) & (distance < (sliding_window or 10**9))
        own = method if rope and not sliding_window else None
        out = dense.attention(rope or rw.Rope(q.shape[3]), q[0], k[0], v[0], own, scaling, sinks=s_aux, visible=visible)
        return out.transpose(0, 1)[None].to(q.dtype), None

    transformers.AttentionInterface.register("dense_reference", attention)
    model.config._attn_implementation = "dense_reference"
    return logits(model)


def logits(model):
    with torch.no_grad():
        return model(TOKENS).logits.numpy()


def in_chunks(model, ends, cache=None):
    cache = cache or caches.make_prompt_cache(model)
    return mx.concatenate([model(X[:, a:b], cache=cache) for a, b in zip((0, *ends), ends, strict=False)], axis=1)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *[(name, {}) for name in ("llama", "qwen2", "qwen3", "phi", "phi3", "glm4", "olmo2", "smollm3")],
        ("gpt_neox", {"intermediate_size": 256, "hidden_act": "gelu_pytorch_tanh"}),
        ("llama", LLAMA3),
        ("llama", tiny.yarn()),
        ("gemma3_text", {}),
        ("gpt_oss", tiny.yarn(truncate=True)),
    ],
)
def test_near_far_equals_transformers(build, family, changes):
    theirs, model = build(family, **changes)
    stock = model(X[:, : tiny.TRAINED])
    want = oracle(theirs, NEAR_FAR)
    assert np.abs(model(X) - want).max() > 0.01
    assert extend(model, 128, NEAR_FAR) is model
    assert_array_equal(model(X[:, : tiny.TRAINED]), stock)
    assert_allclose(model(X), want, atol=5e-5)
    assert_allclose(in_chunks(model, (20, 45, 46, 47, 60)), want, atol=5e-5)


@pytest.mark.parametrize(
    ("scaling", "method"),
    [
        (None, rw.NearFar(32)),
        ("nearfar", rw.NearFar(32)),
        (rw.DynamicYaRN(32), rw.DynamicYaRN(32)),
        ("stepwise", rw.DynamicYaRN(32)),
        ("dynamic", rw.DynamicNTK(4, 32)),
    ],
)
def test_methods_that_leave_short_inputs(build, scaling, method):
    theirs, model = build()
    stock = model(X[:, :32])
    extend(model, 128, scaling)
    assert_array_equal(model(X[:, :32]), stock)
    assert_allclose(in_chunks(model, (31, 32, 33, 60)), oracle(theirs, method), atol=5e-5)


@pytest.mark.parametrize(
    ("own", "scaling", "config"),
    [
        ({}, "yarn", tiny.rope("yarn", factor=4.0, original_max_position_embeddings=32)),
        ({}, rw.Linear(3), tiny.rope("linear", factor=3.0)),
        (tiny.yarn(), "yarn", tiny.rope("yarn", factor=8.0, original_max_position_embeddings=16)),
    ],
)
def test_static_schemes_equal_a_config(build, own, scaling, config):
    want = logits(tiny.build(**config, max_position_embeddings=128))
    assert_allclose(in_chunks(extend(build(**own)[1], 128, scaling), (9, 10, 60)), want, atol=5e-5)


def test_frequencies_are_those_that_mlx_lm_uses(build):
    """It takes LongRoPE's long factors at every length."""
    factors = {"short_factor": [1.0] * 8, "long_factor": np.linspace(1, 2, 8).tolist()}
    settings = tiny.rope("longrope", **factors, original_max_position_embeddings=16, factor=2.0)
    theirs, model = build(**settings)
    ropes = [rope.at_length(60) for rope in rw.load_layers(theirs.config)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rw, "load_layers", lambda config: ropes)
        want = oracle(theirs, NEAR_FAR)
    assert_allclose(extend(model, 128, NEAR_FAR)(X), want, atol=5e-5)


@functools.cache
def tokenizer():
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(tiny.VOCAB + 1)}, "w0"))
    words.pre_tokenizer, words.decoder = pre_tokenizers.WhitespaceSplit(), decoders.WordPiece()
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token=f"w{tiny.VOCAB}")
    return mlx_lm.tokenizer_utils.TokenizerWrapper(fast)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_generate_and_batch_generate_continue_each_row_as_if_alone(build, family):
    model = extend(build(family, tie_word_embeddings=False)[1], 64, NEAR_FAR)
    prompts = [tiny.tokens(count, seed=count)[0].tolist() for count in (58, 5, 29, 41)]
    want = []
    for prompt in prompts:
        text = mlx_lm.generate(model, tokenizer(), prompt, max_tokens=6, prefill_step_size=16)
        want.append(text.split())
        whole = prompt + [int(word[1:]) for word in text.split()]
        assert model(mx.array([whole]))[0, len(prompt) - 1 : -1].argmax(-1).tolist() == whole[-6:]
    found = mlx_lm.batch_generate(model, tokenizer(), prompts, max_tokens=6, prefill_step_size=16, prefill_batch_size=3)
    assert [text.split() for text in found.texts] == want


@pytest.mark.parametrize("scaling", [NEAR_FAR, "stepwise", "yarn"])
def test_padding_and_other_rows_change_nothing(model, scaling):
    extend(model, 60, scaling)
    padding = [10, 25, 64]
    rows = mx.concatenate([mx.pad(X[:, : 70 - count], ((0, 0), (count, 0))) for count in padding])
    cache = [caches.BatchKVCache(padding) for _ in model.layers]
    found = mx.concatenate([model(rows[:, a:b], cache=cache) for a, b in ((0, 50), (50, 69), (69, 70))], axis=1)
    for row, count in enumerate(padding):
        assert_allclose(found[row, count:], model(X)[0, : 70 - count], atol=5e-5)


def test_right_padding_does_not_count_towards_the_length(model):
    extend(model, 60, NEAR_FAR)
    long, empty = caches.make_prompt_cache(model), caches.make_prompt_cache(model)
    model(X[:, :55], cache=long)
    cache = [caches.KVCache.merge(pair) for pair in zip(long, empty, strict=True)]
    for layer in cache:
        layer.prepare(lengths=[5, 40], right_padding=[35, 0])
    found = model(mx.concatenate([mx.pad(X[:, 55:], ((0, 0), (0, 35))), X[:, :40]]), cache=cache)
    assert_allclose(found[0, :5], model(X)[0, 55:], atol=5e-5)
    assert_allclose(found[1], model(X)[0, :40], atol=5e-5)


def test_the_cache_is_the_stock_one_and_is_never_rewritten(model):
    cache, want = caches.make_prompt_cache(model), extend(copy.deepcopy(model), 128, NEAR_FAR)(X)
    model(X[:, :30], cache=cache)
    before = [np.array(layer.keys[:, :, :30]) for layer in cache]
    extend(model, 128, NEAR_FAR)
    for _ in range(2):
        assert_allclose(model(X[:, 30:], cache=cache), want[:, 30:], atol=5e-5)
        caches.trim_prompt_cache(cache, 30)
    for layer, keys in zip(cache, before, strict=True):
        assert type(layer) is caches.KVCache
        assert_array_equal(layer.keys[:, :, :30], keys)


def test_quantised_weights_and_cache_in_bfloat16(build):
    model = build(head_dim=32)[1]
    stock, want = model(X), extend(copy.deepcopy(model), 128, NEAR_FAR)(X)
    model.set_dtype(mx.bfloat16)
    nn.quantize(model, group_size=32, bits=8)
    rounding = abs(model(X) - stock).max()
    found = in_chunks(extend(model, 128, NEAR_FAR), (40, 41, 60), [caches.QuantizedKVCache(32, 8) for _ in range(2)])
    assert found.dtype == mx.bfloat16
    assert abs(found - want).max() < 2 * rounding < abs(stock - want).max() / 4


def test_gradients_equal_those_of_transformers(build):
    theirs, model = build()
    oracle(theirs, NEAR_FAR)
    theirs(TOKENS).logits.square().mean().backward()
    extend(model, 128, NEAR_FAR)
    found = dict(tree_flatten(nn.value_and_grad(model, lambda: model(X).square().mean())()[1]))
    for name, parameter in theirs.named_parameters():
        assert_allclose(found[name], parameter.grad, atol=1e-5)


def test_one_instance_changes_and_is_restored(model):
    other, stock, names = copy.deepcopy(model), model(X), dict(vars(llama))
    parameters = [name for name, _ in tree_flatten(model.parameters())]
    extend(extend(model, 64, "yarn"), 128, NEAR_FAR)
    assert_array_equal(other(X), stock)
    assert vars(llama) == names
    assert [name for name, _ in tree_flatten(model.parameters())] == parameters
    assert mlx_lm.utils.does_model_support_input_embeddings(model)
    clone = copy.deepcopy(model)
    assert restore(model) is model
    assert [type(module) for module in model.modules()] == [type(module) for module in other.modules()]
    assert_array_equal(model(X), stock)
    assert_array_equal(clone(X), extend(other, 128, NEAR_FAR)(X))


def test_a_model_is_freed_at_once(build):
    model = build()[1]
    gc.disable()
    try:
        layer = weakref.ref(extend(model, 128).layers[0].self_attn.q_proj.weight)
        mx.eval(model(X))
        del model
        assert layer() is None
    finally:
        gc.enable()


def test_a_call_that_is_refused_leaves_the_cache_usable(model):
    extend(model, 50, NEAR_FAR)
    cache = caches.make_prompt_cache(model)
    model(X[:, :40], cache=cache)
    with pytest.raises(rw.RopeError, match="51 tokens, past length=50"):
        model(X[:, 40:51], cache=cache)
    assert_allclose(model(X[:, 40:50], cache=cache), model(X[:, :50])[:, 40:], atol=5e-5)
    for call in (lambda: model(X), lambda: model.model(X), lambda: model(None, input_embeddings=mx.ones((1, 60, 64)))):
        with pytest.raises(rw.RopeError, match="past length=50"):
            call()
    cache = [caches.KVCache(), caches.RotatingKVCache(16)]
    with pytest.raises(rw.RopeError, match="RotatingKVCache"):
        model(X[:, :9], cache=cache)
    assert cache[0].empty()


@pytest.mark.parametrize(("first", "count"), [("yarn", 20), ("stepwise", 40)])
def test_a_cache_that_another_method_filled_is_refused(model, first, count):
    cache = caches.make_prompt_cache(model)
    extend(model, 128, first)(X[:, :count], cache=cache)
    extend(model, 128, NEAR_FAR)
    with pytest.raises(rw.RopeError, match="start from an empty cache"):
        model(X[:, count:], cache=cache)
    kept = 0 if first == "yarn" else tiny.TRAINED  # the tokens that both methods leave alone
    caches.trim_prompt_cache(cache, count - kept)
    assert_allclose(model(X[:, kept:], cache=cache), model(X)[:, kept:], atol=5e-5)


def test_a_mask_is_obeyed_or_refused(model):
    attention, x = extend(model, 128).layers[0].self_attn, mx.random.normal((1, 40, 64))
    assert_array_equal(attention(x, mx.tri(40, 40, 0, dtype=mx.bool_)), attention(x, "causal"))
    for mask in (None, mx.zeros((40, 40)), mx.ones((40, 40), mx.bool_)):
        with pytest.raises(rw.RopeError, match="mask of your own"):
            attention(x, mask)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((0,), rw.RopeError, "length must be at least 1"),
        ((2**31 + 1,), rw.RopeError, "past the limit"),
        ((64.0,), TypeError, "must be an integer"),
        ((64, "longer"), rw.RopeError, "unknown method"),
        ((64, 4), TypeError, "scaling must be"),
        ((64, rw.NearFar(48)), rw.RopeError, "more than the 32 tokens"),
    ],
)
def test_a_failed_extend_leaves_the_model_as_it_was(model, arguments, error, message):
    before = extend(model, 128, NEAR_FAR)(X)
    with pytest.raises(error, match=message):
        extend(model, *arguments)
    assert_array_equal(model(X), before)


@pytest.mark.parametrize(
    ("family", "changes", "scaling", "message"),
    [
        ("gemma2", {}, NEAR_FAR, "attention with code of its own"),
        ("deepseek_v3", {}, NEAR_FAR, "other keys than those in its own cache"),
        ("gemma3_text", {"sliding_window": 40}, NEAR_FAR, "sliding window of 40"),
        ("llama", tiny.rope("dynamic", factor=2.0), None, "dynamic NTK"),
        ("starcoder2", {}, None, "has not kept its max_position_embeddings"),
    ],
)
def test_families_that_are_not_confirmed_are_refused(build, family, changes, scaling, message):
    model = build(family, **changes)[1]
    classes = [type(module) for module in model.modules()]
    with pytest.raises(rw.RopeError, match=f"{family}.*{message}"):
        extend(model, 128, scaling)
    assert [type(module) for module in model.modules()] == classes


def test_a_rotation_that_attention_does_not_get_is_refused(model):
    class Weighted(llama.Attention):
        def __call__(self, x, mask=None, cache=None):
            q = self.rope(x[:, None, :, :16], offset=cache.offset) * mx.arange(16)
            k, v = cache.update_and_fetch(q, q)
            return mx.tile(scaled_dot_product_attention(q, k, v, cache, 1.0, mask)[:, 0], 4)

    model.layers[1].self_attn.__class__ = Weighted
    with pytest.raises(rw.RopeError, match=r"layers\.1\.self_attn do not follow one rotation"):
        extend(model, 128)
    with pytest.raises(rw.RopeError, match="not a whole mlx-lm model"):
        extend(model.model, 128)


def test_torch_is_not_needed():
    script = """
import sys
sys.modules["torch"] = None
from mlx_lm.models.llama import Model, ModelArgs
from ropewalk.extension import extend, restore
restore(extend(Model(ModelArgs("llama", 16, 1, 16, 2, 1e-5, 9, max_position_embeddings=32)), 64))
assert "ropewalk.hf" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
