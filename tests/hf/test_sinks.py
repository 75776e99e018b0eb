"""`SinkCache`, against the stock model run on just the tokens that it keeps."""

import copy

import pytest
import torch
from hf.common import chunked, close, left_padded, logits, snapshot
from hf.tiny import CACHE, build, rope, tokens

import ropewalk as rw

SINKS, WINDOW = 3, 9
SCORED = {"output_logits": True, "return_dict_in_generate": True}


def on_kept_tokens(stock, ids, start, stop):
    """With one layer, evicting keys is the same as never having seen their tokens."""
    kept = torch.cat([ids[:, : min(SINKS, start)], ids[:, max(start - WINDOW, min(SINKS, start)) : stop]], dim=1)
    return logits(stock, kept)[:, start - stop :]


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "cohere", "deepseek_v3", "mistral", "qwen2_vl"])
@pytest.mark.parametrize("size", [1, 7])
def test_attention_sees_the_sinks_and_the_window(family, size):
    model, stock, ids = build(family, num_hidden_layers=1), build(family, num_hidden_layers=1), tokens(42, rows=2)
    got, cache = chunked(model, ids, size, rw.SinkCache(model, SINKS, WINDOW))
    for start in range(0, 42, 7):
        close(got[:, start + 5 : start + 6], on_kept_tokens(stock, ids, start + 5, start + 6))
    assert cache.layers[0].keys.shape[-2] == SINKS + WINDOW


@pytest.mark.parametrize("family", ["llama", "gemma3", "lfm2", "smollm3", "phi3"])
def test_generate_goes_past_the_trained_length_with_each_rows_own_sinks(family):
    model = build(family)
    rows = [tokens(length, seed=length)[0] for length in (11, 2)]
    ids, mask = left_padded(rows)
    cache = rw.SinkCache(model, SINKS, WINDOW)
    batch = model.generate(ids, attention_mask=mask, max_new_tokens=30, **{CACHE: cache}, **SCORED)
    assert cache.get_seq_length() == 40 and cache.layers[1].keys.shape[-2] == SINKS + WINDOW
    alone, _ = chunked(model, batch.sequences[1:, 9:], [2] + [1] * 30, rw.SinkCache(model, SINKS, WINDOW))
    close(torch.stack(batch.logits, dim=1)[1], alone[0, 1:-1])


def test_beams_carry_their_sinks_along():
    model, ids = build(), tokens(1)
    options = {"max_new_tokens": 20, "num_beams": 3, "output_scores": True, "return_dict_in_generate": True}
    run = model.generate(ids, **{CACHE: rw.SinkCache(model, SINKS, WINDOW)}, **options)
    replay, _ = chunked(model, run.sequences[:, :-1], 1, rw.SinkCache(model, SINKS, WINDOW))
    close(replay.log_softmax(-1).gather(-1, run.sequences[:, 1:, None]).mean(), run.sequences_scores[0])


def test_positions_far_out_are_as_good_as_the_first():
    model, ids = build(num_hidden_layers=1), tokens(30)
    cache = rw.SinkCache(model, SINKS, WINDOW)
    chunked(model, ids[:, :15], 15, cache)
    cache.layers[0].cumulative_length += 10**9  # as after a billion more tokens; the next chunk refills the window
    got, _ = chunked(model, ids[:, 15:], [14, 1], cache)
    close(got[:, -1:], on_kept_tokens(build(num_hidden_layers=1), ids, 29, 30))


def test_a_model_without_the_hooks_is_refused():
    model = build()
    cache = rw.SinkCache(model, SINKS, WINDOW)
    for unhooked in (build(), rw.restore(model)):
        with pytest.raises(rw.RopeError, match="make a new one"):
            chunked(unhooked, tokens(4), [4], cache)
    assert cache.get_seq_length() == 0


def test_other_calls_are_unaffected_and_restore_removes_the_hooks():
    model, ids = build(**rope("dynamic", factor=2.0)), tokens(20)
    stock, before = logits(model, ids), snapshot(model)
    cache = rw.SinkCache(model, SINKS, WINDOW)
    first, _ = chunked(model, tokens(50), 10, cache)
    assert torch.equal(logits(model, ids), stock)
    cache.reset()
    assert torch.equal(chunked(model, tokens(50), 10, copy.deepcopy(cache))[0], first)
    assert snapshot(rw.restore(model)) == before


def test_an_extended_model_lends_its_reach():
    model, ids = rw.patch(rw.extend(build(num_hidden_layers=1), 64, "yarn")), tokens(80)
    cache = rw.SinkCache(model, 4, 40)
    got, _ = chunked(model, ids, [60, 19, 1], cache)
    close(got[:, -1], logits(model, torch.cat([ids[:, :4], ids[:, -41:]], dim=1))[:, -1])
    with pytest.raises(rw.RopeError, match="make a new one"):
        chunked(rw.restore(model), ids, 80, cache)


@pytest.mark.parametrize("family", ["llama", "gemma4_text", "smollm3", "gpt_oss"])
def test_neither_the_cuts_nor_the_padding_change_what_a_token_sees(family):
    model, ids = build(family), tokens(100)
    whole, _ = chunked(model, ids, 100, rw.SinkCache(model, SINKS, WINDOW))
    padded, mask = left_padded([ids[0], tokens(117)[0]])
    for sizes in (117, 13, [5, 14, *[1] * 20, 78]):
        close(chunked(model, padded, sizes, rw.SinkCache(model, SINKS, WINDOW), mask)[0][:1, 17:], whole)


def test_the_sinks_stay_as_they_were_cached():
    model = build().bfloat16()
    _, cache = chunked(model, tokens(5), 5, rw.SinkCache(model, SINKS, WINDOW))
    sinks = cache.layers[1].keys[:, :, :SINKS].clone()
    chunked(model, tokens(60), 3, cache)
    assert torch.equal(cache.layers[1].keys[:, :, :SINKS], sinks)


def test_a_window_past_the_trained_length_in_a_model_with_the_default_extension():
    model, ids = rw.extend(build(num_hidden_layers=1), 64), tokens(80)
    got, _ = chunked(model, ids, 80, rw.SinkCache(model, 4, 40))
    kept = torch.cat([ids[:, :4], ids[:, -41:]], dim=1)
    close(got[:, -1], logits(rw.extend(model, 64, "stepwise"), kept)[:, -1])


def test_bad_input():
    model = build()
    before = snapshot(model)
    for arguments, message in [((4, 1020), "smaller window"), ((-1, 8), "sinks must be"), ((4, 0), "window must be")]:
        with pytest.raises(rw.RopeError, match=message):
            rw.SinkCache(model, *arguments)
    assert snapshot(model) == before
    with pytest.raises(rw.RopeError, match="absolute position"):
        rw.SinkCache(build("ministral3"), SINKS, WINDOW)
    cache = rw.SinkCache(model, SINKS, WINDOW)
    with pytest.raises(rw.RopeError, match="padding on the left"):
        logits(model, tokens(4), attention_mask=torch.tensor([[1, 1, 1, 0]]), **{CACHE: cache})
    with pytest.raises(rw.RopeError, match="consecutive positions"):
        logits(model, tokens(4), position_ids=torch.tensor([[0, 1, 0, 1]]), **{CACHE: cache})
    assert cache.get_seq_length() == 0


def test_a_cache_of_another_hooked_model_is_refused():
    first, second = build(), build(**rope(base=100.0))
    caches = [rw.SinkCache(model, SINKS, WINDOW) for model in (first, second)]
    with pytest.raises(rw.RopeError, match="made for another model"):
        chunked(second, tokens(4), 4, caches[0])


def test_a_failed_call_is_mended_by_a_reset():
    model, ids = build(), tokens(30)
    expected, cache = chunked(model, ids, 10, rw.SinkCache(model, SINKS, WINDOW))
    with model.lm_head.register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        chunked(model, ids, 30, cache)
    with pytest.raises(rw.RopeError, match="failed midway"):
        chunked(model, ids, 30, cache)
    cache.reset()
    close(chunked(model, ids, 10, cache)[0], expected)
