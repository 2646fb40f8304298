"""A host's matmul settings reach no result, and are left as they were found."""

import threading
from contextlib import suppress

import pytest
import torch

from flux2_te import Encoder
from flux2_te.engine import engine, isolation
from tests import references as ref

FLAGS = {"max_length": 64, "layers": (2,), "precision": "fp32"}


@pytest.fixture(autouse=True)
def restore():
    yield
    torch.set_float32_matmul_precision("highest")


def during_forward(monkeypatch, call):
    forward = engine.forward
    monkeypatch.setattr(engine, "forward", lambda *a: (call(), forward(*a)))


def settings():
    """All that torch tells of them. Its older getters raise after a mix of old and new setters."""
    found = [torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision]
    for get in (torch.get_float32_matmul_precision, lambda: torch.backends.cuda.matmul.allow_tf32):
        with suppress(RuntimeError):
            found.append(get())
    return found


WAYS = {
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "allow_tf32": lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
    "newer": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    "newer on the CPU": lambda: setattr(torch.backends.mkldnn.matmul, "fp32_precision", "bf16"),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_a_hosts_rounding_reaches_no_result_and_stays(tmp_path, backend, way):
    ref.save_random_model(tmp_path, attention_bias=True, hidden_size=256, num_hidden_layers=3)
    expected = Encoder.load(tmp_path, backend=backend, **FLAGS).encode("a fox").prompt_embeds
    WAYS[way]()
    before, encoder = settings(), Encoder.load(tmp_path, backend=backend, **FLAGS)
    assert torch.equal(encoder.encode("a fox").prompt_embeds, expected) and settings() == before


@pytest.mark.parametrize("way", list(WAYS)[:4])
def test_a_cards_switch_is_set_and_set_back_even_after_an_error(way):
    WAYS[way]()
    before = settings()
    with pytest.raises(ZeroDivisionError), isolation._ExactMatmuls().on(torch.device("cuda")):
        assert settings() == ["ieee", "ieee", "highest", False]
        raise ZeroDivisionError
    assert settings() == before != ["ieee", "ieee", "highest", False]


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
            entered.wait()
        seen.append(torch.backends.mkldnn.matmul.fp32_precision)

    during_forward(monkeypatch, overlap)
    first.encode("a")
    ended.set()
    other.join()
    assert seen == ["ieee", "ieee"] and torch.backends.mkldnn.matmul.fp32_precision == "bf16"
