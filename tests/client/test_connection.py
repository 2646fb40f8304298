"""The client against a server on loopback that misbehaves."""

import _thread
import json
import pickle
import signal
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from flux2_te import Flux2TEError
from flux2_te.client import connection, protocol
from flux2_te.client.service import Service
from flux2_te.config.options import Options
from flux2_te.outputs.contents import Contents
from flux2_te.outputs.formats import FORMATS
from flux2_te.serve.identity import Identity
from flux2_te.spec import resolve

SPEC = resolve(Options("tiny", layers=(1,), max_length=32, precision="fp32", dtype="bf16"))
ROWS = bytes(range(256)) * 16


@pytest.fixture
def server():
    """Answers with its `replies` in turn: a status, a type and a body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            found.paths.append(self.path)
            status, kind, body = found.replies.pop(0)
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(body)

        do_POST, log_message = do_GET, lambda *_: None

    with HTTPServer(("127.0.0.1", 0), Handler) as found:
        found.url, found.paths = f"http://127.0.0.1:{found.server_port}", []
        found.replies = [(200, "application/json", json.dumps(Identity().of(SPEC)).encode())]
        threading.Thread(target=found.serve_forever, args=(0.01,)).start()
        yield found
        found.shutdown()


def embedding_of(text):
    return b"".join([*FORMATS["safetensors"].preamble(Contents(SPEC, [text], [26])), ROWS])


def encode(server):
    results = {}
    Service(server.url).encode("bf16", ["a"], results.__setitem__)
    return results[0]


def test_a_503_is_waited_out_for_the_stated_time(server, monkeypatch):
    busy = (503, "application/json", b'{"detail": "the queue is full"}')
    described = server.replies[0]
    server.replies += [busy] * 3 + [(200, protocol.SAFETENSORS, embedding_of("a"))]
    assert encode(server) == ROWS
    monkeypatch.setattr(connection, "PATIENCE_SECONDS", 0.2)
    server.replies += [described] + [busy] * 99
    with pytest.raises(Flux2TEError, match=r"queue is full; gave up after 0\.2 s"):
        encode(server)


class Unpickled:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize(
    ("status", "kind", "body", "message"),
    [
        (200, "application/octet-stream", pickle.dumps(Unpickled()), "not safetensors"),
        (200, protocol.SAFETENSORS, pickle.dumps(Unpickled()), "not safetensors"),
        (200, protocol.SAFETENSORS, embedding_of("b"), "other embeddings"),
        (200, protocol.SAFETENSORS, embedding_of("a")[:-1], "cut short"),
        (200, protocol.SAFETENSORS, embedding_of("a")[:50], "does not answer as flux2-te"),
        (307, "text/html", b"<p>", "answered 307"),
    ],
    ids=["pickle", "pickle in disguise", "another's", "cut", "cut header", "redirect"],
)
def test_any_other_reply_is_an_error(server, folder, status, kind, body, message):
    server.replies.append((status, kind, body))
    with pytest.raises(Flux2TEError, match=message):
        encode(server)
    assert server.paths == ["/model", "/predict"] and not list(folder.iterdir())


def test_a_secret_in_the_url_is_refused_and_not_shown(server, refused):
    message = refused("encode", "a", "--model", server.url.replace("//", "//me:hunter2@"))
    assert "FLUX2_TE_API_KEY" in message and "hunter2" not in message and not server.paths


def test_an_interrupt_does_not_wait_for_requests_that_have_stalled(server, monkeypatch):
    service, ended = Service(server.url), threading.Event()
    server.finish_request = lambda *_: ended.wait(30) or server.paths.append("waited in vain")

    threading.Timer(0.3, _thread.interrupt_main).start()  # which wakes no wait, as on Windows
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # CI may ignore it
    try:
        with pytest.raises(KeyboardInterrupt):
            service.encode("bf16", ["a"], print)
    finally:
        signal.signal(signal.SIGINT, before)
    ended.set()
    assert server.paths == ["/model"]
