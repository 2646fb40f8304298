"""The arithmetics of cards that have no bf16, on torch's ops: fp16.py TOKENIZER PROMPT_FILE.

The encoders take turns, and a time is the median of nine calls of `Encoder.encode` on new prompts.
"""

import statistics
import sys
from functools import partial
from itertools import islice

import torch

from benchmarks.record import record
from flux2_te import Encoder
from flux2_te.bench.prompts import unseen
from flux2_te.bench.timing import time_each_call
from flux2_te.checkpoint.containers.synthetic import SHAPES, RandomCheckpoint
from flux2_te.config.options import Options
from flux2_te.prompts.read import read_prompts
from flux2_te.spec import resolve
from flux2_te.text.local import LocalEmbedder

CASES = {"One prompt, ms": 1, "16 prompts, ms each": 16}

tokenizer, file = sys.argv[1:]
texts = unseen([prompt.text for prompt in read_prompts(file)])


def load(precision: str) -> Encoder:
    options = Options(tokenizer=tokenizer, precision=precision, backend="torch", batch_size=16)
    checkpoint = RandomCheckpoint("klein-4b", SHAPES["klein-4b"])
    return Encoder(LocalEmbedder.loaded(resolve(options, checkpoint)))


def encode(encoder: Encoder, count: int) -> None:
    encoder.encode(list(islice(texts, count)))


encoders = {precision: load(precision) for precision in ("fp32", "fp16")}
rows = {precision: {"Precision": precision} for precision in encoders}
for case, count in CASES.items():
    works = {precision: partial(encode, each, count) for precision, each in encoders.items()}
    for precision, times in time_each_call(works, torch.device("cuda"), 3, 3, 0).items():
        rows[precision][case] = statistics.median(times) / count * 1e3
record(list(rows.values()))
