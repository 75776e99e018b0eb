"""`transformers serve` and lm-evaluation-harness, on a saved folder and past its trained length."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from functools import partialmethod
from unittest import mock

import pytest
import torch
from hf.common import close, logits
from hf.tiny import TRAINED, build, tokens
from hf.words import text, word_tokenizer
from transformers import AutoModelForCausalLM, PreTrainedModel

import ropewalk as rw
from ropewalk.cli import app
from ropewalk.hooks.transformers import extend_on_load

IDS = tokens(80)
OFFLINE = {"HF_HUB_OFFLINE": "1"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("extended")
    rw.extend(build(), 96).save_pretrained(path)
    word_tokenizer(model_max_length=TRAINED).save_pretrained(path)
    return str(path)


@pytest.fixture
def own_loader(monkeypatch):
    """The commands wrap transformers' loader for the rest of their process. This unwraps it after the test."""
    monkeypatch.setattr(PreTrainedModel, "from_pretrained", vars(PreTrainedModel)["from_pretrained"])
    yield
    extend_on_load.cache_clear()


def test_the_server_answers_as_the_extended_model(folder, tmp_path):
    for package in ("fastapi", "uvicorn", "openai"):
        pytest.importorskip(package)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "ropewalk", "serve", folder, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--device", "cpu", "--continuous-batching", "--cb-num-blocks", "16", "--cb-max-batch-tokens", "64"]
    log, opener = tmp_path / "log", urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def complete(ids):
        body = json.dumps({"model": folder, "prompt": text(ids), "max_tokens": 8, "temperature": 0}).encode()
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/v1/completions", body, {"Content-Type": "application/json"}
        )
        with opener.open(request, timeout=120) as response:
            return json.load(response)["choices"][0]["text"].split()

    with log.open("w") as file:
        server = subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | OFFLINE, start_new_session=True)
    try:
        deadline = time.monotonic() + 240
        while "Uvicorn running" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        answer = complete(IDS)
        with pytest.raises(urllib.error.HTTPError):
            complete(tokens(120))
        assert complete(IDS) == answer
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)  # with the model's own process
        server.wait()
    extended, stock = (
        text(model.generate(IDS, max_new_tokens=8)[0, 80:]).split() for model in (rw.extend(build(), 96), build())
    )
    assert answer == extended != stock


def test_the_harness_scores_the_whole_length(folder, tmp_path, monkeypatch, own_loader):
    pytest.importorskip("lm_eval")
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    # Indexing the harness's thousands of built-in tasks would take most of the time.
    monkeypatch.setattr(TaskManager, "__init__", partialmethod(TaskManager.__init__, include_defaults=False))
    model = rw.from_pretrained(folder)
    assert HFLM(model, tokenizer=folder).max_length == 96
    assert HFLM(folder, device="cpu").max_length == TRAINED

    (tmp_path / "data.jsonl").write_text(json.dumps({"start": text(IDS[:, :70]), "end": text(IDS[:, 70:])}))
    data = {"data_files": {"test": "data.jsonl"}, "cache_dir": str(tmp_path / "cache")}
    task = {"task": "local", "dataset_path": "json", "dataset_kwargs": data}
    task |= {"test_split": "test", "output_type": "loglikelihood", "doc_to_text": "start", "doc_to_target": " {{end}}"}
    (tmp_path / "local.yaml").write_text(json.dumps(task | {"metric_list": [{"metric": "perplexity"}]}))
    command = ["lm-eval", "--model", "hf", "--model_args", f"pretrained={folder}"]
    command += ["--tasks", "local.yaml", "--device", "cpu", "--output_path", "out", "--log_samples"]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["ropewalk"])
    with mock.patch.dict(os.environ, DISABLE_MULTIPROC="1"):  # the harness sets variables of its own too
        app(command, standalone_mode=False)
    (samples,) = tmp_path.glob("out/*/samples_*.jsonl")
    expected = torch.log_softmax(logits(model, IDS)[0, 69:-1], -1).gather(1, IDS[0, 70:, None]).sum()
    assert json.loads(samples.read_text())["perplexity"] == pytest.approx(expected.item(), rel=1e-5)


def test_the_programs_loader_may_ask_for_loading_info(folder, own_loader):
    extend_on_load()
    model, _ = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert model.config.max_position_embeddings == 96


def test_eval_loads_the_saved_extension(folder):
    from ropewalk.evaluation.loading import Checkpoint

    checkpoint = Checkpoint.find(folder)
    assert checkpoint.trained_length == TRAINED
    close(logits(checkpoint.load_model(), IDS), logits(rw.extend(build(), 96), IDS))
