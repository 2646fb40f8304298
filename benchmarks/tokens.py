"""`Encoder.upsample` for one prompt at Qwen3-4B's shape: tokens.py TOKENIZER PROMPT_FILE.

A call writes 100 tokens with the default sampling, and its whole time is divided by them. The long
prompt has about 3,500 tokens, and there the time of a call for one token is taken off, since that
is the reading of the prompt. Each time is the median of five calls, and no prompt comes twice.
The kinds of call take turns.
"""

import statistics
import sys
import warnings
from functools import partial

import torch

from benchmarks.record import record
from flux2_te import Encoder
from flux2_te.bench.prompts import unseen
from flux2_te.bench.timing import graphed, time_each_call
from flux2_te.checkpoint.containers.synthetic import SHAPES, RandomCheckpoint
from flux2_te.config.options import Options
from flux2_te.prompts.read import read_prompts
from flux2_te.spec import resolve
from flux2_te.text.loading import load_embedder

WRITTEN = 100
LONG = 3500
CALLS = 5

tokenizer, file = sys.argv[1:]
warnings.simplefilter("ignore")  # every rewrite is unfinished
card = torch.device("cuda")
config = SHAPES["klein-4b"]
texts = unseen([prompt.text for prompt in read_prompts(file)])
count = config.depth * config.layer_parameters + config.vocabulary * config.hidden
parts = torch.randn(count, dtype=torch.bfloat16, device=card).split(2**29)
read_once = graphed(lambda: [part.sum() for part in parts], card)


def measure(precision: str) -> dict[str, object]:
    options = Options(tokenizer=tokenizer, precision=precision)
    spec = resolve(options, RandomCheckpoint("4b", config))
    encoder = Encoder(load_embedder(spec))

    def long_text() -> str:
        ids: list[int] = []
        while len(ids) < LONG:
            ids += spec.tokenize.after_prefix(next(texts))[:40]
        return spec.tokenize.text_of(ids[:LONG], ())

    long_texts = iter([long_text() for _ in range(2 * CALLS + 1)])

    def write(source, tokens: int) -> str:
        return encoder.upsample(next(source), max_new_tokens=tokens)

    write(long_texts, 2)
    works = {
        "reading": lambda: [read_once() for _ in range(WRITTEN)],
        "short": partial(write, texts, WRITTEN),
        "long": partial(write, long_texts, WRITTEN + 1),
        "long prompt": partial(write, long_texts, 1),
        "both": lambda: encoder.encode(write(texts, 2) + next(texts)),
    }
    times = time_each_call(works, card, CALLS, 1, 0)
    ms = {name: statistics.median(each) * 1e3 for name, each in times.items()}
    return {
        "Precision": precision,
        "ms a token": ms["short"] / WRITTEN,
        "Times one read of the bf16 weights": ms["short"] / ms["reading"],
        "After 3,500 tokens, ms a token": (ms["long"] - ms["long prompt"]) / WRITTEN,
        "Writing two tokens and encoding them, ms": ms["both"],
    }


record([measure(precision) for precision in ("bf16", "int8")])
