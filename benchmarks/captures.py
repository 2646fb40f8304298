"""A job's first thousand prompts against its steady rate: captures.py TOKENIZER PROMPT_FILE...

Z-Image's batches have many counts of rows, and each would need a CUDA graph of its own.

The first 1,008 prompts of a newly loaded encoder are set against the quickest later round of as
many. Google Research's PartiPrompts have about 20 tokens each, so in batches the captures are most
of their time.
"""

import sys
import time
from itertools import islice

import torch

from benchmarks.record import record
from flux2_te import Encoder
from flux2_te.bench.prompts import unseen
from flux2_te.checkpoint.containers.synthetic import SHAPES, RandomCheckpoint
from flux2_te.config.options import Options
from flux2_te.prompts.read import read_prompts
from flux2_te.spec import resolve
from flux2_te.text.local import LocalEmbedder

tokenizer, *files = sys.argv[1:]
rows = []
for file, size in ((file, size) for file in files for size in (1, 16)):
    options = Options(tokenizer=tokenizer, recipe="z-image", batch_size=size)
    encoder = Encoder(
        LocalEmbedder.loaded(resolve(options, RandomCheckpoint("4b", SHAPES["klein-4b"])))
    )
    texts = list(dict.fromkeys(prompt.text for prompt in read_prompts(file)))[:1008]
    prompts, times = unseen(texts), []
    for _ in range(2 if size == 1 else 6):  # each round has the same lengths, in other batches
        some = sorted(islice(prompts, len(texts)), key=hash)
        began = time.perf_counter()
        for first in range(0, len(some), size):
            encoder.encode(some[first : first + size])
        torch.cuda.synchronize()
        times.append((time.perf_counter() - began) / len(some) * 1e3)
    steady = min(times[1:])
    row = {"Prompts": f"`{file.rpartition('/')[2]}`", "Batch": size, "The first, ms each": times[0]}
    rows.append(row | {"Steady": steady, "Ratio": times[0] / steady})
record(rows)
