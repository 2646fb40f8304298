"""INT8 at klein-4b's shape beside our other precisions and torchao: int8.py TOKENIZER PROMPT_FILE.

The method is that of `flux2-te bench`. The time in the matmuls is their kernels', by the profiler.

"As on other cards" has the tiles and the shared memory of an RTX 40 card. torchao runs under
transformers and torch.compile as one CUDA graph, without the search for tiles that it would turn
on. The time outside the matmuls is that of the whole call, less theirs.
"""

import sys
from itertools import islice
from unittest.mock import patch

import torch
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

from benchmarks.record import record
from flux2_te import Encoder
from flux2_te.bench import peers
from flux2_te.bench.prompts import WEIGHT_READ, measure_prompts, unseen
from flux2_te.checkpoint.containers.synthetic import SHAPES, RandomCheckpoint
from flux2_te.config.options import Options
from flux2_te.kernels.card import Card, card_of
from flux2_te.prompts.read import read_prompts
from flux2_te.spec import resolve
from flux2_te.text.local import LocalEmbedder

OTHERS, PEER, SIZES = "flux2-te int8, as on other cards", "torchao int8, compiled", (1, 16)
tokenizer, file = sys.argv[1:]
texts, card = [prompt.text for prompt in read_prompts(file)], torch.device("cuda")


def embedder(precision: str):
    options = Options(tokenizer=tokenizer, precision=precision, batch_size=max(SIZES))
    return LocalEmbedder.loaded(resolve(options, RandomCheckpoint("klein-4b", SHAPES["klein-4b"])))


def matmul_seconds(encoder: Encoder, size: int, calls: int = 4) -> float:
    prompts = unseen([f"{n} foxes: {text}" for n, text in enumerate(texts)])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(calls):
            encoder.encode(list(islice(prompts, size)))
    kernels = {event.key: event.device_time_total / calls for event in profile.key_averages()}
    print(size, {name[:24]: round(us) for name, us in kernels.items() if us > 9}, file=sys.stderr)
    return kernels["pointer_matmul_kernel"] / 1e6


embedders = [embedder(precision) for precision in ("bf16", "fp8", "int8")]
with patch(
    "flux2_te.kernels.warmup.card_of", lambda _: Card(89, 99 * 1024, card_of(card).multiprocessors)
):
    as_on_others = Encoder(embedder("int8"))
spec = embedders[0].spec
model = peers.transformers_model(spec, card, torch.bfloat16)
# torchao's own settings for the compiler have it search for minutes at each size.
quantize_(model.model.layers, Int8DynamicActivationInt8WeightConfig(set_inductor_config=False))
their_tokenizer = peers.transformers_tokenizer(spec)
theirs = {size: peers.compiled_peer(spec, model, their_tokenizer, size) for size in SIZES}
counts, rows = [len(tokens.ids) for tokens in spec.tokenize(texts)], {}
for size in SIZES:
    more = {OTHERS: lambda prompts: as_on_others.encode(prompts).prompt_embeds, PEER: theirs[size]}
    case = "One prompt" if size == 1 else "A job"
    for row in measure_prompts(embedders, texts, counts, [size], False, more):
        if row.name == WEIGHT_READ:
            continue
        line = rows.setdefault(row.name, {"klein-4b": row.name})
        line[f"{case}, ms"] = row.seconds_per_prompt * 1e3
        line[f"{case}, times the matmuls"] = row.times_matmuls
        line[f"{case}, % outside its own matmuls"] = None
        if row.name == OTHERS:
            inside = matmul_seconds(as_on_others, size) / (row.seconds_per_prompt * size)
            line[f"{case}, % outside its own matmuls"] = 100 * (1 - inside)
record(list(rows.values()))
