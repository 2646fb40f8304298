"""Where a call's time goes on a GPU: timeline.py TOKENIZER PROMPT_FILE OPTION=VALUE...

The options are `precision`, `recipe`, `max_length` and `batch_size`, which is 1 by default. The
host's steps are timed without the profiler, which slows them. Each run is long enough for the card
to reach its power limit.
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
from flux2_te.checkpoint.containers.synthetic import SHAPES, RandomCheckpoint
from flux2_te.config.options import Options
from flux2_te.config.recipes import RECIPES
from flux2_te.engine import engine
from flux2_te.prompts.read import read_prompts
from flux2_te.spec import resolve
from flux2_te.text.local import LocalEmbedder
from flux2_te.tokenizer.tokens import PromptTokenizer

LONGEST_GAP = 5000  # ns; in a longer one the card waits for the profiler's work on the host
WAIT = "the card's work, and the wait for it"
tokenizer, file, *settings = sys.argv[1:]
given = {"batch_size": "1"} | dict(setting.split("=") for setting in settings)
options = Options(
    tokenizer=tokenizer, **{k: int(v) if v.isdigit() else v for k, v in given.items()}
)
texts = unseen([prompt.text for prompt in read_prompts(file)])
calls_each = 300 if options.batch_size == 1 else 90  # of which the last third counts
trunk = RECIPES[options.recipe or "klein"].trunk or "klein-4b"
encoder = Encoder(LocalEmbedder.loaded(resolve(options, RandomCheckpoint(trunk, SHAPES[trunk]))))
ends = {}


def stamp(owner: object, method: str, label: str) -> None:
    """Notes when each call's first use of this method ends."""
    original = getattr(owner, method)

    def stamped(*arguments, **keywords):
        result = original(*arguments, **keywords)
        ends.setdefault(label, time.perf_counter())
        return result

    setattr(owner, method, stamped)


stamp(PromptTokenizer, "__call__", "check and tokenize")
stamp(engine, "pack", "lay out the rows")
stamp(torch.cuda.CUDAGraph, "replay", "send them, and launch the graph")
stamp(torch.Tensor, "tolist", WAIT)
steps = defaultdict(list)
for _ in range(calls_each):
    batch = list(islice(texts, options.batch_size))
    ends.clear()
    last = began = time.perf_counter()
    encoder.encode(batch)
    ends["return"] = time.perf_counter()
    for label, end in ends.items():
        steps[label].append(end - last)
        last = end
    steps["the whole call"].append(last - began)
host = {label: statistics.median(times[-calls_each // 3 :]) * 1e6 for label, times in steps.items()}
for label in (*ends, "the whole call"):
    print(f"{host[label]:7.0f} us  {label}")

with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
    for _ in range(calls_each):
        encoder.encode(list(islice(texts, options.batch_size)))
events = profile.profiler.kineto_results.events()
on_card = [
    (e.start_ns(), e.end_ns(), e.name()) for e in events if e.device_type() == DeviceType.CUDA
]
calls, reached = [defaultdict(float)], 0
for begin, end, name in sorted(on_card):  # where two overlap, the time is the earlier one's
    call = calls[-1]
    if call and 0 < begin - reached <= LONGEST_GAP:
        call["between kernels"] += begin - reached
    call[name[:70]] += max(end - max(begin, reached), 0)
    reached = max(reached, end)
    if "DtoH" in name:  # the check for NaN, which ends a call
        calls.append(defaultdict(float))
counted = calls[-1 - calls_each // 3 : -1]
times = {name: statistics.median(call[name] for call in counted) / 1e3 for name in list(counted[0])}
times["not accounted for"] = host[WAIT] - sum(times.values())
print("on the card:")
for name, took in sorted(times.items(), key=lambda item: -item[1]):
    print(f"{took:7.0f} us  {name}")
