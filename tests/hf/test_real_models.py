"""Trained models from the hub, on real text. The long runs are in benchmarks/extension.py."""

from pydoc_data.topics import topics

import pytest
import torch
from hf.common import logits
from transformers import AutoModelForCausalLM, AutoTokenizer

import ropewalk as rw

pytestmark = pytest.mark.download


def load(name, length):
    ids = AutoTokenizer.from_pretrained(name)(topics["execmodel"], return_tensors="pt").input_ids[:, :length]
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), ids


def test_smollm2_gives_the_stock_logits_with_our_rotation():
    model, ids = load("HuggingFaceTB/SmolLM2-135M", 192)
    stock = logits(model, ids)
    patched = logits(rw.patch(model), ids)
    assert not torch.equal(patched, stock)
    assert (patched - stock).abs().max() < 2e-5 * stock.abs().max()


def test_yarn_on_pythia_keeps_its_partial_rotary():
    model, ids = load("EleutherAI/pythia-70m", 256)
    with torch.no_grad():
        stock = model(ids, labels=ids).loss.exp()
        extended = rw.extend(model, 8192, "yarn")(ids, labels=ids).loss.exp()
    assert rw.load(model.config) == rw.Rope(64, rotary_dim=16, scaling=rw.YaRN(4, 2048))
    assert stock < extended < 1.5 * stock
