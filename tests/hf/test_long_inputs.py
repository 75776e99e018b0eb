"""Near-far attention and stepwise YaRN: a token's logits depend on nothing but the tokens before it."""

import copy
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hf.common import chunked, close, densely, differs, left_padded, logits
from hf.tiny import CACHE, TRAINED, build, tokens
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface, Cache, DynamicCache, StaticCache
from transformers.cache_utils import QuantizedLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import ropewalk as rw

SCORED = {"output_logits": True, "return_dict_in_generate": True}


@pytest.fixture(scope="module", params=["nearfar", "stepwise"])
def method(request):
    return request.param


@pytest.fixture(scope="module")
def model(method):
    return rw.extend(build(), 96, method)


def test_short_prompts_are_unchanged_to_the_last_bit(model):
    ids = tokens(TRAINED, rows=2)
    assert torch.equal(logits(model, ids), logits(build(), ids))


def test_logits_depend_neither_on_later_tokens_nor_on_earlier_requests_nor_on_the_length(model, method):
    ids = tokens(90)
    first, long = logits(model, ids[:, :45]), logits(model, ids)
    assert torch.equal(logits(model, ids[:, :45]), first)
    close(long[:, :45], first)
    close(logits(rw.extend(build(), 45, method), ids[:, :45]), first)


def test_any_chunking_agrees(model):
    ids, draw = tokens(70, rows=2), random.Random(0)
    whole = logits(model, ids)
    close(logits(model, ids, use_cache=False), whole)
    close(chunked(model, ids, 1)[0], whole)
    for _ in range(5):
        edges = torch.tensor([0, *sorted(draw.sample(range(1, 70), 4)), 70])
        close(chunked(model, ids, edges.diff().tolist())[0], whole)


@pytest.mark.parametrize(
    ("family", "attention"),
    [("llama", "sdpa"), ("llama", "eager"), ("gemma3", "sdpa"), ("gemma3", "eager"), ("deepseek_v3", "sdpa")],
)
def test_rows_of_a_padded_batch_are_independent(family, attention, method):
    model = rw.extend(build(family, attention), 64, method)
    rows = [tokens(length, seed=length)[0] for length in (47, 9, 36)]
    ids, mask = left_padded(rows)
    alone = [logits(model, row[None])[0] for row in rows]
    batches = [logits(model, ids, attention_mask=mask), chunked(model, ids, [20, 22, 1, 4], mask=mask)[0]]
    batches.append(logits(rw.patch(model), ids, attention_mask=mask))
    for batch in batches:
        for padded, expected in zip(batch, alone, strict=True):
            close(padded[-len(expected) :], expected)


def test_padding_on_the_right_or_within_does_not_count(model):
    ids = tokens(60, rows=2)
    mask = torch.ones_like(ids)
    mask[0, 40:] = mask[1, 20:30] = 0
    positions = (mask.cumsum(-1) - 1).clamp(min=0)
    batch = logits(model, ids, attention_mask=mask, position_ids=positions)
    close(logits(model, ids, attention_mask=mask)[0, :40], batch[0, :40])
    for row, real in enumerate(mask.bool()):
        close(batch[row, real], logits(model, ids[row, real][None])[0])


def test_generate_with_a_padded_batch_and_sampling(model):
    rows = [tokens(length, seed=length)[0] for length in (40, 28, 5)]
    ids, mask = left_padded(rows)
    torch.manual_seed(0)
    run = model.generate(ids, attention_mask=mask, max_new_tokens=12, do_sample=True, **SCORED)
    for index, row in enumerate(rows):
        whole = run.sequences[index : index + 1, 40 - len(row) :]
        close(torch.stack(run.logits, dim=1)[index], logits(model, whole)[0, len(row) - 1 : -1])


def test_beams(model):
    ids, mask = left_padded([tokens(length, seed=length)[0] for length in (36, 28)])
    options = {"max_new_tokens": 8, "num_beams": 3, "output_scores": True, "return_dict_in_generate": True}
    batch = model.generate(ids, attention_mask=mask, **options)
    alone = model.generate(ids[1:, 8:], use_cache=False, **options)
    assert torch.equal(batch.sequences[1, 8:], alone.sequences[0])
    close(batch.sequences_scores[1], alone.sequences_scores[0])


def test_assisted_decoding_rolls_back_across_steps(model):
    ids = tokens(6).repeat(1, 5)
    plain = model.generate(ids, max_new_tokens=14)
    assert torch.equal(model.generate(ids, max_new_tokens=14, prompt_lookup_num_tokens=5), plain)


def test_a_cache_can_be_copied_pickled_and_cropped(model):
    ids = tokens(60)
    whole, cache = logits(model, ids), DynamicCache()
    chunked(model, ids[:, :45], 45, cache)
    for copied in (copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))):
        run = model.generate(ids[:, :50], max_new_tokens=1, **{CACHE: copied}, **SCORED)
        close(run.logits[0], whole[:, 49])
    cache.crop(-25)
    close(chunked(model, ids[:, 20:], [5, 35], cache)[0], whole[:, 20:])
    cache.crop(-60)
    close(chunked(model, ids, 60, cache)[0], whole)


def test_the_state_follows_the_rows_of_a_cache(model):
    rows = [tokens(length, seed=length)[0] for length in (50, 30)]
    ids, mask = left_padded(rows)
    _, cache = chunked(model, ids[:, :40], 40, mask=mask)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([3, 0, 2]))
    cache.reorder_cache(torch.tensor([1, 0, 2]))
    rest, _ = chunked(model, ids[[0, 1, 1], 40:], 10, cache, mask[[0, 1, 1]])
    for got, row in zip(rest, [0, 1, 1], strict=True):
        close(got, logits(model, rows[row][None])[0, -10:])


def test_threads_share_a_model(model):
    inputs = [tokens(length, seed=length) for length in (20, 70, 40, 90)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda ids: logits(model, ids), inputs))
    for ids, got in zip(inputs, together, strict=True):
        close(got, logits(model, ids))


def test_other_inputs_and_outputs_are_those_of_the_stock_model():
    stock, ids = build("mixtral", "eager"), tokens(40, rows=2)
    model = rw.extend(copy.deepcopy(stock), 64)
    asked = {"output_hidden_states": True, "output_attentions": True, "output_router_logits": True, "use_cache": False}
    with torch.no_grad():
        got, expected = model(ids, labels=ids, **asked), stock(ids, labels=ids, **asked)
        embedded = model(inputs_embeds=model.get_input_embeddings()(ids), logits_to_keep=3, return_dict=False)
    assert got.keys() == expected.keys()
    close(embedded[0], got.logits[:, -3:])
    close(got.hidden_states[1][:, :TRAINED], expected.hidden_states[1][:, :TRAINED])
    close(got.attentions[1][:, :, :TRAINED], expected.attentions[1][:, :, :TRAINED])
    close(got.attentions[1].sum(-1), torch.ones(2, 4, 40))
    close(*(output.router_logits[1].view(2, 40, -1)[:, :TRAINED] for output in (got, expected)))


def test_gradients_flow_to_far_tokens(model):
    embeds = model.get_input_embeddings()(tokens(40)).detach().double().requires_grad_()
    double, direction = copy.deepcopy(model).double(), torch.randn_like(embeds)

    def last(x):
        return double(inputs_embeds=x).logits[0, -1, 0]

    slope = (torch.autograd.grad(last(embeds), embeds)[0] * direction).sum()
    difference = (last(embeds + 1e-4 * direction) - last(embeds - 1e-4 * direction)) / 2e-4
    assert slope.item() == pytest.approx(difference.item(), rel=0.01)  # the model's norms work in float32


@pytest.mark.parametrize("cast_first", [True, False])
def test_bfloat16_is_as_near_as_stock_bfloat16(model, method, cast_first):
    ids = tokens(90)
    half = rw.extend(build().bfloat16(), 96, method) if cast_first else rw.extend(build(), 96, method).bfloat16()
    noise = (logits(build().bfloat16(), ids[:, :TRAINED]) - logits(build(), ids[:, :TRAINED])).abs().mean()
    got, cache = chunked(half, ids, 7)
    assert cache.layers[0].keys.dtype == torch.bfloat16
    assert (got - logits(model, ids))[:, TRAINED:].abs().mean() < 1.5 * noise


def test_autocast(model):
    ids = tokens(60)
    with torch.autocast("cpu", torch.bfloat16):
        got, stock = logits(model, ids), logits(build(), ids[:, :TRAINED])
    noise = (stock - logits(build(), ids[:, :TRAINED])).abs().mean()
    assert (got - logits(model, ids))[:, TRAINED:].abs().mean() < 1.5 * noise


def test_a_sequence_past_the_length_leaves_the_cache_as_it_was(model):
    ids = tokens(100)
    _, cache = chunked(model, ids[:, :50], 50)
    keys = cache.layers[1].keys.clone()
    with pytest.raises(rw.RopeError, match="needs 97 positions, past the length=96"):
        chunked(model, ids[:, 50:97], 47, cache)
    assert torch.equal(cache.layers[1].keys, keys)
    close(chunked(model, ids[:, 50:96], 46, cache)[0], logits(model, ids[:, :96])[:, 50:])


def test_a_hole_in_the_mask_gives_the_stock_logits_and_stays_a_distance_later(model):
    ids, mask = tokens(60), torch.ones(1, 60, dtype=torch.long)
    mask[0, 8:12] = 0
    short = {"attention_mask": mask[:, :20]}
    assert torch.equal(logits(model, ids[:, :20], **short), logits(build(), ids[:, :20], **short))
    whole = logits(model, ids, attention_mask=mask)
    close(whole[:, 12:20], logits(build(), ids[:, :20], **short)[:, 12:])
    close(chunked(model, ids, [10, 25, 1, 24], mask=mask)[0][:, 12:], whole[:, 12:])


def test_the_cache_is_the_stock_one_and_is_only_appended_to(method):
    model, ids = rw.extend(build("gpt_neox").bfloat16(), 96, method), tokens(60)
    _, cache = chunked(model, ids[:, :30], 30)
    prefix = [layer.keys.clone() for layer in cache.layers]
    for _ in range(3):
        chunked(model, ids[:, 30:], 30, cache)
        cache.crop(-30)
    assert type(cache) is DynamicCache
    assert all(map(torch.equal, prefix, (layer.keys for layer in cache.layers)))


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_static_cache(method, family):
    model = rw.extend(build(family), 96, method)
    ids, mask = left_padded([tokens(length, seed=length)[0] for length in (40, 28)])
    dynamic, static = (
        torch.stack(model.generate(ids, attention_mask=mask, max_new_tokens=8, **cache, **SCORED).logits)
        for cache in ({}, {"cache_implementation": "static"})
    )
    close(static, dynamic)
    close(chunked(model, ids[:1], [35, 1, 4], StaticCache(model.config, max_cache_len=64))[0], logits(model, ids[:1]))


def test_a_quantised_cache(model):
    class Halved(QuantizedLayer):
        def _quantize(self, tensor, axis):
            return tensor.half()

        def _dequantize(self, tensor):
            return tensor.float()

    ids, cache = tokens(60), Cache(layers=[Halved(residual_length=4) for _ in range(2)])
    assert (chunked(model, ids, [40, *[1] * 20], cache)[0] - logits(model, ids)).abs().max() < 5e-3


def test_a_cache_from_elsewhere_is_taken_only_while_it_is_the_same(model):
    ids = tokens(50)
    for other in (build(), rw.extend(build(), 96, "dynamic")):
        close(chunked(model, ids[:, 30:], 20, chunked(other, ids[:, :30], 30)[1])[0], logits(model, ids)[:, 30:])
        with pytest.raises(rw.RopeError, match="start from an empty cache"):
            chunked(model, ids, 10, chunked(other, tokens(40), 40)[1])


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("failure", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_a_call_that_fails_between_two_layers_leaves_the_cache_usable_or_dead(method, family, failure):
    model, ids = rw.extend(build(family), 96, method), tokens(60)
    _, cache = chunked(model, ids[:, :40], 40)

    def fail(module, args):
        raise failure

    with model.model.layers[0].mlp.register_forward_pre_hook(fail), pytest.raises(failure):
        chunked(model, ids[:, 40:], 20, cache)
    if family == "llama":
        close(chunked(model, ids[:, 40:], 20, cache)[0], logits(model, ids)[:, 40:])
    else:  # a sliding layer has dropped what it held
        with pytest.raises(rw.RopeError, match="an earlier call failed midway"):
            chunked(model, ids[:, 40:], 20, cache)


def test_a_prepared_mask_is_obeyed(model, method):
    ids = tokens(70)
    causal = torch.ones(1, 1, 70, 70, dtype=torch.bool).tril()
    close(logits(model, ids, attention_mask=causal), logits(model, ids))
    open_ = logits(model, ids, attention_mask=torch.zeros(1, 1, 70, 70))
    differs(open_[:, 0], logits(model, ids)[:, 0])
    if method == "nearfar":
        stock = build()
        stock.config.is_causal = False
        close(open_, logits(densely(stock, rw.NearFar(TRAINED)), ids))


def test_packed_sequences_stay_apart(model):
    ids, positions = tokens(95), torch.cat([torch.arange(50), torch.arange(45)])[None]
    bounds = {"cu_seq_lens_q": torch.tensor([0, 50, 95]), "cu_seq_lens_k": torch.tensor([0, 50, 95])}
    packed = logits(model, ids, position_ids=positions, use_cache=False, **bounds)
    close(packed, torch.cat([logits(model, part) for part in ids.split([50, 45], dim=1)], dim=1))


def holed():
    mask = torch.ones(1, 1, 40, 40, dtype=torch.bool).tril()
    mask[..., 38, 20] = False
    return mask


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attention_mask": holed()}, "one unbroken run"),
        ({"attention_mask": torch.full((1, 1, 40, 40), -0.5).tril(-1)}, "adds a bias"),
        ({"attention_mask": torch.ones(1, 39)}, "attention_mask has shape"),
        ({"position_ids": torch.arange(40)[None] % 35}, "packed sequences that the attention mask does not keep apart"),
        ({"position_ids": torch.arange(40, 0, -1)[None]}, "position_ids fall"),
        ({"cu_seq_lens_q": torch.tensor([0, 20, 40])}, "cu_seq_lens_q does not cut"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_the_cache_changes(model, options, message):
    cache = DynamicCache()
    with pytest.raises(rw.RopeError, match=message):
        logits(model, tokens(40), **options, **{CACHE: cache})
    assert cache.get_seq_length() == 0


def test_positions_must_follow_on_from_the_cache(model):
    _, cache = chunked(model, tokens(20), 20)
    with pytest.raises(rw.RopeError, match="position 50 does not follow on from the 20 tokens"):
        logits(model, tokens(1), position_ids=torch.tensor([[50]]), **{CACHE: cache})


def test_an_unknown_attention_function_is_refused(method):
    AttentionInterface.register("ring", sdpa_attention_forward)
    with pytest.raises(rw.RopeError, match="implementation 'ring' cannot be combined"):
        rw.extend(build(attention="ring"), 64, method)


def test_tools_that_read_the_config_see_the_new_length(model):
    assert model.config.max_position_embeddings == 96
    assert model.generate(tokens(50)).shape[1] > 50


@pytest.mark.parametrize("checkpointing", [False, True])
def test_fine_tuning_follows_the_dense_reference(checkpointing):
    ids, histories = tokens(50, rows=2), []
    for model in (rw.extend(build("gpt_oss"), 96), densely(build("gpt_oss"), rw.NearFar(TRAINED))):
        if checkpointing:
            model.gradient_checkpointing_enable()
        optimizer = torch.optim.SGD(model.train().parameters(), lr=0.1)
        histories.append([])
        for _ in range(3):
            loss = model(ids, labels=ids).loss
            logits(model, ids[:, :45])  # another call before the backward pass
            optimizer.zero_grad(), loss.backward(), optimizer.step()
            histories[-1].append(loss.item())
    assert histories[0] == pytest.approx(histories[1], rel=1e-5) and histories[0][-1] < histories[0][0]


def test_attention_dropout_acts_in_training_only():
    model, ids = rw.extend(build(attention_dropout=0.5), 96), tokens(50)
    differs(logits(model.train(), ids), logits(model.eval(), ids))


@pytest.mark.parametrize(("family", "attention"), [("llama", "sdpa"), ("gpt_oss", "eager")])
def test_no_array_of_tokens_by_tokens_exists(family, attention, monkeypatch):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.size = max(
                [self.size, *(x.untyped_storage().nbytes() for x in tree_leaves(result) if torch.is_tensor(x))]
            )
            return result

    monkeypatch.setattr("ropewalk.hf.masks.MASK_ELEMENTS", 1 << 16)
    model = rw.extend(build(family, attention, max_position_embeddings=512), 2000)
    ids, mask = left_padded([tokens(2000)[0], tokens(1900)[0]])
    with Largest() as largest:
        chunked(model, ids, [100, 1900], mask=mask)
    assert largest.size < 1900 * 2000  # one byte for each pair of tokens in one row


def test_the_default_device_is_never_relied_on(model, method):
    stock, (ids, mask) = build(), left_padded([tokens(length, seed=length)[0] for length in (40, 28)])
    with torch.device("meta"):
        got, _ = chunked(rw.extend(stock, 96, method), ids, [39, 1], mask=mask)
    close(got, chunked(model, ids, [39, 1], mask=mask)[0])


@pytest.mark.parametrize("scaling", [None, "yarn"])
@pytest.mark.parametrize("where", ["lm_head", "model.layers.0.mlp"])
def test_any_failure_in_the_model_is_rolled_back(scaling, where):
    model, ids = rw.extend(build(), 96, scaling), tokens(60)
    _, cache = chunked(model, ids[:, :50], 50)
    with model.get_submodule(where).register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        chunked(model, ids[:, 50:], 10, cache)
    close(chunked(model, ids[:, 50:], 10, cache)[0], logits(model, ids)[:, 50:])


def test_a_prepared_mask_may_not_hide_cached_tokens(model):
    band = torch.ones(1, 1, 90, 90, dtype=torch.bool).tril().triu(-50)
    with torch.no_grad():
        cache = model(tokens(80), attention_mask=band[..., :80, :80])[CACHE]
    with pytest.raises(rw.RopeError, match="hides cached tokens"):
        logits(model, tokens(10), attention_mask=band[..., 80:, :], **{CACHE: cache})


def test_a_model_whose_layers_all_slide_builds_no_mask_either(monkeypatch):
    model, ids = build("mistral", sliding_window=12), tokens(200)
    stock, masks = logits(model, ids), []
    rw.extend(model, 256).model.layers[0].register_forward_pre_hook(
        lambda module, args, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True
    )
    close(logits(model, ids), stock)
    assert not torch.is_tensor(masks[0]) and "stock" not in vars(masks[0])


@torch.no_grad()
def test_positions_on_several_axes_follow_the_cache_and_its_rows():
    decoder, ids = rw.extend(build("qwen2_vl"), 96).get_decoder(), tokens(60, rows=2)
    positions = torch.arange(60).repeat(3, 2, 1)
    positions[1:, 0, 5:50] = 5  # a long video, after which the text goes on from its height
    positions[:, 0, 50:] = torch.arange(6, 16)
    whole = decoder(ids, position_ids=positions)[0]
    cache = decoder(ids[:, :55], position_ids=positions[..., :55], use_cache=True)[CACHE]
    cache.batch_repeat_interleave(2)
    cache.reorder_cache(torch.tensor([3, 2, 1, 0]))
    cache = copy.deepcopy(cache)
    cache.batch_select_indices(torch.tensor([3]))
    close(decoder(ids[:1, 55:], position_ids=positions[:, :1, 55:], **{CACHE: cache})[0], whole[:1, 55:])
