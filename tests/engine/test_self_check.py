"""On a card or a Triton that the kernels have not run on."""

from dataclasses import replace

import pytest
import torch

from flux2_te import Encoder
from flux2_te.checkpoint.containers.synthetic import SHAPES, RandomCheckpoint
from flux2_te.config.options import Options
from flux2_te.engine import self_check
from flux2_te.engine.self_check import is_proven as really_is_proven
from flux2_te.kernels import fused_ops
from flux2_te.kernels.card import Card
from flux2_te.kernels.matmul import TILES
from flux2_te.kernels.ops import TritonOps
from flux2_te.planning.hardware import Gpu
from flux2_te.spec import resolve
from flux2_te.text.local import LocalEmbedder
from tests.engine import pretend

FLAGS = {"max_length": 200, "layers": (1,), "precision": "fp32"}


@pytest.fixture(autouse=True)
def unproven(monkeypatch, tmp_path):
    pytest.importorskip("triton")
    if not torch.cuda.is_available():
        pretend.card(monkeypatch, 2**34)
    monkeypatch.setattr(self_check, "is_proven", lambda _: False)
    monkeypatch.setattr(self_check.PassMarker, "_of_this_process", set())
    monkeypatch.setenv("TRITON_HOME", str(tmp_path))
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)


def backend(**flags):
    return Encoder.load("tiny", **FLAGS | flags).embedder.engine().plan.backend


@pytest.mark.parametrize(
    ("capability", "release", "is_proven"),
    [
        (90, "triton 3.6.0", True),
        (89, "triton 3.6.0", False),
        (90, "triton 3.9.0", False),
        (90, "triton-windows 3.6.0", False),
    ],
)
def test_only_hopper_with_triton_3_6_is_trusted(monkeypatch, capability, release, is_proven):
    monkeypatch.setattr(self_check, "triton_release", lambda: release)
    assert really_is_proven(Gpu("a card", capability, 0)) == is_proven


def test_a_pass_is_remembered_until_anything_changes(monkeypatch):
    assert backend() == "triton"
    self_check.PassMarker._of_this_process.clear()
    monkeypatch.setattr(self_check, "kernels_disagree", lambda *_: True)
    assert backend() == "triton"
    assert backend(precision="int8") == "torch"
    monkeypatch.setattr(self_check, "triton_release", lambda: "triton 9.0")
    assert backend() == backend() == "torch"


@pytest.mark.parametrize("fault", [torch.neg, lambda x: x * torch.nan, lambda x: x.tl_attribute])
def test_kernels_that_are_wrong_or_fail_give_way_to_torch(monkeypatch, caplog, fault):
    caplog.set_level("INFO", "flux2_te")
    attend = TritonOps.attend
    monkeypatch.setattr(TritonOps, "attend", lambda *given: fault(attend(*given)))
    assert backend() == "torch"
    assert "with torch ops: Triton failed to start" in caplog.text
    assert ("Please report" in caplog.text) == ("wrong values" in caplog.text)


def test_rows_that_are_gathered_wrongly_give_way_to_torch(monkeypatch):
    gather_rows = TritonOps.gather_rows
    monkeypatch.setattr(
        TritonOps, "gather_rows", lambda _, rows, sources: gather_rows(rows, sources // 2)
    )
    assert backend() == "torch"


def test_a_fault_in_only_the_large_batchs_tile_is_found(monkeypatch, caplog):
    caplog.set_level("INFO", "flux2_te")
    matmul = fused_ops.matmul

    def wrong(h, matrix, out, tile, *values, **named):
        matmul(h, matrix, out, tile, *values, **named)
        out.mul_(0 if tile == TILES.large else 1)

    monkeypatch.setattr("flux2_te.kernels.warmup.card_of", lambda _: Card(89, 99 * 1024, 128))
    monkeypatch.setattr(fused_ops, "matmul", wrong)
    assert backend(precision="int8") == "torch" and "wrong values" in caplog.text


def test_a_fault_in_the_kv_cache_is_found(monkeypatch):
    from tests.engine.test_decoder import decoder_for

    rotate_keys = fused_ops.rotate_keys
    monkeypatch.setattr(fused_ops, "rotate_keys", lambda *values, cache: rotate_keys(*values))
    checkpoint = RandomCheckpoint("m", replace(SHAPES["tiny"], depth=1))
    assert decoder_for("m", checkpoint, precision="fp32").engine.plan.backend == "torch"


@pytest.mark.gpu
@pytest.mark.parametrize("is_hopper", [True, False])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp8", "int8"])
def test_right_kernels_pass_at_the_real_widths(monkeypatch, precision, is_hopper):
    from tests.engine.test_decoder import decoder_for

    if precision == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs sm_89")
    if not is_hopper:
        monkeypatch.setattr("flux2_te.kernels.warmup.card_of", lambda _: Card(89, 99 * 1024, 128))
    config = replace(SHAPES["klein-4b"], mlp_width=9728 - 256, depth=2, vocabulary=272)
    checkpoint = RandomCheckpoint("4b", config)  # with klein's MLP, it would count as pruned
    options = Options(recipe="z-image", layers=(1,), precision=precision, backend="triton")
    assert LocalEmbedder(resolve(options, checkpoint)).engine().plan.backend == "triton"
    if precision != "fp8":
        assert decoder_for("4b", checkpoint, precision=precision).engine.plan.backend == "triton"
