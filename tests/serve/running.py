"""A real service on loopback."""

import http.client
import json
import subprocess
import sys
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from tests import references as ref

KEY = "made-up-key"
sigterm = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM")


def call(port, body=None, path="/predict", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    raw = body if isinstance(body, bytes | None) else json.dumps(body)
    connection.request(
        "GET" if body is None else "POST", path, raw, {"Authorization": f"Bearer {KEY}", **headers}
    )
    reply = connection.getresponse()
    return SimpleNamespace(status=reply.status, body=reply.read(), headers=reply.headers)


@contextmanager
def service(*flags, key=KEY, wait=True, before=""):
    """`before` is code for its process to run first."""
    pytest.importorskip("fastapi")
    command = (
        "-c",
        f"{before}\nfrom flux2_te.cli import run\nrun()",
        "serve",
        "--port",
        0,
        "--precision",
        "fp32",
    )
    process = subprocess.Popen(
        [sys.executable, *map(str, (*command, *flags))],
        env=ref.python_environment(FLUX2_TE_API_KEY=key),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        process.port = int(process.stdout.readline().rpartition(":")[2])
        process.url = f"http://127.0.0.1:{process.port}"
        for _ in range(1200 * wait):
            if call(process.port, path="/health").status == 200:
                break
            time.sleep(0.1)
        yield process
    finally:
        process.kill()
        process.wait()
