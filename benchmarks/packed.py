"""A quantised file under a memory cap: packed.py SIZE TOKENIZER PROMPT_FILE MODEL_FILE...

It times one new prompt beside copying the file's needed layers to the card from pinned memory.
"""

import sys
import time

import torch

from flux2_te import Encoder
from flux2_te.bench.prompts import unseen
from flux2_te.bench.timing import race
from flux2_te.config.options import Options, parse_size
from flux2_te.prompts.read import read_prompts
from flux2_te.spec import resolve

size, tokenizer, file, *models = sys.argv[1:]
texts = unseen([prompt.text for prompt in read_prompts(file)])
total = torch.cuda.get_device_properties(0).total_memory
torch.cuda.set_per_process_memory_fraction(parse_size(size) / total)


def measure(model: str) -> None:
    flags = {} if model.endswith(".gguf") else {"tokenizer": tokenizer}
    began = time.perf_counter()
    tensors = resolve(Options(model, **flags)).tensors
    opened = time.perf_counter() - began
    needed = sum(stored.size for name, stored in tensors.items() if name.startswith("layers."))
    host = torch.ones(2**25, dtype=torch.uint8).pin_memory()
    card, copies = torch.empty_like(host, device="cuda"), round(needed / len(host))
    with Encoder.load(model, batch_size=1, **flags) as encoder:
        loaded, plan = time.perf_counter() - began - opened, encoder._engine.plan
        works = {
            "bus": lambda: [card.copy_(host, non_blocking=True) for _ in range(copies)],
            "ours": lambda: encoder.encode(next(texts)),
        }
        bus, ours = race(works, card.device, 2, 0.2).values()
    print(f"{model}: opened in {opened:.1f} s, loaded in {loaded:.1f} s; {plan.reasons['weights']}")
    print(
        f"  {ours * 1e3:.1f} ms, {ours / bus * copies * len(host) / needed:.2f} x the bus", end=""
    )
    print(f"; peak {torch.cuda.max_memory_reserved() / 2**30:.2f} GiB")
    torch.cuda.reset_peak_memory_stats()


for model in models:
    measure(model)
