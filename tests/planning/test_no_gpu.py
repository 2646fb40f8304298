import sys
from types import SimpleNamespace

import pytest
import torch

from flux2_te import Flux2TEError
from flux2_te.engine.gpu_errors import explaining_gpu_errors
from flux2_te.planning import machine
from flux2_te.planning.no_gpu import Card, how_to_install, why_unseen


@pytest.mark.parametrize(
    ("driver", "cuda", "words"),
    [
        (581, None, ["without CUDA", "pip install", "cu130"]),
        (566, None, ["without CUDA", "cu126"]),
        (470, None, ["Update NVIDIA's driver", "cu130"]),
        (566, "13.0", ["too old", "580 or later", "cu126"]),
        (470, "12.6", ["too old", "528 or later"]),
        (581, "13.0", ["torch.cuda.init()"]),
    ],
)
def test_each_cause_has_its_own_remedy(monkeypatch, driver, cuda, words):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    message = why_unseen(Card("RTX 4060", driver, 89), cuda)
    assert all(word in message for word in ["RTX 4060", *words]), message


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in is a shell script")
def test_an_owner_with_a_cpu_only_torch_is_warned(cli, refused, tmp_path, monkeypatch):
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GeForce RTX 3060, 581.29'")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    job = ("encode", "a", "--model", "tiny", "--layers", 1, "--max-length", 32)
    error = cli(*job, "--precision", "fp8").err
    assert "warning: running on cpu in fp8 (emulated" in error and "the GeForce RTX 3060" in error
    assert "without CUDA" in refused(*job, "--device", "cuda")
    assert "RTX" not in cli(*job, "--device", "cpu").err
    advice = cli("inspect", "tiny").out.splitlines()[-1]
    assert advice.startswith("To be faster") and "this torch is" in advice


def test_a_portable_python_is_told_which_folders_triton_needs(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(machine, "sys", SimpleNamespace(**vars(sys) | {"platform": "win32"}))
    monkeypatch.setattr(machine.sysconfig, "get_path", lambda _: tmp_path)
    assert "Copy the folders include and libs" in machine._triton_problem(False)
    (tmp_path / "Python.h").touch()
    assert machine._triton_problem(False) is None


@pytest.mark.parametrize(
    ("card", "updates", "build"),
    [
        (Card("RTX 5070", 576, 120), True, "cu130"),
        (Card("RTX 5070", 581, 120), False, "cu130"),
        (Card("GTX 1080", 581, 61), False, "cu126"),
        (Card("GTX 1080", 470, 61), True, "cu126"),
        (Card("RTX 2060", 581, 75), False, "cu130"),
        (Card("GTX 780", 470, 35), False, "flux2-te supports"),
    ],
)
def test_the_build_suits_the_card_as_well_as_the_driver(card, updates, build):
    advice = how_to_install(card)
    assert advice.endswith(build) and advice.startswith("Update") == updates


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in is a shell script")
def test_no_kernel_image_is_explained(tmp_path, monkeypatch):
    answers = "case $1 in *compute_cap) echo 6.1;; *) echo 'GTX 1080, 581.29';; esac"
    (tool := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{answers}")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    explained = pytest.raises(Flux2TEError, match=r"without code for the GTX 1080.*cu126")
    with explained, explaining_gpu_errors(""):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
