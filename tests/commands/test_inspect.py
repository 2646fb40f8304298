import json
import re
from pathlib import Path

import numpy as np
import pytest

from tests import references as ref


def words(text):
    return " ".join(text.split())


def test_a_model(cli, qwen):
    about = json.loads(cli("inspect", qwen, "--json", "--device", "cpu").out)
    trunk = ref.load_model(qwen).model
    needed = sum(
        p.numel() for part in (trunk.embed_tokens, trunk.layers[:27]) for p in part.parameters()
    )
    assert about["config"]["family"] == "qwen3" and about["layers_needed"] == 27
    assert about["matrices"] == {"bfloat16": 1 + 27 * 7}
    assert about["stored_bytes_needed"] == 2 * needed
    assert about["plan"]["backend"] == {"choice": "torch", "why": "Triton needs a CUDA GPU"}
    table = cli("inspect", qwen, "--device", "cpu").out
    assert "Device cpu (as asked)" in words(table) and "qwen3, 28 layers of width 48" in table
    assert not re.search(r"[a-z]_[a-z]", table.replace(str(qwen), ""))


def test_a_model_that_cannot_run_as_asked_is_still_described(cli):
    result = cli("inspect", "tiny", "--device", "cuda:99")
    assert result.code == 0 and "Cannot run --device cuda:99" in words(result.out)


def test_an_embedding_file(cli):
    for name in ("a.safetensors", "a.npy"):
        cli("encode", "[b]a\x1b fox", "--model", "tiny", "-o", name, "--dtype", "fp32")
    about = json.loads(cli("inspect", "a.safetensors", "--json").out)
    assert (about["prompts"], about["model"]) == (["[b]a\x1b fox"], "tiny")
    assert (about["shape"], about["layers"]) == ([1, 512, 192], [9, 18, 27])
    expected = np.linalg.norm(np.load("a.npy")[0, :, 64:128], axis=1)
    assert about["row_norms"][1]["norms"] == pytest.approx(expected, rel=1e-5)
    assert r"Prompt '[b]a\x1b fox'" in words(cli("inspect", "a.safetensors").out)


def test_the_picture_shows_large_zero_and_nan_rows(cli):
    np.save("a.npy", np.array([1, 100, 0, np.nan, 1], np.float32)[None, :, None].repeat(3, 2))
    assert "third 2 ▁█_!▁ 1 to 100 third 3" in words(cli("inspect", "a.npy").out)


def test_other_files_are_refused(refused):
    np.save("a.npy", np.ones(3))
    assert "a.npy: it holds float64 [3]" in refused("inspect", "a.npy")


@pytest.mark.parametrize(
    ("output", "flags"),
    [
        ("out/", ()),
        ("out/", ("--format", "npy")),
        ("out/", ("--format", "musubi", "--arch", "klein-4b")),
        ("out.safetensors", ()),
        ("out/", ("--model", "tiny-vl", "--recipe", "krea-2")),
        ("out.safetensors", ("--model", "tiny-vl", "--recipe", "krea-2")),
    ],
)
def test_what_a_job_wrote_is_described_with_its_cuts(cli, output, flags):
    fits = 40 - (13 if "krea-2" in flags else 25)  # the rest of 40 rows is the template's
    Path("images").mkdir()
    for name, size in zip("abcd", (1, fits, fits + 1, 80), strict=True):
        Path(f"images/{name}.png").touch()
        Path(f"images/{name}.txt").write_text(name * size)
    job = ("encode", "--file", "images", "-o", output, "--layers", 0, "--max-length", 40)
    assert cli(*job, "--model", "tiny", *flags).err.count("is cut to") == 2
    about = json.loads(cli("inspect", output, "--json").out)
    assert about["cut"] == 2 and "Cut prompts 2" in words(cli("inspect", output).out)
    if output == "out/":
        sizes = [
            file.stat().st_size
            for file in Path("out").iterdir()
            if file.suffix in (".npy", ".safetensors")
        ]
        assert (about["files"], about["stored_bytes"]) == (4, sum(sizes))
        assert (
            sum(bar["prompts"] for bar in about["tokens"]) == 4
            and about["tokens"][-1]["prompts"] == 1
        )
        assert "npy" in flags or about["model"].startswith("tiny")


def test_ai_toolkits_cache_is_found_from_either_folder(cli, refused):
    Path("images/other").mkdir(parents=True)
    Path("images/a.png").touch()
    Path("images/a.txt").write_text("a fox")
    job = ("encode", "--file", "images", "-o", "images/", "--model", "tiny")
    cli(*job, "--format", "ai-toolkit", "--arch", "klein-4b")
    about = json.loads(cli("inspect", "images", "--json").out)
    assert about["files"] == len(list(Path("images/_t_e_cache").glob("*.safetensors"))) > 0
    assert json.loads(cli("inspect", "images/_t_e_cache", "--json").out) == about
    assert "config.json" in refused("inspect", "images/other")


def test_a_folder_inside_a_cache_is_described_by_its_own_files(cli, monkeypatch):
    Path("images/sub").mkdir(parents=True)
    for name, text in (("a", "a" * 600), ("sub/b", "b")):
        Path(f"images/{name}.png").touch()
        Path(f"images/{name}.txt").write_text(text)
    job = ("encode", "--file", "images", "-o", "images/", "--model", "tiny")
    cli(*job, "--format", "ai-toolkit", "--arch", "klein-4b")
    monkeypatch.chdir("images/sub/_t_e_cache")
    for folder, has_cuts in ((".", False), ("..", False), ("../../_t_e_cache", True)):
        about = json.loads(cli("inspect", folder, "--json").out)
        assert about["files"] == len(list(Path(folder).rglob("*.safetensors")))
        assert bool(about["cut"]) == has_cuts


def test_what_cannot_be_described_says_so(cli, refused):
    job = ("encode", "a fox", "-o", "cache/", "--model", "tiny")
    assert cli(*job, "--format", "simpletuner", "--arch", "klein-4b").code == 0
    assert "Inspect its folder" in refused("inspect", next(Path("cache").glob("*.pt")))
    Path("theirs").mkdir()
    assert "no embeddings that flux2-te wrote" in refused("inspect", "theirs")


@pytest.mark.parametrize("path", ["photos", "photos/cats", "photos/cats/a.txt"])
def test_photos_and_captions_are_sent_to_a_dry_run(cli, refused, folder, path):
    (folder / "photos/cats").mkdir(parents=True)
    (folder / "photos/cats/a.JPG").write_text("an image")
    (folder / "photos/cats/a.txt").write_text("a cat")
    error = refused("inspect", path)
    assert "config.json" not in error
    command = error.partition("run: flux2-te ")[2].split()
    assert "'a cat'" in cli(*command, "--model", "tiny").out
