"""A workflow through the HTTP API of the real ComfyUI, with the node installed as users do it."""

import json
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import torch

from flux2_te.verify.accuracy import row_errors
from tests import references as ref


def call(url, body=None):
    request = Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
    with build_opener(ProxyHandler({})).open(request, timeout=60) as reply:
        return json.load(reply)


def until(process, log, get):
    for _ in range(1800):
        assert process.poll() is None, log.read_text()
        with suppress(OSError):
            if result := get():
                return result
        time.sleep(0.1)
    pytest.fail(log.read_text())


@pytest.fixture
def run_workflow(comfyui_folder, klein, tmp_path, cli):
    base, log = tmp_path / "base", tmp_path / "log"
    for name in ("custom_nodes", "models/text_encoders", "page"):
        (base / name).mkdir(parents=True)
    shutil.copy(klein.with_name("klein.safetensors"), base / "models/text_encoders")
    shutil.copy(Path(__file__).with_name("small_models.py"), base / "custom_nodes")
    assert cli("install-comfyui", base).code == 0
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, comfyui_folder / "main.py", "--cpu", "--disable-api-nodes"]
    command += ["--listen", "127.0.0.1", "--port", str(port), "--base-directory", base]
    command += ["--front-end-root", base / "page", "--database-url", "sqlite:///:memory:"]
    with log.open("wb") as out:
        process = subprocess.Popen(command, stdout=out, stderr=out, env=ref.python_environment())
    url = f"http://127.0.0.1:{port}"

    def run(workflow):
        until(process, log, lambda: call(f"{url}/object_info/Flux2TELoader"))
        job = call(f"{url}/prompt", {"prompt": workflow})["prompt_id"]
        result = until(process, log, lambda: call(f"{url}/history/{job}"))[job]
        assert result["status"]["status_str"] == "success", log.read_text()
        return result["outputs"], log.read_text()

    yield run
    process.kill()
    process.wait()


def rewrite_and_encode(name, loader, inputs, path):
    clip = [f"{name} loader", 0]
    writing = {"clip": clip, "prompt": "a fox", "max_length": 5, "sampling_mode": "off"}
    nodes = {
        "loader": (loader, {"clip_name": "klein.safetensors", **inputs}),
        "write": ("TextGenerate", writing),
        "show": ("PreviewAny", {"source": [f"{name} write", 0]}),
        "encode": ("CLIPTextEncode", {"clip": clip, "text": [f"{name} write", 0]}),
        "save": ("SaveConditioning", {"conditioning": [f"{name} encode", 0], "path": str(path)}),
    }
    return {
        f"{name} {step}": {"class_type": kind, "inputs": given}
        for step, (kind, given) in nodes.items()
    }


def test_a_workflow_writes_and_encodes_as_with_load_clip(run_workflow, tmp_path):
    ours, theirs = tmp_path / "ours.pt", tmp_path / "theirs.pt"
    workflow = rewrite_and_encode("ours", "Flux2TELoader", {"recipe": "z-image"}, ours)
    workflow |= rewrite_and_encode("theirs", "CLIPLoader", {"type": "lumina2"}, theirs)
    outputs, log = run_workflow(workflow)
    assert outputs["ours show"] == outputs["theirs show"] != {"text": [""]}
    assert row_errors(torch.load(ours), torch.load(theirs)).max() < 1e-3
    assert "running on cpu in fp32" in log and "own encoder is used" not in log
