"""Downloads, by the real client, from a mock hub on loopback that serves klein-9b's index."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save

from flux2_te import Encoder
from flux2_te.checkpoint.containers.synthetic import byte_tokenizer
from flux2_te.checkpoint.sources import open_source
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
        elif name in hub.broken:
            status, error = 403, "Broken"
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
    server.broken = ()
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

    def encode(model, *flags, offline=False):
        arguments = ("encode", "a fox", "--model", model, "--device", "cpu", "--max-length", 32)
        return ref.run_python(
            "-c",
            NO_WAITING,
            *arguments,
            *flags,
            **environment | {"HF_HUB_OFFLINE": str(int(offline))},
        )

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
@pytest.mark.parametrize("repository", [REPOSITORY, "someone/encoder"])
def test_a_repository_in_the_transformers_layout_in_one_file(hub, tmp_path, mirror, repository):
    hub.mirror, hub.repository = mirror, repository
    local = ref.save_random_model(tmp_path / "local")
    hub.files = {path.name: path.read_bytes() for path in local.iterdir()}
    assert hub.encode(repository).returncode == 0
    hub.requests.clear()
    if mirror:  # and another program has moved on to a later commit
        (main,) = tmp_path.glob("hf/hub/*/refs/main")
        main.write_text("2" * 40)
        (main.parents[1] / "snapshots" / ("2" * 40)).mkdir()
    assert hub.encode(repository).returncode == 0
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


def test_only_a_folder_with_a_model_hides_a_preset(qwen, folder):
    (folder / "dev").mkdir()
    shutil.copytree(qwen, folder / "klein-4b")
    assert open_source("dev").name == "black-forest-labs/FLUX.2-dev"
    assert open_source("klein-4b").name == str(folder / "klein-4b")


def as_pipeline(folder):
    """A model's files, as a diffusers repository has them."""
    places = {"tokenizer.json": "tokenizer"}
    return {
        f"{places.get(p.name, 'text_encoder')}/{p.name}": p.read_bytes() for p in folder.iterdir()
    }


def put_in_cache(hub, tmp_path, *names):
    """As `hf download` does for some of a repository's files. It notes nothing as missing."""
    root = tmp_path / f"hf/hub/models--{hub.repository.replace('/', '--')}"
    for name, data in {f"snapshots/{COMMIT}/{n}": hub.files[n] for n in names}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    (root / "refs").mkdir()
    (root / "refs/main").write_text(COMMIT)
    return root / "snapshots" / COMMIT


def recipe_of(hub, model, **how):
    run = hub.encode(model, "--layers", 1, **how)
    assert run.returncode == 0, run.stderr
    return open_embeddings(Path(run.stdout.strip())).metadata["recipe"]


def test_a_preset_settles_the_recipe_with_no_index_and_no_network(hub, qwen, tmp_path):
    hub.repository, hub.files = "Tongyi-MAI/Z-Image-Turbo", as_pipeline(qwen)
    snapshot = put_in_cache(hub, tmp_path, *hub.files)
    assert recipe_of(hub, "z-image", offline=True) == recipe_of(hub, snapshot) == "z-image"
    assert hub.requests == []


def test_another_repositorys_index_is_fetched_or_asked_for(hub, qwen, tmp_path):
    hub.repository, hub.files = "someone/turbo", as_pipeline(qwen)
    snapshot = put_in_cache(hub, tmp_path, *hub.files)
    hub.files["model_index.json"] = b'{"_class_name": "ZImagePipeline"}'
    assert "model_index.json of" in hub.encode(hub.repository, offline=True).stderr
    assert "--recipe" in hub.encode(snapshot).stderr
    assert (
        recipe_of(hub, hub.repository) == recipe_of(hub, hub.repository, offline=True) == "z-image"
    )


@pytest.mark.parametrize("repository", [REPOSITORY, "someone/tuned"])
def test_a_download_that_breaks_at_the_adapter_never_runs_without_it(hub, tmp_path, repository):
    peft = pytest.importorskip("peft")
    local = ref.save_random_model(tmp_path / "local")
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(ref.load_model(local), lora).save_pretrained(local)
    hub.repository, hub.files = repository, {p.name: p.read_bytes() for p in local.iterdir()}
    hub.broken = ["adapter_config.json"]
    assert hub.encode(repository).returncode == hub.encode(repository, offline=True).returncode == 1
    hub.broken = ()
    assert hub.encode(repository, "-o", "a.safetensors").returncode == 0
    expected = Encoder.load(local, device="cpu", max_length=32, dtype="bf16").encode("a fox")
    assert torch.equal(load_file("a.safetensors")["prompt_embeds"], expected.prompt_embeds)


def test_the_image_models_config_at_the_top_is_not_the_encoders(hub, qwen, tmp_path):
    hub.repository = "black-forest-labs/flux-3-image-klein"
    hub.files = as_pipeline(qwen) | {"config.json": b'{"hidden_size": 3072}'}
    put_in_cache(hub, tmp_path, "config.json")
    run = hub.encode("flux3", "--recipe", "klein", "--dry-run")
    assert run.returncode == 0, run.stderr


def test_devs_tokenizer_config_is_fetched_for_its_side(hub, tmp_path):
    from tests import mistral

    hub.repository = "black-forest-labs/FLUX.2-dev"
    hub.files = as_pipeline(mistral.save(tmp_path / "dev", num_hidden_layers=2))
    put_in_cache(hub, tmp_path, *hub.files)
    hub.files["tokenizer/tokenizer_config.json"] = b'{"padding_side": "right"}'
    assert recipe_of(hub, "dev") == "dev-right"


def test_a_cached_model_needs_no_network_for_a_file_that_is_only_checked(hub, tmp_path):
    local = ref.save_random_model(tmp_path / "local")
    hub.repository = "someone/qwen"
    hub.files = {path.name: path.read_bytes() for path in local.iterdir()}
    hub.files["tokenizer_config.json"] = b"{}"
    hub.broken = ("chat_template.jinja", "special_tokens_map.json", "added_tokens.json")
    assert hub.encode(hub.repository).returncode == 0
    assert hub.encode(hub.repository, offline=True).returncode == 0
    hub.broken, hub.files["chat_template.jinja"] = (), b"Draw this."
    assert "a chat template" in hub.encode(hub.repository).stderr
