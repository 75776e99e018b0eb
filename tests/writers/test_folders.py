"""`ropewalk extend` from a folder or a hub id to a folder."""

import errno
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from hf.tiny import build, rope, tokens
from huggingface_hub import constants
from transformers import AutoModelForCausalLM

import ropewalk as rw
from ropewalk.methods import METHODS
from ropewalk.writers.record import Record
from ropewalk.writers.static import STATIC_METHODS


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    build().save_pretrained(folder, max_shard_size="80KB")
    (folder / "tokenizer_config.json").write_text('{"model_max_length": 32}')
    return folder


@pytest.fixture
def source(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "it's [red] a model")


@torch.no_grad()
def assert_loads_as(folder, model):
    loaded = AutoModelForCausalLM.from_pretrained(folder)
    assert loaded.config.max_position_embeddings == model.config.max_position_embeddings
    torch.testing.assert_close(loaded(tokens(60)).logits, model(tokens(60)).logits)


def with_yarn():
    return build(max_position_embeddings=128, **rope("yarn", factor=4.0, original_max_position_embeddings=32))


def names(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["long", "qwen2.5-7b", "long.json/"])
def test_the_folder_loads_extended_and_shares_the_weights(extend, source, snapshot, tmp_path, name):
    before, output = snapshot(), tmp_path / name
    extend(source, 128, "-o", f"{tmp_path}/{name}")
    assert before.items() <= snapshot().items() and names(output) == names(source)
    shared = {file for file in names(source) if (output / file).samefile(source / file)}
    assert shared == {path.name for path in source.glob("*.safetensors")} and len(shared) > 1
    assert json.loads((output / "tokenizer_config.json").read_text()) == {"model_max_length": 128}
    shutil.rmtree(source)
    assert_loads_as(output, with_yarn())


@pytest.mark.parametrize("lacking", [["link"], ["link", "symlink"]])
def test_a_disk_without_links(extend, source, tmp_path, monkeypatch, lacking):
    def refuse(*arguments):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    for name in lacking:
        monkeypatch.setattr(os, name, refuse)
    monkeypatch.chdir(source)
    extend(".", 128, "-o", "../long")
    assert {path.is_symlink() for path in (tmp_path / "long").glob("*.safetensors")} == {"symlink" not in lacking}
    assert_loads_as(tmp_path / "long", with_yarn())


@pytest.mark.parametrize("method", [method for method in METHODS if method not in STATIC_METHODS])
def test_another_method_is_a_record_beside_the_unextended_model(extend, source, tmp_path, method):
    result = extend(source, 128, "--method", method, "-o", tmp_path / "long")
    assert "static scaling only" in result.out and not result.options
    record = Record.read(tmp_path / "long")
    assert (record.length, record.scaling) == (128, method)
    record.check(AutoModelForCausalLM.from_pretrained(tmp_path / "long").config.to_dict())
    assert_loads_as(tmp_path / "long", build())
    assert (tmp_path / "long/tokenizer_config.json").read_text() == (source / "tokenizer_config.json").read_text()


def test_a_record_keeps_betas_and_gives_way_to_a_static_extension(extend, source, tmp_path):
    extend(source, 128, "--method", "stepwise", "--beta-slow", 2, "-o", source, "--force")
    assert Record.read(source).scaling == rw.DynamicYaRN(32, beta_slow=2)
    for output in (tmp_path / "long", source):
        extend(source, 128, "-o", output, "--force")
        assert Record.read(output) is None
        assert_loads_as(output, with_yarn())


def test_only_the_model_is_taken(extend, source, tmp_path):
    wanted = names(source) | {"LICENSE", "modeling_own.py", "1_Pooling/config.json"}
    others = {"params.json", "consolidated.safetensors", "q4.gguf", "pytorch_model.bin", "optimizer.pt", ".git/HEAD"}
    for name in (wanted | others | {"checkpoint-5/config.json"}) - names(source):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("raise SystemExit")
    extend(source / "config.json", 128, "-o", source / "long")
    assert names(source / "long") == wanted


def test_a_config_without_weights_brings_none_of_its_neighbours(extend, source, tmp_path):
    shutil.copy(source / "config.json", tmp_path)
    (tmp_path / "letter.txt").write_text("private")
    assert "no weights" in extend(tmp_path, 128, "-o", tmp_path / "long").out
    assert names(tmp_path / "long") == {"config.json"}


def test_a_hub_id_in_the_cache(extend, source, tmp_path, monkeypatch):
    repo, commit = tmp_path / "hub/models--owner--tiny", "ab" * 20
    snapshot = repo / "snapshots" / commit
    for folder in (snapshot, repo / "refs"):
        folder.mkdir(parents=True)
    (repo / "refs/main").write_text(commit)
    for path in shutil.copytree(source, repo / "blobs").iterdir():
        (snapshot / path.name).symlink_to(f"../../blobs/{path.name}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repo.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    extend("owner/tiny", 128, "-o", tmp_path / "long")
    assert (snapshot / "config.json").read_text() == (source / "config.json").read_text()
    shutil.rmtree(repo)
    assert_loads_as(tmp_path / "long", with_yarn())


def test_force_replaces_the_model_and_keeps_other_files(extend, source, snapshot, tmp_path):
    output = tmp_path / "long"
    output.mkdir()
    extend(source, 64, "-o", output)
    (output / "notes.txt").write_text("mine")
    before = snapshot()
    assert "--force" in extend(source, 128, "-o", output, status=2).err and snapshot() == before
    extend(source, 128, "-o", output, "--force")
    assert names(output) == names(source) | {"notes.txt"}
    assert_loads_as(output, with_yarn())
    (output / "model.safetensors").write_text("transformers would prefer this to the shards")
    assert "another model" in extend(source, 128, "-o", output, "--force", status=2).err


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS"),
    ],
)
def test_incomplete_weights_are_refused(extend, source, snapshot, tmp_path, damage, message):
    damage(max(source.glob("*.safetensors")))
    before = snapshot()
    assert message in extend(source, 128, "-o", tmp_path / "long", status=2).err and snapshot() == before


def test_an_interrupt_at_any_move_leaves_the_old_output(extend, source, snapshot, tmp_path, monkeypatch):
    extend(source, 64, "--method", "stepwise", "-o", tmp_path / "long")
    (source / "LICENSE").write_text("not in the old output")
    before, replace, moves = snapshot(), os.replace, 2 * len(names(source))
    for fatal in range(moves):
        calls = iter(range(-fatal, 100))

        def interrupted(old, new, calls=calls):
            replace(old, new)
            if next(calls) == 0:
                raise KeyboardInterrupt

        monkeypatch.setattr(os, "replace", interrupted)
        extend(source, 128, "-o", tmp_path / "long", "--force", status=130)
        assert snapshot() == before


def test_neither_torch_nor_transformers_is_needed(source, tmp_path):
    script = "import sys; sys.modules.update(torch=None, transformers=None, gguf=None); import ropewalk.__main__"
    arguments = ["extend", source, "--length", "128", "--method", "stepwise", "-o", tmp_path / "long"]
    subprocess.run([sys.executable, "-c", f"{script}; ropewalk.cli.main()", *arguments], check=True)
    assert Record.read(tmp_path / "long").length == 128
