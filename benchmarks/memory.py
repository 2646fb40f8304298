"""Peak GPU memory for one prompt, with every layer on the card: memory.py TOKENIZER."""

import multiprocessing
import sys

import torch

from benchmarks.record import record
from flux2_te import Encoder
from flux2_te.checkpoint.containers.synthetic import SHAPES, RandomCheckpoint
from flux2_te.config.options import Options
from flux2_te.runtime.start import start
from flux2_te.spec import resolve


def peak_gib(shape: str, precision: str, cap: int | None) -> float:
    options = Options(tokenizer=sys.argv[1], precision=precision, batch_size=1, max_memory=cap)
    with Encoder(start(resolve(options, RandomCheckpoint(shape, SHAPES[shape])))) as encoder:
        for number in range(3):  # the last replays a CUDA graph
            encoder.encode(f"{number} red foxes")
    return torch.cuda.max_memory_reserved() / 2**30


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as processes:
        rows = [
            {
                "Shape": shape,
                "Precision": precision,
                # Any cap keeps the embedding table off the card.
                "Peak, GiB": processes.apply(peak_gib, (shape, precision, 2**34)),
                "With the embedding table": processes.apply(peak_gib, (shape, precision, None)),
            }
            for shape in ("klein-4b", "klein-9b")
            for precision in ("bf16", "fp8", "int8")
        ]
    record(rows)
