"""What only Windows does. `.ci/wine` runs these on Linux."""

import io
import json
import sys
from pathlib import Path

import numpy as np
import pytest

import flux2_te
from flux2_te.outputs.atomic import naming_errors
from flux2_te.outputs.stored import open_embeddings
from tests import references as ref

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows, or .ci/wine")

TINY = ("--model", "tiny", "--layers", 1, "--max-length", 48)
BY_ID = ("--input-format", "json-ids")
MUSUBI = ("--format", "musubi", "--arch", "dev")


def job(captions, *flags, to="cache\\"):
    Path("p.json").write_text(json.dumps(captions))
    return "encode", "--file", "p.json", "-o", to, *TINY, *flags


def names(folder="cache"):
    return sorted(path.name for path in Path(folder).glob("[!.]*"))


def test_a_prompt_is_no_pattern_and_a_cp1252_pipe_takes_any_text(folder):
    Path("a.txt").touch()
    prompt = "* %OS% $OS 狐"
    run = ref.run_python("-m", "flux2_te", "encode", prompt, *TINY, PYTHONIOENCODING="cp1252")
    assert (run.returncode, run.stdout) == (0, "os-os-\\u72d0.safetensors\n"), run.stderr
    assert open_embeddings(Path("os-os-狐.safetensors")).prompts == [prompt]


def test_the_picture_of_rows_is_plain_in_cp1252(cli, monkeypatch):
    np.save("a.npy", np.array([1, 100, 0], np.float32)[None, :, None].repeat(3, 2))
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert cli("inspect", "a.npy").code == 0
    out.flush()
    assert b"third 2  18_ 1 to 100" in out.buffer.getvalue()


def test_drives_backslashes_and_the_home_folder(cli, refused, folder, monkeypatch):
    monkeypatch.setenv("USERPROFILE", str(folder))
    for to in (f"{folder}\\out\\", f"{folder.drive}out", "~\\out\\"):
        assert cli(*job(["a"], to=to)).code == 0
    assert names(folder) == ["out", "p.json"] and len(flux2_te.load("out")) == 1
    gone = next(f"{letter}:\\" for letter in "QRSTUVW" if not Path(f"{letter}:\\").exists())
    assert f"no drive {gone}" in refused(*job(["a"], "--dry-run", to=f"{gone}out\\"))
    assert f"cannot write {gone}out" in refused(*job(["a"], to=f"{gone}out\\"))
    assert cli(*job({"D:\\set\\a.png": "a"}, *MUSUBI)).code == 0
    assert names() == ["a_f2d_te.safetensors"]


def test_names_that_are_devices_or_streams(cli, refused):
    assert cli(*job({"CON": "a", "nul.png": "b"}, *BY_ID, "--format", "comfyui")).code == 0
    assert names() == ["CON-.safetensors", "nul-.safetensors"]
    assert cli(*job({"CON": "a", "ab:c": "b"}, *BY_ID, to="ours\\")).code == 0
    assert flux2_te.load("ours")["CON"]["prompt"] == "a"
    assert cli("encode", "aux", *TINY).out == "aux-2.safetensors\n"
    assert "a device" in refused("encode", "a", "-o", "NUL.npy", *TINY)
    assert "a device" in refused(*job({"con.1.png": "a"}, *MUSUBI))
    assert "holds ':'" in refused(*job({"ab:c.png": "a"}, *MUSUBI))


def test_names_that_differ_only_in_case(cli, refused):
    assert cli(*job({"Fox.png": "a"}, *MUSUBI)).code == 0
    assert "would both be stored" in refused(*job({"a.png": "a", "A.png": "b"}, *MUSUBI))
    assert "0 written" in cli(*job({"fox.png": "a"}, *MUSUBI, "--prune")).err
    assert "1 written" in cli(*job({"FOX.png": "b"}, *MUSUBI, "--prune")).err
    assert len(names()) == 1


def test_a_long_path_works_or_is_named_as_the_cause(cli, folder):
    deep = folder.joinpath(*["d" * 60] * 4)
    result = cli(*job(["a"], to=f"{deep}\\"))
    assert "LongPathsEnabled" in result.err if result.code else len(flux2_te.load(deep)) == 1
    for path, named in ((deep / "gone/a", True), (folder / "gone/a", False)):
        with pytest.raises(flux2_te.Flux2TEError) as error, naming_errors(path):
            path.touch()
        assert ("LongPathsEnabled" in str(error.value)) == named


def test_an_output_that_is_held_open_is_kept_and_so_is_the_new_one(cli):
    cli("encode", "old", "-o", "a.safetensors", *TINY)
    with Path("a.safetensors").open("rb"):
        result = cli("encode", "new", "-o", "a.safetensors", *TINY)
    assert result.code == 1 and "are in a-2.safetensors" in result.err and "has open" in result.err
    assert [open_embeddings(Path(name)).prompts for name in names(".")] == [["new"], ["old"]]


def test_a_cache_file_that_is_held_open_stops_the_job_unless_it_is_let_go(cli):
    cli(*job({"a.png": "old", "b.png": "b"}, *MUSUBI))
    edited, path = job({"a.png": "new", "b.png": "b"}, *MUSUBI), Path("cache", names()[0])
    with path.open("rb") as held:
        result = cli(*edited)
        assert result.code == 1 and f"{path}: " in result.err and "has open" in result.err
        assert open_embeddings(path).prompts == ["old"]
        with pytest.MonkeyPatch.context() as patch:  # as a virus scanner does, a moment later
            patch.setattr("flux2_te.outputs.atomic.time.sleep", lambda _: held.close())
            assert "1 written, 1 already there" in cli(*edited).err
    assert open_embeddings(path).prompts == ["new"]
