"""One prompt on the CPU in each precision: cpu_int8.py FOLDER INT8_FILE PROMPTS [LLAMA_BENCH GGUF].

The GGUF file has only the layers that we run, and llama.cpp processes 512 tokens.
In the stored run it is the copy in llama-cpp-python 0.3.38, built for AVX-512 VNNI, which was
faster than conda-forge's build. INT8 runs from its own file.
"""

import json
import os
import statistics
import subprocess
import sys

import torch

from benchmarks.record import record
from flux2_te import Encoder
from flux2_te.bench.prompts import unseen
from flux2_te.bench.timing import time_each_call
from flux2_te.prompts.read import read_prompts

folder, int8_file, file, *llama = sys.argv[1:]
prompts = unseen([prompt.text for prompt in read_prompts(file)])
models = {"fp32": folder, "bf16": folder, "int8": int8_file}
if "ONEDNN_MAX_CPU_ISA" in os.environ:  # which also takes away bf16's instructions
    del models["bf16"]
works = {}
for precision, model in models.items():
    encoder = Encoder.load(model, tokenizer=folder, device="cpu", precision=precision)
    works[f"flux2-te {precision}"] = lambda encoder=encoder: encoder.encode(next(prompts))
calls = time_each_call(works, torch.device("cpu"), turns=3, calls=1, pause=0)
times = {name: statistics.median(seconds) for name, seconds in calls.items()}
if llama:
    flags = ["-p", "512", "-n", "0", "-r", "3", "-t", str(torch.get_num_threads()), "-o", "json"]
    (result,) = json.loads(subprocess.check_output([llama[0], "-m", llama[1], *flags]))
    times["llama.cpp Q8_0"] = statistics.median(result["samples_ns"]) / 1e9
fp32 = times["flux2-te fp32"]
record(
    [{"Encoder": n, "Seconds": s, "Times as fast as fp32": fp32 / s} for n, s in times.items()],
    gpu=False,
)
