"""A saved model has its extension with `from_pretrained`, and is the unextended model to any other loader."""

import copy
import json
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import transformers
from hf.common import close, differs, logits
from hf.tiny import TRAINED, build, configure, rope, tokens
from hf.words import text, word_tokenizer
from huggingface_hub import CommitInfo, constants
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForMaskedLM

import ropewalk as rw
from ropewalk.cli import app

IDS = tokens(90)
LLAMA3 = rope("llama3", factor=2.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=16)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    return folder


@pytest.mark.parametrize(
    ("family", "scaling", "settings"),
    [
        ("llama", None, {}),
        ("llama", rw.NearFar(TRAINED, window=2), {}),
        ("llama", "stepwise", {}),
        ("llama", "dynamic", {}),
        ("llama", rw.DynamicYaRN(TRAINED), {}),
        ("llama", "yarn", LLAMA3),
        ("llama", None, rope("dynamic", factor=2.0)),
        ("phi3", "yarn", {}),
        ("qwen2_vl", None, {}),
        ("gemma3", None, {}),
    ],
    ids=str,
)
def test_what_no_config_expresses_is_recorded(tmp_path, family, scaling, settings):
    stock = contents(saved(build(family, **settings), tmp_path / "stock"))
    model = rw.extend(build(family, **settings), 96, scaling)
    ours = contents(saved(model, tmp_path / "new" / "ours"))
    assert json.loads(ours.pop("ropewalk.json"))["version"] == 1
    assert ours == stock
    loaded = rw.from_pretrained(tmp_path / "new" / "ours")
    assert type(loaded) is type(model)
    assert loaded.config.get_text_config().max_position_embeddings == 96
    assert model.config.get_text_config().max_position_embeddings == 96
    close(logits(loaded, IDS), logits(model, IDS))
    differs(logits(loaded, IDS), logits(rw.from_pretrained(tmp_path / "stock"), IDS))


def test_the_record_holds_the_method_and_not_its_name(tmp_path):
    record = json.loads((saved(rw.extend(build(), 96), tmp_path) / "ropewalk.json").read_text())
    assert record["scaling"]["class"] == "NearFar"


@pytest.mark.parametrize("auto", [AutoModel, AutoModelForMaskedLM])
def test_encoders_and_models_without_a_head(tmp_path, auto):
    ids = {"cls_token_id": 1, "sep_token_id": 2, "local_attention": 8}
    model = rw.extend(auto.from_config(configure("modernbert", **ids)).eval(), 96, "nearfar")
    loaded = rw.from_pretrained(saved(model, tmp_path))
    assert type(loaded) is type(model)
    close(loaded(IDS)[0], model(IDS)[0])


def test_the_class_and_transformers_options_can_be_chosen(tmp_path):
    model = rw.extend(build(), 96)
    model.save_pretrained(tmp_path / "inner")
    loaded, _ = rw.from_pretrained(
        tmp_path, model_class=AutoModel, subfolder="inner", dtype="float64", output_loading_info=True
    )
    close(loaded(IDS)[0], model.model(IDS)[0].double())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_and_a_config_alone_save_the_same(tmp_path, duplicate):
    model = rw.extend(build(), 96)
    expected = contents(saved(model, tmp_path / "model"))
    assert contents(saved(duplicate(model), tmp_path / "copy")) == expected
    alone = contents(saved(duplicate(model.config), tmp_path / "config"))
    assert alone == {name: expected[name] for name in ("config.json", "ropewalk.json")}


@pytest.mark.parametrize(
    "change",
    [rw.restore, lambda m: rw.patch(rw.restore(m)), lambda m: rw.extend(m, 96, "yarn"), lambda m: build()],
    ids=["restored", "patched", "static", "another"],
)
def test_saving_again_leaves_no_stale_record(tmp_path, change):
    model = change(rw.from_pretrained(saved(rw.extend(build(), 96), tmp_path)))
    assert "ropewalk.json" not in contents(saved(model, tmp_path))
    close(logits(rw.from_pretrained(tmp_path), IDS), logits(model, IDS))


def test_saving_again_leaves_no_stale_weights_and_keeps_other_files(tmp_path):
    (saved(build(), tmp_path) / "notes.txt").write_text("mine")
    model = rw.extend(build(initializer_range=0.2), 96)
    for size in ("100KB", "50KB", "1GB"):
        close(logits(rw.from_pretrained(saved(model, tmp_path, max_shard_size=size)), IDS), logits(model, IDS))
    expected = ["config.json", "generation_config.json", "model.safetensors", "notes.txt", "ropewalk.json"]
    assert sorted(contents(tmp_path)) == expected


@pytest.mark.parametrize("method", [None, "yarn"])
def test_an_interrupted_save_leaves_the_folder_whole(tmp_path, monkeypatch, method):
    before = contents(saved(rw.extend(build(), 64, "stepwise"), tmp_path))

    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr("transformers.modeling_utils.safe_save_file", interrupt)
    with pytest.raises(KeyboardInterrupt):
        rw.extend(build(), 96, method).save_pretrained(tmp_path)
    assert contents(tmp_path) == before


def test_other_threads_see_the_extended_model_during_a_save(tmp_path, monkeypatch):
    model, seen, write = rw.extend(build(), 96), [], transformers.PreTrainedConfig.to_json_file
    expected, restoring = logits(model, IDS), threading.Thread(target=rw.restore, args=[model])

    def write_slowly(*args, **kwargs):
        with ThreadPoolExecutor() as pool:
            seen.append(pool.submit(lambda: (model.config.max_position_embeddings, logits(model, IDS))).result())
        restoring.start()
        restoring.join(0.1)
        seen.append(restoring.is_alive())
        write(*args, **kwargs)

    monkeypatch.setattr(transformers.PreTrainedConfig, "to_json_file", write_slowly)
    model.save_pretrained(tmp_path)
    restoring.join()
    (length, during), waited = seen
    assert length == 96 and torch.equal(during, expected) and waited
    close(logits(rw.from_pretrained(tmp_path), IDS), expected)


def test_a_scheme_without_a_name_is_refused_and_nothing_is_written(tmp_path):
    @dataclass(frozen=True)
    class Own(rw.DynamicYaRN):
        pass

    with pytest.raises(rw.RopeError, match=r"cannot be saved.*Own.*register"):
        rw.extend(build(), 96, Own(TRAINED)).save_pretrained(tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "edit", "cause"),
    [
        ("ropewalk.json", lambda text: text.replace('"version": 1', '"version": 2'), "upgrade ropewalk"),
        ("ropewalk.json", lambda text: text[:80], "not valid JSON"),
        ("ropewalk.json", lambda text: text.replace('"length"', '"size"'), "damaged"),
        ("config.json", lambda text: text.replace("10000.0", "500.0"), "does not fit"),
    ],
)
def test_a_bad_record_names_the_cause(tmp_path, name, edit, cause):
    path = saved(rw.extend(build(), 96), tmp_path) / name
    path.write_text(edit(path.read_text()))
    with pytest.raises(rw.RopeError, match=cause):
        rw.from_pretrained(tmp_path)


def test_an_extended_config_is_not_taken_for_the_trained_one():
    config = rw.extend(build(), 96).config
    with pytest.raises(rw.RopeError, match="built from an extended model's config"):
        rw.extend(AutoModelForCausalLM.from_config(type(config).from_dict(config.to_dict())), 128)


def test_a_bad_source_names_the_cause(tmp_path):
    (tmp_path / "file").touch()
    for source in (tmp_path, tmp_path / "absent", str(tmp_path / "file"), ""):
        with pytest.raises(rw.RopeError, match="there is no"):
            rw.from_pretrained(source)


def test_a_checkpoints_code_is_not_run(tmp_path):
    config = json.loads((saved(rw.extend(build(), 96), tmp_path) / "config.json").read_text())
    config |= {"architectures": ["Own"], "auto_map": {"AutoModelForCausalLM": "own.Own"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text("raise SystemExit")
    assert type(rw.from_pretrained(tmp_path)) is type(build())


def test_the_commands_folder_loads_and_saving_there_spares_its_source(tmp_path):
    before = contents(saved(build(), tmp_path / "source"))
    arguments = ["extend", tmp_path / "source", "--length", 96, "--method", "nearfar", "-o", tmp_path / "out"]
    app(list(map(str, arguments)), standalone_mode=False)
    close(logits(rw.from_pretrained(tmp_path / "out"), IDS), logits(rw.extend(build(), 96), IDS))
    rw.extend(build(initializer_range=0.2), 96).save_pretrained(tmp_path / "out")
    assert contents(tmp_path / "source") == before


class Hub:
    """A stand-in for the hub's client. It commits to a repository in a local cache."""

    def __init__(self, cache):
        self.repo = cache / "models--owner--name"
        self.files = self.repo / "snapshots" / ("a" * 40)
        self.files.mkdir(parents=True)
        (self.repo / "refs").mkdir()
        (self.repo / "refs" / "main").write_text("a" * 40)
        self.repo_id = "owner/name"

    def create_repo(self, *args, **kwargs):
        return self

    def create_commit(self, operations, **kwargs):
        for operation in operations:
            shutil.copyfile(operation.path_or_fileobj, self.files / operation.path_in_repo)
        return CommitInfo(f"{constants.ENDPOINT}/owner/name/commit/{'a' * 40}", "", "", "a" * 40)

    def file_exists(self, repo_id, filename, revision):
        return (self.files / filename).exists()

    def delete_file(self, path_in_repo, repo_id, revision):
        assert (repo_id, revision) == (self.repo_id, None)
        (self.files / path_in_repo).unlink()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    client = Hub(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("ropewalk.hf.saving.HfApi", lambda token: client)
    for module in (transformers.utils.hub, transformers.modeling_utils):
        monkeypatch.setattr(module, "hf_api", lambda: client)
        card = type("Card", (), {"save": lambda self, path: Path(path).touch()})()
        monkeypatch.setattr(module, "create_and_tag_model_card", lambda *args, card=card, **kwargs: card)
    return client


@pytest.mark.filterwarnings("error:offline")
@pytest.mark.parametrize("with_save", [False, True])
def test_to_the_hub_and_back(tmp_path, hub, with_save):
    model = rw.extend(build(), 96)
    if with_save:
        model.save_pretrained(str(tmp_path / "local"), push_to_hub=True, repo_id="owner/name")
    else:
        model.push_to_hub("owner/name")
    close(logits(rw.from_pretrained("owner/name", cache_dir=tmp_path), IDS), logits(model, IDS))
    assert AutoModelForCausalLM.from_pretrained(hub.files).config.max_position_embeddings == TRAINED
    rw.restore(model).push_to_hub("owner/name")
    (absent := hub.repo / ".no_exist" / hub.files.name).mkdir(parents=True)
    (absent / "ropewalk.json").touch()  # as a load with the hub in reach would have noted
    close(logits(rw.from_pretrained("owner/name", cache_dir=tmp_path), IDS), logits(build(), IDS))


def test_offline_a_record_that_was_never_fetched_is_not_dropped_in_silence(tmp_path, hub):
    (saved(rw.extend(build(), 96), hub.files) / "ropewalk.json").unlink()  # what transformers' own loader caches
    with pytest.warns(UserWarning, match="offline.*owner/name has a saved extension"):
        rw.from_pretrained("owner/name", cache_dir=tmp_path)


@pytest.mark.parametrize(("method", "promised"), [(None, 24), ("yarn", 96)])
def test_a_sentence_transformer(tmp_path, method, promised):
    SentenceTransformer = pytest.importorskip("sentence_transformers").SentenceTransformer
    word_tokenizer(model_max_length=24).save_pretrained(saved(build().model, tmp_path / "base"))
    model, words = SentenceTransformer(str(tmp_path / "base")), text(IDS)
    short, long = model.encode(words), rw.extend(model, 96, method).encode(words)
    assert model.max_seq_length == 96 and abs(long - short).max() > 1e-2
    model.save(folder := str(tmp_path / "out"), create_model_card=False)
    assert model.max_seq_length == 96
    assert SentenceTransformer(folder).max_seq_length == promised
    assert transformers.AutoTokenizer.from_pretrained(folder).model_max_length == promised
    close(rw.from_pretrained(folder, model_class=SentenceTransformer).encode(words), long)
    assert rw.restore(model).max_seq_length == 24
    close(model.encode(words), short)
    rw.extend(model, 96, method).add_adapter(pytest.importorskip("peft").LoraConfig(init_lora_weights=False))
    model.save(folder := str(tmp_path / "adapter"), create_model_card=False)
    close(rw.from_pretrained(folder, model_class=SentenceTransformer).encode(words), model.encode(words))
