"""An adapter keeps the extension that it was trained with, or else is not loaded."""

import copy
import gc
import json
import shutil
import subprocess
import sys
import weakref
from concurrent.futures import Future

import pytest
import torch
from hf.common import close, differs, logits
from hf.tiny import TRAINED, build, tokens
from hf.words import word_tokenizer
from huggingface_hub import HfApi
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, Trainer, TrainingArguments

import ropewalk as rw

peft = pytest.importorskip("peft")

IDS = tokens(90)
methods = pytest.mark.parametrize("method", [None, "yarn"])


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Loads the stock model."""
    build().save_pretrained(folder := tmp_path_factory.mktemp("base"))
    return lambda auto=AutoModelForCausalLM: auto.from_pretrained(folder)


def lora(task="CAUSAL_LM"):
    torch.manual_seed(1)
    return peft.LoraConfig(task_type=task, init_lora_weights=False)


def adapted(model, folder=None):
    model = peft.get_peft_model(model, lora()).eval()
    if folder:
        model.save_pretrained(folder)
    return model


def by_load_adapter(model, folder, *name):
    model.load_adapter(str(folder), *name)
    return model


LOADERS = {
    "ropewalk": lambda base, folder: rw.from_pretrained(folder),
    "automatic": lambda base, folder: peft.AutoPeftModelForCausalLM.from_pretrained(folder),
    "onto a base": lambda base, folder: peft.PeftModel.from_pretrained(base(), folder),
    "mixed": lambda base, folder: peft.PeftMixedModel.from_pretrained(base(), folder),
    "transformers": lambda base, folder: AutoModelForCausalLM.from_pretrained(folder),
    "load_adapter": lambda base, folder: by_load_adapter(base(), folder),
    "into an adapter": lambda base, folder: by_load_adapter(adapted(base()), folder, "default"),
}


@methods
@pytest.mark.parametrize("order", ["extend first", "LoRA first", "transformers' own"])
def test_every_loader_gives_the_trained_model(base, tmp_path, method, order):
    if order == "transformers' own":
        model = rw.extend(base(), 96, method)
        model.add_adapter(lora())
    else:
        model = (
            adapted(rw.extend(base(), 96, method))
            if order == "extend first"
            else rw.extend(adapted(base()), 96, method)
        )
    model.save_pretrained(tmp_path)
    expected = logits(model.eval(), IDS)
    for load in LOADERS.values():
        close(logits(load(base, tmp_path), IDS), expected)
    differs(logits(rw.restore(model), IDS), expected)
    model.save_pretrained(tmp_path)
    assert "ropewalk" not in json.loads((tmp_path / "adapter_config.json").read_text())
    close(logits(rw.from_pretrained(tmp_path), IDS), logits(model, IDS))


@methods
def test_merging_and_saving_again_keep_it(base, tmp_path, method):
    expected = logits(adapted(rw.extend(base(), 96, method), tmp_path / "first"), IDS)
    rw.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    peft.PeftConfig.from_pretrained(tmp_path / "second").save_pretrained(tmp_path / "second")
    peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "second").merge_and_unload().save_pretrained(
        tmp_path / "m"
    )
    close(logits(rw.from_pretrained(tmp_path / "m"), IDS), expected)


FRESH = """
import sys, peft, torch, transformers
folder, base = sys.argv[1:]
for load in (
    peft.AutoPeftModelForCausalLM.from_pretrained,
    transformers.AutoModelForCausalLM.from_pretrained,
    lambda folder: peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base), folder),
    transformers.AutoModelForCausalLM.from_pretrained(base).load_adapter,
):
    try:
        load(folder)
    except KeyError as error:
        print(error)
import ropewalk
ids = torch.load(f"{folder}/ids.pt")
torch.save(peft.AutoPeftModelForCausalLM.from_pretrained(folder)(ids).logits, f"{folder}/logits.pt")
"""


def test_a_fresh_process_is_refused_until_it_imports_ropewalk(base, tmp_path):
    model = adapted(rw.extend(base(), 96), tmp_path)
    torch.save(IDS, tmp_path / "ids.pt")
    done = subprocess.run([sys.executable, "-c", FRESH, tmp_path, base().name_or_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("ropewalk.from_pretrained") == 4
    close(torch.load(tmp_path / "logits.pt"), logits(model, IDS))


def test_a_package_is_hooked_when_it_is_imported_later(tmp_path, monkeypatch):
    from ropewalk.hooks.wrapping import after_import

    (tmp_path / "imported_later.py").write_text("value = 7")
    monkeypatch.syspath_prepend(tmp_path)
    finders, seen = list(sys.meta_path), []
    after_import("imported_later", lambda: seen.append(sys.modules["imported_later"].value))
    assert not seen
    __import__("imported_later")
    assert seen == [7] and sys.meta_path == finders


def test_a_base_that_is_extended_already(base, tmp_path):
    expected = logits(adapted(rw.extend(base(), 96, "yarn"), tmp_path / "yarn"), IDS)
    rw.extend(base(), 96, "yarn").save_pretrained(tmp_path / "static")
    for model in (rw.extend(base(), 96, "yarn"), AutoModelForCausalLM.from_pretrained(tmp_path / "static")):
        model = peft.PeftModel.from_pretrained(model, tmp_path / "yarn")
        close(logits(model, IDS), expected)
        model.save_pretrained(tmp_path / "again")
        close(logits(rw.from_pretrained(tmp_path / "again"), IDS), expected)
    for other in ((96,), (128, "yarn")):
        model = rw.extend(base(), *other)
        before = logits(model, IDS)
        with pytest.raises(rw.RopeError, match=r"saved with 'yarn' to 96.*restore"):
            peft.PeftModel.from_pretrained(model, tmp_path / "yarn")
        assert torch.equal(logits(model, IDS), before)
    adapted(rw.extend(base(), 96), tmp_path / "nearfar")
    assert (
        peft.PeftModel.from_pretrained(rw.extend(base(), 128), tmp_path / "nearfar").config.max_position_embeddings
        == 128
    )
    with pytest.raises(rw.RopeError, match="does not fit"):
        peft.PeftModel.from_pretrained(build(max_position_embeddings=2 * TRAINED), tmp_path / "yarn")


def test_one_adapters_extension_is_not_forced_on_another(base, tmp_path):
    from peft.utils.hotswap import hotswap_adapter

    adapted(rw.extend(base(), 96, "yarn"), tmp_path)
    model = adapted(base())
    before = logits(model, IDS)
    with pytest.raises(rw.RopeError, match="would also change the adapter 'default'"):
        model.load_adapter(tmp_path, "long")
    with pytest.raises(rw.RopeError, match="another extension"):
        hotswap_adapter(model, str(tmp_path), "default")
    own = base()
    own.add_adapter(lora())
    with pytest.raises(rw.RopeError, match="would also change"):
        own.load_adapter(str(tmp_path), "long")
    assert list(model.peft_config) == list(own.peft_config) == ["default"] and torch.equal(logits(model, IDS), before)
    rw.extend(model, 96, "yarn").load_adapter(tmp_path, "long")
    model.save_pretrained(tmp_path / "both")
    close(logits(rw.from_pretrained(tmp_path / "both", subfolder="long"), IDS), logits(model, IDS))


def test_other_tasks_and_kinds_of_adapter(base, tmp_path):
    tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    for stock, config in (
        (base(AutoModelForSequenceClassification), lora("SEQ_CLS")),
        (base(), lora(None)),
        (base(), tuning),
    ):
        model = peft.get_peft_model(rw.extend(stock, 96), config).eval()
        model.save_pretrained(tmp_path)
        close(logits(rw.from_pretrained(tmp_path), IDS), logits(model, IDS))


def test_added_tokens(base, tmp_path):
    model, tokenizer = base(), word_tokenizer()
    tokenizer.add_tokens(["new"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    tokenizer.save_pretrained(tmp_path)
    model = adapted(rw.extend(model, 96))
    model.save_pretrained(tmp_path, save_embedding_layers=True)
    close(logits(rw.from_pretrained(tmp_path), IDS), logits(model, IDS))


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"version": 2}, "upgrade ropewalk"), ({"length": "x"}, "damaged"), ({"peft_type": 1}, "damaged")],
)
def test_a_bad_record_names_the_cause(base, tmp_path, change, cause):
    adapted(rw.extend(base(), 96), tmp_path)
    config = json.loads((path := tmp_path / "adapter_config.json").read_text())
    path.write_text(json.dumps(config | {"ropewalk": config["ropewalk"] | change}))
    for load in LOADERS.values():
        with pytest.raises(rw.RopeError, match=cause):
            load(base, tmp_path)


def test_a_loaded_adapter_copies_and_is_freed(base, tmp_path):
    expected = logits(adapted(rw.extend(base(), 96), tmp_path), IDS)
    close(logits(copy.deepcopy(rw.from_pretrained(tmp_path)), IDS), expected)
    gc.disable()
    try:
        model = rw.extend(base(), 96)
        model.save_pretrained(tmp_path / "whole")
        weights = weakref.ref(model.lm_head.weight)
        del model
        assert weights() is None
    finally:
        gc.enable()


@pytest.fixture
def no_collection(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)  # Trainer runs it often, and it takes longer than the training


def trainer_of(model, folder, **given):
    options = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 1e-2}
    arguments = TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **options)
    data = [{"input_ids": row, "labels": row} for row in tokens(64, rows=8)]
    return Trainer(model, arguments, train_dataset=data, **given)


def train(model, folder, resume=None, **given):
    trainer = trainer_of(model, folder, **given)
    trainer.train(resume_from_checkpoint=resume)
    return logits(trainer.model.eval(), IDS)


@pytest.mark.parametrize(("method", "with_lora"), [(None, True), ("yarn", True), (None, False)])
def test_trainer_checkpoints_and_resumes(base, tmp_path, no_collection, method, with_lora):
    model = rw.extend(base(), 96, method)
    model = adapted(model) if with_lora else model
    before, trained = logits(model, IDS), train(model, tmp_path / "run")
    differs(before, trained)
    close(logits(rw.from_pretrained(tmp_path / "run" / "checkpoint-4"), IDS), trained)
    halfway = str(tmp_path / "run" / "checkpoint-2")
    # The checkpoint brings the extension along, even to a script that does not call `extend`.
    close(train(adapted(base()) if with_lora else base(), tmp_path / "again", halfway), trained)
    if not with_lora:
        close(train(None, tmp_path / "built", halfway, model_init=lambda: base()), trained)


def test_trainers_uploads_during_training_have_the_record(base, tmp_path, monkeypatch, no_collection):
    def upload_folder(*args, folder_path, **options):
        shutil.copytree(folder_path, tmp_path / "hub", dirs_exist_ok=True)
        (done := Future()).set_result(None)
        return done

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(HfApi, "upload_folder", upload_folder)
    monkeypatch.setattr("transformers.trainer.upload_folder", upload_folder, raising=False)
    trainer = trainer_of(rw.extend(base(), 96), tmp_path / "run")
    trainer.args.push_to_hub, trainer.hub_model_id, trainer.push_in_progress = True, "owner/name", None
    trainer.train()
    close(logits(rw.from_pretrained(tmp_path / "hub"), IDS), logits(trainer.model.eval(), IDS))
