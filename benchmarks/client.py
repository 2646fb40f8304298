"""Times whole processes that get one prompt from a service: client.py SERVE_FLAG..."""

import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.record import record

ROUNDS = 7
COMMAND = [sys.executable, "-m", "flux2_te"]


def seconds(*arguments: str) -> float:
    began = time.perf_counter()
    subprocess.run(arguments, check=True, capture_output=True)
    return time.perf_counter() - began


serve = [*COMMAND, "serve", "--port", "0", *sys.argv[1:]]
with (
    subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as service,
    tempfile.TemporaryDirectory() as scratch,
):
    flags = ["--model", service.stdout.readline().strip(), "-o", f"{scratch}/fox.safetensors"]
    try:
        rounds = [
            (
                seconds(*COMMAND, "encode", f"{number} foxes", *flags),
                seconds(sys.executable, "-c", "import torch"),
            )
            for number in range(1 + ROUNDS)  # the first waits for the service
        ]
    finally:
        service.terminate()
ours, floor = map(statistics.median, zip(*rounds[1:], strict=True))
times = {"Importing torch, and nothing else": floor, "`flux2-te encode --model URL`": ours}
record([{"Process": k, "Seconds": t} for k, t in times.items()], gpu=False)
