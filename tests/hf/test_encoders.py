"""Embedding models: encoders, decoders without a head, and a SentenceTransformer."""

import pytest
import torch
from hf.common import close, densely, differs, snapshot
from hf.tiny import MIXED, TRAINED, VOCAB, configure, tokens
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModel, AutoModelForMaskedLM, PreTrainedTokenizerFast

import ropewalk as rw

EMBEDDERS = {
    "modernbert": {"global_attn_every_n_layers": 2, "local_attention": 8, "cls_token_id": 1, "sep_token_id": 2},
    "eurobert": {"mask_token_id": 2},
    "gemma3_text": MIXED | {"use_bidirectional_attention": True},
    "qwen3": {},
}


def build(family, auto=AutoModel):
    torch.manual_seed(0)
    model = auto.from_config(configure(family, **EMBEDDERS[family])).eval()
    with torch.no_grad():  # ModernBERT's own output projections start too small to show a change
        for weight in model.parameters():
            if weight.ndim == 2:
                weight.normal_(0, 0.1)
    return model


@torch.no_grad()
def states(model, ids, **options):
    return model(ids, **options)[0]


@pytest.mark.parametrize("family", EMBEDDERS)
def test_an_embedder(family):
    model, ids = build(family), tokens(70, rows=2)
    short, stock, before = states(model, ids[:, :TRAINED]), states(model, ids), snapshot(model)
    close(states(rw.patch(model), ids), stock)
    rw.restore(model)
    for method in ("stepwise", "dynamic", "nearfar"):
        extended = states(rw.extend(model, 80, method), ids)
        assert torch.equal(states(model, ids[:, :TRAINED]), short)
        differs(extended, stock)
        mask = torch.ones_like(ids)
        mask[0, 50:] = mask[1, 20:] = 0
        padded = states(model, ids, attention_mask=mask)
        close(padded[0, :50], states(model, ids[:1, :50])[0])
        close(padded[1, :20], states(build(family), ids[1:, :20])[0])
    close(extended, states(densely(build(family), rw.NearFar(TRAINED)), ids))
    differs(states(rw.extend(model, 80, "yarn"), ids), stock)
    assert snapshot(rw.restore(model)) == before


def test_in_an_encoder_every_token_takes_the_step_of_the_whole_input():
    ids = tokens(64)
    stepwise, static = (
        rw.extend(build("modernbert", AutoModelForMaskedLM), 64, m) for m in (rw.DynamicYaRN(TRAINED), "yarn")
    )
    close(states(stepwise, ids), states(static, ids))


def test_an_encoder_has_no_sink_cache():
    model = build("eurobert")
    before = snapshot(model)
    with pytest.raises(rw.RopeError, match="causal model"):
        rw.SinkCache(model, 2, 8)
    assert snapshot(model) == before


@pytest.mark.parametrize("family", ["modernbert", "qwen3"])
def test_a_sentence_transformer_reads_to_the_new_length(family, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    tokenizer = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCAB)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="w0", model_input_names=["input_ids", "attention_mask"]
    ).save_pretrained(tmp_path)
    build(family).save_pretrained(tmp_path)
    model, ids = library.SentenceTransformer(str(tmp_path), device="cpu"), tokens(70)
    texts = [" ".join(f"w{token}" for token in ids[0, :count]) for count in (70, 20)]
    cut = model.encode(texts, convert_to_tensor=True)

    inner = model[0].auto_model
    rw.extend(inner, 80), rw.extend(model, 80), rw.patch(inner)
    whole = model.encode(texts, convert_to_tensor=True)
    assert model.max_seq_length == 80
    close(whole[0], states(rw.extend(build(family), 80), ids)[0].mean(0))
    close(whole[1], cut[1])
    assert rw.restore(model).max_seq_length == TRAINED
    assert torch.equal(model.encode(texts, convert_to_tensor=True), cut)
