"""Files as people save them, files that are not configs, the hub, and the limits."""

import json
import subprocess
import sys
from types import SimpleNamespace

import huggingface_hub
import pytest

import ropewalk as rw

YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 32768}
CLEAN = {"model_type": "qwen3", "head_dim": 128, "num_hidden_layers": 2, "rope_theta": 1000000, "rope_scaling": YARN}
TEXT = json.dumps(CLEAN, indent=2)
LAYERS = [rw.Rope(128, 1e6, rw.YaRN(4, 32768))] * 2


@pytest.fixture
def save(tmp_path):
    def write(content):
        path = tmp_path / "config.json"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-be"),
        TEXT.replace("\n", "\r\n"),
        json.dumps(dict(reversed(CLEAN.items()))),
        json.dumps(
            CLEAN
            | {"rope_parameters": None, "layer_types": None, "rope_scaling": YARN | {"beta_fast": None, "type": None}}
        ),
        json.dumps(json.loads(TEXT, parse_int=float)),
        TEXT.replace("yarn", "YaRN").replace("qwen3", "Qwen3"),
        TEXT.replace("{", '{"rope_scaling": null, "time_step_limit": [0, Infinity],', 1),
    ],
    ids=["BOM", "UTF-16", "UTF-16 BE", "CRLF", "order", "nulls", "floats", "case", "pasted after a null"],
)
def test_a_file_as_saved_reads_like_the_clean_one(save, content):
    assert rw.load_layers(save(content)) == LAYERS


def test_every_kind_of_source(save):
    from transformers import Qwen3Config

    path = save(TEXT)
    for source in (path, str(path), path.parent, str(path.parent), CLEAN, Qwen3Config.from_dict(json.loads(TEXT))):
        assert rw.load_layers(source) == LAYERS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT[:-9], "not valid JSON.*line"),
        ("", "it is empty"),
        (b"\x89PNG\xff\xfe", "not valid JSON"),
        ("\n<!DOCTYPE html><html>", "web page"),
        ("[" + "0," * 10**6 + "0]", "limit of 1000000 values"),
        (TEXT.replace('"factor": 4', '"factor": 4, "factor": 2'), "factor twice"),
        ("[1, 2]", "JSON list"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (TEXT[:-1] + ', "rope_scaling": null}', "rope_scaling twice"),
        (" " * (16 * 2**20 + 1), "limit of 16 MiB"),
        ("[" * 100_000, "limit of 32 levels"),
        ('{"a":' * 40 + "1" + "}" * 40, "limit of 32 levels"),
        (json.dumps(CLEAN | {"num_hidden_layers": 10**12}), "limit of 4096"),
        (json.dumps(CLEAN | {"head_dim": 10**12}), "limit of 8192"),
        (json.dumps(CLEAN | {"layer_types": ["a"] * 20_000}), "limit of 10000"),
        (json.dumps(CLEAN | {"num_hidden_layers": 500, "layer_rope_theta": list(range(2, 502))}), "limit of 128"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else None,
)
def test_a_bad_file_gets_one_line_with_the_cause(save, content, message):
    with pytest.raises(rw.RopeError, match=message) as caught:
        rw.load(save(content))
    assert "\n" not in str(caught.value)


def test_missing_paths_are_not_taken_for_hub_ids(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        huggingface_hub, "get_hf_file_metadata", lambda *args, **options: pytest.fail("went to the hub")
    )
    for source in ("config.json", "model/config.json", "model/x.gguf", "./model", "a/b/c", tmp_path / "x", "x" * 5000):
        with pytest.raises(rw.RopeError, match="no file or folder"):
            rw.load(source)
    with pytest.raises(rw.RopeError, match=r"no config\.json in the folder"):
        rw.load(tmp_path)


def test_wrong_types_of_source():
    with pytest.raises(TypeError, match="got int"):
        rw.load(3)
    with pytest.raises(TypeError, match=r"pass its \.config"):
        rw.load(SimpleNamespace(config=CLEAN))


def test_a_dict_that_holds_itself_is_refused():
    loop = {}
    loop["text_config"] = loop
    with pytest.raises(rw.RopeError, match="nested"):
        rw.load(loop)


def test_inspecting_a_file_imports_nothing_heavy(save):
    heavy = {"torch", "transformers", "numba", "jax", "matplotlib", "huggingface_hub", "gguf"}
    script = f"""
import sys
from ropewalk.cli import app
app(["inspect", sys.argv[1]], standalone_mode=False)
assert not {heavy} & set(sys.modules), {heavy} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, save(TEXT)], check=True, capture_output=True)
