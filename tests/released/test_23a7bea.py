"""Every kind of output that 23a7bea wrote opens whole, and its job has nothing left to do.

The files in `23a7bea/` came from the commands below. Never regenerate them.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import flux2_te
from tests.released.test_released import FLAGS, PROMPTS, RELEASED, encode

FOLDERS = {
    "folder": (),
    "folder-npy": ("--format", "npy", "--dtype", "fp16"),
    "folder-z-image": ("--recipe", "z-image"),
}
CACHES = {
    "musubi": ("-o", "musubi/", "--arch", "klein-4b"),
    "ai-toolkit": ("--arch", "klein-4b"),
    "simpletuner": ("-o", "simpletuner/"),
    "comfyui": ("-o", "comfyui/"),
}


@pytest.fixture(autouse=True)
def released(folder):
    shutil.copytree(RELEASED / "23a7bea", folder, dirs_exist_ok=True)


def embeddings():
    paths = (path for path in Path().rglob("*") if path.suffix in (".safetensors", ".npy", ".pt"))
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


@pytest.mark.parametrize("name", FOLDERS)
def test_a_folder(cli, name):
    recipe = "z-image" if name == "folder-z-image" else "klein"
    encoder = flux2_te.Encoder.load(
        "tiny", recipe=recipe, layers=[2], max_length=64, precision="fp32", device="cpu"
    )
    before = embeddings()
    for more in ((), (), ("--check", "--prune")):
        items = list(flux2_te.load(name))
        assert [item["prompt"] for item in items] == PROMPTS
        for item in items:
            stored, expected = item["prompt_embeds"], encoder.encode(item["prompt"])
            torch.testing.assert_close(stored, expected.prompt_embeds[0].to(stored.dtype))
            assert torch.equal(item["attention_mask"], expected.attention_mask[0])
        job = ("encode", "--file", "prompts.txt", "-o", name, *FOLDERS[name], *FLAGS, *more)
        assert "0 encoded, 2 already there" in cli(*job).err
    assert embeddings() == before


@pytest.mark.parametrize("tool", CACHES)
def test_a_tools_cache(cli, tool):
    before = embeddings()
    new = 1 if tool == "ai-toolkit" else 0  # for its later releases: the caption with a comma
    for more, count in (((), new), ((), 0), (("--check", "--prune"), 0)):
        result = cli("encode", "--file", "images", "--format", tool, *CACHES[tool], *FLAGS, *more)
        assert result.code == 0 and f" {count} written" in result.err
    after = embeddings()
    assert after.items() >= before.items() and len(after) == len(before) + new


def test_single_files(cli):
    expected = encode(PROMPTS).prompt_embeds.cpu()
    stacked = load_file("stacked.safetensors")["prompt_embeds"]
    torch.testing.assert_close(stacked, expected.bfloat16())
    torch.testing.assert_close(torch.from_numpy(np.load("stacked.npy")), expected.half())
    for name in ("stacked.safetensors", "one.safetensors"):
        assert PROMPTS[0] in cli("inspect", name).out
