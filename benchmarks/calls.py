"""Calls of `TextEncoder` beside transformers' model and `Encoder.encode`: calls.py MODEL PROMPTS.

The contenders take turns of six calls. Each call is timed alone, from token ids on the card to the
joined hidden states, and no prompt comes twice. Only `Encoder.encode` tokenizes within its time.
A time is the median of 18 calls. transformers' model stops before its output head.
"""

import statistics
import sys
from collections.abc import Callable
from functools import partial
from itertools import chain, islice

import torch
from transformers import AutoTokenizer, Qwen3ForCausalLM

from benchmarks.record import record
from flux2_te import Encoder, TextEncoder
from flux2_te.bench.prompts import unseen
from flux2_te.bench.timing import time_each_call
from flux2_te.config.recipes import KLEIN
from flux2_te.prompts.read import read_prompts

TURNS = 3
CALLS = 6
KLEIN_TAPS = (9, 18, 27)
LONG = 4096

folder, file = sys.argv[1:]
card = torch.device("cuda")
texts = unseen([prompt.text for prompt in read_prompts(file)])
first_tokens = iter(range(1000, 2000))
tokenizer = AutoTokenizer.from_pretrained(folder)
theirs = Qwen3ForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).cuda()
encoder = Encoder.load(folder)


def tokenized(count: int, **padding):
    rendered = [KLEIN.render(text) for text in islice(texts, count)]
    return tokenizer(rendered, return_tensors="pt", **padding).to(card)


def long_prompt():
    tokens = chain.from_iterable(tokenizer.encode(KLEIN.render(text)) for text in texts)
    ids = torch.tensor([list(islice(tokens, LONG))], device=card)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def without_template():
    """Each prompt begins with a token that no earlier one began with, which is our worst case."""
    ids = torch.tensor([[next(first_tokens), *tokenizer.encode(next(texts))]], device=card)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def calling(model, make_inputs: Callable, taps: tuple[int, ...]) -> Callable:
    inputs = [make_inputs() for _ in range(TURNS * CALLS)]

    @torch.no_grad()
    def call():
        output = model(**inputs.pop(), output_hidden_states=True, use_cache=False)
        return torch.stack([output.hidden_states[tap] for tap in taps], 1)

    return call


def compare(name: str, make_inputs: Callable, taps: tuple[int, ...], prompts: int = 0) -> dict:
    ours = TextEncoder.from_pretrained(folder, dtype=torch.bfloat16).cuda()
    works = {
        "`TextEncoder`, ms": calling(ours, make_inputs, taps),
        "transformers, ms": calling(theirs.model, make_inputs, taps),
    }
    if prompts:
        works["`Encoder.encode`, ms"] = lambda: encoder.encode(list(islice(texts, prompts)))
    times = time_each_call(works, card, TURNS, CALLS, 0)
    row = {"Call": name, "`Encoder.encode`, ms": None}
    return row | {label: statistics.median(each) * 1e3 for label, each in times.items()}


as_klein = partial(tokenized, padding="max_length", truncation=True, max_length=512)
on_the_left = partial(tokenized, 8, padding="longest", padding_side="left")
record(
    [
        compare("klein, one prompt", partial(as_klein, 1), KLEIN_TAPS, 1),
        compare("klein, 16 prompts", partial(as_klein, 16), KLEIN_TAPS, 16),
        compare("8 prompts, padded on the left", on_the_left, KLEIN_TAPS),
        compare("One prompt with a new first token", without_template, (35,)),
        compare("4,096 tokens, 35 layers", long_prompt, (35,)),
    ]
)
