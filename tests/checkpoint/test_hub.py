"""Downloads, by the real client, from a mock hub on loopback that serves klein-9b's index."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save

from flux2_te import Encoder
from flux2_te.checkpoint.synthetic import byte_tokenizer
from flux2_te.outputs.stored import open_embeddings
from tests import references as ref

NO_WAITING = (
    "import time, flux2_te.cli; time.sleep = lambda _: None; flux2_te.cli.run()"  # to retry
)
REPOSITORY = "black-forest-labs/FLUX.2-klein-9B"
COMMIT = "1" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        repository, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        hub.requests.append((self.command, revision, name))
        body = hub.files.get(name)
        status, error = (200, None) if body else (404, "EntryNotFound")
        if repository != hub.repository:
            status, error = 404, "RepoNotFound"
        elif hub.gated:
            status, error = 401, "GatedRepo"
        self.send_response(hub.status or status)
        self.send_header("X-Repo-Commit", COMMIT)
        if error and not (hub.status or hub.mirror):
            self.send_header("X-Error-Code", error)
        body = b"" if error else body
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, folder):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.requests, server.gated = {}, [], False
    server.status, server.mirror, server.repository = None, False, REPOSITORY
    threading.Thread(target=server.serve_forever, daemon=True).start()
    environment = {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(tmp_path / "hf"),
        "HF_HUB_CACHE": str(tmp_path / "hf/hub"),
        "HF_TOKEN": "made-up",
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_ETAG_TIMEOUT": "10",
        "HF_HUB_DOWNLOAD_TIMEOUT": "10",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }

    def encode(model, *flags):
        arguments = ("encode", "a fox", "--model", model, "--device", "cpu", "--max-length", 32)
        return ref.run_python("-c", NO_WAITING, *arguments, *flags, **environment)

    server.encode = encode
    yield server
    server.shutdown()
    server.server_close()


def test_only_the_needed_files_are_fetched_and_only_once(hub, data, tmp_path):
    config = json.loads((data / "klein-9b/config.json").read_text())
    config |= {key: value for key, value in ref.SMALL.items() if key != "num_hidden_layers"}
    index = (data / "klein-9b/model.safetensors.index.json").read_bytes()
    local = ref.save_random_model(tmp_path / "local", num_hidden_layers=36)
    tensors, shards = load_file(local / "model.safetensors"), {}
    for name, shard in json.loads(index)["weight_map"].items():
        shards.setdefault(f"text_encoder/{shard}", {})[name] = tensors[name]
    hub.files = {name: save(some) for name, some in shards.items()} | {
        "text_encoder/config.json": json.dumps(config).encode(),
        "text_encoder/model.safetensors.index.json": index,
        "tokenizer/tokenizer.json": byte_tokenizer(),
        "transformer/diffusion_pytorch_model.safetensors": b"large",
    }

    assert "out of range" in hub.encode("klein-9b", "--layers", 37).stderr
    assert {name for *_, name in hub.requests} == {"text_encoder/config.json"}
    hub.requests.clear()

    run = hub.encode("klein-9b", "-o", "first.safetensors")
    assert run.returncode == 0, run.stderr
    assert sorted(name for verb, _, name in hub.requests if verb == "GET") == [
        *(f"text_encoder/model-0000{n}-of-00004.safetensors" for n in (1, 2, 3)),
        "text_encoder/model.safetensors.index.json",
        "tokenizer/tokenizer.json",
    ]
    assert {revision for _, revision, _ in hub.requests} == {COMMIT}
    expected = Encoder.load(local, device="cpu", max_length=32, dtype="bf16").encode("a fox")
    assert torch.equal(load_file("first.safetensors")["prompt_embeds"], expected.prompt_embeds)

    hub.requests.clear()
    assert hub.encode(REPOSITORY, "-o", "second.safetensors").returncode == 0
    assert hub.requests == []
    assert Path("first.safetensors").read_bytes() == Path("second.safetensors").read_bytes()


@pytest.mark.parametrize("mirror", [False, True])
def test_a_repository_in_the_transformers_layout_in_one_file(hub, tmp_path, mirror):
    hub.mirror = mirror
    local = ref.save_random_model(tmp_path / "local")
    hub.files = {path.name: path.read_bytes() for path in local.iterdir()}
    assert hub.encode(REPOSITORY).returncode == 0
    hub.requests.clear()
    if mirror:  # and another program has moved on to a later commit
        (main,) = tmp_path.glob("hf/hub/*/refs/main")
        main.write_text("2" * 40)
        (main.parents[1] / "snapshots" / ("2" * 40)).mkdir()
    assert hub.encode(REPOSITORY).returncode == 0
    assert hub.requests == []


@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        ("gated", ["is gated", "HF_TOKEN"]),
        ("unknown", ["neither a folder here nor a hub repository"]),
        ("down", ["could not be downloaded"]),
        (401, ["HF_TOKEN"]),
        (403, ["answered 403", "token may not"]),
        (404, ["answered 404", "HF_ENDPOINT"]),
        (429, ["answered 429", "wait"]),
    ],
)
def test_a_repository_out_of_reach_names_the_ways_out(hub, folder, trouble, words):
    hub.gated, hub.status = trouble == "gated", trouble if isinstance(trouble, int) else None
    if trouble == "down":
        hub.shutdown()
        hub.server_close()
    run = hub.encode("some/other" if trouble == "unknown" else "klein-9b")
    assert run.returncode == 1 and "Traceback" not in run.stderr
    assert all(word in run.stderr.splitlines()[-1] for word in [*words, "--model"])
    assert not list(folder.iterdir())


def test_a_preset_gets_its_pipelines_recipe_and_no_vision_tower(hub):
    pytest.importorskip("diffusers")
    from tests.recipes import models

    model, hub.repository = models.random_vl(), "Qwen/Qwen-Image-2.1"
    shards = {
        name: "vision.safetensors" if "visual" in name else "text.safetensors"
        for name in model.model.state_dict(prefix="model.")
    }
    hub.files = {
        "model_index.json": json.dumps({"_class_name": "QwenImage21Pipeline"}).encode(),
        "processor/tokenizer.json": byte_tokenizer(),
        "text_encoder/config.json": model.config.to_json_string().encode(),
        "text_encoder/model.safetensors.index.json": json.dumps({"weight_map": shards}).encode(),
        "text_encoder/text.safetensors": save(
            model.model.language_model.state_dict(prefix="model.language_model.")
        ),
    }
    run = hub.encode("qwen-image-2.1", "-o", "a.safetensors")
    assert run.returncode == 0, run.stderr
    assert open_embeddings(Path("a.safetensors")).metadata["recipe"] == "qwen-image-2.1"
    assert not any("vision" in name for *_, name in hub.requests)
