"""A long job's steady rate under a memory cap, beside the resident rate.

streaming.py TOKENIZER PROMPT_FILE SHAPE=SIZE... Results are copied to the host, and not written.
"""

import gc
import sys
import time

import torch

from benchmarks.record import record
from flux2_te.checkpoint.containers.synthetic import SHAPES, RandomCheckpoint
from flux2_te.config.options import Options
from flux2_te.config.run_settings import parse_size
from flux2_te.prompts.read import read_prompts
from flux2_te.spec import resolve
from flux2_te.text.local import LocalEmbedder

tokenizer, file, *cases = sys.argv[1:]
texts = [prompt.text for prompt in read_prompts(file)]


def rate(shape: str, share_of_card: float) -> float:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(share_of_card)
    spec = resolve(Options(tokenizer=tokenizer), RandomCheckpoint(shape, SHAPES[shape]))
    embedder = LocalEmbedder.loaded(spec)
    plan = embedder.engine().plan
    print(plan.reasons["weights"], file=sys.stderr)
    embedder.stream([str(n) for n in range(3 * plan.batch_size)], lambda *_: None)
    began = time.perf_counter()
    embedder.stream(texts, lambda *_: None)
    return len(texts) / (time.perf_counter() - began)


total, rows = torch.cuda.get_device_properties(0).total_memory, []
for shape, size in (case.split("=") for case in cases):
    capped, free = rate(shape, parse_size(size) / total), rate(shape, 1.0)
    rows.append({"Shape": shape, "Cap": size, "Prompts a second": capped, "With no cap": free})
record(rows)
