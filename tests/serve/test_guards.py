"""What a service with no key refuses, what it does not tell, and how large a reply may be."""

import json
import shutil
import signal
import tracemalloc

import pytest
import torch

from flux2_te import Encoder, Flux2TEError
from flux2_te.client import connection
from flux2_te.client import service as client
from tests import references as ref
from tests.serve.running import call, service, sigterm

FOX = {"prompt": "a fox"}
# Each row has 16 kB, so 32 prompts of 1,024 rows reach the limit.
WIDE = {"recipe": "flux3", "layers": [0] * 64, "dtype": "fp32"}


@pytest.fixture(scope="module")
def port(qwen, tmp_path_factory):
    """Its one damaged row makes every prompt with a `~` fail."""
    model = shutil.copytree(qwen, tmp_path_factory.mktemp("alice") / "qwen")
    rows = torch.tensor([ord("~") - 33])
    ref.edit_tensor(model, "model.embed_tokens.weight", lambda w: w.index_fill(0, rows, torch.nan))
    with service("--model", model, "--layers", 1, key="") as process:
        yield process.port


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://pages.example"},
        {"Origin": "http://localhost:3000"},
        {"Origin": "null"},
        {"Host": "rebound.example:8000"},
        {"Host": "localhost.rebound.example"},
        {"Host": "rebound.example", "Origin": "http://rebound.example"},
    ],
)
def test_a_web_page_is_refused(port, headers):
    assert call(port, FOX, **headers).status == call(port, path="/health", **headers).status == 403


@pytest.mark.parametrize("host", ["localhost:1", "LOCALHOST", "127.0.0.1:8000", "[::1]:8000"])
def test_its_own_names_are_served(port, host):
    assert call(port, FOX, Host=host).status == 200


def test_a_key_or_a_flag_allows_another_name():
    with service("--model", "tiny", "--layers", 0, "--allow-host", "encoder", key="") as process:
        assert call(process.port, FOX, Host="encoder:8000").status == 200
    with service("--model", "tiny", "--layers", 0) as process:
        assert call(process.port, FOX, Host="encoder", Origin="https://a.example").status == 200


def test_no_reply_tells_where_the_model_is(port):
    replies = [call(port, path="/health"), call(port, path="/model"), call(port, {"prompt": "~"})]
    replies.append(call(port, FOX, Accept="application/x-safetensors"))
    assert [reply.status for reply in replies] == [200, 200, 500, 200]
    assert all(b"qwen" in reply.body and b"alice" not in reply.body for reply in replies)


@pytest.fixture(scope="module")
def wide():
    layers = ",".join(map(str, WIDE["layers"]))
    flags = ("--model", "tiny-vl", "--recipe", "flux3", "--layers", layers, "--dtype", "fp32")
    with service(*flags, key="") as process:
        yield process


def test_a_reply_that_would_pass_the_limit_is_refused_at_once(wide):
    reply = call(wide.port, {"prompt": ["x" * 1100, *["a"] * 31]})
    assert reply.status == 413 and "536,870,912" in json.loads(reply.body)["detail"]


def test_the_client_stays_within_the_limit_and_keeps_no_padding(wide):
    prompts, sizes = ["x" * 4400, *(f"fox {n}" for n in range(7))], {}
    tracemalloc.start()
    client.Service(wide.url).encode("fp32", prompts, lambda n, data: sizes.update({n: len(data)}))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [sizes[n] // 2**14 for n in range(8)] == [4480, *[80] * 7]
    assert peak < 1.2 * sum(sizes.values())


def test_padding_that_is_skipped_shifts_no_row(wide):
    prompts = ["a", "x" * 200, "b"]
    expected = Encoder.load("tiny-vl", device="cpu", **WIDE).encode(prompts).prompt_embeds
    assert torch.equal(Encoder.load(wide.url, **WIDE).encode(prompts).prompt_embeds, expected)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(connection, "ANSWER_SECONDS", 3)
    monkeypatch.setattr("flux2_te.client.watch.LOOK_SECONDS", 0.1)


@sigterm
def test_the_client_gives_up_on_a_frozen_service(impatient):
    with service("--model", "tiny", "--layers", 0, key="") as process:
        encoder = Encoder.load(process.url)
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(Flux2TEError, match="has stalled: it no longer answers"):
            encoder.encode("a fox")


def test_the_client_waits_aloud_for_a_slow_batch_and_not_for_ever(impatient, monkeypatch, caplog):
    slow = """
import time
from flux2_te.engine.engine import Engine
usual, waits = Engine.run, {26: 4, 27: 999}  # for "a" and "ab"
Engine.run = lambda self, batch: time.sleep(waits.get(len(batch[0].ids), 0)) or usual(self, batch)
"""
    caplog.set_level("INFO", "flux2_te")
    with service("--model", "tiny", "--layers", 0, key="", before=slow) as process:
        encoder = Encoder.load(process.url)
        assert len(encoder.encode("a").prompt_embeds) == 1 and "waiting for" in caplog.text
        monkeypatch.setattr("flux2_te.client.watch.STALL_SECONDS", 0.5)
        with pytest.raises(Flux2TEError, match="has finished nothing"):
            encoder.encode("ab")
