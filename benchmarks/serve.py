"""The service over loopback: serve.py MODEL_FOLDER PROMPT_FILE.

Every reply is compared with the library's embedding of its own prompt.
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

from flux2_te import Encoder
from flux2_te.prompts.read import read_prompts
from flux2_te.verify.accuracy import row_errors

CLIENTS, EACH = 16, 30
model, file = sys.argv[1:]
prompts = [prompt.text for prompt in read_prompts(file)][: CLIENTS * EACH]
command = [sys.executable, "-m", "flux2_te", "serve", "--model", model, "--port", "0"]
service = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
port = int(service.stdout.readline().rpartition(":")[2])


def ask(texts: list[str]) -> list[tuple[float, float, torch.Tensor]]:
    """When each request began and ended, and every 16th row of its reply."""
    connection, replies = http.client.HTTPConnection("127.0.0.1", port), []
    body = memoryview(bytearray(2**24))  # reused, so that the client's page faults are not timed
    for text in texts:
        began = time.perf_counter()
        connection.request("POST", "/predict", json.dumps({"prompt": text}))
        size = connection.getresponse().readinto(body)
        ended = time.perf_counter()
        embeds = torch.load(io.BytesIO(body[:size]))
        replies.append((began, ended, embeds[0, ::16].float().numpy()))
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
    with multiprocessing.get_context("fork").Pool(CLIENTS) as pool:
        shares = pool.map(ask, [prompts[n * EACH : (n + 1) * EACH] for n in range(CLIENTS)], 1)
finally:
    service.terminate()
together = [reply for share in shares for reply in share]
encoder = Encoder.load(model)
encoder.encode(prompts[:48])
began = time.perf_counter()
expected = encoder.encode(prompts).prompt_embeds[:, ::16]
batch_rate = len(prompts) / (time.perf_counter() - began)
for replies in (alone, together):
    rows = torch.stack([torch.from_numpy(rows) for *_, rows in replies]).to(expected.device)
    own, other = (row_errors(rows, e[: len(rows)]).mean(1) for e in (expected, expected.roll(1, 0)))
    assert own.max() < 0.03 and (own < other / 2).all(), (own.max(), other.min())
print(f"one request: median {statistics.median(b - a for a, b, _ in alone) * 1e3:.1f} ms")
seconds = max(b for _, b, _ in together) - min(a for a, _, _ in together)
print(f"{CLIENTS} clients: {len(together) / seconds:.0f} a second; encode(): {batch_rate:.0f}")
