"""Writing text at Qwen3-4B's shape: decoding.py TOKENIZER PROMPT_FILE.

Each call reads 300 new tokens and samples 200, and its whole time is divided by those 200.

Sampling has a temperature, top-k, top-p, min-p and a repetition penalty. The time is the median of
three calls. The first row is loaded first, so it also pays for opening the card. In the stored run,
Triton's cache held some of our kernels.
"""

import statistics
import sys
import time
from functools import partial
from itertools import chain, islice
from unittest.mock import patch

import torch

from benchmarks.record import record
from flux2_te.bench import peers
from flux2_te.bench.prompts import unseen
from flux2_te.bench.timing import graphed, time_each_call
from flux2_te.checkpoint.containers.synthetic import SHAPES, RandomCheckpoint
from flux2_te.config.chats import Instruction
from flux2_te.config.options import Options
from flux2_te.config.sampling import Sampling
from flux2_te.engine.release import release_memory
from flux2_te.engine.session import Session
from flux2_te.kernels.card import Card, card_of
from flux2_te.prompts.read import read_prompts
from flux2_te.spec import resolve
from flux2_te.text.upsampling import Upsampling

READ, WRITTEN, SMALL_CARD, FLOOR = 300, 200, 6.5 * 2**30, "Reading the bf16 weights once"
HOW = {"temperature": 0.7, "top_k": 64, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.05}
tokenizer, file = sys.argv[1:]
card, config = torch.device("cuda"), SHAPES["klein-4b"]
spec = resolve(Options(tokenizer=tokenizer), RandomCheckpoint("4b", config))
texts = unseen([prompt.text for prompt in read_prompts(file)])
tokens = chain.from_iterable(map(spec.tokenize.after_prefix, texts))
works, rows = {}, {}


def prompt() -> list[int]:
    return [spec.tokenize.prefix[0], *islice(tokens, READ - 1)]


def ours(precision: str):
    sampling = Sampling(WRITTEN, **HOW)
    own = spec.using(precision=precision)
    upsampling = Upsampling(own, ["a"], Instruction(""), sampling)
    decoder = upsampling.load(Session(own.weights, own.options.run_settings()))
    assert decoder.engine.plan.graphs, decoder.engine.plan.slow_tokens
    return lambda: decoder.generate([prompt()], sampling)


def theirs():
    model = peers.transformers_model(whole_spec, card, torch.bfloat16)
    counts = {"max_new_tokens": WRITTEN, "min_new_tokens": WRITTEN, "pad_token_id": 0}
    write = partial(model.generate, do_sample=True, cache_implementation="static", **HOW, **counts)
    return lambda: write(torch.tensor([prompt()], device=card))


def enter(name: str, load) -> None:
    """Loads a contender and times its first call, which includes the loading and any compiling."""
    began = time.perf_counter()
    works[name] = load()
    works[name]()
    rows[name] = {"Decoder": name, "Loading and a first call, s": time.perf_counter() - began}


torch.cuda.set_per_process_memory_fraction(SMALL_CARD / torch.cuda.mem_get_info()[1])
enter("flux2-te int8", partial(ours, "int8"))
peak = torch.cuda.max_memory_reserved() / 2**30
torch.cuda.set_per_process_memory_fraction(1.0)
release_memory()
enter("flux2-te bf16", partial(ours, "bf16"))
other = Card(89, 99 * 1024, card_of(card).multiprocessors)
with patch("flux2_te.kernels.warmup.card_of", lambda _: other):
    enter("flux2-te bf16, as on other cards", partial(ours, "bf16"))
whole_spec = resolve(Options(tokenizer=tokenizer, layers=(config.depth,)), spec.checkpoint)
enter("transformers, compiled with a static cache", theirs)
count = config.depth * config.layer_parameters + config.vocabulary * config.hidden
parts = torch.randn(count, dtype=torch.bfloat16, device=card).split(2**29)
once = graphed(lambda: [part.sum() for part in parts], card)
enter(FLOOR, lambda: lambda: [once() for _ in range(WRITTEN)])
rows[FLOOR]["Loading and a first call, s"] = None
times = {n: statistics.median(s) for n, s in time_each_call(works, card, 3, 1, 0.1).items()}
for name, row in rows.items():
    row |= {
        "ms a token": times[name] / WRITTEN * 1e3,
        "Times the reading": times[name] / times[FLOOR],
    }
    row["Peak under a cap of 6.5 GiB"] = peak if "int8" in name else None
record(list(rows.values()))
