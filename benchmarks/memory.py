"""Peak GPU memory for one prompt, with every layer on the card: memory.py TOKENIZER."""

import gc
import sys

import torch

from benchmarks.record import record
from flux2_te import Encoder
from flux2_te.checkpoint.containers.synthetic import SHAPES, RandomCheckpoint
from flux2_te.config.options import Options
from flux2_te.runtime.start import start
from flux2_te.spec import resolve


def peak_gib(shape: str, precision: str, cap: int | None) -> float:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    options = Options(tokenizer=sys.argv[1], precision=precision, batch_size=1, max_memory=cap)
    with Encoder(start(resolve(options, RandomCheckpoint(shape, SHAPES[shape])))) as encoder:
        for number in range(3):  # the last replays a CUDA graph
            encoder.encode(f"{number} red foxes")
    return torch.cuda.max_memory_reserved() / 2**30


record(
    [
        {
            "Shape": shape,
            "Precision": precision,
            "Peak, GiB": peak_gib(shape, precision, 2**34),  # a cap keeps the table off the card
            "With the embedding table": peak_gib(shape, precision, None),
        }
        for shape in ("klein-4b", "klein-9b")
        for precision in ("bf16", "fp8")
    ]
)
