"""Hub ids, against a stand-in for the hub on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants, file_download

import ropewalk as rw

FILES = {
    "/owner/name/resolve/main/config.json": {"model_type": "llama", "head_dim": 8},
    "/owner/name/resolve/v2/config.json": {"model_type": "llama", "head_dim": 16},
    "/owner/name/resolve/v2/original/params.json": {"dim": 64, "n_heads": 2, "n_layers": 1, "multiple_of": 8},
    "/owner/video/resolve/main/model_index.json": {"transformer": ["diffusers", "WanTransformer3DModel"]},
    "/owner/video/resolve/main/transformer/config.json": {"_class_name": "WanTransformer3DModel"},
}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.append(self.path)
        body = json.dumps(FILES.get(self.path)).encode()
        status, code = self.server.failure or ((200, "") if self.path in FILES else (404, "EntryNotFound"))
        self.send_response(status)
        commit = hashlib.sha1(self.path.split("/")[4].encode()).hexdigest()
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
        for name, value in (headers | {"X-Error-Code": code}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = HTTPServer(("127.0.0.1", 0), Hub)
    server.asked, server.failure = [], None
    address = f"http://127.0.0.1:{server.server_port}"
    settings = {"ENDPOINT": address, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": False}
    settings |= {"HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}"}
    settings |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True, "HF_HUB_DISABLE_TELEMETRY": True}
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    assert file_download.hf_hub_url("a/b", "c").startswith(address)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_only_the_config_is_fetched(hub):
    assert rw.load("owner/name") == rw.Rope(8)
    assert set(hub.asked) == {"/owner/name/resolve/main/config.json"}


def test_revisions_subfolders_and_pipelines(hub):
    assert rw.load("owner/name", revision="v2") == rw.load("owner/name@v2") == rw.Rope(16)
    assert rw.load("owner/name@v2", subfolder="original") == rw.Rope(32, pairing="interleaved")
    assert rw.load("owner/video").axes == rw.axial([44, 42, 42])
    for options, message in [({"subfolder": "x"}, "has no x/config.json"), ({"subfolder": "../x"}, "inside")]:
        with pytest.raises(rw.RopeError, match=message):
            rw.load("owner/name", **options)


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (403, "", "forbids"),
        (429, "", "limits your requests"),
        (503, "", "status 503"),
        (403, "GatedRepo", "gated"),
        (404, "RepoNotFound", "no such model"),
        (404, "RevisionNotFound", "no revision"),
    ],
)
def test_a_failure_is_named_without_retries(hub, status, code, message):
    hub.failure = status, code
    with pytest.raises(rw.RopeError, match=f"owner/name is not a local path.*{message}"):
        rw.load("owner/name")
    assert len(hub.asked) == 1


def test_a_hub_that_is_down_leaves_the_cache(hub, monkeypatch):
    rw.load("owner/name"), rw.load("owner/video")
    hub.shutdown()
    hub.server_close()
    monkeypatch.setattr("time.sleep", lambda seconds: pytest.fail("waited for a retry"))
    assert rw.load("owner/name") == rw.Rope(8)
    assert rw.load("owner/video").head_dim == 128
    with pytest.raises(rw.RopeError, match="cannot be reached"):
        rw.load("owner/name@v2")
