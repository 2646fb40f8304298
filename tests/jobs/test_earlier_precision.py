"""Files that were made under `auto` stay right where `auto` has come to mean another precision."""

import shutil
from pathlib import Path

import pytest
from safetensors import safe_open

from tests.released.test_released import RELEASED
from tests.serve.running import KEY, service

MODEL = ("--model", "tiny", "--layers", 2, "--max-length", 64)
KINDS = {"folder": (), "musubi": ("--format", "musubi", "--arch", "klein-4b")}


@pytest.fixture
def encode(cli, monkeypatch):
    """Runs a job on captions, on a CPU whose `auto` has that meaning, and gives its log."""

    def run(auto, kind, captions, *flags, model=(*MODEL, "--device", "cpu")):
        monkeypatch.setattr("flux2_te.planning.compute._auto_precision", lambda *_: auto)
        Path("p.csv").write_text("id,prompt\n" + "".join(f"{c}.png,{c}\n" for c in captions))
        result = cli("encode", "--file", "p.csv", "-o", "out/", *KINDS[kind], *model, *flags)
        return result.err

    return run


def precisions():
    found = []
    for path in Path("out").glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            found.append(file.metadata()["precision"])
    return sorted(found)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("first", "later"), [("fp32", "bf16"), ("bf16", "fp32"), ("fp32", "fp16"), ("fp16", "bf16")]
)
def test_a_rerun_keeps_the_precision_for_new_captions_too(encode, kind, first, later):
    encode(first, kind, "ab")
    log = encode(later, kind, "abc")
    assert "2 already there" in log and f"keeping {first}" in log
    assert precisions() == [first] * 3
    assert "3 already there" in encode(later, kind, "abc", "--check")


@pytest.mark.parametrize("kind", KINDS)
def test_a_precision_that_is_named_is_obeyed(encode, kind):
    encode("fp32", kind, "ab")
    assert "0 already there" in encode("fp32", kind, "ab", "--precision", "bf16", "--prune")
    assert precisions() == ["bf16"] * 2


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("earlier", [("--precision", "int8"), ("--dtype", "fp16")])
def test_files_of_other_settings_decide_nothing(encode, kind, earlier):
    if kind == "musubi" and "--dtype" in earlier:  # which has only bf16
        earlier = ("--layers", 1)
    encode("fp32", kind, "ab", *earlier)
    assert "0 already there" in encode("bf16", kind, "ab", "--prune")
    assert precisions() == ["bf16"] * 2


def test_a_cache_of_both_precisions_loses_no_file(encode, cli):
    encode("fp32", "musubi", "ab")
    Path("other.csv").write_text("id,prompt\nc.png,c\n")
    job = ("encode", "-o", "out/", *KINDS["musubi"], *MODEL, "--device", "cpu")
    cli(*job, "--file", "other.csv", "--precision", "bf16")
    assert precisions() == ["bf16", "fp32", "fp32"]
    Path("p.csv").write_text("id,prompt\na.png,a\nb.png,b\nd.png,d\n")
    assert "3 already there" in cli(*job, "--file", "p.csv", "--file", "other.csv").err
    assert precisions() == ["bf16", "fp32", "fp32", "fp32"]


def test_a_released_folder_is_not_encoded_again(cli, folder, cpu_with_bf16):
    shutil.copytree(RELEASED / "23a7bea", folder, dirs_exist_ok=True)
    result = cli("encode", "--file", "prompts.txt", "-o", "folder", *MODEL, "--device", "cpu")
    assert "0 encoded, 2 already there" in result.err


def test_a_service_in_another_precision_leaves_earlier_files(encode, monkeypatch):
    monkeypatch.setenv("FLUX2_TE_API_KEY", KEY)
    with service(*MODEL, "--device", "cpu", "--precision", "bf16") as running:
        served = {"model": ("--model", running.url, "--max-length", 64)}
        encode("fp32", "folder", "ab")
        assert "2 already there" in encode("fp32", "folder", "ab", **served)
        assert "made in fp32, and the service runs in bf16" in encode(
            "fp32", "folder", "abc", **served
        )
        assert precisions() == ["fp32"] * 2

        shutil.rmtree("out")
        encode("fp32", "musubi", "ab")
        assert "1 written, 2 already there" in encode("fp32", "musubi", "abc", **served)
        assert precisions() == ["bf16", "fp32", "fp32"]
