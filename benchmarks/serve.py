"""The service over loopback: serve.py MODEL_FOLDER PROMPT_FILE.

Each client's first and last replies are compared, in every row, with the library's embeddings.
"""

import http.client
import io
import json
import multiprocessing
import statistics
import subprocess
import sys
import time

import torch

from benchmarks.record import record
from flux2_te import Encoder
from flux2_te.prompts.read import read_prompts
from flux2_te.verify.accuracy import row_errors

CLIENTS, EACH = 16, 22
model, file = sys.argv[1:]
prompts = [prompt.text for prompt in read_prompts(file)][: 3 * CLIENTS * EACH]
command = [sys.executable, "-m", "flux2_te", "serve", "--model", model, "--port", "0"]
service = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
port = int(service.stdout.readline().rpartition(":")[2])


def ask(texts: list[str]) -> list[tuple[float, float, bytes | None]]:
    """When each request began and ended, and its reply if that is checked."""
    connection, replies = http.client.HTTPConnection("127.0.0.1", port), []
    body = memoryview(bytearray(2**24))  # reused, so that the client's page faults are not timed
    for text in texts:
        began = time.perf_counter()
        connection.request("POST", "/predict", json.dumps({"prompt": text}))
        size = connection.getresponse().readinto(body)
        checked = text in (texts[0], texts[-1])
        replies.append((began, time.perf_counter(), bytes(body[:size]) if checked else None))
    return replies


try:
    for _ in range(600):
        health = http.client.HTTPConnection("127.0.0.1", port)
        health.request("GET", "/health")
        if health.getresponse().status == 200:
            break
        time.sleep(0.1)
    torch.set_num_threads(1)
    alone = ask(prompts[:100])
    shared = prompts[-CLIENTS * EACH :]
    with multiprocessing.get_context("fork").Pool(CLIENTS) as pool:
        shares = pool.map(ask, [shared[n * EACH : (n + 1) * EACH] for n in range(CLIENTS)], 1)
finally:
    service.terminate()
together = [reply for share in shares for reply in share]
expected = Encoder.load(model).encode(shared).prompt_embeds
for number, (*_, reply) in enumerate(together):
    if reply:
        rows = torch.load(io.BytesIO(reply))[0].to(expected.device)
        own, other = (row_errors(rows, expected[n]) for n in (number, number - 1))
        assert own.max() < 0.1 and own.mean() < other.mean() / 2, (own.max(), other.mean())
record(
    [
        {
            "Clients": clients,
            "Median request, ms": statistics.median(b - a for a, b, _ in replies) * 1e3,
            "Prompts a second": len(replies)
            / (max(b for _, b, _ in replies) - min(a for a, _, _ in replies)),
        }
        for clients, replies in ((1, alone), (CLIENTS, together))
    ]
)
