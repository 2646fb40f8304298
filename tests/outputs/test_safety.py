"""What is not ours is not replaced, and damage to what is ours is found."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import flux2_te
from tests.released.test_released import FLAGS, RELEASED

SHORT = ("--model", "tiny", "--layers", 1, "--max-length", 48, "--batch-size", 1)
TOOLS = {
    "safetensors": (),
    "npy": (),
    "musubi": ("--arch", "dev"),
    "simpletuner": (),
    "comfyui": (),
}


def images(name, **captions):
    Path(name).mkdir(exist_ok=True)
    for stem, text in captions.items():
        Path(name, f"{stem}.png").touch()
        Path(name, f"{stem}.txt").write_text(text)


def job(format, source="in", to="out/"):
    return ("encode", "--file", source, "-o", to, "--format", format, *TOOLS[format], *SHORT)


def files(root="out"):
    found = (path for path in sorted(Path(root).glob("[!.]*")) if "json" not in path.suffix)
    return {path: path.read_bytes() for path in found}


def half_a_model(path):
    save_file({"decoder.weight": torch.ones(99)}, path)
    path.write_bytes(path.read_bytes()[:-9])


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("labels.npy", lambda path: np.save(path, np.arange(9))),
        ("masks.npy", lambda path: np.save(path, np.ones((2, 5, 7), np.float32))),
        ("frames.npy", lambda path: np.save(path, np.ones((2, 10, 12288), np.float32))),
        ("notes.npy", lambda path: path.write_text("mine")),
        ("vae.safetensors", half_a_model),
        ("vae.safetensors", lambda path: path.write_text("version https://git-lfs")),
        (
            "mixed.safetensors",
            lambda path: save_file({"conditioning": torch.ones(1, 2, 3), "w": torch.ones(1)}, path),
        ),
    ],
)
def test_only_an_embedding_is_replaced(cli, refused, name, write):
    write(Path(name))
    before = Path(name).read_bytes()
    assert "--overwrite" in refused("encode", "a", "-o", name, *SHORT)
    assert Path(name).read_bytes() == before
    assert cli("encode", "a", "-o", name, "--overwrite", *SHORT).code == 0
    assert cli("encode", "b", "-o", name, *SHORT, "--layers", "1,2").code == 0


@pytest.mark.parametrize("format", ["musubi", "comfyui"])
def test_one_inputs_files_are_not_replaced_from_another(cli, refused, folder, format):
    images("dogs", x="a dog", y="a pup")
    images("cats", x="a cat")
    cli(*job(format, "dogs"))
    before, message = files(), refused(*job(format, "cats"))
    assert str(folder / "dogs") in message and str(folder / "cats") in message and files() == before
    Path("dogs").rename("hounds")
    assert "0 written" in cli(*job(format, "hounds")).err
    images("hounds", x="a hound")
    assert "1 written" in cli(*job(format, "hounds")).err
    assert "1 written" in cli(*job(format, "cats"), "--overwrite").err


def flip(path):
    raw = bytearray(path.read_bytes())
    raw[len(raw) // 2] ^= 1
    path.write_bytes(raw)


def flip_unnoticed(path):
    status = path.stat()
    flip(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def zero(path):
    path.write_bytes(bytes(path.stat().st_size))


@pytest.mark.parametrize("format", TOOLS)
def test_check_encodes_just_the_damaged_files_again(cli, computed, format):
    images("in", **{stem: f"fox {stem}" for stem in "abcde"})
    cli(*job(format))
    before = files()
    assert "0 damaged" in cli(*job(format), "--check").err
    for path, damage in zip(
        before, (flip, flip_unnoticed, zero, lambda p: os.truncate(p, 999)), strict=False
    ):
        damage(path)
    assert "4 damaged" in cli(*job(format), "--check", "--dry-run").err and files() != before
    computed.clear()
    assert cli(*job(format), "--check").code == 0 and files() == before and len(computed) == 4
    assert "0 damaged" in cli(*job(format), "--check").err


def test_an_interrupted_check_leaves_no_damaged_file(cli, monkeypatch):
    images("in", a="a fox")
    cli(*job("safetensors"))
    before = files()
    flip(*before)
    with monkeypatch.context() as patch:
        patch.setattr("flux2_te.jobs.writer.Writer.write", lambda *_: sys.exit(143))
        assert cli(*job("safetensors"), "--check").code == 143
    assert "1 encoded" in cli(*job("safetensors")).err and files() == before


def test_check_leaves_a_trainers_own_file_and_a_copy_stays_ours(cli, refused):
    images("in", a="a fox")
    cli(*job("musubi"))
    shutil.copytree("out", "copy", copy_function=shutil.copyfile)
    assert "0 written" in cli(*job("musubi", to="copy/")).err
    save_file({"ctx_vec_float16": torch.zeros(99, 99)}, *files())
    assert "--overwrite" in refused(*job("musubi"), "--check")


def test_check_says_what_it_cannot_know_of_a_released_folder(cli):
    shutil.copytree(RELEASED / "v1-safetensors", "out")
    Path("p.txt").write_text("a red fox\nein Fuchs im Schnee, 雪", "utf-8")
    command = ("encode", "--file", "p.txt", "-o", "out/", "--dtype", "fp16", "--check", *FLAGS)
    error = cli(*command).err
    assert "2 files were stored with no checksum" in error and "0 encoded" in error
    zero(next(iter(files())))
    error = cli(*command).err
    assert "1 files were stored with no checksum" in error and "1 encoded" in error


def test_verify_finds_one_wrong_bit_in_a_stacked_file(cli):
    Path("p.txt").write_text("a\nb\nc")
    cli("encode", "--file", "p.txt", "-o", "all.safetensors", *SHORT)
    flip(Path("all.safetensors"))
    assert "does not match its checksum" in cli("verify", "all.safetensors", "--layers", 1).err


def test_load_refuses_a_cut_manifest(cli):
    images("in", a="a fox", b="an owl")
    cli(*job("npy"))
    manifest = Path("out/manifest.jsonl")
    manifest.write_bytes(manifest.read_bytes().splitlines(True)[0])
    with pytest.raises(flux2_te.Flux2TEError, match="not the one that its job wrote"):
        flux2_te.load("out")
    manifest.unlink()
    assert "0 encoded" in cli(*job("npy")).err and len(flux2_te.load("out")) == 2


@pytest.mark.parametrize("format", ["safetensors", "musubi"])
def test_a_taking_overthat_fits_after_pruning_prunes_first(
    cli, refused, computed, monkeypatch, format
):
    images("old", **{f"old{n}": f"old {n}" for n in range(9)})
    images("in", a="a fox")
    cli(*job(format, "old"))
    old = files()
    taking_over = (*job(format), "--overwrite")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    assert "the output needs" in refused(*taking_over)
    listed = cli(*taking_over, "--prune", "--dry-run").out
    assert all(str(path) in listed for path in old) and files() == old
    left = []
    monkeypatch.setattr(os, "fsync", lambda _: computed[9:] and left.append(len(files())))
    assert cli(*taking_over, "--prune").code == 0 and left[0] == 0 and len(files()) == 1


def test_a_killed_runs_partial_file_is_cleared_and_a_live_ones_is_not(cli, folder):
    script = (
        "from flux2_te.outputs.atomic import *\nwith open_unused_name('x', '.npy'): input('!\\n')"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as other:
        other.stdout.readline()
        assert cli("encode", "a", *SHORT).code == 0 and len(list(folder.glob("*.partial"))) == 1
        other.kill()
    assert cli("encode", "b", *SHORT).code == 0 and not list(folder.glob("*.partial"))
