"""One engine on requests that no recipe made: any first token, length and states."""

import random
from array import array
from dataclasses import replace

import pytest
import torch

from flux2_te.checkpoint.opening import open_checkpoint
from flux2_te.checkpoint.trunk_weights import TrunkWeights
from flux2_te.checkpoint.whole_model import whole_model
from flux2_te.config.layouts import padded_left, padded_right, text_only
from flux2_te.config.run_settings import GpuMemory, RunSettings
from flux2_te.config.sampling import Sampling
from flux2_te.config.workload import Workload
from flux2_te.engine.decoder import Decoder
from flux2_te.engine.loop import run_batches
from flux2_te.engine.request import Request, SharedPrefix, States
from flux2_te.engine.session import Session
from flux2_te.verify.accuracy import row_errors
from tests import references as ref
from tests.engine import pretend
from tests.engine.test_decoder import greedy

DEPTH = 4
ENCODING = Workload(depth=DEPTH, states=2, rows=16)
GENERATING = replace(ENCODING, context=64, sequences=1)
SETTINGS = RunSettings(precision="fp32", batch_size=2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return ref.save_random_model(tmp_path_factory.mktemp("requests"), num_hidden_layers=DEPTH)


@pytest.fixture(scope="module")
def model(folder):
    return ref.load_model(folder)


@pytest.fixture
def session(folder, monkeypatch):
    """With no card, its graphs are stand-ins that keep the buffers that they were captured with."""
    if not torch.cuda.is_available():
        pretend.graphs(monkeypatch)
    checkpoint = open_checkpoint(str(folder))
    whole = whole_model(checkpoint)
    return Session(TrunkWeights("m", checkpoint.config, whole.tensors, whole.head), SETTINGS)


def request_for(ids, lay_out, length, taps=(1, 3), pad_id=0):
    prefix = SharedPrefix((ids[0],), pad_id)
    return Request(array("i", ids), lay_out(len(ids), length), prefix, States(taps))


def assert_transformers_rows(engine, model, requests):
    results = [rows for batch in run_batches(engine, requests) for rows in batch.embeds]
    for request, rows in zip(requests, results, strict=True):
        length = len(request.layout.sources)
        is_key = torch.tensor([0 <= row < len(request.ids) for row in request.layout.sources])
        ids = torch.full((length,), request.prefix.pad_id)
        ids[is_key] = torch.tensor(request.ids)
        with torch.no_grad():
            states = model(ids[None], is_key[None].long(), output_hidden_states=True).hidden_states
        expected = torch.cat([states[tap][0] for tap in request.states.taps], -1)
        assert row_errors(rows[:length].cpu(), expected).max() < 1e-4


def test_any_first_token_and_padding_replays_one_graph(session, model):
    engine = session.engine(ENCODING)
    for _ in range(2):
        for first in (5, 9, 200):
            request = request_for([first, 30, 31], padded_left, 16, pad_id=first + 1)
            assert_transformers_rows(engine, model, [request])
    assert len(engine.graphs) == 2  # and one that fills the prefix cache
    assert session.engine(ENCODING) is engine


@pytest.mark.parametrize("seed", range(3))
def test_one_engine_takes_any_mix_of_requests(session, model, seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr("flux2_te.planning.plan.KEPT_VECTORS", 0)
    engine = session.engine(ENCODING)
    for _ in range(12):
        taps = rng.choice([(1, 3), (1, 3), (2,), (3, 0)])
        length = rng.choice([16, 16, 16, 150, 600])
        requests = []
        for _ in range(rng.randint(1, 5)):
            ids = [rng.choice([5, 9]), *rng.choices(range(250), k=rng.randrange(length))]
            lay_out = rng.choice([padded_left, padded_right, text_only])
            request = request_for(ids, lay_out, length, taps, pad_id=rng.randrange(2))
            requests += [request] * rng.randint(1, 3)
        assert_transformers_rows(engine, model, requests)


def test_a_graph_does_not_outlive_the_tables_that_a_long_request_replaces(session, model):
    engine = session.engine(ENCODING)
    short = request_for([5, 6, 7], padded_right, 16)
    for _ in range(2):
        assert_transformers_rows(engine, model, [short])
    assert len(engine.graphs) == 1
    assert_transformers_rows(engine, model, [request_for([5, 8], padded_right, 600)])
    assert len(engine.graphs) == 0


def test_generating_keeps_the_engine_and_its_graphs_for_encoding(session, model):
    engine = session.engine(GENERATING)
    request = request_for([5, 6, 7], padded_right, 16)
    for _ in range(3):
        assert_transformers_rows(session.engine(ENCODING), model, [request])
        generated = Decoder(session.engine(GENERATING)).generate([[9, 40, 41]], Sampling(5))
        assert generated == greedy(model, [[9, 40, 41]], 5)
    assert session.loaded is engine
    assert len(engine.graphs) == 1


def test_a_model_that_streams_to_generate_is_placed_anew_to_encode(session, monkeypatch):
    with monkeypatch.context() as patch:
        pretend.planned(patch, streamed_layers=DEPTH, mapped=False)
        session.engine(GENERATING)
    assert not session.engine(replace(ENCODING, depth=2)).plan.workload.generates


def test_an_engine_that_offloads_or_borrows_is_not_kept(session):
    session.configure(replace(SETTINGS, gpu_memory=GpuMemory(offloads=True)))
    session.engine(ENCODING)
    assert not session.is_on_device
    session.configure(replace(SETTINGS, gpu_memory=GpuMemory(limit=2**32)))
    session.engine(ENCODING)
    assert session.is_on_device
    session.borrowed_engine(GENERATING)
    assert not session.is_on_device
