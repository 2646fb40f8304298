"""When graphs are captured and replayed. test_gpu.py has the real ones."""

import pytest
import torch

from flux2_te import Encoder
from flux2_te.runtime import graphs
from flux2_te.runtime.capture import Rehearsed
from tests.runtime import pretend

FLAGS = {"max_length": 48, "layers": (2,), "device": "cpu", "batch_size": 8}


@pytest.fixture
def encoder(monkeypatch):
    pretend.streams(monkeypatch)
    monkeypatch.setattr(graphs, "capture", pretend.capture)
    monkeypatch.setattr(graphs, "allocates_late", lambda: False)
    encoder = Encoder.load("tiny", **FLAGS)
    engine, compute = encoder._engine, encoder._engine._compute
    engine.graphs = graphs.Graphs(engine.device, 8 * 48)

    def from_device_bytes_alone(batch, packed):
        """A replay has only the device's table: the spans on the host are the captured call's."""
        packed = batch.packed if pretend.capturing else packed
        table = packed[: -batch.rows][-6 * len(batch.spans) :].view(-1, 6).tolist()
        return compute(batch._replace(spans=list(map(batch.spans[0]._make, table))), packed)

    engine._compute = from_device_bytes_alone
    return encoder


def assert_right(encoder, sizes):
    """Gives the count of graphs after each call. No prompt comes twice."""
    plain, results, counts = Encoder.load("tiny", **FLAGS), [], []
    for call, size in enumerate(sizes):
        prompts = [f"{call} {'x' * (call + n)}" for n in range(size)]
        results.append((prompts, encoder.encode(prompts).prompt_embeds))
        counts.append(len(encoder._engine.graphs))
    for prompts, embeds in results:  # only now, so that a later replay could have spoilt them
        assert torch.equal(embeds, plain.encode(prompts).prompt_embeds)
    return counts


def test_a_shape_is_captured_when_it_comes_again(encoder):
    assert assert_right(encoder, [2, 3, 2, 2, 3, 2]) == [0, 0, 1, 1, 2, 2]


def test_past_the_limit_only_one_prompt_gets_a_graph(encoder):
    counts = assert_right(encoder, [2, 2, 8, 8, 5, 5, 3, 3, 1, 1])
    assert counts[5:] == [3, 3, 3, 3, 4]
    encoder._engine.release_scratch()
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
    engine, (stream, recorded) = encoder._engine, pretend.streams(monkeypatch)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: None)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    engine._cuda = True
    engine.run([[1, 2]])
    for buffer in (engine._embedder.vectors, *engine.graphs.inputs()):
        assert (buffer.data_ptr(), stream) in recorded


def test_a_first_call_that_fails_is_not_followed_by_a_capture(encoder, monkeypatch):
    """That graph would compute the known rows again at every replay."""
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("flux2_te.runtime.engine.forward", lambda *_: 1 / 0)
        encoder.encode("a fox")
    assert assert_right(encoder, [1, 1]) == [0, 1]


def test_a_rehearsed_forward_runs_in_its_places_and_gives_the_same():
    engine = Encoder.load("tiny", max_length=32, layers=(2, 5))._engine
    engine.run([[1, 2]])
    batch, mode = engine._embedder.pack([[3, 4, 5]]), Rehearsed()
    with mode:
        expected = engine._compute(batch, engine.send(batch.packed))
    with mode.again():
        found = engine._compute(batch, engine.send(batch.packed))
    assert torch.equal(found[:34], expected[:34]) and any(
        found is place for place in mode.places.values()
    )
