"""Hugging Face Hub downloads: revisions, the cache and offline use, with a fake hub on loopback."""

import asyncio
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlparse

import pytest
from huggingface_hub import constants, hf_api, hf_hub_download

from batchscope.api import model_files
from batchscope.api.service import InferenceService
from batchscope.model.loading.source import find_model, find_model_config
from batchscope.settings import Settings
from batchscope.utils.errors import SetupError
from support.checkpoints import save_checkpoint

REPO_ID = "some/model"
OLD_COMMIT = "a" * 40  # also has the tag v1
NEW_COMMIT = "b" * 40


class FakeHub(ThreadingHTTPServer):
    """Serves the repository REPO_ID. `files_by_commit` maps a commit to {file name: content}."""

    def __init__(self, files_by_commit):
        super().__init__(("127.0.0.1", 0), FakeHubHandler)
        self.files_by_commit = files_by_commit
        self.main_commit = OLD_COMMIT
        self.is_available = True
        self.downloaded_files = []


class FakeHubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        # After REPO_ID, a path is /ACTION/REVISION/FILE_NAME, or a prefix of that.
        route = unquote(urlparse(self.path).path).partition(REPO_ID)[2].removeprefix("/")
        action, _, arguments = route.partition("/")
        revision, _, file_name = arguments.partition("/")
        commits_by_ref = {"": hub.main_commit, "main": hub.main_commit, "v1": OLD_COMMIT}
        commit = commits_by_ref.get(revision, revision)
        if not hub.is_available:
            self.write_response(b"", status=403)
            return
        if commit not in hub.files_by_commit:
            self.write_response(b"", status=404, error_code="RevisionNotFound")
            return
        files = hub.files_by_commit[commit]
        if action == "resolve":
            if self.command == "GET":
                hub.downloaded_files.append(file_name)
            self.write_response(files[file_name], commit=commit)
        elif action == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(content), "oid": compute_oid(content)}
                for name, content in files.items()
            ]
            self.write_response(json.dumps(tree).encode())
        else:
            siblings = [{"rfilename": name} for name in files]
            model_info = {"id": REPO_ID, "sha": commit, "siblings": siblings}
            self.write_response(json.dumps(model_info).encode())

    do_HEAD = do_GET

    def write_response(self, body, status=200, error_code="", commit=""):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", compute_oid(body))
        self.send_header("X-Error-Code", error_code)
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments): ...


def compute_oid(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture(scope="module")
def files_by_commit(tmp_path_factory):
    def make_files(eos_token_id):
        directory = tmp_path_factory.mktemp("hub")
        save_checkpoint(directory, eos_token_id=eos_token_id, max_shard_size="200KB")
        files = {path.name: path.read_bytes() for path in directory.iterdir()}
        return files | {"scores.json": b"{}"}  # a file that loading does not require

    return {OLD_COMMIT: make_files(eos_token_id=1), NEW_COMMIT: make_files(eos_token_id=2)}


@pytest.fixture
def hub(files_by_commit, tmp_path, monkeypatch):
    with FakeHub(files_by_commit) as hub:
        url = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        url_template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        threading.Thread(target=lambda: hub.serve_forever(poll_interval=0.01), daemon=True).start()
        yield hub
        hub.shutdown()


def resolve_commit(revision=None):
    return Path(find_model(REPO_ID, revision).directory).name


def test_default_revision_follows_main_and_an_explicit_revision_is_pinned(hub, tiny):
    def assert_revisions_resolve():
        assert resolve_commit() == NEW_COMMIT
        assert resolve_commit("v1") == OLD_COMMIT
        assert resolve_commit(OLD_COMMIT) == OLD_COMMIT

    assert resolve_commit() == OLD_COMMIT
    hub.main_commit = NEW_COMMIT
    assert_revisions_resolve()
    assert find_model(REPO_ID, "v1").eos_token_ids == (1,)
    for model in (REPO_ID, str(tiny), "smollm2-135m"):
        with pytest.raises(SetupError, match="--revision"):
            find_model(model, "v2")
    hub.is_available = False
    assert_revisions_resolve()


def test_offline_use_needs_only_the_required_files_in_the_cache(hub):
    snapshot_directory = Path(find_model(REPO_ID).directory)
    hub.is_available = False
    (snapshot_directory / "scores.json").unlink()
    assert resolve_commit() == OLD_COMMIT
    next(snapshot_directory.glob("model-*.safetensors")).unlink()
    with pytest.raises(SetupError, match=r"not cached.*network"):
        resolve_commit()


@pytest.mark.parametrize(
    "download_config",
    [lambda: find_model_config(REPO_ID), lambda: hf_hub_download(REPO_ID, "config.json")],
)
def test_cached_model_works_offline_after_a_newer_config_is_downloaded(hub, download_config):
    assert resolve_commit() == OLD_COMMIT
    hub.main_commit = NEW_COMMIT
    download_config()
    hub.is_available = False
    assert resolve_commit() == OLD_COMMIT
    with pytest.raises(SetupError, match="not cached"):
        resolve_commit(NEW_COMMIT)


def test_downloads_wait_for_the_engine_handshake_but_a_cached_model_does_not(hub, monkeypatch):
    class FailingEngineClient:
        async def receive_during_startup(self):
            raise SetupError("The GPU is unusable.")

    def assert_startup_fails(**setting_overrides):
        settings = Settings(model=REPO_ID, **setting_overrides)
        with pytest.raises(SetupError, match="unusable"):
            asyncio.run(InferenceService.from_settings(settings, FailingEngineClient()))

    tokenizer_sources = []
    tokenizer_class = model_files.Tokenizer

    def record_and_load_tokenizer(source):
        tokenizer_sources.append(source)
        return tokenizer_class(source)

    monkeypatch.setattr(model_files, "Tokenizer", record_and_load_tokenizer)
    assert_startup_fails()
    assert not hub.downloaded_files
    assert not tokenizer_sources

    # The model is cached from here on, but the adapter and the newer revision are not.
    cached_source = find_model(REPO_ID)
    hub.downloaded_files.clear()
    assert_startup_fails(lora=REPO_ID)
    assert_startup_fails(revision=NEW_COMMIT)
    assert not hub.downloaded_files
    assert not tokenizer_sources

    assert_startup_fails()
    assert tokenizer_sources == [cached_source]


@pytest.mark.parametrize("find", [find_model, find_model_config])
def test_unsupported_quantization_is_rejected_before_the_weights_are_downloaded(hub, find):
    files = hub.files_by_commit[NEW_COMMIT]
    awq_config = json.loads(files["config.json"]) | {"quantization_config": {"quant_method": "awq"}}
    hub.files_by_commit = {
        OLD_COMMIT: {"Q4_0/model.gguf": b"GGUF"},
        NEW_COMMIT: files | {"config.json": json.dumps(awq_config).encode()},
    }
    for commit, message in ((OLD_COMMIT, "GGUF"), (NEW_COMMIT, "awq")):
        hub.main_commit = commit
        with pytest.raises(SetupError, match=message):
            find(REPO_ID)
    assert hub.downloaded_files == ["config.json"]
