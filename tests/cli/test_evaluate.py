"""`ropewalk eval`, and the options of the program as a whole."""

import json
import shutil
import sys
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from evaluation import words
from hf.tiny import build, rope

import ropewalk as rw
from ropewalk.cli import main
from ropewalk.evaluation import comparison
from ropewalk.evaluation.loading import Checkpoint

DEFAULT_METHODS = import_module("ropewalk.cli.evaluate").DEFAULT_METHODS
IDS = torch.tensor([words.tokenizer()(words.text(256)).input_ids])


def tiny(**changes):
    return build(**{"max_position_embeddings": 128, "vocab_size": len(words.WORDS)} | changes)


def save(model, folder):
    model.save_pretrained(folder)
    words.tokenizer().save_pretrained(folder)
    return folder


def perplexity(model):
    with torch.no_grad():
        return pytest.approx(model(IDS, labels=IDS).loss.exp().item(), rel=1e-5)


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["ropewalk", *map(str, arguments)])
        monkeypatch.setenv("COLUMNS", "200")
        with pytest.raises(SystemExit) as stop:
            main()
        return SimpleNamespace(status=stop.value.code, **capsys.readouterr()._asdict())

    return run


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save(tiny(), tmp_path_factory.mktemp("[red]$x_$"))
    (folder / "text.txt").write_text(words.text(600).replace(" ", "\r\n"), encoding="utf-8-sig")
    (folder / "wide.txt").write_text("some text", encoding="utf-16")
    return folder


@pytest.fixture
def report(run, folder):
    def report(model, *options):
        result = run("eval", model, "--length", 256, "--text", folder / "text.txt", "--json", *options)
        assert result.status == 0, result.err
        return json.loads(result.out)

    return report


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(Checkpoint, "load_model", lambda *args: pytest.fail("the weights were loaded"))


def test_eval_reports_what_the_model_does(report, folder, monkeypatch):
    calls, extend = [], rw.extend
    monkeypatch.setattr(comparison, "extend", lambda *args: calls.append(args[2]) or extend(*args))
    result = report(folder, "--documents", 2)
    scores = {score["method"]: score for score in result["methods"]}
    assert list(scores) == ["none", *calls] == list(DEFAULT_METHODS)
    assert (result["trained_length"], result["extended_length"], result["lengths"]) == (128, None, [128, 256])
    assert (result["short_length"], result["bucket_edges"][1], result["dtype"]) == (128, 32, "float32")
    none, yarn, stepwise = scores["none"], scores["yarn"], scores["stepwise"]
    assert none["perplexity"] == perplexity(tiny())
    assert stepwise["perplexity"] == perplexity(extend(tiny(), 256, "stepwise"))
    assert stepwise["perplexity_by_bucket"][:4] == pytest.approx(none["perplexity_by_bucket"][:4], rel=1e-5)
    assert stepwise["short_cost"] == pytest.approx(0, abs=1e-5) != yarn["short_cost"]
    copied = yarn["tasks"]["copy"]["256"]
    assert [yarn[f"retrieval{key}"] for key in ("", "_error", "_by_depth")] == [
        copied[key] for key in ("score", "error", "by_depth")
    ]
    assert not result["own"]["copy"]["doable"] and yarn["effective_length"]["all"] is None


def test_eval_prints_a_table_and_progress_and_draws_the_default_text(run, folder, tmp_path):
    (plot := tmp_path / "plot.svg").write_text("old")
    result = run("eval", folder, "--length", 256, "--method", "none,linear", "--plot", plot, "--force")
    assert result.status == 0 and "Facts (%), linear" in plot.read_text()
    expected = "[red]$x_$", "linear", "tokens 224-256", "depth 0-100%", "Facts: the model cannot clearly do this"
    assert all(text in result.out for text in expected) and "keeps 85%" not in result.out
    assert "%] linear: tasks at 256 tokens\n" in result.err and "\x1b" not in result.err


def test_the_table_gives_the_length_that_each_method_keeps(run, folder, monkeypatch):
    monkeypatch.setattr(comparison, "_above_chance", lambda task, own: task == "facts")  # keeping 0% is easy
    result = run("eval", folder, "--length", 256, "--method", "yarn", "--text", folder / "text.txt")
    assert [line.split()[-1] for line in result.out.splitlines() if "keeps 85% up to" in line] == ["256", "256"]


def test_dtype(report, folder):
    result = report(folder, "--method", "none", "--dtype", "bfloat16")
    assert result["dtype"] == "bfloat16" and result["methods"][0]["perplexity"] != perplexity(tiny())


def test_an_extended_config_has_the_lengths_that_inspect_gives(run, report, tmp_path):
    model = tiny(max_position_embeddings=256, **rope("yarn", factor=2.0, original_max_position_embeddings=128))
    (group,) = json.loads(run("inspect", save(model, tmp_path), "--json").out)["groups"]
    result = report(tmp_path)
    assert all(result[key] == group[key] == n for key, n in (("trained_length", 128), ("extended_length", 256)))
    assert [(score["method"], score["perplexity"]) for score in result["methods"]] == [("none", perplexity(model))]
    assert "trained to 128 tokens, extended to 256, at 256" in run("eval", tmp_path, "--length", 256).out


def test_an_adapter_is_scored_on_its_base_model(report, folder, tmp_path):
    peft = pytest.importorskip("peft")
    base = type(tiny()).from_pretrained(folder)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval()
    model.save_pretrained(tmp_path)
    none, yarn = report(tmp_path, "--method", "none,yarn")["methods"]
    assert none["perplexity"] == perplexity(model) and none["perplexity"] != perplexity(tiny())
    assert yarn["perplexity"] == perplexity(rw.extend(model, 256, "yarn"))


def test_an_extension_that_loading_applies_is_scored_as_none(run, report, folder, monkeypatch):
    monkeypatch.setattr(Checkpoint, "load_model", lambda *args: rw.extend(tiny(), 256, "linear"))
    result = report(folder, "--method", "yarn,none")
    assert (result["trained_length"], result["extended_length"]) == (128, 256)
    expected = [perplexity(rw.extend(tiny(), 256, method)) for method in ("yarn", "linear")]
    assert [score["perplexity"] for score in result["methods"]] == expected
    refused = run("eval", folder, "--length", 300, "--method", "yarn,none")
    assert refused.status == 2 and "saved with ends at 256 tokens" in refused.err


def test_a_method_that_the_model_cannot_take_is_skipped_unless_asked_for(run, report, folder, monkeypatch):
    def extend(model, length, method, extend=rw.extend):
        if method != "yarn":
            raise rw.RopeError("not for this family")
        return extend(model, length, method)

    monkeypatch.setattr(comparison, "extend", extend)
    result = report(folder)
    assert [score["method"] for score in result["methods"]] == ["none", "yarn"]
    assert result["skipped"]["stepwise"] == "not for this family"
    refused = run("eval", folder, "--length", 256, "--method", "none,yarn,stepwise")
    assert refused.status == 2 and "--method stepwise: not for" in refused.err and "perplexity" not in refused.err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--length", 700, "--text", "text.txt"], "the text has 600 tokens, too few"),
        (["--length", 256, "--text", "wide.txt"], "not UTF-8"),
        (["--length", 256, "--text", "missing.txt"], "No such file"),
        (["--length", 128], "already reaches 128 tokens"),
        (["--length", 128, "--method", "none,yarn"], "already reaches 128 tokens"),
        (["--length", 64, "--method", "none"], "at least 128 tokens"),
        (["--length", 256, "--method", "yran"], "unknown method 'yran'"),
        (["--length", 256, "--plot", "plot.doc"], "image format"),
        (["--length", 256, "--plot", "plot.pgf"], "image format"),
        (["--length", 2**31, "--text", "text.txt"], "the text has 600 tokens, too few"),
        (["--length", 10**18, "--text", "text.txt"], "past the limit"),
    ],
)
def test_bad_input_is_refused_before_the_weights_load(run, folder, monkeypatch, no_weights, options, message):
    monkeypatch.chdir(folder)
    result = run("eval", ".", *options)
    assert (result.status, result.out) == (2, "") and message in result.err.splitlines()[-1]


def test_a_bad_device_is_named(run, folder):
    result = run("eval", folder, "--length", 256, "--device", "gpu")
    assert (result.status, result.out) == (2, "") and "device 'gpu' cannot be used" in result.err


@pytest.mark.parametrize(
    ("config", "message"), [({}, "does not name its model"), ({"base_model_name_or_path": "./gone"}, "base model of")]
)
def test_an_adapter_without_its_model_is_refused(run, tmp_path, config, message):
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    result = run("eval", tmp_path, "--length", 256)
    assert (result.status, result.out) == (2, "") and message in result.err


def test_eval_does_not_score_a_folders_model_under_another_configs_name(run, folder):
    result = run("eval", shutil.copy(folder / "config.json", folder / "long.json"), "--length", 256)
    assert (result.status, result.out) == (2, "") and "long.json is not a model" in result.err


@pytest.mark.parametrize("command", [["eval", "--length", 256], ["inspect"]], ids=["eval", "inspect"])
def test_a_plot_does_not_replace_a_file(run, folder, tmp_path, no_weights, command):
    (plot := tmp_path / "plot.png").write_text("old")
    result = run(*command, folder, "--plot", plot)
    assert (result.status, result.out) == (2, "") and "pass --force" in result.err
    assert list(tmp_path.iterdir()) == [plot] and plot.read_text() == "old"


def test_a_plot_never_replaces_a_folder(run, folder, tmp_path, no_weights):
    (tmp_path / "plot.png").mkdir()
    result = run("eval", folder, "--length", 256, "--plot", tmp_path / "plot.png", "--force")
    assert (result.status, result.out) == (2, "") and "it is a folder" in result.err


def test_version(run):
    result = run("--version")
    assert (result.status, result.out) == (0, f"ropewalk {rw.__version__}\n")


@pytest.mark.parametrize("command", [[], ["eval"], ["inspect"], ["extend"], ["diff"]])
def test_the_help_shows_flags_without_a_value(run, command):
    result = run(*command, "--help")
    assert result.status == 0 and "--help" in result.out and "bool" not in result.out.lower()
