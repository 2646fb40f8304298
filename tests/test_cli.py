import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from flux2_te import Encoder
from tests import references as ref

QUICK = ("--model", "tiny", "--max-length", "40", "--layers", "1,2")


def metadata(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_main_job(cli, monkeypatch, precision):
    monkeypatch.setattr("flux2_te.planning.cpu.has_bf16", lambda: precision == "bf16")
    result = cli("encode", "a red fox", "--layers", "9,18,27", "--model", "tiny", "--device", "cpu")
    assert (result.code, result.out) == (0, "a-red-fox.safetensors\n")
    assert result.err.splitlines() == [
        "warning: the model tiny has random weights: its output is no use for images",
        f"running on cpu in {precision} with torch ops: Triton needs a CUDA GPU",
    ]
    stored, about = load_file("a-red-fox.safetensors"), metadata("a-red-fox.safetensors")
    out = Encoder.load("tiny", device="cpu").encode("a red fox")
    assert stored.keys() == {"prompt_embeds", "attention_mask"}
    torch.testing.assert_close(
        stored["prompt_embeds"], out.prompt_embeds.bfloat16(), rtol=0, atol=0
    )
    torch.testing.assert_close(stored["attention_mask"], out.attention_mask)
    assert "no use for images" in about["warning"]
    expected = {"format_version": "1", "prompts": '["a red fox"]', "model": "tiny"}
    expected |= {
        "layers": "9,18,27",
        "precision": precision,
        "recipe": "klein",
        "max_length": "512",
    }
    assert expected.items() <= about.items()


@pytest.mark.parametrize(
    ("name", "flags", "dtype"),
    [
        ("all.npy", (), "fp32"),
        ("all.NPY", ("--dtype", "fp16"), "fp16"),
        ("all.safetensors", ("--dtype", "fp16"), "fp16"),
    ],
)
def test_a_file_of_prompts_is_stacked_in_order(cli, name, flags, dtype):
    prompts = [f"fox {n}" for n in range(7)] + ["fox 0", "狐 [red]"]
    Path("p.txt").write_text("\n".join(prompts), encoding="utf-8")
    assert cli("encode", "--file", "p.txt", "-o", name, "--batch-size", 2, *QUICK, *flags).code == 0
    encoder = Encoder.load("tiny", max_length=40, layers=(1, 2), dtype=dtype, batch_size=2)
    if name.endswith("safetensors"):
        stored = load_file(name)["prompt_embeds"]
        assert json.loads(metadata(name)["prompts"]) == prompts
    else:
        stored = torch.from_numpy(np.load(name))
    torch.testing.assert_close(stored, encoder.encode(prompts).prompt_embeds.cpu(), rtol=0, atol=0)


def test_default_names_overwrite_nothing_and_stay_here(cli, folder):
    prompts = ["A fox", "a fox!", "a fox", "", "../../x", "狐" * 300]
    names = [cli("encode", prompt, *QUICK).out.strip() for prompt in prompts]
    stems = ["a-fox", "a-fox-2", "a-fox-3", "prompt", "x", "狐" * 48]
    assert names == [f"{stem}.safetensors" for stem in stems]
    assert [json.loads(metadata(name)["prompts"]) for name in names] == [[p] for p in prompts]
    assert len(list(folder.iterdir())) == len(prompts)


def test_the_model_comes_from_the_environment(cli, monkeypatch, qwen):
    monkeypatch.setenv("FLUX2_TE_MODEL", str(qwen))
    about = metadata(cli("encode", "a", "--max-length", 32).out.strip())
    assert about["model"] == qwen.name and "warning" not in about


def test_the_fingerprint_follows_the_weights_not_their_path(cli, qwen, own_qwen):
    def fingerprint(model):
        name = cli("encode", "a", "--model", model, "--max-length", 32).out.strip()
        return metadata(name)["model_fingerprint"]

    assert fingerprint(qwen) == fingerprint(own_qwen)
    ref.edit_tensor(own_qwen, "model.layers.20.mlp.up_proj.weight", lambda w: w * 2)
    assert fingerprint(qwen) != fingerprint(own_qwen)


def test_a_cut_prompt_is_reported_as_text(cli):
    Path("p.txt").write_text("short\n\n" + "y" * 34 + "[/red]\x1b[2J" + "x" * 56)
    result = cli("encode", "--file", "p.txt", *QUICK)
    assert "p.txt, line 3 has 125 tokens with the template, and is cut to 40" in result.err
    assert r"It loses '[/red]\x1b[2Jxxx" in result.err
    assert json.loads(metadata("p.safetensors")["token_counts"]) == [30, 125]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "either one PROMPT or --file"),
        (("a", "--file", "p.txt"), "either one PROMPT or --file"),
        (("--file", "[b]gone.txt"), "[b]gone.txt"),
        (("a\udcff",), "not valid Unicode"),
        (("a", "--layers", "9,29"), "29 is out of range"),
        (("a", "--layers", "-1"), "-1 is out of range"),
        (("a", "--layers", "9,,18"), "--layers must be"),
        (("a", "--layers", ""), "--layers must be"),
        (("a", "--max-length", "0"), "--max-length"),
        (("a", "--batch-size", "0"), "--batch-size"),
        (("a", "--device", "gpu"), "--device"),
        (("a", "--device", "cuda:99"), "--device cuda:99"),
        (("a", "--precision", "fp64"), "--precision"),
        (("a", "--recipe", "other"), "--recipe"),
        (("a", "--tokenizer", "gone"), "--tokenizer gone"),
        (("a", "--model", "./gone"), "--model './gone'"),
        (("a", "--model", "~nobody-at-all/x"), "--model '~nobody-at-all/x'"),
        (("a", "--model", ""), "--model ''"),
        (("a", "-o", "fox.pt"), "-o fox.pt"),
        (("a", "-o", "fox.npy", "--dtype", "bf16"), "--dtype bf16"),
        (("a", "-o", "gone/fox.npy"), f"cannot write gone{os.sep}fox.npy"),
        (("a", "-o", "x" * 300 + ".npy"), "cannot write xxx"),
        (("a", "-o", "a.npy", "--format", "safetensors"), "does not match"),
        (("a", "-o", "a.npy", "--prune"), "--prune needs a folder"),
        (("a", "--max-memory", "lots"), "--max-memory"),
        (("a", "--on-long", "cut"), "--on-long"),
    ],
)
def test_bad_options(refused, arguments, message):
    assert message in refused("encode", *QUICK, *arguments)


def test_a_failure_keeps_the_old_output(refused, own_qwen):
    Path("fox.npy").write_text("old")
    ref.edit_tensor(own_qwen, "model.layers.0.mlp.down_proj.weight", lambda w: w * 1e6)
    flags = ("-o", "fox.npy", "--overwrite", "--dtype", "fp16")
    message = refused("encode", "a", "--model", own_qwen, *flags)
    assert "overflows fp16; use --dtype" in message
    assert Path("fox.npy").read_text() == "old"


def test_the_weights_are_not_an_output(refused, own_qwen):
    shard = ref.shard_of(own_qwen, "model.embed_tokens.weight")
    assert "is no embedding" in refused("encode", "a", "--model", "tiny", "-o", shard)


def test_a_write_that_fails_midway_leaves_nothing(folder):
    pytest.importorskip("resource")
    program = (
        "import resource, flux2_te.cli;"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (99999, 99999)); flux2_te.cli.main()"
    )
    run = ref.run_python("-c", program, "encode", "a", "--model", "tiny", "--device", "cpu")
    assert run.returncode == 1 and "Traceback" not in run.stderr
    assert "error: cannot write a.safetensors: File too large" in run.stderr
    assert not list(folder.iterdir())


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (("--help",), 0),
        (("encode", "--bogus"), 2),
        (("bench", "--shape", "huge"), 1),
        (("encode", "a", "--model", "tiny", "--layers", "99"), 1),
        (("encode", "a", "--model", "tiny", "-o", "gone/a.npy"), 1),
    ],
)
def test_help_and_early_errors_import_no_torch(folder, arguments, code):
    status, modules = ref.imported(*arguments)
    assert status == code and "typer" in modules and "torch" not in modules


BROKEN_TORCH = """
import sys, threading, flux2_te.cli
class Finder:
    def find_spec(self, name, *_):
        if name == "torch":
            raise OSError(f"torch is broken in {threading.current_thread().name}")
sys.meta_path.insert(0, Finder())
flux2_te.cli.run()
"""


def test_torch_is_imported_beside_the_tokenizer_and_its_fault_is_reported(folder, qwen):
    command = ("-c", BROKEN_TORCH, "encode", "a", "--model", qwen)
    assert "error: torch is broken in ThreadPool" in ref.run_python(*command).stderr
    assert not list(folder.iterdir())


def test_encoding_imports_no_reference(folder, qwen):
    status, modules = ref.imported("encode", "a", "--model", qwen, "--device", "cpu")
    assert status == 0 and "torch" in modules
    assert not modules & {"transformers", "diffusers", "triton", "huggingface_hub"}


def command_reference(helps):
    """A page of each command's help, in which a flag that several share is described once."""
    page = "# Commands\n\nThis page is made from each command's `--help`. "
    page += "A shared flag is described under the first command that takes it.\n"
    owners = {}
    for name, text in helps.items():
        text, shared = text.partition("\n  Examples:")[0], {}
        for entry in re.findall(r"(?m)^  -.*\n(?:   .*\n)*", text):
            flag = entry.split()[0].rstrip(",")
            owner = owners.setdefault("".join(entry.split()), name)
            if owner != name or flag == "--help":
                text = text.replace(entry, "")
            if owner != name and flag != "--help":
                shared.setdefault(owner, []).append(f"`{flag}`")
        text = re.sub(r"(?m)^[A-Z][a-z ]+:\n(\n|\Z)", "", text).strip()  # groups left empty
        page += f"\n## {name}\n\n```text\n{text}\n```\n"
        for owner, flags in shared.items():
            page += f"\nIt shares these flags with [{owner}](#{owner}): {', '.join(flags)}.\n"
    return page


def test_the_command_reference_is_current(cli, monkeypatch):
    """Run with FLUX2_TE_WRITE_DOCS=1 to write it anew."""
    from flux2_te.commands.app import app

    monkeypatch.setenv("COLUMNS", "80")
    names = [command.callback.__name__.replace("_", "-") for command in app.registered_commands]
    helps = {name: cli(name, "--help").out for name in names}
    page = command_reference(helps)
    path = Path(__file__).parents[1] / "docs/commands.md"
    if os.environ.get("FLUX2_TE_WRITE_DOCS"):
        path.write_text(page)

    def words(text):  # typer's releases differ in wrapping, and in how they show arguments
        return "".join(re.sub(r"(?m)^(Usage|Arguments):.*\n(?: .*\n)*", "", text).split())

    assert words(path.read_text()) == words(page)
    for text, section in zip(helps.values(), page.split("\n## ")[1:], strict=True):
        assert set(re.findall(r"(?m)^  (-[\w-]+)", text)) - {"--help"} <= set(
            re.findall(r"(?m)(?:^  |`)(-[\w-]+)", section)
        )


def test_help_cuts_no_summary_and_groups_every_flag_of_encode(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert "...\n" not in cli("--help").out.partition("Commands:")[2]
    assert re.findall(r"--[a-z-]+", cli("encode", "--help").out.split("Other:")[1])[:2] == [
        "--help",
        "--file",
    ]
