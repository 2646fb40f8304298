"""What a released version stored still opens, and counts as done. Never regenerate these files.

They came from `encode` with FLAGS. v1-musubi's second job was killed before its page joined the
journal, so the journal lists two files and the page the other two.
"""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import flux2_te

RELEASED = Path(__file__).parent
PROMPTS = ["a red fox", "ein Fuchs im Schnee, 雪"]
FLAGS = ("--model", "tiny", "--layers", 2, "--max-length", 64, "--precision", "fp32")


def encode(prompts):
    return flux2_te.Encoder.load("tiny", layers=[2], max_length=64, precision="fp32").encode(
        prompts
    )


@pytest.mark.parametrize("kind", ["safetensors", "npy"])
def test_a_version_1_folder_opens_and_needs_no_work(cli, kind):
    shutil.copytree(RELEASED / f"v1-{kind}", "out")
    expected, items = encode(PROMPTS), list(flux2_te.load("out"))
    assert [(item["id"], item["prompt"]) for item in items] == [
        ("0", PROMPTS[0]),
        ("1", PROMPTS[1]),
    ]
    for name, cast in (("attention_mask", torch.int64), ("prompt_embeds", torch.float16)):
        stored = torch.stack([item[name] for item in items])
        torch.testing.assert_close(stored, getattr(expected, name).to("cpu", cast))
    Path("p.json").write_text(json.dumps(PROMPTS))
    job = ("encode", "--file", "p.json", "-o", "out/", "--format", kind, "--dtype", "fp16")
    assert "0 encoded, 2 already there" in cli(*job, *FLAGS).err


def test_a_version_1_journal_and_its_page_count_as_done(cli):
    cache = shutil.copytree(RELEASED / "v1-musubi", Path("cache"))
    notes = [path.read_text().split("\n")[1:] for path in cache.glob(".flux2-te-musubi*.jsonl")]
    assert list(map(len, notes)) == [2, 2]
    for name, _, _, modified in map(json.loads, notes[0] + notes[1]):
        os.utime(cache / name, ns=(modified, modified))  # git does not keep them
    captions = dict(zip("abcd", [*PROMPTS, "", "a hound"], strict=True))
    Path("p.json").write_text(json.dumps({f"{id}.png": text for id, text in captions.items()}))
    job = ("encode", "--file", "p.json", "-o", "cache/", "--format", "musubi", "--arch", "klein-4b")
    for _ in range(2):  # the first takes the page in
        assert "4 files: 0 written, 4 already there" in cli(*job, *FLAGS).err
    stored = [load_file(f"cache/{id}_f2k4b_te.safetensors")["ctx_vec_bfloat16"] for id in captions]
    expected = encode(captions.values()).prompt_embeds
    torch.testing.assert_close(torch.stack(stored), expected.to("cpu", torch.bfloat16))


def test_a_models_fingerprint_stays_the_same(cli):
    assert cli("encode", "a fox", "-o", "new.safetensors", *FLAGS).code == 0
    old = next((RELEASED / "v1-safetensors").glob("*.safetensors"))
    with safe_open(old, "pt") as then, safe_open("new.safetensors", "pt") as now:
        assert now.metadata()["model_fingerprint"] == then.metadata()["model_fingerprint"]
