"""`verify` on the folders and the caches that `encode` writes."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from flux2_te.checkpoint.containers.synthetic import RandomTensor
from tests import mistral

CAPTIONS = ["a cat", "two owls on a roof", "an old pier at dawn, in fog", "a fox", "a kite!"]
MODEL = ("--model", "tiny", "--layers", "1,2")
OUTPUTS = {
    "folder": ("-o", "out/"),
    "npy": ("-o", "out/", "--format", "npy"),
    "comfyui": ("-o", "out/", "--format", "comfyui"),
    "musubi": ("-o", "out/", "--format", "musubi"),
    "ai-toolkit": ("--format", "ai-toolkit"),
    "simpletuner": ("-o", "out/", "--format", "simpletuner"),
}


@pytest.fixture(autouse=True)
def photos(folder):
    Path("photos").mkdir()
    for number, caption in enumerate(CAPTIONS):
        Path(f"photos/{number}.png").write_text("an image")
        Path(f"photos/{number}.txt").write_text(caption)


def encode(cli, *flags):
    result = cli("encode", "--file", "photos", *MODEL, "--max-length", 64, *flags)
    assert result.code == 0, result.err


@pytest.mark.parametrize("is_right", [True, False])
@pytest.mark.parametrize(
    ("kind", "recipe"),
    [(kind, "klein") for kind in OUTPUTS]
    + [(kind, "z-image") for kind in OUTPUTS if kind != "comfyui"],
)
def test_what_encode_wrote_is_judged(cli, monkeypatch, kind, recipe, is_right):
    with monkeypatch.context() as patch:
        if not is_right:
            read_into = RandomTensor.read_into
            patch.setattr(RandomTensor, "read_into", lambda t, to: read_into(t, to) or to.mul_(1.1))
        needs_arch = recipe == "klein" and kind in ("musubi", "ai-toolkit")
        encode(cli, *OUTPUTS[kind], "--recipe", recipe, *["--arch", "klein-4b"] * needs_arch)
    path = "photos/_t_e_cache" if kind == "ai-toolkit" else "out"
    result = cli("verify", path, *MODEL, *["--recipe", recipe] * (kind == "simpletuner"))
    assert "checked: 4 of the " in result.out, result.err
    assert (result.code, "FAILED" in result.out) == (int(not is_right), not is_right)


def test_a_folder_needs_no_flag(cli):
    assert cli("encode", "--file", "photos", "--model", "tiny", "-o", "out/").code == 0
    assert cli("verify", "out").code == 0


def test_a_file_under_another_prompts_name_fails(cli, refused):
    encode(cli, *OUTPUTS["npy"])
    assert "does not say which model" in refused("verify", "out")
    rows = [json.loads(line) for line in Path("out/manifest.jsonl").read_text().splitlines()]
    np.save(Path("out", rows[2]["file"]), np.load(Path("out", rows[1]["file"])))
    assert "FAILED" in cli("verify", "out", *MODEL).out


def test_simpletuners_cache_is_matched_to_its_settings(cli, refused, tmp_path):
    dev = ("--model", mistral.save(tmp_path / "dev", num_hidden_layers=2))
    encode(cli, *OUTPUTS["simpletuner"], *dev, "--max-length", 256)
    assert cli("verify", "out", *MODEL, *dev).code == 0
    assert "other weights or settings" in refused("verify", "out", *MODEL)


def test_a_folder_with_no_embeddings_is_named(refused):
    assert "no embeddings that flux2-te wrote" in refused("verify", "photos")


def test_simpletuners_files_are_checked_or_the_cause_is_named(cli, refused):
    for path in Path("photos").glob("*.txt"):
        path.rename(path.with_suffix(".caption"))
    encode(cli, *OUTPUTS["simpletuner"], "--caption-ext", "caption")
    assert "checked: 4 of the 6" in cli("verify", "out", *MODEL).out
    for path in Path("out").glob("*.pt"):
        before = path.stat()
        path.write_bytes(bytes(before.st_size))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "is damaged" in refused("verify", "out", *MODEL)
    Path("photos").rename("moved")
    assert "nothing was verified" in refused("verify", "out", *MODEL)
