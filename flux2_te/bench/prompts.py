"""Whole prompts, from text to embeddings, beside the bare matmuls and the peers."""

import itertools
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from flux2_te.bench import peers
from flux2_te.bench.timing import Work, graphed, race
from flux2_te.encoder import Encoder
from flux2_te.model.weights import DTYPES
from flux2_te.runtime.engine import Engine
from flux2_te.runtime.loading import blank_layer, fill_layer
from flux2_te.verify.accuracy import row_errors

MATMULS = "bare matmuls"


@dataclass(frozen=True)
class PromptRow:
    name: str
    prompts: int
    seconds_per_prompt: float
    times_matmuls: float
    difference: float | None  # the mean row's, from the first of our encoders


def _matrices(engine: Engine) -> list[torch.Tensor]:
    """Every matrix in the arithmetic's type: the engine's own where it holds them so."""
    spec, plan, layers = engine.spec, engine.plan, engine.weights.layers
    if plan.precision == "fp8":
        blank = partial(blank_layer, spec.config, "bf16", engine.device)
        layers = [fill_layer(blank(), spec.tensors, i) for i in range(max(spec.taps))]
    return [m.weight for w in layers for m in (w.qkv, w.attention_out, w.gate_up, w.down)]


def _bare_matmuls(matrices: Sequence[torch.Tensor], rows: int) -> Work:
    like = matrices[0]
    inputs = {k: like.new_empty(rows, k).normal_() for k in {m.shape[1] for m in matrices}}
    outputs = {n: like.new_empty(rows, n) for n in {len(m) for m in matrices}}

    def run() -> None:
        for matrix in matrices:
            torch.mm(inputs[matrix.shape[1]], matrix.T, out=outputs[len(matrix)])

    return graphed(run, like.device)


def measure_prompts(
    engines: Sequence[Engine], texts: Sequence[str], sizes: Sequence[int], with_peers: bool
) -> list[PromptRow]:
    first = engines[0]
    spec, device = first.spec, first.device
    encoders: dict[str, peers.Encode] = {
        f"flux2-te {e.plan.precision}": partial(_embeds, Encoder(e)) for e in engines
    }
    if with_peers:
        model = peers.transformers_model(spec, device, DTYPES[first.plan.arithmetic])
        tokenizer = peers.transformers_tokenizer(spec)
        encoders["diffusers"] = peers.diffusers_peer(spec, model, tokenizer)
    matrices, rows = _matrices(first), []
    layouts = map(spec.layout, spec.tokenize.count(texts))
    prompt_rows = round(statistics.mean(layout.tokens + layout.pads for layout in layouts))
    for size in sizes:
        if with_peers and device.type == "cuda" and spec.recipe.has_fixed_rows(spec.tokenize.limit):
            encoders["compiled"] = peers.compiled_peer(spec, model, tokenizer, size)
        rows += _race(encoders, _bare_matmuls(matrices, size * prompt_rows), texts, size, first)
    return rows


def _embeds(encoder: Encoder, prompts: Sequence[str]) -> torch.Tensor:
    return encoder.encode(prompts).prompt_embeds


def _race(
    encoders: Mapping[str, peers.Encode],
    matmuls: Work,
    texts: Sequence[str],
    size: int,
    engine: Engine,
) -> list[PromptRow]:
    def fed(encode: peers.Encode) -> Work:
        stream = itertools.cycle(texts)
        return lambda: encode(list(itertools.islice(stream, size)))

    results = {name: fed(encode)() for name, encode in encoders.items()}
    ours = next(iter(results.values()))
    differences = {
        name: row_errors(result, ours).mean().item()  # type: ignore[arg-type]
        for name, result in list(results.items())[1:]
    }
    del results, ours
    device = engine.device
    works = {MATMULS: matmuls, **{name: fed(encode) for name, encode in encoders.items()}}
    times = race(works, device, *((5, 0.4) if device.type == "cuda" else (3, 0.1)))
    return [
        PromptRow(name, size, seconds / size, seconds / times[MATMULS], differences.get(name))
        for name, seconds in times.items()
    ]
