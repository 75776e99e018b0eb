"""`ropewalk inspect`."""

import json
import subprocess
import sys

import pytest

import ropewalk as rw
from ropewalk.cli import main

L0 = "original_max_position_embeddings"
DEEPSEEK = {
    "model_type": "deepseek_v3",
    "rope_scaling": {"type": "yarn", "factor": 40, L0: 4096, "mscale": 1, "mscale_all_dim": 1},
}
GEMMA = {"model_type": "gemma4_text", "num_hidden_layers": 6}
PHI = {
    "model_type": "phi3",
    "head_dim": 8,
    L0: 64,
    "max_position_embeddings": 256,
    "rope_scaling": {"type": "longrope", "short_factor": [1] * 4, "long_factor": [1, 2, 4, 5]},
}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def inspect(config, *options):
        path = tmp_path / "config.json"
        path.write_text(config if isinstance(config, str) else json.dumps(config))
        monkeypatch.setattr(sys, "argv", ["ropewalk", "inspect", str(path), *map(str, options)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return inspect


def test_explains_a_checkpoint(run):
    status, out, _ = run(DEEPSEEK)
    assert status == 0
    for fact in [
        *("Layers 0-60", "YaRN, factor 40", "64 of 64 rotate", "interleaved (channel 0 with 1)", "amplitude 1 "),
        *("trained to 4,096, extended to 163,840", "0-10 kept; 11-22 blended; 23-31 interpolated"),
        *("softmax scale by 1.873854", "factor 40 rope_scaling.factor", "base 10000 deepseek_v3 default"),
    ]:
        assert fact in " ".join(out.split())


def test_shows_overridden_keys_and_where_transformers_differs(run):
    inner = {"rope_type": "yarn", "factor": 4, "rope_theta": 5e5, "attn_factor": 0.9}
    _, out, _ = run({"model_type": "llama", "rope_theta": 1e4, "rope_parameters": inner})
    assert "rope_theta = 10000.0 is overridden" in out
    assert "transformers does not follow attn_factor" in out


def test_json_has_full_precision(run):
    (group,) = json.loads(run(DEEPSEEK, "--json")[1])["groups"]
    rope = rw.load(DEEPSEEK)
    assert group["inv_freq"] == rope.inv_freq.tolist()
    assert group["softmax_scale_factor"] == rope.softmax_scale_factor
    assert eval(group["repr"], vars(rw)) == rope
    assert group["origins"]["factor"] == {"value": 40, "source": "rope_scaling.factor"}


def test_json_for_a_scheme_that_depends_on_length(run):
    (group,) = json.loads(run(PHI, "--json")[1])["groups"]
    assert group["pairs"]["kept"] == [0, 1, 2, 3]
    assert group["long"]["pairs"] == {"kept": [0], "blended": [1], "interpolated": [2, 3], "stopped": []}


def test_layers_that_do_not_rotate(run):
    assert "no_rope_layer_interval is 4" in run({"model_type": "smollm3"})[1]
    groups = json.loads(run({"model_type": "qwen3_next", "num_hidden_layers": 4}, "--json")[1])["groups"]
    assert [(group["layers"], group["rotates"]) for group in groups] == [([0, 1, 2], False), ([3], True)]
    assert run({"model_type": "falcon", "alibi": True})[1] == "this falcon model does not use RoPE: alibi is True\n"


def test_an_unknown_family_is_told_the_option(run):
    assert "pass --base and --head-dim and --pairing" in run({"model_type": "novel"})[2]
    status, _, err = run({"model_type": "novel", "head_dim": 8, "rope_theta": 1e4})
    assert status == 2
    assert "--pairing half" in err
    assert "32 of 32" in run({"model_type": "novel"}, "--pairing", "half", "--head-dim", 32, "--base", 1e4)[1]


@pytest.mark.parametrize("config", [DEEPSEEK, GEMMA, PHI])
def test_plot(run, tmp_path, config):
    assert run(config, "--plot", tmp_path / "plot.svg")[0] == 0
    assert "before scaling" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(("name", "cause"), [("config.json", "image format"), ("missing/plot.png", "no folder")])
def test_a_plot_that_cannot_be_written_changes_nothing(run, tmp_path, name, cause):
    status, out, err = run(GEMMA, "--plot", tmp_path / name)
    assert (status, out) == (2, "")
    assert cause in err
    assert [json.loads(path.read_text()) for path in tmp_path.iterdir()] == [GEMMA]


def test_a_plot_replaces_a_file_only_by_force(run, tmp_path):
    (plot := tmp_path / "plot.svg").write_text("mine")
    assert "--force" in run(GEMMA, "--plot", plot)[2]
    assert plot.read_text() == "mine"
    assert run(GEMMA, "--plot", plot, "--force")[0] == 0
    assert "<svg" in plot.read_text()


def test_a_tower_and_its_inert_keys(run):
    config = {"model_type": "mistral3", "vision_config": {"model_type": "pixtral", "use_rope": True}, "text_config": {}}
    out = run(config, "--part", "vision")[1]
    assert all(fact in out for fact in ("own ladder", "row, column", "vision_config.use_rope: it agrees"))
    report = json.loads(run(config, "--part", "vision", "--json")[1])
    assert list(report["inert_keys"]) == ["vision_config.use_rope"]
    assert eval(report["groups"][0]["repr"], vars(rw)) == rw.load(config, part="vision")


def test_a_configs_strings_stay_text(run, tmp_path):
    odd = "[bold]x[/] \x1b[31m :smile: $\\frac$ \ud800"
    config = {"model_type": odd, "head_dim": 8, "layer_types": [odd], "rope_theta": 1e4, f"vision_rope_{odd}": odd}
    for status, out, err in (run(config), run(config, "--pairing", "half", "--plot", tmp_path / "plot.png")):
        assert "[bold]x[/] \\x1b[31m :smile:" in (err if status else out)
        assert "\x1b" not in out + err


def test_bad_input_gives_one_line_and_status_2(run, tmp_path):
    status, out, err = run({"model_type": "bert"})
    assert (status, out, err.count("\n")) == (2, "", 1)
    (tmp_path / "config.json").write_text("{")
    done = subprocess.run([sys.executable, "-m", "ropewalk", "inspect", tmp_path], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)


def test_only_the_advice_is_respelled_as_an_option(run):
    _, _, err = run({"model_type": "llama", "rope_freq_base": "this or base=3"})
    assert "'this or base=3'" in err and "pass --base as" in err
