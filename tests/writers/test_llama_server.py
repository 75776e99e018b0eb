"""The printed options and extended GGUF files in a real llama-server, against transformers with the same weights."""

import json
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from functools import cache

import numpy as np
import pytest
import torch
from gguf_writing import gguf
from hf.tiny import VOCAB, build, rope, tokens
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import ropewalk as rw

pytestmark = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not on the PATH")

TRAINED, LENGTH = 256, 1024  # llama.cpp rounds a context up to a multiple of 256
PROMPT = tokens(600)
YARN = {"factor": 4.0, "original_max_position_embeddings": TRAINED}
LLAMA3 = {"factor": 2.0, "original_max_position_embeddings": 64, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHAPE = {"max_position_embeddings": TRAINED, "initializer_range": 0.15}
FAMILIES = {
    "llama": {},
    "gpt_neox": {"hidden_act": "gelu_pytorch_tanh", "num_attention_heads": 2},
    "gemma2": {"sliding_window": 128, "query_pre_attn_scalar": 16},
}
AGREEMENT, EFFECT = 0.01, 0.1
"""In log-probability: how close the server must be to the scaled model, and how far that is from the unscaled."""


def tiny(family, **changes):
    return build(family, "eager", **SHAPE | FAMILIES[family] | changes)


def scaled(family, parameters):
    partial = {"partial_rotary_factor": 0.25} if family == "gpt_neox" else {}
    return tiny(family, rope_parameters=parameters["rope_parameters"] | partial, max_position_embeddings=LENGTH)


@torch.no_grad()
def predict(model):
    return model(PROMPT).logits[0, -1].log_softmax(-1).numpy()


@cache
def unscaled(family):
    return predict(tiny(family))


def convert(model, path, **options):
    """What llama.cpp's converter would write for one of `FAMILIES`."""
    config = model.config
    name, heads = config.model_type.replace("_", ""), config.num_attention_heads
    head_dim, parameters = config.hidden_size // heads, config.rope_parameters
    writer = gguf.GGUFWriter(path, name, **options)
    writer.add_context_length(TRAINED)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(heads)
    writer.add_head_count_kv(getattr(config, "num_key_value_heads", heads))
    writer.add_rope_dimension_count(int(head_dim * parameters.get("partial_rotary_factor", 1)))
    if name == "gptneox":
        writer.add_layer_norm_eps(config.layer_norm_eps)
        writer.add_parallel_residual(True)
    else:
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if name == "gemma2":
        writer.add_sliding_window(config.sliding_window)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"word{index}" for index in range(VOCAB)])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[name.upper()], config.num_hidden_layers)
    for key, weight in model.state_dict().items():
        if name == "llama" and key.endswith(("q_proj.weight", "k_proj.weight")):
            weight = rw.permute_weights(weight, rw.Rope(head_dim), to="interleaved")
        if "query_key_value" in key:  # from q, k and v of each head to all q, all k and all v
            weight = weight.unflatten(0, (heads, 3, head_dim)).transpose(0, 1).flatten(0, 2)
        if name == "gemma2" and key.endswith("norm.weight"):
            weight = weight + 1
        if not (name == "gemma2" and key == "lm_head.weight"):
            writer.add_tensor(names.get_name(key, (".weight", ".bias")), weight.numpy())
    if parameters["rope_type"] == "llama3":
        divisors = rw.Rope(head_dim).inv_freq / ROPE_INIT_FUNCTIONS["llama3"](config)[0].numpy()
        writer.add_tensor("rope_freqs.weight", divisors.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


@contextmanager
def server(model, arguments):
    """The URL of llama-server on loopback, once it is ready."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = f"llama-server --host 127.0.0.1 --port {port} --offline --no-webui --no-warmup --threads 1 -ngl 0"
    command += " --fit off --flash-attn off --cache-type-k f32 --cache-type-v f32"
    log = model.with_name("server.log")
    with log.open("w") as out:
        process = subprocess.Popen([*command.split(), "--model", model, *arguments], stdout=out, stderr=out)
    try:
        deadline = time.monotonic() + 120
        while True:
            assert process.poll() is None and time.monotonic() < deadline, log.read_text(errors="replace")[-3000:]
            with suppress(OSError):
                request(f"http://127.0.0.1:{port}/health")
                break
            time.sleep(0.05)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait()


def request(url, body=None):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, body and json.dumps(body).encode(), timeout=120) as response:
        return json.load(response)


def served(model, *arguments):
    """The log-probabilities of the token after `PROMPT`."""
    body = {"prompt": PROMPT[0].tolist(), "n_predict": 1, "n_probs": VOCAB, "temperature": 0}
    with server(model, arguments) as url:
        answer = request(f"{url}/completion", body)
    assert answer["tokens_evaluated"] == PROMPT.shape[1]
    found = {entry["id"]: entry["logprob"] for entry in answer["completion_probabilities"][0]["top_logprobs"]}
    return np.array([found[token] for token in range(VOCAB)])


def check(found, expected, without):
    assert np.abs(found - expected).max() < AGREEMENT
    assert np.abs(without - expected).max() > EFFECT


CASES = {
    "yarn": ("llama", [], rope("yarn", **YARN)),
    "linear": ("llama", ["--method", "linear"], rope("linear", factor=4.0)),
    "partial": ("gpt_neox", [], rope("yarn", **YARN)),
    "sliding": ("gemma2", [], rope("yarn", **YARN)),
    "sliding ntk": ("gemma2", ["--method", "ntk"], rope(base=1e4 * 4 ** (16 / 14))),
}
BETAS = ["--beta-fast", 4, "--beta-slow", 0.25]


@pytest.mark.parametrize("case", CASES)
def test_the_options_printed_for_a_config(extend, tmp_path, case):
    family, arguments, parameters = CASES[case]
    tiny(family).config.save_pretrained(tmp_path)
    options = extend(tmp_path, "1k", *arguments).options["llama.cpp"]
    found = served(convert(tiny(family), tmp_path / "model.gguf"), *options)
    check(found, predict(scaled(family, parameters)), unscaled(family))


@pytest.mark.parametrize("case", CASES)
def test_an_extended_file_needs_no_options(extend, tmp_path, case):
    family, arguments, parameters = CASES[case]
    extend(convert(tiny(family), tmp_path / "model.gguf"), "1k", *arguments, "-o", tmp_path / "long.gguf")
    check(served(tmp_path / "long.gguf"), predict(scaled(family, parameters)), unscaled(family))


def test_a_split_file(extend, tmp_path):
    extend(convert(tiny("llama"), tmp_path / "model.gguf", split_max_tensors=8), "1k", "-o", tmp_path / "long.gguf")
    found = served(tmp_path / "long-00001-of-00003.gguf")
    check(found, predict(scaled("llama", rope("yarn", **YARN))), unscaled("llama"))


def test_betas_reach_the_server_by_the_printed_options(extend, tmp_path):
    source = convert(tiny("llama"), tmp_path / "model.gguf")
    result = extend(source, "1k", *BETAS, "-o", tmp_path / "long.gguf")
    expected = predict(scaled("llama", rope("yarn", **YARN, beta_fast=4.0, beta_slow=0.25)))
    usual = predict(scaled("llama", rope("yarn", **YARN)))
    check(served(source, *result.options["llama.cpp"]), expected, usual)
    remaining = result.out.partition("start it with")[2].splitlines()[0].split()
    check(served(tmp_path / "long.gguf", *remaining), expected, usual)


def test_yarn_lies_on_top_of_llama3s_divisors(extend, tmp_path):
    model = tiny("llama", **rope("llama3", **LLAMA3))
    extend(convert(model, tmp_path / "model.gguf"), "1k", "-o", tmp_path / "long.gguf")
    without = predict(model)
    plain, yarn = tiny("llama").model.rotary_emb, scaled("llama", rope("yarn", **YARN)).model.rotary_emb
    model.model.rotary_emb.inv_freq *= yarn.inv_freq / plain.inv_freq
    model.model.rotary_emb.attention_scaling = yarn.attention_scaling
    check(served(tmp_path / "long.gguf"), predict(model), without)
