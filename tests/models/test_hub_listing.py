"""A hub failure never changes which model loads. The hub is a mock server on the loopback interface."""

import hashlib
import http.server
import json
import threading

import pytest
from huggingface_hub import constants

import flaxtune as ft
from flaxtune.models.pretrained_config import read_card
from tests.helpers.tiny_models import update_json, write_tiny_bert

MODEL_NAME = "mock-owner/mock-model"
COMMIT_HASH = "a" * 40


class MockHubHandler(http.server.BaseHTTPRequestHandler):
    """Serves `server.files`, or status 400 if the path contains one of `server.failing_paths`."""

    def do_GET(self):
        self.server.requests.append(self.path)
        files = self.server.files
        if any(substring in self.path for substring in self.server.failing_paths):
            return self.send_content(400)
        if "/tree/" in self.path:
            entries = [
                {"type": "file", "path": path, "size": len(files[path]), "oid": COMMIT_HASH} for path in files
            ]
            return self.send_content(200, json.dumps(entries).encode())
        content = files.get(self.path.split("/", 5)[-1])
        return self.send_content(404) if content is None else self.send_content(200, content)

    do_HEAD = do_GET

    def send_content(self, status, content=b""):
        self.send_response(status)
        self.send_header("X-Repo-Commit", COMMIT_HASH)
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serve a model with CLS pooling, a Dense module and a prompt to a client with an empty cache."""
    directory = write_tiny_bert(tmp_path / "model", pooling="cls", normalize=True)
    update_json(directory / "config.json", {"label_names": None})
    prompts = {"prompts": {"query": "a "}, "default_prompt_name": "query"}
    update_json(directory / "config_sentence_transformers.json", prompts)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler)
    server.expected_card = read_card(directory)
    server.files = {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*.*")
    }
    server.failing_paths = []
    server.requests = []
    endpoint = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("failing_paths", [[], ["/api/"]])
def test_card_is_independent_of_the_file_listing(hub, failing_paths):
    hub.failing_paths = failing_paths
    card = ft.load_pretrained(MODEL_NAME)[1]
    assert card == hub.expected_card
    assert (card.architecture.pooling, len(card.architecture.projections), card.prompt) == ("cls", 1, "a ")
    assert any("/tree/" in path for path in hub.requests)


@pytest.mark.parametrize("failing_paths", [[], ["/api/"]])
def test_cached_model_loads_without_requests(hub, failing_paths):
    hub.failing_paths = failing_paths
    card = ft.load_pretrained(MODEL_NAME)[1]
    hub.requests.clear()
    assert ft.load_pretrained(MODEL_NAME)[1] == card
    assert not hub.requests


@pytest.mark.parametrize("failing_paths", [[], ["/api/"]])
def test_cached_encoder_without_optional_files_loads_offline(hub, failing_paths, monkeypatch):
    hub.failing_paths = failing_paths
    hub.files = {name: hub.files[name] for name in ("config.json", "tokenizer.json", "model.safetensors")}
    card = ft.load_pretrained(MODEL_NAME)[1]
    assert card.architecture.pooling == "mean"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert ft.load_pretrained(MODEL_NAME)[1] == card


@pytest.mark.parametrize("failing_paths", [[], ["/api/"]])
@pytest.mark.parametrize(
    "file_name",
    [
        "modules.json",
        "config_sentence_transformers.json",
        "sentence_bert_config.json",
        "tokenizer_config.json",
        "1_Pooling/config.json",
        "3_Dense/model.safetensors",
    ],
)
def test_unavailable_file_is_reported_online_and_offline_and_downloaded_on_retry(
    hub, failing_paths, file_name, monkeypatch
):
    hub.failing_paths = [*failing_paths, file_name]
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        with pytest.raises(ft.InputError, match=f"download of {file_name} from the hub failed"):
            ft.load_pretrained(MODEL_NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    hub.failing_paths = []
    assert ft.load_pretrained(MODEL_NAME)[1] == hub.expected_card
