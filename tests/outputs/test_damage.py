"""A damaged file is never served, and a plain rerun mends it."""

import os
import shutil
from pathlib import Path

import pytest

import flux2_te
from tests.outputs.test_safety import TOOLS, files, flip, flip_unnoticed, images, job, zero
from tests.released.test_released import FLAGS, RELEASED


def zero_the_end(path):
    with path.open("r+b") as file:
        file.seek(-4096, os.SEEK_END)
        file.write(bytes(4096))


@pytest.mark.parametrize("damage", [flip_unnoticed, zero_the_end])
@pytest.mark.parametrize("format", ["safetensors", "npy"])
def test_load_checks_what_it_reads(cli, format, damage):
    images("in", a="a fox")
    cli(*job(format))
    damage(*files())
    with pytest.raises(flux2_te.Flux2TEError, match=r"does not match its checksum.*--check"):
        flux2_te.load("out")[0]


@pytest.mark.parametrize("name", ["23a7bea/folder", "23a7bea/folder-npy", "v1-safetensors"])
def test_load_refuses_zeros_in_a_released_folder(folder, name):
    shutil.copytree(RELEASED / name, "out")
    zero_the_end(next(iter(files())))
    with pytest.raises(flux2_te.Flux2TEError, match="run its job again"):
        list(flux2_te.load("out"))


@pytest.mark.parametrize("damage", [flip, zero_the_end, zero])
@pytest.mark.parametrize("format", TOOLS)
def test_a_rerun_mends_a_file_whose_time_has_changed(cli, computed, format, damage):
    images("in", a="a fox", b="an owl")
    cli(*job(format))
    before = files()
    damage(path := next(iter(before)))
    os.utime(path, (1e9, 1e9))
    computed.clear()
    assert cli(*job(format)).code == 0 and files() == before and len(computed) == 1


def test_a_copied_folder_is_read_once(cli, folder):
    shutil.copytree(RELEASED / "23a7bea", folder, dirs_exist_ok=True)
    encode = ("encode", "--file", "prompts.txt", "-o", "folder/", *FLAGS)
    assert "checked 2 files: 0 damaged" in cli(*encode).err
    assert "checked" not in cli(*encode).err
    os.utime(next(Path("folder").glob("*.safetensors")), (1e9, 1e9))
    assert "checked 1 files: 0 damaged" in cli(*encode).err
