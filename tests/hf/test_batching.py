"""Continuous batching gives the tokens that `generate` gives."""

import copy

import pytest
import torch
from hf.common import logits
from hf.tiny import CACHE, TRAINED, build, rope, tokens
from transformers import ContinuousBatchingConfig, GenerationConfig

import ropewalk as rw

NEW = 8
PROMPTS = [tokens(length, seed=length)[0].tolist() for length in (70, 5, TRAINED - 3, 41)]
PROMPTS.append(PROMPTS[0][:60] + PROMPTS[1])  # it shares blocks with the first


@pytest.fixture(autouse=True)
def quick_stop(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)  # a manager runs it as it stops, which takes longer than the test


def sizes():
    """A small step, so that prompts are cut and mixed with requests that are decoding."""
    return ContinuousBatchingConfig(block_size=16, num_blocks=64, max_batch_tokens=24)


def batched(model, prompts=PROMPTS, new=NEW, **options):
    settings = GenerationConfig(max_new_tokens=new, do_sample=False, eos_token_id=-1)
    results = model.generate_batch(prompts, settings, sizes(), progress_bar=False, **options)
    assert not any(result.error for result in results.values())
    return [result.generated_tokens for result in results.values()]


def one_by_one(model, prompts=PROMPTS, new=NEW):
    return [
        model.generate(torch.tensor([p]), max_new_tokens=new, do_sample=False)[0, len(p) :].tolist() for p in prompts
    ]


@pytest.mark.parametrize(
    ("family", "method", "settings"),
    [
        ("llama", None, {}),
        ("llama", "stepwise", {"attention": "eager"}),
        ("llama", "yarn", {}),
        ("phi", None, {}),
        ("gemma2", None, {"attention": "eager", "attn_logit_softcapping": 0.5, "tie_word_embeddings": False}),
        ("gpt_oss", None, {}),
        ("mistral", None, {"sliding_window": 48}),
        pytest.param("deepseek_v3", None, {}, marks=pytest.mark.skipif(CACHE != "cache", reason="no latent pages")),
    ],
)
def test_the_tokens_are_those_of_generate(family, method, settings):
    model = build(family, **settings)
    stock = one_by_one(model)
    expected = one_by_one(rw.extend(model, 96, method))
    assert batched(model) == expected != stock
    assert one_by_one(model) == expected
    assert one_by_one(rw.restore(model)) == stock


def test_a_patched_copy_and_a_model_with_sinks():
    model = copy.deepcopy(rw.patch(rw.extend(build(), 96)))
    assert batched(model) == one_by_one(rw.extend(build(), 96))
    for change in (rw.SinkCache, rw.patch):
        model = build(max_position_embeddings=2048)
        expected = one_by_one(model)
        change(model)
        assert batched(model) == expected


@pytest.mark.parametrize("method", [None, "yarn"])
def test_a_request_ends_at_the_length_and_spares_the_others(method):
    model = rw.extend(build(), 72, method)
    assert batched(model, PROMPTS[:2]) == one_by_one(model, PROMPTS[:1], 3) + one_by_one(model, PROMPTS[1:2])
    manager = model.init_continuous_batching()
    with pytest.raises(rw.RopeError, match="past the length=72"):
        manager.add_request(list(range(73)))


def test_a_persistent_manager_is_not_carried_into_another_extension():
    model = rw.extend(build(), 96)
    assert batched(model, persistent_manager=True) == batched(model, persistent_manager=True) == one_by_one(model)
    for change in (lambda: rw.extend(model, 96, "yarn"), lambda: rw.extend(model, 96), lambda: rw.restore(model)):
        assert batched(change(), persistent_manager=True) == one_by_one(model)


def test_a_model_is_not_changed_under_its_manager():
    model = rw.extend(build(), 96)
    with (
        model.continuous_batching_context_manager(continuous_batching_config=sizes()),
        pytest.raises(rw.RopeError, match="stop its manager"),
    ):
        rw.restore(model)
    assert batched(model) == one_by_one(rw.extend(build(), 96))
    manager = model.init_continuous_batching()
    rw.restore(model)
    with pytest.raises(rw.RopeError, match="make a new one"):
        manager.add_request(PROMPTS[0])


def test_what_cannot_be_batched_is_refused_by_name():
    factors = rope("longrope", short_factor=[1.0] * 8, long_factor=[4.0] * 8)
    for cause, model in [
        ("LongRoPE", build("phi3", max_position_embeddings=2 * TRAINED, **factors)),
        ("chunked attention", build("llama4_text", attention_chunk_size=48)),
    ]:
        before = logits(rw.extend(model, 96), tokens(70))
        with pytest.raises(rw.RopeError, match=cause):
            batched(model)
        assert torch.equal(logits(model, tokens(70)), before)
