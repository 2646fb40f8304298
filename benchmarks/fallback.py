"""Calls that go to transformers' own layers, on a GPU: fallback.py MODEL PROMPTS.

Each encoder gets prompts that ask for a KV cache, which our layers do not give. Then it gets plain
prompts and such ones in turn. Every prompt is new, and is padded as klein's are.

Times are medians of nine, and a peak is the most that torch had allocated, with the call's outputs.
"""

import gc
import statistics
import sys
import time

import torch
from transformers import AutoTokenizer, Qwen3ForCausalLM

from benchmarks.record import record
from flux2_te import TextEncoder
from flux2_te.prompts.read import read_prompts

CALLS = 9
folder, file = sys.argv[1:]
prompts = iter(dict.fromkeys(prompt.text for prompt in read_prompts(file)))
tokenizer = AutoTokenizer.from_pretrained(folder)
ENCODERS = {
    "transformers' model": (Qwen3ForCausalLM, {}),
    "`TextEncoder`": (TextEncoder, {}),
    "`TextEncoder`, `gpu_memory` 4GiB": (TextEncoder, {"gpu_memory": "4GiB"}),
    "`TextEncoder`, `gpu_memory` none": (TextEncoder, {"gpu_memory": "none"}),
}


@torch.no_grad()
def milliseconds(model, use_cache: bool) -> float:
    how = {"padding": "max_length", "max_length": 512, "return_tensors": "pt"}
    given = tokenizer(next(prompts), **how).to("cuda")
    began = time.perf_counter()
    states = model(**given, output_hidden_states=True, use_cache=use_cache).hidden_states
    torch.cat([states[9], states[18], states[27]], -1)
    torch.cuda.synchronize()
    return (time.perf_counter() - began) * 1e3


def measure(label: str) -> dict[str, object]:
    kind, settings = ENCODERS[label]
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    began = time.perf_counter()
    model = kind.from_pretrained(folder, dtype=torch.bfloat16, **settings).cuda()
    milliseconds(model, True)
    row = {"Encoder": label, "Loading and the first call, s": time.perf_counter() - began}
    row["A later one, ms"] = statistics.median(milliseconds(model, True) for _ in range(CALLS))
    row["GPU peak, GiB"] = torch.cuda.max_memory_allocated() / 2**30
    pairs = [milliseconds(model, False) + milliseconds(model, True) for _ in range(CALLS)]
    row["A plain call and such a one, ms"] = statistics.median(pairs)
    row["Their GPU peak, GiB"] = torch.cuda.max_memory_allocated() / 2**30
    return row


measure("transformers' model")  # so that no row pays for starting CUDA, or for a cold disk
record(list(map(measure, ENCODERS)))
