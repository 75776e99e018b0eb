"""`ropewalk extend` on a config: what it writes, and the options that it prints."""

import json

import pytest
import torch
from gguf_writing import gguf
from hf.tiny import build, configure, tokens
from transformers import AutoConfig

import ropewalk as rw
from ropewalk.writers.llama_cpp import ARCHITECTURE

QWEN = {"model_type": "qwen2", "hidden_size": 256, "num_attention_heads": 2, "num_hidden_layers": 2, "rope_theta": 1e6,
        "max_position_embeddings": 32768, "rope_scaling": None, "name": "café"}  # fmt: skip
OLDER = {"hidden_size": 256, "num_attention_heads": 2, "num_hidden_layers": 4, "max_position_embeddings": 2048}
MROPE = OLDER | {"rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}}
OWN_YARN = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 128, "beta_fast": 32, "beta_slow": 1}
CHATGLM = {"model_type": "chatglm", "kv_channels": 128, "num_layers": 2, "seq_length": 2048}


@pytest.fixture
def saved(tmp_path):
    def save(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tmp_path / "config.json"

    return save


def overrides(result):
    return json.loads(result.options["vLLM"][1])


def test_only_the_scaling_changes_and_the_options_match(extend, saved, tmp_path):
    result = extend(saved(QWEN), 131072, "-o", tmp_path / "long.json")
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    changes = {"rope_scaling": scaling, "max_position_embeddings": 131072}
    assert json.loads((tmp_path / "long.json").read_text()) == QWEN | changes
    assert rw.load(tmp_path / "long.json").amplitude == pytest.approx(1.138629)
    vllm = result.options["vLLM"]
    assert vllm[::2] == ["--hf-overrides", "--max-model-len"] and vllm[3] == "131072"
    assert overrides(result) == {"rope_parameters": scaling | {"rope_theta": 1e6}, "max_position_embeddings": 131072}
    assert " ".join(result.options["llama.cpp"]) == (
        "--ctx-size 131072 --rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 32768 "
        "--override-kv qwen2.context_length=int:131072,qwen2.rope.scaling.factor=float:4"
    )


def test_without_an_output_it_only_prints(extend, saved, snapshot, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source, before = saved(QWEN | {"max_position_embeddings": 4096.0}), snapshot()
    result = extend(source, "32k")
    assert overrides(result)["rope_parameters"]["factor"] == 8 and "static scaling only" in result.out
    assert not extend(source, "32k", "--method", "stepwise").options
    assert snapshot() == before


def test_the_older_spelling_of_the_type_and_stated_betas_stay(extend, saved):
    source = saved(OLDER | {"model_type": "deepseek_v3", "rope_scaling": OWN_YARN})
    extend(source, 4096, "-o", source, "--force")
    assert json.loads(source.read_text())["rope_scaling"] == OWN_YARN | {"rope_type": "yarn", "factor": 32}


def test_the_base_of_a_config_with_both_dicts_stays(extend, saved, tmp_path):
    both = {"rope_parameters": {"rope_theta": 5e5}, "rope_scaling": {"rope_type": "yarn", "factor": 2}}
    source = saved({"model_type": "llama", "max_position_embeddings": 2048} | both)
    extend(source, 8192, "-o", source, "--force")
    assert AutoConfig.from_pretrained(tmp_path).rope_parameters["rope_theta"] == 5e5


@pytest.mark.parametrize(("own", "original"), [(None, 2048), (OWN_YARN, 128)])
def test_betas_replace_the_usual_ones_or_the_models_own(extend, saved, own, original):
    source = saved(OLDER | {"model_type": "llama", "rope_scaling": own})
    extend(source, 8192, "--beta-slow", 2, "-o", source, "--force")
    assert rw.load(source).scaling == rw.YaRN(8192 / original, original, beta_slow=2)


@pytest.mark.parametrize(
    ("family", "method"),
    [(family, "yarn") for family in ("gpt_neox", "gemma3", "deepseek_v3", "qwen3_vl", "gpt_oss")]
    + [("llama", method) for method in ("linear", "ntk", "llama3")],
)
def test_transformers_loads_the_same_extension(extend, tmp_path, family, method):
    configure(family).save_pretrained(tmp_path)
    extend(tmp_path, 96, "--method", method, "-o", tmp_path / "config.json", "--force")
    model = rw.extend(build(family), 96, method)
    torch.manual_seed(0)
    loaded = type(model)(AutoConfig.from_pretrained(tmp_path)).eval()
    with torch.no_grad():
        torch.testing.assert_close(loaded(tokens(60)).logits, model(tokens(60)).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("config", "inside"),
    [
        (OLDER | {"model_type": "gpt_neox", "rotary_pct": 0.25, "rotary_emb_base": 5e4}, None),
        (OLDER | {"model_type": "olmo3", "rope_theta": 5e5}, None),
        (OLDER | {"model_type": "modernbert", "local_rope_theta": 160000}, None),
        (MROPE | {"model_type": "qwen2_vl"}, "text_config"),
        (MROPE | {"model_type": "qwen2_5_vl"}, "text_config"),
        ({"model_type": "llava", "text_config": OLDER | {"model_type": "llama"}}, "text_config"),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else "",
)
def test_the_vllm_overrides_fit_the_loaded_config(extend, saved, tmp_path, config, inside):
    changes = overrides(extend(saved(config), 8192, "-o", tmp_path / "long.json"))
    loaded = AutoConfig.from_pretrained(tmp_path)
    (getattr(loaded, inside) if inside else loaded).update(changes[inside] if inside else changes)
    assert loaded.get_text_config().max_position_embeddings == 8192
    assert rw.load_layers(loaded) == rw.load_layers(tmp_path / "long.json")


@pytest.mark.parametrize("family", ["qwen2_vl", "glm4v", "glm4v_moe"])
def test_an_older_multimodal_config_loads_extended(extend, saved, tmp_path, family):
    sections = {"rope_scaling": {"type": "default", "mrope_section": [16, 24, 24]}, "partial_rotary_factor": 1.0}
    source = saved(OLDER | sections | {"model_type": family})
    assert list(overrides(extend(source, 8192, "-o", source, "--force"))) == ["text_config"]
    loaded = AutoConfig.from_pretrained(tmp_path)
    assert loaded.text_config.max_position_embeddings == 8192
    assert [rope.scaling for rope in rw.load_layers(loaded)] == [rw.YaRN(4, 2048)] * 4


def test_the_vllm_overrides_follow_its_own_code_for_a_family(extend, saved, tmp_path):
    v4 = OLDER | {"model_type": "deepseek_v4", "compress_ratios": [0, 4, 128, 0], "rope_scaling": OWN_YARN}
    parameters = overrides(extend(saved(v4), 4096))["rope_parameters"]
    assert parameters.keys() == AutoConfig.from_pretrained(tmp_path).rope_parameters.keys() == {"main", "compress"}
    assert (parameters["main"]["rope_type"], parameters["compress"]["factor"]) == ("default", 32)

    parameters = overrides(extend(saved({"model_type": "gpt_oss"}), "256k"))["rope_parameters"]
    assert (parameters["beta_fast"], parameters["beta_slow"], parameters["truncate"]) == (32, 1, False)

    omni = {"model_type": "qwen2_5_omni", "thinker_config": {"text_config": MROPE}}
    assert list(overrides(extend(saved(omni), 4096))) == ["text_config"]

    capped = OLDER | {"model_type": "cohere", "model_max_length": 2048}
    assert overrides(extend(saved(capped), 4096))["model_max_length"] == 4096


@pytest.mark.parametrize(
    ("config", "method", "engine"),
    [
        (CHATGLM, "yarn", "vLLM"),
        (OLDER | {"model_type": "orion"}, "yarn", "vLLM"),
        (MROPE | {"model_type": "qwen2_vl"}, "linear", "vLLM"),
        (OLDER | {"model_type": "deepseek_v3"}, "linear", "vLLM"),
        (OLDER | {"model_type": "modernbert"}, "yarn", "llama.cpp"),
        (OLDER | {"model_type": "llama"}, "llama3", "llama.cpp"),
    ],
)
def test_no_line_is_printed_where_it_would_not_work(extend, saved, config, method, engine):
    result = extend(saved(config), 8192, "--method", method)
    assert engine not in result.options and f"no options for {engine}" in result.out


def test_the_architectures_are_llama_cpps():
    assert set(ARCHITECTURE.values()) - {"laguna", "deepseek32"} <= set(gguf.MODEL_ARCH_NAMES.values())  # newer ones


def test_text_from_a_config_stays_text(extend, saved):
    hostile = "'; echo $(id) \x1b[31m"
    config = OLDER | {"model_type": "llama", "rope_scaling": {"rope_type": "default"}, "model_max_length": hostile}
    result = extend(saved(config), 4096)
    assert overrides(result)["model_max_length"] == hostile and "\x1b" not in result.out


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        (QWEN, "64k -o config.json", "exists: choose another name, or pass --force"),
        (QWEN, "32768 -o long.json", "already reaches 32768"),
        (QWEN, "64k -o nowhere/long.json", "no folder"),
        (QWEN, "64k -o nowhere/long", "no folder"),
        (QWEN, "64k -o config.json/ --force", "it is a file"),
        (QWEN, "64k -o new.gguf", "not a GGUF file"),
        (QWEN, "64k -o long.json --method stepwise", "static scaling only"),
        (QWEN, "64k -o long --method yran", "unknown method 'yran'"),
        (QWEN, "64k -o long --method ntk --beta-fast 8", "belong to yarn"),
        (QWEN, "64k -o long --beta-fast 0.5", "below beta_slow"),
        (QWEN, "64k -o long --beta-slow nan", "must be finite"),
        (QWEN, "64kb -o long", "whole number of tokens"),
        (QWEN, "40000.5 -o long", "whole number of tokens"),
        (QWEN, "4096m -o long", "past the limit"),
        (QWEN, "4096m -o long --method stepwise", "past the limit"),
        (QWEN | {"rope_scaling": {"type": "linear", "factor": 2}}, "64k -o long.json", "model's own Linear"),
        ({"model_type": "gptj"}, "64k -o long.json", "does not follow rope_scaling"),
        (
            {"model_type": "gptj", "rope_scaling": {"type": "linear", "factor": 2}},
            "64k -o long.json --method linear",
            "does not follow rope_scaling",
        ),
        ({"model_type": "gpt2"}, "64k -o long.json", "does not use RoPE"),
        (CHATGLM, "64k -o long.json", "ignores rope_scaling"),
    ],
)
def test_a_refusal_writes_nothing(extend, saved, snapshot, tmp_path, monkeypatch, config, arguments, message):
    monkeypatch.chdir(tmp_path)
    source, before = saved(config), snapshot()
    result = extend(source, *arguments.split(), status=2)
    assert message in result.err and not result.out and snapshot() == before
