"""Where one new prompt's time goes on a GPU: timeline.py PRECISION TOKENIZER PROMPT_FILE.

The host's parts are timed without the profiler, which slows it, and the card's with it.
"""

import statistics
import sys
import time
from collections import defaultdict
from itertools import islice

import torch
from torch.autograd import DeviceType

from flux2_te import Encoder
from flux2_te.bench.prompts import unseen
from flux2_te.checkpoint.synthetic import SHAPES, RandomCheckpoint
from flux2_te.config.options import Options
from flux2_te.prompts.read import read_prompts
from flux2_te.runtime.start import start
from flux2_te.spec import resolve
from flux2_te.tokenizer.tokens import PromptTokenizer

CALLS = 20
precision, tokenizer, file = sys.argv[1:]
texts = unseen([prompt.text for prompt in read_prompts(file)])
options = Options(tokenizer=tokenizer, precision=precision)
engine = start(resolve(options, RandomCheckpoint("klein-4b", SHAPES["klein-4b"])))
encoder, ends = Encoder(engine), {}


def stamp(owner: object, method: str, label: str) -> None:
    """Notes when each call's first use of this method ends."""
    original = getattr(owner, method)

    def stamped(*arguments, **keywords):
        result = original(*arguments, **keywords)
        ends.setdefault(label, time.perf_counter())
        return result

    setattr(owner, method, stamped)


stamp(PromptTokenizer, "__call__", "check and tokenize")
stamp(engine._embedder, "pack", "lay out the rows")
stamp(torch.cuda.CUDAGraph, "replay", "send them, and launch the first graph")
steps = defaultdict(list)
for text in islice(texts, 200):
    ends.clear()
    last = began = time.perf_counter()
    encoder.encode(text)
    torch.cuda.synchronize()
    ends["the card's work, and the wait for it"] = time.perf_counter()
    for label, end in ends.items():
        steps[label].append(end - last)
        last = end
    steps["the whole call"].append(last - began)
for label, times in steps.items():
    print(f"{statistics.median(times[-100:]) * 1e6:7.0f} us  {label}")

launches, gaps = defaultdict(list), 0.0
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
    for text in islice(texts, CALLS):
        encoder.encode(text)
        torch.cuda.synchronize()
events = [event for event in profile.events() if event.device_type == DeviceType.CUDA]
reached = 0.0
for event in sorted(events, key=lambda event: event.time_range.start):
    begin, end = event.time_range.start, event.time_range.end
    gaps += begin - reached if 0 < begin - reached < 20 else 0  # longer ones wait for the host
    launches[event.name[:70]].append(max(end - max(begin, reached), 0))
    reached = max(reached, end)
print("on the card:")
for name, times in sorted(launches.items(), key=lambda item: -sum(item[1])):
    print(f"{sum(times) / CALLS:7.0f} us  {len(times) / CALLS:.0f} x {name}")
print(f"{gaps / CALLS:7.0f} us  between kernels")
