"""Rewriting a dataset at Qwen3-4B's shape: rewriting.py TOKENIZER PROMPT_FILE.

256 new prompts with the built-in instruction go to `Encoder.upsample`, and as one batch
to transformers' `generate`. Both have written for other prompts before, and a time is one call's.

A random model repeats its last token, so the temperature is 100, and it never stops by itself.
In the second row, one token in 100 counts as a stop, so that lengths vary, up to 256. That row
calls the decoder itself, since `upsample` takes no stops.
"""

import statistics
import sys
import time
import warnings
from dataclasses import replace
from itertools import islice

import torch

from benchmarks.record import record
from flux2_te import Encoder
from flux2_te.bench import peers
from flux2_te.checkpoint.containers.synthetic import SHAPES, RandomCheckpoint
from flux2_te.config.chats import INSTRUCTION, TOP_K, TOP_P, Instruction
from flux2_te.config.options import Options
from flux2_te.config.sampling import Sampling
from flux2_te.prompts.read import read_prompts
from flux2_te.spec import resolve
from flux2_te.text.loading import load_embedder
from flux2_te.text.upsampling import Upsampling

PROMPTS = 256
SAMPLING = {"temperature": 100.0, "top_k": TOP_K, "top_p": TOP_P}

tokenizer, file = sys.argv[1:]
warnings.simplefilter("ignore")  # every rewrite is unfinished
config = SHAPES["klein-4b"]
spec = resolve(Options(tokenizer=tokenizer), RandomCheckpoint("4b", config))
encoder = Encoder(load_embedder(spec))
whole_spec = resolve(Options(tokenizer=tokenizer, layers=(config.depth,)), spec.checkpoint)
model = peers.transformers_model(whole_spec, torch.device("cuda"), torch.bfloat16)
texts = iter(dict.fromkeys(prompt.text for prompt in read_prompts(file)))


def timed(work):
    began = time.perf_counter()
    result = work()
    torch.cuda.synchronize()
    return time.perf_counter() - began, result


def with_transformers(prompts: list[list[int]], tokens: int, stops: list[int] | None) -> None:
    longest = max(map(len, prompts))
    ids = torch.tensor([[-1] * (longest - len(each)) + each for each in prompts], device="cuda")
    limits = {"max_new_tokens": tokens, "eos_token_id": stops, "pad_token_id": 0}
    model.generate(ids.clamp_min(0), attention_mask=ids >= 0, do_sample=True, **limits, **SAMPLING)


def compare(tokens: int, stops: list[int] | None = None) -> dict[str, object]:
    batch = list(islice(texts, PROMPTS))
    sampling = Sampling(tokens, **SAMPLING)
    upsampling = Upsampling(encoder.embedder.spec, batch, Instruction(INSTRUCTION), sampling)
    prompts = [list(prompt.ids) for prompt in upsampling._prompts]
    if stops is None:
        ours, _ = timed(lambda: encoder.upsample(batch, max_new_tokens=tokens, **SAMPLING))
        lengths = f"{tokens} each"
    else:
        decoder = upsampling.load(encoder.embedder.session)
        stopping = replace(sampling, stops=frozenset(stops))
        ours, written = timed(lambda: decoder.generate(prompts, stopping))
        lengths = f"{statistics.mean(map(len, written)):.0f} on average"
    theirs, _ = timed(lambda: with_transformers(prompts, tokens, stops))
    return {"New tokens": lengths, "transformers, s": theirs, "flux2-te, s": ours}


compare(3)
record([compare(100), compare(256, list(range(0, config.vocabulary, 100)))])
