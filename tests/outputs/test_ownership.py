"""A job changes only what the same input wrote, and anything else needs --overwrite."""

import io
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import flux2_te
from tests.outputs.test_safety import SHORT, files, images, job
from tests.released.test_released import FLAGS, RELEASED


@pytest.fixture(autouse=True)
def inputs(folder):
    Path("a.txt").write_text("a fox\nan owl")
    Path("b.txt").write_text("a kite\na boat")


def listed(folder="out"):
    return [item["prompt"] for item in flux2_te.load(folder)]


@pytest.mark.parametrize("other", [("--file", "b.txt"), ("a fox",)])
@pytest.mark.parametrize("output", ["out/", "all.safetensors", "all.npy"])
def test_another_input_needs_overwrite_and_the_same_one_does_not(cli, refused, output, other):
    encode = ("encode", "-o", output, *SHORT)
    assert cli(*encode, "--file", "a.txt").code == 0
    before = (
        files("out" if output == "out/" else ".") if output == "out/" else Path(output).read_bytes()
    )
    assert "--overwrite" in refused(*encode, *other)
    assert before == (files() if output == "out/" else Path(output).read_bytes())
    Path("a.txt").write_text("a hound\na hare\na hen")
    assert cli(*encode, "--file", "a.txt").code == 0
    assert cli(*encode, *other, "--overwrite").code == 0
    assert "--overwrite" in refused(*encode, "--file", "a.txt")


@pytest.mark.parametrize("output", ["out/", "one.safetensors", "one.npy"])
def test_one_prompt_after_another(cli, output):
    assert [cli("encode", text, "-o", output, *SHORT).code for text in "abc"] == [0, 0, 0]


def test_a_folder_may_gain_an_input_or_move_with_its_own(cli, refused, folder, monkeypatch):
    encode = ("encode", "-o", "out/", *SHORT, "--file")
    cli(*encode, "a.txt")
    assert "2 encoded, 2 already there" in cli(*encode, "a.txt", "--file", "b.txt").err
    assert "b.txt" in refused(*encode, "a.txt") and len(listed()) == 4
    monkeypatch.chdir(shutil.copytree(folder, folder.with_name("moved")))
    Path("b.txt").write_text("a hen")
    assert cli(*encode, "b.txt", "--file", "a.txt").code == 0 and listed()[0] == "a hen"


def test_equal_captions_under_other_ids_are_another_input(cli, refused):
    images("dogs", rex="ohwx")
    images("cats", tom="ohwx")
    cli(*job("safetensors", "dogs"))
    assert "rex.txt" in refused(*job("safetensors", "cats"))


def test_two_pipes_are_two_inputs(cli, monkeypatch):
    def run(text):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text)))
        return cli(*job("safetensors", "-")).code

    assert [run(b"a\nb"), run(b"a\nb\nc"), run(b"x\ny")] == [0, 0, 1] and len(listed()) == 3


def test_a_released_folder_and_stack_are_kept_from_another_input(refused, folder):
    shutil.copytree(RELEASED / "23a7bea", folder, dirs_exist_ok=True)
    for output in ("folder/", "stacked.safetensors", "stacked.npy"):
        assert "--overwrite" in refused("encode", "--file", "a.txt", "-o", output, *FLAGS)


def test_one_prompt_replaces_no_file_of_a_cache_or_of_another_program(cli, refused):
    images("in", a="a fox")
    for format in ("safetensors", "npy", "musubi", "comfyui"):
        cli(*job(format, to=f"{format}/"))
    save_file({"prompt_embeds": torch.ones(1, 48, 64)}, "theirs.safetensors")
    paths = [*Path().glob("**/*.safetensors"), *Path().glob("*/*.npy")]
    assert len(paths) == 5
    for path in paths:
        assert "--overwrite" in refused("encode", "an owl", "-o", path, *SHORT)


def test_a_report_replaces_only_a_report(cli, refused):
    pytest.importorskip("matplotlib")
    cli("encode", "a fox", "-o", "fox.safetensors", *SHORT)
    shutil.copy("fox.safetensors", "fox.png")
    before = Path("fox.png").read_bytes()
    for command in (("verify", *SHORT, "--json"), ("bench", "--json")):
        assert "--overwrite" in refused(*command, "fox.safetensors")
    assert "--overwrite" in refused("bench", "--plot", "fox.png")
    assert Path("fox.png").read_bytes() == Path("fox.safetensors").read_bytes() == before
    for flags in (("r.json",), ("r.json",), ("fox.png", "--overwrite")):
        assert cli("verify", *SHORT, "--json", *flags).code == 0
        assert json.loads(Path(flags[0]).read_bytes())["passed"]
    assert "--overwrite" in refused("bench", "--json", "r.json")


@pytest.mark.parametrize("format", ["musubi", "simpletuner", "comfyui"])
def test_prune_leaves_another_inputs_files(cli, format):
    images("dogs", rex="a dog", pup="a pup")
    images("cats", tom="a cat", kit="a kitten")
    cli(*job(format, "dogs"))
    dogs = files()
    assert "--prune" not in cli(*job(format, "cats")).err
    both = files()
    for name in ("kit.png", "kit.txt"):
        Path("cats", name).unlink()
    assert cli(*job(format, "cats"), "--prune").code == 0
    assert dogs.items() < files().items() and len(files()) == len(both) - 1
    assert cli(*job(format, "cats"), "--prune", "--overwrite").code == 0
    assert len(files()) == 1 + (format == "simpletuner")


@pytest.mark.parametrize("format", ["musubi", "simpletuner", "ai-toolkit"])
def test_prune_leaves_another_models_files(cli, format):
    images("in", a="a fox")
    encode = ("encode", "--file", "in", "-o", "out/", "--format", format, *SHORT, "--prune")
    found = []
    for arch in ("klein-4b", "z-image"):
        assert cli(*encode, "--arch", arch).code == 0
        found.append({path for path in Path("out").rglob("[!.]*") if path.is_file()})
    assert found[0] < found[1] and len(found[1]) == 2 * len(found[0])


def test_a_caption_that_two_inputs_share_stays_until_both_have_dropped_it(cli):
    for name in ("a.txt", "b.txt"):
        Path(name).write_text(f"shared\nonly {name}")
        cli(*job("simpletuner", name))
    counts = []
    for name in ("a.txt", "b.txt"):
        Path(name).write_text(f"only {name}")
        cli(*job("simpletuner", name), "--prune")
        counts.append(len(files()))
    assert counts == [4, 3]


def test_another_input_with_other_settings_leaves_shared_files(cli, refused):
    cli(*job("simpletuner", "a.txt"))
    assert "a.txt" in refused(*job("simpletuner", "b.txt"), "--dtype", "fp32")


def test_musubi_loses_the_file_of_a_caption_that_left_a_released_cache(cli, folder):
    shutil.copytree(RELEASED / "23a7bea", folder, dirs_exist_ok=True)
    Path("images/b.txt").unlink()
    encode = ("encode", "--file", "images", "-o", "musubi/", "--format", "musubi", *FLAGS)
    assert "b_f2k4b_te.safetensors" in cli(*encode, "--arch", "klein-4b").err
    assert [path.name for path in files("musubi")] == ["a_f2k4b_te.safetensors"]


def test_a_file_whose_input_was_never_noted_is_not_replaced_from_another(cli, refused):
    images("dogs", x="a dog")
    images("cats", x="a cat")
    cli(*job("musubi", "dogs"))
    journal = Path("out/.flux2-te-musubi.jsonl")
    row = json.loads(journal.read_text().split("\n")[1])
    journal.write_text('{"format_version": 1}\n' + json.dumps(row[:4]))
    assert "--overwrite" in refused(*job("musubi", "cats"))
    assert "1 written" in cli(*job("musubi", "dogs"), "--layers", 2).err


def test_no_output_holds_the_home_folder(cli, qwen, tmp_path, monkeypatch):
    home = tmp_path / "alice-the-user"
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(home))
    model = shutil.copytree(qwen, home / "qwen")
    images(home / "in", a="a fox", b="an owl")
    flags = (*SHORT, "--model", model)
    for format in ("safetensors", "musubi", "comfyui", "simpletuner"):
        for _ in range(2):
            assert cli(*job(format, home / "in", f"{format}/"), *flags).code == 0
    assert cli("encode", "--file", home / "in", "-o", "all.safetensors", *flags).code == 0
    assert cli("verify", "all.safetensors", "--json", "r.json", *flags).code == 0
    for path in filter(Path.is_file, Path().rglob("*")):
        assert b"alice" not in path.read_bytes(), path
    assert "--model" in cli("verify", "all.safetensors").err


def test_comfyui_takes_a_folder_of_whatever_it_takes_one_file_of(cli):
    flags = ("--format", "comfyui", "--model", "tiny-vl", "--recipe", "flux3", "--layers", 1)
    assert cli("encode", "--file", "a.txt", "-o", "out/", *flags).code == 0
    assert cli("encode", "a fox", "-o", "one.safetensors", *flags).code == 0
    assert (
        Path("one.safetensors").read_bytes()[-9999:]
        == files()[Path("out/0-a-fox.safetensors")][-9999:]
    )


def test_one_equal_caption_does_not_make_an_input_a_renamed_one(cli, refused):
    images("dogs", x="ohwx", y="a dog")
    images("cats", x="ohwx", y="a cat")
    cli(*job("musubi", "dogs"))
    Path("dogs").rename("hounds")
    assert "--overwrite" in refused(*job("musubi", "cats"))


def test_musubi_is_not_left_with_a_caption_that_went_with_a_rename(cli, refused):
    images("dogs", x="a dog", y="a pup")
    cli(*job("musubi", "dogs"))
    Path("dogs").rename("hounds")
    Path("hounds/y.txt").unlink()
    assert "y_f2d_te.safetensors is from" in refused(*job("musubi", "hounds"))
    assert cli(*job("musubi", "hounds"), "--overwrite").code == 0 and len(files()) == 1


def test_a_released_file_that_any_input_may_need_is_not_pruned(cli, folder):
    shutil.copytree(RELEASED / "23a7bea", folder, dirs_exist_ok=True)
    before, encode = files("simpletuner"), (*job("simpletuner", "a.txt", "simpletuner/"), *FLAGS)
    for text in ("a red fox", "a hen"):
        Path("a.txt").write_text(text)
        assert cli(*encode, "--prune").code == 0
    assert before.items() < files("simpletuner").items()


@pytest.mark.parametrize("output", ["all.safetensors", "all.npy"])
def test_a_stack_may_grow_from_one_prompt_and_shrink_to_one(cli, output):
    for text in ("a", "b\nc", "d"):
        Path("a.txt").write_text(text)
        assert cli("encode", "--file", "a.txt", "-o", output, *SHORT).code == 0
