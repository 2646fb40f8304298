"""An encoder and its host's other threads leave each other's matmuls alone."""

import ctypes
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from flux2_te import Encoder
from flux2_te.runtime import engine
from flux2_te.runtime.isolation import without_tf32
from flux2_te.verify.accuracy import row_errors
from tests import references as ref

FLAGS = {"max_length": 64, "layers": (2,), "precision": "fp32"}


@pytest.fixture(autouse=True)
def restore():
    yield
    torch.set_float32_matmul_precision("highest")


def elsewhere(call):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


def during_forward(monkeypatch, call):
    forward = engine.forward
    monkeypatch.setattr(engine, "forward", lambda *a: (call(), forward(*a)))


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_tf32_stays_on_for_other_threads_and_reaches_no_result(
    tmp_path, monkeypatch, backend, bias
):
    if not torch.cuda.is_available() and torch.cpu._is_amx_fp16_supported():
        pytest.skip("this CPU has TF32, and oneDNN has no switch for one thread")
    ref.save_random_model(tmp_path, attention_bias=bias, hidden_size=256, num_hidden_layers=3)
    encoder, seen = Encoder.load(tmp_path, backend=backend, **FLAGS), []
    expected, x = encoder.encode("a fox").prompt_embeds, torch.randn(256, 256).to(encoder.device)

    def observe():
        flags = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
        return [flag.fp32_precision for flag in flags], (x @ x).tolist()

    torch.set_float32_matmul_precision("high")
    during_forward(monkeypatch, lambda: seen.append(elsewhere(observe)))
    embeds = Encoder.load(tmp_path, backend=backend, **FLAGS).encode("a fox").prompt_embeds
    assert seen == [observe()]
    # A bias is then added apart, which moves a last bit. TF32 would err by 1e-3.
    assert row_errors(embeds, expected).max() <= 1e-5 * bias


@pytest.mark.skipif(sys.platform != "linux", reason="asks torch's library by a Linux name")
def test_the_guard_holds_for_one_thread_and_ends():
    guarded = ctypes.CDLL(torch._C.__file__)["_ZN2at11NoTF32Guard19should_disable_tf32Ev"]
    guarded.restype = ctypes.c_bool
    with without_tf32():
        assert guarded() and not elsewhere(guarded)
    assert not guarded()


def test_one_encoders_end_does_not_round_anothers_matmuls_on_a_cpu(monkeypatch):
    first, second = (Encoder.load("tiny", device="cpu", **FLAGS) for _ in "ab")
    torch.set_float32_matmul_precision("medium")
    seen, entered, ended = [], threading.Event(), threading.Event()
    other = threading.Thread(target=second.encode, args=("b",))

    def overlap():
        if threading.current_thread() is other:
            entered.set()
            ended.wait()
        else:
            other.start()
            entered.wait(0.5)  # it cannot come in while this call runs
        seen.append(torch.backends.mkldnn.matmul.fp32_precision)

    during_forward(monkeypatch, overlap)
    first.encode("a")
    ended.set()
    other.join()
    assert seen == ["ieee", "ieee"] and torch.backends.mkldnn.matmul.fp32_precision == "bf16"
