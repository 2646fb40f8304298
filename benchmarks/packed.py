"""A quantised file under a memory cap: packed.py SIZE TOKENIZER PROMPT_FILE FILE[=PRECISION]...

It times one new prompt beside copying the file's needed layers to the card from pinned memory.

A few layers stay on the card under the cap, so a ratio can be below 1. A CUDA graph holds the
copies and the kernels, so a slow CPU does not set the pace.
"""

import sys
from pathlib import Path

import torch

from benchmarks.record import record
from flux2_te import Encoder
from flux2_te.bench.prompts import unseen
from flux2_te.bench.timing import race
from flux2_te.config.options import Options
from flux2_te.config.run_settings import parse_size
from flux2_te.prompts.read import read_prompts
from flux2_te.spec import resolve

size, tokenizer, file, *models = sys.argv[1:]
texts = unseen([prompt.text for prompt in read_prompts(file)])
total = torch.cuda.get_device_properties(0).total_memory
torch.cuda.set_per_process_memory_fraction(parse_size(size) / total)


def measure(model: str, precision: str = "bf16") -> dict[str, object]:
    flags = {} if model.endswith(".gguf") else {"tokenizer": tokenizer}
    flags |= {"precision": precision}
    torch.cuda.reset_peak_memory_stats()
    tensors = resolve(Options(model, **flags)).tensors
    needed = sum(stored.size for name, stored in tensors.items() if name.startswith("layers."))
    host = torch.ones(2**25, dtype=torch.uint8).pin_memory()
    card, copies = torch.empty_like(host, device="cuda"), round(needed / len(host))
    with Encoder.load(model, batch_size=1, **flags) as encoder:
        print(encoder.embedder.engine().plan.reasons["weights"], file=sys.stderr)
        works = {
            "bus": lambda: [card.copy_(host, non_blocking=True) for _ in range(copies)],
            "ours": lambda: encoder.encode(next(texts)),
        }
        bus, ours = race(works, card.device, 2, 0.2).values()
    return {
        "File": f"`{Path(model).name}`",
        "Arithmetic": precision,
        "ms": ours * 1e3,
        "Times the copy": ours / bus * copies * len(host) / needed,
        "Peak, GiB": torch.cuda.max_memory_reserved() / 2**30,
    }


record([measure(*model.split("=")) for model in models])
