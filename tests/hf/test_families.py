"""`extend`, `patch` and `restore` on every supported family."""

import pytest
import torch
from hf.common import chunked, close, densely, differs, logits, snapshot
from hf.tiny import FAMILIES, TRAINED, build, tokens
from transformers.models.falcon import modeling_falcon

import ropewalk as rw

# The Phi configs take "yarn" for LongRoPE or refuse it, and Gemma 4 has a scaling of its own.
NO_STOCK_YARN = {"phi3", "phimoe", "gemma4_text"}
# Only their sliding layers rotate.
NEVER_FAR = {"cohere2", "exaone4", "llama4_text"}
OUTSIDE_THE_INTERFACE = set() if hasattr(modeling_falcon, "ALL_ATTENTION_FUNCTIONS") else {"falcon"}


def gradient(model, ids):
    embedding = model.get_input_embeddings().weight
    return torch.autograd.grad(model(ids).logits.square().mean(), embedding)[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_family(family, tmp_path):
    model, ids = build(family), tokens(41, rows=2)
    stock, stock_gradient, before = logits(model, ids), gradient(model, ids), snapshot(model)
    short = logits(model, ids[:, :TRAINED])

    rw.patch(model)
    close(logits(model, ids), stock)
    close(gradient(model, ids), stock_gradient)

    rw.restore(model)
    for method in () if family in OUTSIDE_THE_INTERFACE else ("stepwise", None):
        extended = logits(rw.extend(model, 64, method), ids)
        assert torch.equal(logits(model, ids[:, :TRAINED]), short)
        close(extended[:, :TRAINED], stock[:, :TRAINED])
        if method or family not in NEVER_FAR:
            differs(extended[:, TRAINED:], stock[:, TRAINED:])
        close(chunked(model, ids, [29, 4, 1, 1, 6])[0], extended)
        if method is None:
            close(extended, logits(densely(build(family), rw.NearFar(TRAINED)), ids))

    static = logits(rw.extend(model, 64, "yarn"), ids)
    differs(static[:, :TRAINED], stock[:, :TRAINED])
    if family in NO_STOCK_YARN:
        rw.extend(build(family), 64, "yarn").save_pretrained(tmp_path)
        close(logits(rw.from_pretrained(tmp_path), ids), static)
    else:
        torch.manual_seed(0)
        close(logits(type(model)(type(model.config).from_dict(model.config.to_dict())).eval(), ids), static)

    rw.restore(model)
    assert snapshot(model) == before
    assert torch.equal(logits(model, ids), stock)


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl"])
@pytest.mark.parametrize(("method", "start"), [("stepwise", 29), (None, 29), (None, 8)])
def test_an_image(family, method, start):
    model, ids = build(family), tokens(50)
    ids[0, start - 1], ids[0, start : start + 12], ids[0, start + 12] = 94, 92, 95
    pixels = torch.randn(12, 12, generator=torch.Generator().manual_seed(0))
    image = {
        "pixel_values": pixels,
        "image_grid_thw": torch.tensor([[1, 2, 6]]),
        "mm_token_type_ids": (ids == 92).long(),
    }
    stock = logits(model, ids, **image)
    close(logits(rw.patch(model), ids, **image), stock)

    positions = []
    model.get_decoder().rotary_emb.register_forward_hook(lambda module, args, output: positions.append(args[1][:, 0]))
    extended = logits(rw.extend(rw.restore(model), 64, method), ids, **image)
    if method is None:
        close(extended, logits(densely(build(family), rw.NearFar(TRAINED), positions[-1]), ids, **image))
    close(extended[:, :TRAINED], stock[:, :TRAINED])
    differs(extended, stock)
    prompt = image | {"mm_token_type_ids": image["mm_token_type_ids"][:, :44]}
    run = model.generate(ids[:, :44], **prompt, max_new_tokens=6, output_logits=True, return_dict_in_generate=True)
    close(torch.stack(run.logits, dim=1), logits(model, run.sequences, **image)[:, 43:-1])


@pytest.mark.parametrize("start", [10, 30, 38])
def test_the_tokens_of_an_image_look_ahead(start):
    ids = tokens(45)
    ids[0, start : start + 4] = 92
    image = {"pixel_values": torch.randn(1, 3, 4, 4), "token_type_ids": (ids == 92).long()}
    expected = logits(densely(build("gemma3"), rw.NearFar(TRAINED)), ids, **image)
    close(logits(rw.extend(build("gemma3"), 64), ids, **image), expected)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma2", {"attn_logit_softcapping": 0.05}),
        ("gpt_oss", {}),
        ("mistral", {"sliding_window": 40}),
        ("llama4_text", {}),
    ],
)
def test_caps_learned_sinks_and_wide_windows_in_a_prompt_and_decoded(family, settings):
    models, ids = [build(family, "eager", **settings) for _ in range(2)], tokens(72)
    expected = logits(densely(models[0], rw.NearFar(TRAINED)), ids)
    close(chunked(rw.extend(models[1], 72), ids, [70, 1, 1])[0], expected)


@pytest.mark.parametrize("family", ["deepseek_v32", "hunyuan_v1_dense"])
def test_a_family_that_cannot_take_the_default_gets_yarn_and_says_so(family):
    settings = {"num_key_value_heads": 4, "index_head_dim": 16, "index_n_heads": 2} if "deepseek" in family else {}
    model, ids = build(family, **settings), tokens(40)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "key_layernorm" in name:
                weight.uniform_(0.5, 1.5)
    stock = logits(model, ids)
    for method in ("nearfar", "stepwise"):
        with pytest.raises(rw.RopeError, match=r'cannot be changed.*scaling="yarn"'):
            rw.extend(model, 64, method)
    with pytest.warns(UserWarning, match="cannot take near-far attention.*so it gets static YaRN") as caught:
        default = logits(rw.extend(model, 64), ids)
    assert caught[0].filename == __file__
    differs(default, stock)
    assert torch.equal(logits(rw.extend(model, 64, "yarn"), ids), default)
