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

import pytest
import torch
from hf.common import close, logits
from hf.tiny import TRAINED, build, tokens
from hf.words import text, word_tokenizer

import ropewalk as rw

IDS = tokens(80)
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("extended")
    rw.extend(build(), 96).save_pretrained(path)
    word_tokenizer(model_max_length=TRAINED).save_pretrained(path)
    return str(path)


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


def test_the_harness_scores_the_whole_length(folder, tmp_path, monkeypatch):
    pytest.importorskip("lm_eval")
    from lm_eval.models.huggingface import HFLM

    model = rw.from_pretrained(folder)
    assert HFLM(model, tokenizer=folder).max_length == 96
    assert HFLM(folder, device="cpu").max_length == TRAINED

    (tmp_path / "data.jsonl").write_text(json.dumps({"start": text(IDS[:, :70]), "end": text(IDS[:, 70:])}))
    task = {"task": "local", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "data.jsonl"}}}
    task |= {"test_split": "test", "output_type": "loglikelihood", "doc_to_text": "start", "doc_to_target": " {{end}}"}
    (tmp_path / "local.yaml").write_text(json.dumps(task | {"metric_list": [{"metric": "perplexity"}]}))
    command = [sys.executable, "-m", "ropewalk", "lm-eval", "--model", "hf", "--model_args", f"pretrained={folder}"]
    command += ["--tasks", "local.yaml", "--device", "cpu", "--output_path", "out", "--log_samples"]
    environment = os.environ | OFFLINE | {"HF_DATASETS_CACHE": str(tmp_path / "cache"), "DISABLE_MULTIPROC": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (samples,) = tmp_path.glob("out/*/samples_*.jsonl")
    expected = torch.log_softmax(logits(model, IDS)[0, 69:-1], -1).gather(1, IDS[0, 70:, None]).sum()
    assert json.loads(samples.read_text())["perplexity"] == pytest.approx(expected.item(), rel=1e-5)


def test_eval_loads_the_saved_extension(folder):
    from ropewalk.evaluation.loading import Checkpoint

    checkpoint = Checkpoint.find(folder)
    assert checkpoint.trained_length == TRAINED
    close(logits(checkpoint.load_model(), IDS), logits(rw.extend(build(), 96), IDS))
