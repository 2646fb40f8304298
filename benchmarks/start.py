"""Times whole processes that encode one prompt on a GPU: start.py MODEL_FOLDER."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.record import record

ROUNDS = 3
FLOOR = ["-c", "import torch; torch.zeros(1, device='cuda'); torch.cuda.synchronize()"]


def seconds(arguments: list[str], cache: str) -> float:
    began = time.perf_counter()
    environment = {**os.environ, "TRITON_CACHE_DIR": cache}
    subprocess.run([sys.executable, *arguments], env=environment, check=True, stdout=sys.stderr)
    return time.perf_counter() - began


with tempfile.TemporaryDirectory() as scratch:
    encode = ["-m", "flux2_te", "encode", "a fox", "--model", sys.argv[1]]
    encode += ["--backend", "triton", "-o", f"{scratch}/fox.safetensors", *sys.argv[2:]]
    seconds(encode, f"{scratch}/warm")  # fills the disk, bytecode and kernel caches
    rounds = [[seconds(run, f"{scratch}/warm") for run in (FLOOR, encode)] for _ in range(ROUNDS)]
    first_ever = seconds(encode, f"{scratch}/empty")
floor, warm = (statistics.median(times) for times in zip(*rounds, strict=True))
times = {
    "Importing torch and opening the GPU, and nothing else": floor,
    "`flux2-te encode`": warm,
    "`flux2-te encode` for the first time, which compiles the kernels": first_ever,
}
record(
    [{"Process": k, "Seconds": t, "Relative to the first row": t / floor} for k, t in times.items()]
)
