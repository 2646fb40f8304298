"""On a Triton older than the kernels were written for."""

import pytest
import torch

from flux2_te import Encoder
from flux2_te.kernels.ops import TritonOps
from flux2_te.runtime import build
from tests.runtime import pretend

FLAGS = {"max_length": 40, "layers": (1,), "precision": "fp32"}


@pytest.fixture(autouse=True)
def old(monkeypatch, caplog):
    pytest.importorskip("triton")
    if not torch.cuda.is_available():
        pretend.card(monkeypatch, 2**34)
    monkeypatch.setattr(build, "old_triton", lambda: "3.2.0")
    monkeypatch.setattr(build, "_checked", set())
    caplog.set_level("INFO", "flux2_te")


def test_kernels_that_agree_are_used(caplog):
    assert Encoder.load("tiny", **FLAGS)._engine.plan.backend == "triton"
    assert "Triton 3.2.0 is older than 3.6" in caplog.text


@pytest.mark.parametrize("fault", [torch.neg, lambda x: x * torch.nan, lambda x: x.tl_attribute])
def test_kernels_that_are_wrong_or_fail_give_way_to_torch(monkeypatch, caplog, fault):
    attend = TritonOps.attend
    monkeypatch.setattr(TritonOps, "attend", lambda *given: fault(attend(*given)))
    assert Encoder.load("tiny", **FLAGS)._engine.plan.backend == "torch"
    assert "with torch ops: Triton failed to start" in caplog.text


def test_rows_that_land_in_the_wrong_places_give_way_to_torch(monkeypatch):
    land = TritonOps.land
    monkeypatch.setattr(TritonOps, "land", lambda _, rows, sources: land(rows, sources // 2))
    assert Encoder.load("tiny", **FLAGS)._engine.plan.backend == "torch"
