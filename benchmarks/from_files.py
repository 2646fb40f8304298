"""Streaming with little main memory (Linux): from_files.py SIZE MODEL_FOLDER PROMPT_FILE.

Layers come from pinned memory, from the system's file cache, or from the disk.
"""

import os
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks.record import record
from flux2_te import Encoder
from flux2_te.bench.prompts import unseen
from flux2_te.bench.timing import race
from flux2_te.engine import room
from flux2_te.planning.machine import probe
from flux2_te.prompts.read import read_prompts

size, model, file = sys.argv[1:]
texts = unseen([prompt.text for prompt in read_prompts(file)])
pinned = Encoder.load(model, max_memory=size)
room.probe = lambda device: replace(probe(device), host_total=2**34)  # a machine of 16 GiB
unpinned = Encoder.load(model, max_memory=size)
for encoder in (pinned, unpinned):
    print(encoder.embedder.engine().plan.reasons["weights"], file=sys.stderr)


def forget_files() -> None:
    for path in Path(model).glob("*.safetensors"):
        with path.open("rb") as weights:
            os.fsync(weights.fileno())
            os.posix_fadvise(weights.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def from_disk() -> None:
    forget_files()
    unpinned.encode(next(texts))


works = {
    "Pinned main memory": lambda: pinned.encode(next(texts)),
    "Their file, in the system's cache": lambda: unpinned.encode(next(texts)),
}
times = race(works, pinned.device, 3, 0.1)
times |= race({"Their file, on a virtual machine's disk": from_disk}, pinned.device, 1, 0.1)
record([{"The layers come from": name, "Seconds": took} for name, took in times.items()])
