"""The service's routes, limits and batching."""

import http.client
import io
import json
import signal
import socket
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load

from flux2_te import Encoder, Flux2TEError
from flux2_te.config.options import Options
from flux2_te.errors import NoRoom
from flux2_te.serve.batcher import MAX_WAITING, Batcher, Busy
from flux2_te.spec import resolve
from flux2_te.text.local import LocalEmbedder
from flux2_te.tokenizer.tokens import Tokens
from flux2_te.verify.accuracy import row_errors
from tests import mistral
from tests import references as ref
from tests.serve.running import KEY, call, service, sigterm


@pytest.fixture(scope="module")
def port(qwen):
    with service("--model", qwen, "--max-length", 64, "--dtype", "fp32") as process:
        yield process.port


@pytest.fixture(scope="module")
def encoder(qwen):
    return Encoder.load(qwen, max_length=64, precision="fp32")


def assert_is(embeds, prompts, encoder):
    assert row_errors(embeds, encoder.encode(prompts).prompt_embeds).max() < 1e-4


def diffusers_client(port, prompt, monkeypatch):
    from diffusers.modular_pipelines import PipelineState
    from diffusers.modular_pipelines.flux2.encoders import Flux2RemoteTextEncoderStep

    monkeypatch.setenv("HF_TOKEN", KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    step, state = Flux2RemoteTextEncoderStep(), PipelineState()
    step.REMOTE_URL = f"http://127.0.0.1:{port}/predict"
    state.set("prompt", prompt)
    return step(SimpleNamespace(_execution_device="cpu"), state)[1].get("prompt_embeds")


def test_diffusers_client_step(port, encoder, monkeypatch):
    assert_is(diffusers_client(port, ["a fox", ""], monkeypatch), ["a fox", ""], encoder)


def test_diffusers_client_step_with_dev_and_no_key(tmp_path, monkeypatch):
    truth = mistral.diffusers_embeds(
        ref.load_model(mistral.save(tmp_path)), tmp_path / "tokenizer.json", ["a fox"]
    )
    with service("--model", tmp_path, key="") as process:
        embeds = diffusers_client(process.port, "a fox", monkeypatch)
    assert embeds.dtype == torch.bfloat16 and row_errors(embeds, truth).max() < 2**-8


def test_a_batch_takes_few_prompts_where_each_has_a_large_result():
    spec = resolve(Options("tiny-vl", recipe="flux3", layers=(0,) * 128, dtype="fp32"))
    batcher = Batcher(LocalEmbedder(spec), None)
    batcher.spec = spec
    batcher.submit([Tokens(str(n), [0] * 4000, 4000) for n in range(32)])  # 125 MiB each
    assert len(batcher._take(32)) == 3


def test_our_own_format_and_health(port, encoder, qwen):
    prompts = [f"fox {n}" for n in range(20)] + ["x" * 75]
    reply = call(port, {"prompt": prompts}, Accept="application/x-safetensors")
    assert_is(load(reply.body)["prompt_embeds"], prompts, encoder)
    assert torch.equal(
        load(reply.body)["attention_mask"], encoder.encode(prompts).attention_mask.cpu()
    )
    assert reply.headers["X-Token-Counts"].endswith(",31,100")
    health = json.loads(call(port, path="/health").body)
    assert (health["ready"], health["model"], health["layers"]) == (True, qwen.name, [9, 18, 27])


@pytest.mark.parametrize(
    ("body", "headers", "status"),
    [
        ({"prompt": "a"}, {"Authorization": "Bearer wrong"}, 401),
        ({"prompt": "a"}, {"Authorization": "Bearer é"}, 401),
        ({"prompt": "a"}, {"Authorization": ""}, 401),
        ({"prompt": "a" * 2**20}, {}, 413),
        *((body, {}, 422) for body in (b"", b"\xff", [], {}, {"prompt": None}, {"prompt": []})),
        *(({"prompt": prompt}, {}, 422) for prompt in (["a", 1], ["a"] * 33, "\ud800")),
        pytest.param(b"[" * 10**5, {}, 422, id="deep"),
    ],
)
def test_bad_requests(port, body, headers, status):
    reply = call(port, body, **headers)
    assert reply.status == status and json.loads(reply.body)["detail"]


def leave(port, body, length):
    with socket.create_connection(("127.0.0.1", port)) as client:
        head = f"POST /predict HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\n"
        client.sendall(f"{head}Content-Length: {length}\r\n\r\n{body}".encode())


def test_each_client_gets_only_its_own_among_bad_and_leaving_ones(port, encoder):
    def client(n):
        leave(port, '{"prompt": "gone"}', 18 + n % 2)
        call(port, {"prompt": n})
        return torch.load(io.BytesIO(call(port, {"prompt": f"fox {n}"}).body), weights_only=True)

    with ThreadPoolExecutor(12) as pool:
        for n, embeds in enumerate(pool.map(client, range(24))):
            assert_is(embeds, f"fox {n}", encoder)
            assert embeds.untyped_storage().nbytes() == embeds.nbytes


@sigterm
def test_sigterm_finishes_what_was_accepted_and_the_log_keeps_no_secret():
    with service("--model", "tiny", "--device", "cpu") as process:
        call(process.port, {"prompt": ["secret", 1]}, "/predict?secret")
        leave(process.port, "secret", 99)
        connection = http.client.HTTPConnection("127.0.0.1", process.port, timeout=120)
        body = json.dumps({"prompt": [f"secret{n:x}" * 99 for n in range(16)]})
        connection.request("POST", "/predict", body, {"Authorization": f"Bearer {KEY}"})
        call(process.port, path="/health")  # answered after the request above was taken in
        process.send_signal(signal.SIGTERM)
        assert torch.load(io.BytesIO(connection.getresponse().read())).shape == (16, 512, 192)
        log = "".join(process.communicate(timeout=60))
    assert process.returncode == 0 and "718 tokens was cut" in log
    assert not any(word in log for word in ("secret", KEY, "Traceback"))


def test_an_open_host_without_a_key_is_refused_before_it_is_bound(refused, monkeypatch):
    monkeypatch.delenv("FLUX2_TE_API_KEY", raising=False)
    monkeypatch.setattr("socket.create_server", None)
    assert "FLUX2_TE_API_KEY" in refused("serve", "--model", "tiny", "--host", "0.0.0.0")


def test_a_taken_port_and_a_model_that_cannot_load_end_it(refused, cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in refused(
            "serve", "--model", "tiny", "--port", taken.getsockname()[1]
        )
    result = cli("serve", "--model", "tiny", "--port", 0, "--device", "cuda:99")
    assert result.code == 1 and "error: --device cuda:99" in result.err
    timers = [thread for thread in threading.enumerate() if isinstance(thread, threading.Timer)]
    assert all(timer.finished.is_set() for timer in timers)  # one would end this process later


def test_waiting_prompts_share_batches_up_to_the_queues_limit(encoder, monkeypatch):
    engine, sizes, entered, go = encoder.embedder.engine(), [], threading.Event(), threading.Event()
    run = engine.run

    def held(prompts):
        sizes.append(len(prompts))
        entered.set()
        go.wait()
        embeds, peaks = run(prompts)
        return embeds, peaks / peaks.new_tensor([each.ids != [9] for each in prompts])

    with Batcher(encoder.embedder, print) as batcher:
        while batcher.spec is None:
            time.sleep(0.01)
        monkeypatch.setitem(vars(engine), "run", held)
        futures = batcher.submit([Tokens("alone", [1], 1)])
        entered.wait()
        futures += [batcher.submit([Tokens("a", [n], 1)])[0] for n in range(MAX_WAITING)]
        with pytest.raises(Busy, match="queue is full"):
            batcher.submit([Tokens("a", [1], 1)])
        go.set()
    size = 4 if engine.plan.graphs else engine.plan.batch_size
    assert sizes == [1] + [size] * (MAX_WAITING // size)
    failed = [n for n, future in enumerate(futures) if isinstance(future.exception(), Flux2TEError)]
    assert failed == [10]  # one result that is not finite harms no other


def test_no_batch_starts_until_there_is_room_for_its_results(encoder, computed):
    seen = []
    with Batcher(encoder.embedder, print, None, lambda: seen.append(len(computed))) as batcher:
        while batcher.spec is None:
            time.sleep(0.01)
        computed.clear()
        batcher.submit([Tokens("a", [1], 1)])[0].result()
    assert seen[0] == 0 and len(computed) == 1


@pytest.mark.parametrize("count", [1, 2])
def test_a_large_reply_is_what_torch_loads(count):
    from flux2_te.serve.replies import torch_bytes

    embeds = torch.randn(count, 512, 1100).bfloat16()
    results = [one.view(-1).view(torch.uint8).numpy().data for one in embeds]
    checksums = torch.serialization.get_crc32_options()
    pieces = torch_bytes(SimpleNamespace(dtype="bf16", shape=embeds.shape), results)
    torch.serialization.set_crc32_options(checksums)
    assert torch.equal(torch.load(io.BytesIO(b"".join(pieces)), weights_only=True), embeds)


def test_a_replys_padding_takes_no_memory():
    from flux2_te.config.options import Options
    from flux2_te.outputs.contents import Contents
    from flux2_te.serve.replies import torch_bytes
    from flux2_te.spec import resolve

    spec = resolve(Options("tiny-vl", recipe="flux3", dtype="fp32"))
    contents, short = Contents(spec, ["a"] * 4, [1, 1, 1, 8000]), memoryview(b"\1" * 80 * 2048)
    torch_bytes(contents, [])
    tracemalloc.start()
    pieces = torch_bytes(contents, [part for _ in range(4) for part in contents.padded(short)])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    embeds = torch.load(io.BytesIO(b"".join(pieces)))
    assert peak < 2**20 and embeds.shape == (4, 8000, 512)
    assert embeds[:, :80].all() and not embeds[:, 80:].any()


def test_an_idle_service_unloads_and_the_next_request_loads_it_again():
    with service("--model", "tiny", "--layers", 1, "--idle-unload", 0.3) as process:
        first = call(process.port, {"prompt": "a fox"}).body
        for _ in range(600):
            health = call(process.port, path="/health")
            if not json.loads(health.body)["loaded"]:
                break
            time.sleep(0.1)
        assert health.status == 200 and not json.loads(health.body)["loaded"]
        again = call(process.port, {"prompt": "a fox"}).body
    assert torch.equal(*(torch.load(io.BytesIO(body)) for body in (first, again)))


def test_a_card_that_filled_meanwhile_is_a_503_and_not_the_end(encoder, monkeypatch):
    is_full = iter([False, True, False])
    load = encoder.embedder.load

    def load_unless_full():
        if next(is_full):
            raise NoRoom("full")
        load()

    monkeypatch.setattr(encoder.embedder, "load", load_unless_full)
    with Batcher(encoder.embedder, print, 0.01) as batcher:
        while batcher.spec is None or batcher.is_loaded:
            time.sleep(0.01)
        refused, served = (batcher.submit([Tokens("a", [1], 1)])[0].exception() for _ in "ab")
    assert isinstance(refused, Busy) and served is None
