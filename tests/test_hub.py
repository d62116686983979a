"""The real Hub client against a small Hub on the loopback interface."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, hf_hub_download, hf_hub_url

from checkpoints import GOLDEN_CHECKPOINT, INDEX, odd_config, write_checkpoint
from commands import rorqual
from rorqual import Engine
from rorqual.errors import CapacityError, ModelError
from rorqual.loading import load_model
from rorqual.weights.calibration import CALIBRATION
from rorqual.weights.source import open_source
from rorqual.weights.synthetic import SyntheticSource

REPOSITORY = "owner/tiny"
SMALL_FILES = {"config.json", INDEX, "tokenizer.json"}
SHARDS = {path.name for path in GOLDEN_CHECKPOINT.glob("*.safetensors")}


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits = {}
        self.asked, self.sent = [], []
        self.refusal = None
        self.push(GOLDEN_CHECKPOINT)

    def push(self, directory):
        self.files = {path.name: path.read_bytes() for path in directory.iterdir()} | {"modeling.py": b"1 / 0"}
        self.main = f"{len(self.commits) + 1:040x}"
        self.commits[self.main] = self.files


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        self.wfile.write(self.answer())

    def answer(self):
        hub = self.server
        hub.asked.append(self.path)
        if not self.path.startswith(f"/{REPOSITORY}/resolve/"):
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        if hub.refusal:
            return self.reply(*hub.refusal)
        revision, name = self.path.split("/", 5)[4:]
        commit = hub.main if revision == "main" else revision
        if (body := hub.commits[commit].get(name)) is None:
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET":
            hub.sent.append(name)
        return self.reply(200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(body).hexdigest()}"'}, body)

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(key, value)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with Hub() as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        assert hf_hub_url(REPOSITORY, "config.json").startswith(endpoint)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def assert_is_golden(source):
    source.open()
    assert torch.equal(source.read("head.weight", "cpu"), open_source(GOLDEN_CHECKPOINT).read("head.weight", "cpu"))


def test_weights_are_fetched_only_by_open_and_code_never(hub):
    source = open_source(REPOSITORY)
    assert (source.name, source.config.num_hidden_layers) == (REPOSITORY, 12)
    assert set(hub.sent) == SMALL_FILES
    assert_is_golden(source)
    assert sorted(hub.sent) == sorted(SMALL_FILES | SHARDS)


def test_a_downloaded_model_works_offline(hub, monkeypatch):
    open_source(REPOSITORY).open()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.asked.clear()
    assert_is_golden(open_source(REPOSITORY))
    assert not hub.asked


def test_offline_use_moves_to_a_new_commit_only_once_its_shards_are_here(hub, tmp_path, monkeypatch):
    def offline():
        with monkeypatch.context() as patch:
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
            (source := open_source(REPOSITORY)).open()
            return source

    open_source(REPOSITORY).open()
    newer = shutil.copytree(GOLDEN_CHECKPOINT, tmp_path / "newer")
    (newer / "generation_config.json").write_text("{}")
    hub.push(newer)
    planned = rorqual("plan", "--model", REPOSITORY, "--gpu-memory", "24GiB", "--ram", "16GiB")
    assert planned.status == 0 and "generation_config.json" in hub.sent, planned.err
    assert offline().directory.name == min(hub.commits)
    open_source(REPOSITORY).open()
    assert offline().directory.name == hub.main
    assert Path(hf_hub_download(REPOSITORY, "config.json", local_files_only=True)).parent.name == hub.main


def test_a_downloaded_model_works_when_the_hub_refuses(hub):
    open_source(REPOSITORY).open()
    hub.refusal = 403, {}
    assert_is_golden(open_source(REPOSITORY))


def test_the_drafters_calibration_is_fetched(hub):
    temperatures = (2.0,) * open_source(GOLDEN_CHECKPOINT).config.dspark_block_size
    hub.files[CALIBRATION] = json.dumps({"version": 1, "temperatures": temperatures}).encode()
    assert load_model(REPOSITORY, device="cpu").mtp.temperatures == temperatures


def test_the_sampling_defaults_are_fetched(hub):
    hub.files["generation_config.json"] = b'{"top_k": 7}'
    with Engine(REPOSITORY, device="cpu", max_model_len=64) as engine:
        assert engine.info.sampling_defaults["top_k"] == 7


def test_a_cache_that_knows_nothing_of_the_calibration_works_offline(hub, monkeypatch):
    for name in SMALL_FILES | SHARDS:
        hf_hub_download(REPOSITORY, name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_is_golden(open_source(REPOSITORY))


def test_all_files_come_from_the_commit_that_the_config_came_from(hub, tmp_path):
    source = open_source(REPOSITORY)
    hub.push(write_checkpoint(SyntheticSource(odd_config(), 0), tmp_path / "newer"))
    assert_is_golden(source)


def test_shards_of_a_part_that_the_config_turns_off_are_not_fetched(hub):
    config = json.loads(hub.files["config.json"])
    del config["vision_config"]
    hub.files["config.json"] = json.dumps(config).encode()
    assert_is_golden(open_source(REPOSITORY))
    assert SHARDS - set(hub.sent) == {"model-00001-of-00020.safetensors"}


def test_another_model_type_is_refused_after_the_config_alone(hub):
    hub.files["config.json"] = b'{"model_type": "gpt2"}'
    with pytest.raises(ModelError, match='model_type is "gpt2"'):
        open_source(REPOSITORY)
    assert hub.sent == ["config.json"]


def test_a_full_disk_is_reported_before_any_shard_is_fetched(hub, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=1 << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(CapacityError, match=r"needs .* GiB.* free.*HF_HUB_CACHE"):
        open_source(REPOSITORY).open()
    assert set(hub.sent) == SMALL_FILES


def test_a_new_commit_needs_room_only_for_the_shards_that_it_changes(hub, monkeypatch):
    open_source(REPOSITORY).open()
    usage = shutil.disk_usage(".")._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    hub.push(GOLDEN_CHECKPOINT)
    hub.sent.clear()
    assert_is_golden(open_source(REPOSITORY))
    assert not hub.sent
    hub.push(GOLDEN_CHECKPOINT)
    hub.files[min(SHARDS)] += b"changed"
    with pytest.raises(CapacityError):
        open_source(REPOSITORY).open()


def test_a_shard_that_only_xet_can_fetch_is_refused_before_any_other_is_fetched(hub, monkeypatch):
    monkeypatch.setattr(constants, "MAX_HTTP_DOWNLOAD_SIZE", max(len(hub.files[name]) for name in SHARDS) * 9 // 10)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    with pytest.raises(ModelError, match=r"only through Xet.*HF_HUB_DISABLE_XET"):
        open_source(REPOSITORY).open()
    assert not SHARDS & set(hub.sent)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("config.json", "has no config.json"),
        ("tokenizer.json", "has no tokenizer.json"),
        (INDEX, f"is missing model.safetensors, and has no {INDEX}"),
        (min(SHARDS), f"is missing {min(SHARDS)}"),
    ],
)
def test_a_file_that_the_repository_lacks_is_named(hub, name, cause):
    del hub.files[name]
    with pytest.raises(ModelError, match=cause):
        open_source(REPOSITORY).open()


@pytest.mark.parametrize(
    ("refusal", "cause"),
    [
        ((404, {"X-Error-Code": "RepoNotFound"}), "neither a directory here nor a model on the Hugging Face Hub"),
        ((401, {"X-Error-Code": "GatedRepo"}), "is gated.*hf auth login"),
        ((401, {"X-Error-Message": "Invalid credentials in Authorization header"}), "refuses the token.*HF_TOKEN"),
        ((403, {}), "the Hub did not provide it.*403"),
    ],
)
def test_a_refusal_by_the_hub_is_explained(hub, refusal, cause):
    hub.refusal = refusal
    with pytest.raises(ModelError, match=cause):
        open_source(REPOSITORY)


def test_offline_mode_is_named_when_the_model_is_not_cached(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="not in the Hugging Face cache, and HF_HUB_OFFLINE"):
        open_source(REPOSITORY)


@pytest.mark.parametrize("model", ["./tiny", "tiny", "models/tiny", "a/b/c", "owner/tiny/", "", Path(REPOSITORY)])
def test_a_mistyped_path_never_reaches_the_hub(hub, model):
    Path("models").mkdir()
    with pytest.raises(ModelError, match="There is no directory"):
        open_source(model)
    assert not hub.asked
