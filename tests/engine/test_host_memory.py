import pytest
import torch

from flux2_te import Encoder, Flux2TEError
from flux2_te.engine.engine import Engine

CPU = {"device": "cpu", "layers": (1,)}


def test_attention_takes_rows_in_pieces_and_gives_the_same(monkeypatch):
    encoder, text, masks = Encoder.load("tiny", max_length=300, **CPU), "a red fox, " * 20, []
    whole, attend = (
        encoder.encode(text).prompt_embeds,
        torch.nn.functional.scaled_dot_product_attention,
    )

    def noted(q, k, v, mask):
        masks.append(mask.numel())
        return attend(q, k, v, mask)

    monkeypatch.setattr("flux2_te.model.torch_ops.MOST_SCORES", 9999)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noted)
    torch.testing.assert_close(encoder.encode(text).prompt_embeds, whole)
    assert max(masks) <= 9999 < sum(masks)


def test_a_failed_allocation_halves_the_batch_and_then_is_a_clear_error(monkeypatch, caplog):
    encoder, run, most = Encoder.load("tiny", max_length=40, **CPU), Engine.run, [1]

    def limited(engine, ids):
        return run(engine, ids) if len(ids) <= most[0] else torch.empty(2**60, dtype=torch.uint8)

    monkeypatch.setattr(Engine, "run", limited)
    assert len(encoder.encode(["a", "b", "c"]).prompt_embeds) == 3
    assert "the machine ran out of memory; going on in batches of 1" in caplog.text
    most[0] = 0
    with pytest.raises(Flux2TEError, match=r"the machine ran out of memory.*--max-length"):
        encoder.encode("a")


def test_a_length_that_cannot_fit_is_refused_before_it_runs(monkeypatch):
    monkeypatch.setattr("flux2_te.planning.machine.host_memory", lambda: (2**27, 2**33))
    assert Encoder.load("tiny", max_length=15000, **CPU).embedder.engine().plan.batch_size == 1
    with pytest.raises(Flux2TEError, match=r"32,768 rows needs about .* 134 MB is free"):
        Encoder.load("tiny", max_length=32768, **CPU)
