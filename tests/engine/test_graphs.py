"""When graphs are captured and replayed. test_gpu.py has the real ones."""

import pytest
import torch

from flux2_te import Encoder
from flux2_te.engine import graphs
from flux2_te.engine.capture import Rehearsed
from flux2_te.engine.packing import pack
from flux2_te.tokenizer.tokens import Tokens
from tests.engine import pretend

FLAGS = {"max_length": 48, "layers": (2,), "device": "cpu", "batch_size": 8}


@pytest.fixture
def encoder(monkeypatch):
    pretend.graphs(monkeypatch)
    return Encoder.load("tiny", **FLAGS)


def assert_right(encoder, sizes):
    """Gives the count of graphs after each call. No prompt comes twice."""
    plain = Encoder.load("tiny", **FLAGS)
    plain.embedder.engine().graphs = None
    results = []
    counts = []
    for call, size in enumerate(sizes):
        prompts = [f"{call} {'x' * (call + n)}" for n in range(size)]
        results.append((prompts, encoder.encode(prompts).prompt_embeds))
        counts.append(len(encoder.embedder.engine().graphs))
    for prompts, embeds in results:  # only now, so that a later replay could have spoilt them
        assert torch.equal(embeds, plain.encode(prompts).prompt_embeds)
    return counts


def test_a_shape_is_captured_when_it_comes_again(encoder):
    assert assert_right(encoder, [2, 3, 2, 2, 3, 2]) == [0, 0, 1, 1, 2, 2]


def test_past_the_limit_only_one_prompt_gets_a_graph(encoder):
    counts = assert_right(encoder, [2, 2, 8, 8, 5, 5, 3, 3, 1, 1])
    assert counts[5:] == [3, 3, 3, 3, 4]
    encoder.embedder.engine().release_scratch()
    assert assert_right(encoder, [3]) == [1]


def test_a_capture_that_fails_is_said_once_and_costs_no_result(encoder, monkeypatch, caplog):
    assert_right(encoder, [1, 1])

    def fail(*_):
        raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    monkeypatch.setattr(graphs, "capture", fail)
    assert assert_right(encoder, [2, 2, 2, 3, 3, 1]) == [1] * 6
    assert caplog.text.count("could not be captured") == 1


def test_buffers_are_recorded_on_each_stream_that_writes_them(encoder, monkeypatch):
    assert_right(encoder, [1, 1])
    engine, (stream, recorded) = encoder.embedder.engine(), pretend.streams(monkeypatch)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: None)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    engine._last_stream = "another stream"
    encoder.encode("a fox")
    for buffer in (engine.vectors.values, *engine.graphs.inputs()):
        assert (buffer.data_ptr(), stream) in recorded


def test_a_first_call_that_fails_is_not_followed_by_a_capture(encoder, monkeypatch):
    """That graph would compute the prefix cache again at every replay."""
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("flux2_te.engine.engine.forward", lambda *_: 1 / 0)
        encoder.encode("a fox")
    assert assert_right(encoder, [1, 1]) == [0, 1]


def test_a_rehearsed_forward_runs_in_its_places_and_gives_the_same():
    embedder = Encoder.load("tiny", max_length=32, layers=(2, 5)).embedder
    embedder.encode(["a"])
    engine = embedder.engine()
    batch = pack([embedder.make_request(Tokens("", [3, 4, 5], 3))], engine.vectors, 32)
    mode = Rehearsed()
    with mode:
        expected = engine.compute(batch, engine.send(batch.packed))
    with mode.again():
        found = engine.compute(batch, engine.send(batch.packed))
    assert torch.equal(found[:34], expected[:34]) and any(
        found is place for place in mode.places.values()
    )
