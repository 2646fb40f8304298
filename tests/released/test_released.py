"""What a released version stored still opens, and counts as done. Never regenerate these files.

They came from `encode --model tiny --layers 2 --max-length 64 --precision fp32 --dtype fp16`.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

import flux2_te

RELEASED = Path(__file__).parent
PROMPTS = ["a red fox", "ein Fuchs im Schnee, 雪"]
FLAGS = ("--model", "tiny", "--layers", 2, "--max-length", 64, "--precision", "fp32")


@pytest.mark.parametrize("kind", ["safetensors", "npy"])
def test_a_version_1_folder_opens_and_needs_no_work(cli, kind):
    shutil.copytree(RELEASED / f"v1-{kind}", "out")
    encoder = flux2_te.Encoder.load("tiny", layers=[2], max_length=64, precision="fp32")
    expected = encoder.encode(PROMPTS)
    for number, item in enumerate(flux2_te.load("out")):
        assert item["prompt"] == PROMPTS[number]
        assert torch.equal(item["attention_mask"], expected.attention_mask[number].cpu())
        torch.testing.assert_close(
            item["prompt_embeds"], expected.prompt_embeds[number].cpu().half()
        )
    Path("p.json").write_text(json.dumps(PROMPTS))
    job = ("encode", "--file", "p.json", "-o", "out/", "--format", kind, "--dtype", "fp16")
    assert "0 encoded, 2 already there" in cli(*job, *FLAGS).err


def test_a_models_fingerprint_stays_the_same(cli):
    assert cli("encode", "a fox", "-o", "new.safetensors", *FLAGS).code == 0
    old = next((RELEASED / "v1-safetensors").glob("*.safetensors"))
    with safe_open(old, "pt") as then, safe_open("new.safetensors", "pt") as now:
        assert now.metadata()["model_fingerprint"] == then.metadata()["model_fingerprint"]
