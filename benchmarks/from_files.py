"""Streaming with little main memory (Linux): from_files.py SIZE MODEL_FOLDER PROMPT_FILE.

Layers come from pinned memory, from the system's file cache, or from the disk.
"""

import os
import sys
from dataclasses import replace
from itertools import islice
from pathlib import Path

from flux2_te import Encoder
from flux2_te.bench.prompts import unseen
from flux2_te.bench.timing import race
from flux2_te.planning.machine import probe
from flux2_te.prompts.read import read_prompts
from flux2_te.runtime import build

size, model, file = sys.argv[1:]
texts = unseen([prompt.text for prompt in read_prompts(file)])
pinned = Encoder.load(model, max_memory=size)
build.probe = lambda device: replace(probe(device), host_total=2**34)  # a machine of 16 GiB
unpinned = Encoder.load(model, max_memory=size)
for encoder in (pinned, unpinned):
    print(encoder._engine.plan.reasons["weights"])


def forget_files() -> None:
    for path in Path(model).glob("*.safetensors"):
        with path.open("rb") as weights:
            os.fsync(weights.fileno())
            os.posix_fadvise(weights.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


for count in (1, 16):

    def new(count: int = count) -> list[str]:
        return list(islice(texts, count))

    works = {"pinned": lambda: pinned.encode(new()), "cache": lambda: unpinned.encode(new())}
    times = race(works, pinned.device, 3, 0.1)
    if count == 1:
        from_disk = {"disk": lambda: forget_files() or unpinned.encode(new())}
        times |= race(from_disk, pinned.device, 1, 0.1)
    shown = (f"{k} {t * 1e3:.0f} ms ({t / times['pinned']:.1f} x)" for k, t in times.items())
    print(f"a call of {count}:", "; ".join(shown))
