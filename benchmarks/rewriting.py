"""Rewriting a dataset at Qwen3-4B's shape: rewriting.py TOKENIZER PROMPT_FILE DPG_BENCH.

256 new prompts with the built-in instruction go to `Encoder.upsample`, and as one batch
to transformers' `generate`. Both have written for other prompts before, and a time is one call's.

A random model repeats its last token, so the temperature is 100, and it never stops by itself.
In the second row, each rewrite is stopped at the length of one of DPG-Bench's prompts, which a
language model wrote from short ones. That row calls the decoder itself.
"""

import statistics
import sys
import time
import warnings
from itertools import islice

import torch

from benchmarks.record import record
from flux2_te import Encoder
from flux2_te.bench import peers
from flux2_te.checkpoint.containers.synthetic import SHAPES, RandomCheckpoint
from flux2_te.config.chats import INSTRUCTION, TOP_K, TOP_P, Instruction
from flux2_te.config.options import Options
from flux2_te.config.sampling import Sampling
from flux2_te.engine.decoder import Decoder
from flux2_te.prompts.read import read_prompts
from flux2_te.spec import resolve
from flux2_te.text.loading import load_embedder
from flux2_te.text.upsampling import Upsampling

PROMPTS = 256
SAMPLING = {"temperature": 100.0, "top_k": TOP_K, "top_p": TOP_P}

tokenizer, file, dpg_bench = sys.argv[1:]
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


class StoppingDecoder(Decoder):
    """Ends a sequence when the host has read its last token, as a stop token would."""

    def __init__(self, engine, lengths: list[int]) -> None:
        super().__init__(engine)
        self.lengths = lengths

    def _collect(self, download, sampling, watch) -> None:
        super()._collect(download, sampling, watch)
        for sequence in download.sequences:
            sequence.has_ended |= len(sequence.tokens) >= self.lengths[sequence.number]


def with_transformers(prompts: list[list[int]], lengths: list[int]) -> None:
    longest = max(map(len, prompts))
    ids = torch.tensor([[-1] * (longest - len(each)) + each for each in prompts], device="cuda")
    ends = longest + torch.tensor(lengths, device="cuda")
    model.generate(
        ids.clamp_min(0),
        attention_mask=ids >= 0,
        do_sample=True,
        max_new_tokens=max(lengths),
        stopping_criteria=[lambda so_far, *_: so_far.shape[1] >= ends],
        eos_token_id=None,
        pad_token_id=0,
        **SAMPLING,
    )


def compare(lengths: list[int]) -> dict[str, object]:
    batch = list(islice(texts, PROMPTS))
    most = max(lengths)
    sampling = Sampling(most, **SAMPLING)
    upsampling = Upsampling(encoder.embedder.spec, batch, Instruction(INSTRUCTION), sampling)
    prompts = [list(prompt.ids) for prompt in upsampling._prompts]
    if min(lengths) == most:
        ours, _ = timed(lambda: encoder.upsample(batch, max_new_tokens=most, **SAMPLING))
        name = f"{most} each"
    else:
        decoder = StoppingDecoder(upsampling.load(encoder.embedder.session).engine, lengths)
        ours, written = timed(lambda: decoder.generate(prompts, sampling))
        mean = statistics.mean(map(len, written))
        name = f"{min(lengths)} to {most}, and {mean:.0f} on average"
    theirs, _ = timed(lambda: with_transformers(prompts, lengths))
    return {"New tokens": name, "transformers, s": theirs, "flux2-te, s": ours}


rewrites = [prompt.text for prompt in read_prompts(dpg_bench)[::4]][:PROMPTS]
compare([3] * PROMPTS)
real_lengths = [len(spec.tokenize.after_prefix(text)) for text in rewrites]
record([compare([100] * PROMPTS), compare(real_lengths)])
