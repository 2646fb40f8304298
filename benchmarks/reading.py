"""What checking costs `flux2_te.load`: reading.py FOLDER, for a dataset folder of .safetensors.

Batches of 8 are stacked, as a DataLoader does, in turns with the same files read unchecked by the
safetensors library. "From the disk" drops the files from the page cache first, which needs Linux.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import safe_open

import flux2_te
from benchmarks.record import record

ROUNDS, BATCH = 15, 8
root = Path(sys.argv[1])
dataset = flux2_te.load(root)
with (root / "manifest.jsonl").open() as manifest:
    paths = [root / json.loads(line)["file"] for line in manifest]


def checked(number: int) -> torch.Tensor:
    return dataset[number]["prompt_embeds"]


def unchecked(number: int) -> torch.Tensor:
    with safe_open(paths[number], "pt") as file:
        return file.get_tensor("prompt_embeds")[0]


def rate(read: Callable[[int], torch.Tensor], from_disk: bool) -> float:
    for path in paths if from_disk else ():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    began = time.perf_counter()
    for first in range(0, len(paths) - BATCH + 1, BATCH):
        torch.stack([read(number) for number in range(first, first + BATCH)])
    return len(paths) // BATCH * BATCH / (time.perf_counter() - began)


rows = []
for place, from_disk in (("The disk", True), ("The page cache", False)):
    rounds = [(rate(checked, from_disk), rate(unchecked, from_disk)) for _ in range(ROUNDS)]
    ours, bare = map(statistics.median, zip(*rounds, strict=True))
    rows.append({"From": place, "Files a second": ours, "% of unchecked": 100 * ours / bare})
record(rows, gpu=False)
