"""A token on each kind of CPU: cpu_tokens.py MODEL_FOLDER INT8_FILE LLAMA_BENCH GGUF.

A token's time is the difference between calls for 2 and for 22 tokens, and the median of three
such pairs. The first call writes 2 tokens, and includes the loading and any packing.

llama.cpp writes 20 tokens three times, just before each kind's turn. It is conda-forge's build,
which uses no instruction later than SSE2, so a build for the CPU may be quicker.
"""

import json
import os
import statistics
import subprocess
import sys
import time
import warnings

from benchmarks.cpu_kinds import KINDS, in_child, read_ahead
from benchmarks.record import record

FEW, MORE = 2, 22
folder, int8_file, llama_bench, gguf, *in_this_process = sys.argv[1:]


def measure(precision: str) -> None:
    from flux2_te import Encoder

    warnings.simplefilter("ignore")  # every text is unfinished
    model = int8_file if precision == "int8" else folder
    read_ahead(model)
    began = time.perf_counter()
    encoder = Encoder.load(model, tokenizer=folder, device="cpu", precision=precision)

    def seconds(number: int, tokens: int) -> float:
        began = time.perf_counter()
        encoder.upsample(f"{number} foxes", system="Describe this.", max_new_tokens=tokens)
        return time.perf_counter() - began

    seconds(0, FEW)
    first = time.perf_counter() - began
    tokens = [(seconds(n, MORE) - seconds(n + 3, FEW)) / (MORE - FEW) for n in (1, 2, 3)]
    print(json.dumps({"first": first, "token": statistics.median(tokens)}))


def llamas_token() -> float:
    count = MORE - FEW
    threads = len(os.sched_getaffinity(0))
    flags = ["-p", "0", "-n", str(count), "-r", "3", "-t", str(threads), "-o", "json"]
    (result,) = json.loads(subprocess.check_output([llama_bench, "-m", gguf, *flags]))
    return statistics.median(result["samples_ns"]) / count / 1e9


def compare(kind: str) -> dict[str, object]:
    theirs = llamas_token()
    int8 = in_child("cpu_tokens", kind, "int8")
    usual = in_child("cpu_tokens", kind, "auto")
    return {
        "CPU": kind,
        "llama.cpp Q8_0, ms": theirs * 1e3,
        "INT8, ms": int8["token"] * 1e3,
        "Times llama.cpp": int8["token"] / theirs,
        "Its first call, s": int8["first"],
        "Our default, ms": usual["token"] * 1e3,
    }


if in_this_process:
    measure(*in_this_process)
else:
    record(list(map(compare, KINDS)), gpu=False)
