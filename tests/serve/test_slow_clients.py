"""A real service with its bounds made small, and clients that send or read nothing."""

import hashlib
import http.client
import io
import json
import random
import signal
import socket
import sys
import time
from contextlib import ExitStack, suppress

import psutil
import torch

from tests.serve.running import call, service, sigterm

WIDE = ("--model", "tiny", "--layers", ",".join("0" * 64), "--dtype", "fp32")  # 8 MiB a reply
HEAD = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nX-Dtype: fp32\r\nContent-Length: %d\r\n\r\n"


def connect(stack, port, prompt=None, buffer=4096):
    link = stack.enter_context(socket.socket())
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer)
    link.settimeout(60)
    link.connect(("127.0.0.1", port))
    if prompt:
        body = json.dumps({"prompt": prompt}).encode()
        link.sendall(HEAD % len(body) + body)
    return link


def bounds(**values):
    lines = (f"connections.{name} = {value}" for name, value in values.items())
    return "\n".join(["from flux2_te.serve import connections", *lines])


def drained(link):
    size = 0
    with suppress(ConnectionResetError):
        while chunk := link.recv(2**20):
            size += len(chunk)
    return size


def test_memory_is_flat_with_200_stalled_clients_and_others_are_served():
    small = bounds(MOST_HELD_BYTES=2**27, SHORT_PATIENCE_SECONDS=0.3, PATIENCE_SECONDS=999)
    with service(*WIDE, key="", before=small) as process, ExitStack() as stack:
        sizes = []
        for first in range(0, 200, 40):
            for number in range(first, first + 40):
                connect(stack, process.port, f"fox {number}")
            assert len(call(process.port, {"prompt": "an owl"}).body) > 2**23
            sizes.append(psutil.Process(process.pid).memory_info().rss)
        assert max(sizes) - sizes[0] < 2**28, sizes  # the replies together are six times that
        if sys.platform != "win32":
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 0 and "is dropped" not in process.stderr.read()


def test_a_reply_is_whole_however_it_is_read():
    """Threads and the event loop take turns at sending it, as the client stalls and goes on."""
    varied = ("--model", "tiny", "--layers", ",".join("01" * 32), "--dtype", "fp32")
    with service(*varied, key="") as process, ExitStack() as stack:
        expected = call(process.port, {"prompt": ["a fox", "an owl"]}, **{"X-Dtype": "fp32"}).body
        assert torch.load(io.BytesIO(expected)).shape == (2, 512, 4096)
        link = connect(stack, process.port, ["a fox", "an owl"], buffer=2**16)
        reply, rng, body = http.client.HTTPResponse(link), random.Random(0), b""
        reply.begin()
        while chunk := reply.read(rng.randrange(1, 2**22)):
            body += chunk
            time.sleep(rng.choice([0, 0.12]))
    assert hashlib.sha256(body).digest() == hashlib.sha256(expected).digest()


def test_connections_that_send_or_read_nothing_are_closed():
    short = bounds(PATIENCE_SECONDS=0.5)
    with service(*WIDE, key="", before=short) as process, ExitStack() as stack:
        stalled = connect(stack, process.port, "a fox")
        stalled.recv(1)
        for _ in range(2):  # which also outwaits the stalled one
            idle, begun = connect(stack, process.port), connect(stack, process.port)
            begun.sendall(HEAD[:20])
            assert drained(idle) == drained(begun) == 0
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**20)
        assert drained(stalled) < 2**23


@sigterm
def test_a_slow_batch_is_no_idleness_and_cannot_keep_the_service_from_ending():
    stuck = (
        bounds(PATIENCE_SECONDS=0.3)
        + """
import time
from flux2_te.engine.engine import Engine
from flux2_te.serve import run
run._ENDING_SECONDS, usual = 1, Engine.run
waits = {26: 1.5, 27: 999}  # for "a" and "ab"
Engine.run = lambda self, batch: time.sleep(waits.get(len(batch[0].ids), 0)) or usual(self, batch)
"""
    )
    with service(*WIDE, key="", before=stuck) as process, ExitStack() as stack:
        assert call(process.port, {"prompt": "a"}).status == 200
        connect(stack, process.port, "ab")
        time.sleep(0.5)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0 and "is dropped" in process.stderr.read()
