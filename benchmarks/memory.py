"""Peak GPU memory for one prompt, with every layer on the card: memory.py TOKENIZER."""

import multiprocessing
import sys
from itertools import product

import torch

from benchmarks.record import record
from flux2_te import Encoder
from flux2_te.checkpoint.containers.synthetic import SHAPES, RandomCheckpoint
from flux2_te.config.options import Options
from flux2_te.spec import resolve
from flux2_te.text.local import LocalEmbedder


def peak_gib(shape: str, precision: str, cap: int | None) -> float:
    options = Options(tokenizer=sys.argv[1], precision=precision, batch_size=1, max_memory=cap)
    with Encoder(
        LocalEmbedder.loaded(resolve(options, RandomCheckpoint(shape, SHAPES[shape])))
    ) as encoder:
        for number in range(3):  # the last replays a CUDA graph
            encoder.encode(f"{number} red foxes")
    return torch.cuda.max_memory_reserved() / 2**30


if __name__ == "__main__":
    cases = list(product(("klein-4b", "klein-9b"), ("bf16", "fp8", "int8")))
    caps = (2**34, None)  # any cap keeps the embedding table off the card
    with multiprocessing.get_context("spawn").Pool(3, maxtasksperchild=1) as processes:
        peaks = processes.starmap(peak_gib, [(*case, cap) for case in cases for cap in caps], 1)
    titles = ("Shape", "Precision", "Peak, GiB", "With the embedding table")
    rows = [
        dict(zip(titles, (*case, without, whole), strict=True))
        for case, without, whole in zip(cases, peaks[::2], peaks[1::2], strict=True)
    ]
    record(rows)
