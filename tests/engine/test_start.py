"""Starting on a machine where something is wrong."""

from types import SimpleNamespace

import pytest
import torch

from flux2_te import Encoder, Flux2TEError
from flux2_te.config.options import Options
from flux2_te.spec import resolve
from tests.engine import pretend


@pytest.fixture
def broken_triton(monkeypatch):
    def fail(*_):
        raise RuntimeError("at 1:0:\nkernel()\n^") from OSError("no compiler")

    monkeypatch.setattr("flux2_te.kernels.warmup.choose_and_compile_ops", fail)
    return pretend.card(monkeypatch, 180 * 2**20)


def test_when_triton_fails_the_memory_is_planned_for_torchs_ops(broken_triton):
    encoder = Encoder.load("tiny")
    engine = encoder.embedder.engine()

    def batch_size(backend):
        return resolve(Options("tiny", backend=backend)).plan(broken_triton).batch_size

    assert engine.plan.batch_size == batch_size("torch") < batch_size("triton")
    assert "Triton failed to start (no compiler)" in engine.plan.describe()
    expected = Encoder.load("tiny", backend="torch").encode("a fox").prompt_embeds
    assert torch.equal(encoder.encode("a fox").prompt_embeds, expected)


def test_triton_that_was_asked_for_does_not_fall_back(broken_triton):
    with pytest.raises(Flux2TEError, match=r"--backend triton cannot run.*no compiler"):
        Encoder.load("tiny", backend="triton")


def cannot_open(_):
    raise RuntimeError("CUDA error: out of memory")


@pytest.mark.parametrize("memory", [lambda _: (2**20, 2**34), cannot_open])
def test_a_full_card_stops_only_a_job_with_work_to_do(cli, monkeypatch, memory):
    job = ("encode", "--model", "tiny", "--max-length", 40, "--layers", 1, "-o", "out/")
    assert cli(*job, "a fox", "--device", "cpu", "--precision", "bf16").code == 0
    card = SimpleNamespace(name="RTX 4080", major=8, minor=9, total_memory=2**34)
    answers = {"is_available": True, "device_count": 1, "current_device": 0}
    answers |= {"get_device_properties": card, "get_per_process_memory_fraction": 1.0}
    for name, answer in (answers | {"memory_reserved": 0, "memory_allocated": 0}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.cuda, "mem_get_info", memory)

    assert "0 encoded, 1 already there" in cli(*job, "a fox").err
    assert "to encode: 1" in cli(*job, "a dog", "--dry-run").out
    assert "Cannot run " in cli("inspect", "tiny").out
    assert "is free or allowed" in cli(*job, "a dog").err
