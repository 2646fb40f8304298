import json

import numpy as np
import pytest

from tests import references as ref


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
    assert "  device: cpu (as asked)\n" in cli("inspect", qwen, "--device", "cpu").out


def test_a_model_that_cannot_run_as_asked_is_still_described(cli):
    result = cli("inspect", "tiny", "--device", "cuda:99")
    assert result.code == 0 and "cannot run: --device cuda:99" in result.out


def test_an_embedding_file(cli):
    for name in ("a.safetensors", "a.npy"):
        cli("encode", "[b]a\x1b fox", "--model", "tiny", "-o", name, "--dtype", "fp32")
    about = json.loads(cli("inspect", "a.safetensors", "--json").out)
    assert (about["prompts"], about["model"]) == (["[b]a\x1b fox"], "tiny")
    assert (about["shape"], about["layers"]) == ([1, 512, 192], [9, 18, 27])
    expected = np.linalg.norm(np.load("a.npy")[0, :, 64:128], axis=1)
    assert about["row_norms"][1]["norms"] == pytest.approx(expected, rel=1e-5)
    assert r"prompt: '[b]a\x1b fox'" in cli("inspect", "a.safetensors").out


def test_the_picture_shows_large_zero_and_nan_rows(cli):
    np.save("a.npy", np.array([1, 100, 0, np.nan, 1], np.float32)[None, :, None].repeat(3, 2))
    assert "third 2 ▁█_!▁ 1 to 100\n" in cli("inspect", "a.npy").out


def test_other_files_are_refused(refused):
    np.save("a.npy", np.ones(3))
    assert "a.npy: it holds float64 [3]" in refused("inspect", "a.npy")
