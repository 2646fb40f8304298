"""A long job's rate under a memory cap, beside the resident rate.

streaming.py SHAPE SIZE TOKENIZER PROMPT_FILE. Results are copied to the host, and not written.
"""

import gc
import sys
import time

import torch

from flux2_te.checkpoint.containers.synthetic import SHAPES, RandomCheckpoint
from flux2_te.config.options import Options, parse_size
from flux2_te.prompts.read import read_prompts
from flux2_te.runtime.pipeline import Pipeline
from flux2_te.runtime.start import start
from flux2_te.spec import resolve

shape, size, tokenizer, file = sys.argv[1:]
texts = [prompt.text for prompt in read_prompts(file)]


def rate() -> float:
    engine = start(resolve(Options(tokenizer=tokenizer), RandomCheckpoint(shape, SHAPES[shape])))
    Pipeline(engine).encode([str(n) for n in range(3 * engine.plan.batch_size)], lambda *_: None)
    began = time.perf_counter()
    Pipeline(engine).encode(texts, lambda *_: None)
    seconds = time.perf_counter() - began
    print(f"{len(texts) / seconds:.1f} a second; {engine.plan.reasons['weights']}")
    return len(texts) / seconds


total = torch.cuda.get_device_properties(0).total_memory
torch.cuda.set_per_process_memory_fraction(parse_size(size) / total)
streamed, peak = rate(), torch.cuda.max_memory_reserved() / 2**30
gc.collect()
torch.cuda.set_per_process_memory_fraction(1.0)
print(f"{shape}, peak {peak:.2f} GiB reserved: {streamed / rate():.0%} of the resident rate")
