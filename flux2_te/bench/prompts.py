"""Whole prompts, from text to embeddings, beside the bare matmuls and the peers."""

import itertools
import random
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from flux2_te.bench import peers
from flux2_te.bench.timing import Work, graphed, time_each_call
from flux2_te.encoder import Encoder
from flux2_te.engine.weights.loading import blank_layer, fill_layer
from flux2_te.model.weights import DTYPES
from flux2_te.text.local import LocalEmbedder
from flux2_te.verify.accuracy import row_errors

MATMULS = "bare matmuls"
WEIGHT_READ = "weight read"
_JOB_PROMPTS = 1024
IDLE_SECONDS = 0.1  # before each lone prompt, as when a person sends them


@dataclass(frozen=True)
class PromptRow:
    name: str
    prompts: int
    seconds_per_prompt: float
    times_matmuls: float
    difference: float | None  # the mean row's, from the first of our encoders
    times_weight_read: float
    slowest_call_seconds: float


def unseen(texts: Sequence[str]) -> Iterator[str]:
    """Prompts without end, of which none comes twice.

    Each round moves one more word to the end, which keeps their lengths. A repeat is numbered. A
    round is made all at once, so that the median call is not timed with the making of its prompts.
    """
    seen: set[str] = set()
    for turn in itertools.count():
        made = []
        for words in [text.split(" ") for text in dict.fromkeys(texts)]:
            text = " ".join(words[turn:] + words[:turn])
            while text in seen:
                text = f"{len(seen)}. {text}"
            seen.add(text)
            made.append(text)
        yield from made


def _matrices(embedder: LocalEmbedder) -> list[torch.Tensor]:
    """Every matrix in the arithmetic's type: the engine's own where it holds them so."""
    spec = embedder.spec
    engine = embedder.engine()
    plan = engine.plan
    layers = engine.weights.layers
    if plan.precision != plan.arithmetic or plan.packed:
        blank = partial(blank_layer, spec.config, plan.arithmetic, engine.device)
        layers = [fill_layer(blank(), spec.tensors, i) for i in range(max(spec.taps))]
    return [
        p for w in layers for m in (w.qkv, w.attention_out, w.gate_up, w.down) for p in m.pieces()
    ]


def _bare_matmuls(matrices: Sequence[torch.Tensor], rows: int) -> Work:
    like = matrices[0]
    inputs = {k: like.new_empty(rows, k).normal_() for k in {m.shape[1] for m in matrices}}
    outputs = {n: like.new_empty(rows, n) for n in {len(m) for m in matrices}}

    def run() -> None:
        for matrix in matrices:
            torch.mm(inputs[matrix.shape[1]], matrix.T, out=outputs[len(matrix)])

    return graphed(run, like.device)


def _weight_read(matrices: Sequence[torch.Tensor]) -> Work:
    """Returns work that reads as many bytes as the weights have, in few launches."""
    count = sum(matrix.numel() for matrix in matrices)
    like = matrices[0]
    block = like.new_empty(min(count, 2**29)).normal_()  # far larger than any cache
    parts = [block[: count - first] for first in range(0, count, len(block))]
    return graphed(lambda: [part.sum() for part in parts], like.device)


def measure_prompts(
    embedders: Sequence[LocalEmbedder],
    texts: Sequence[str],
    counts: Sequence[int],
    sizes: Sequence[int],
    with_peers: bool,
    others: Mapping[str, peers.Encode] | None = None,
) -> list[PromptRow]:
    first = embedders[0]
    spec = first.spec
    device = first.device
    encoders: dict[str, peers.Encode] = {
        f"flux2-te {each.spec.options.precision}": partial(_embeds, Encoder(each))
        for each in embedders
    }
    encoders |= others or {}
    if with_peers:
        model = peers.transformers_model(spec, device, DTYPES[first.engine().plan.arithmetic])
        tokenizer = peers.transformers_tokenizer(spec)
        encoders["diffusers"] = peers.diffusers_peer(spec, model, tokenizer)
    matrices = _matrices(first)
    rows = []
    fixed = spec.recipe.has_fixed_rows(spec.tokenize.limit)
    layouts = map(spec.layout, counts)
    prompt_rows = statistics.mean(layout.tokens + layout.pads for layout in layouts)
    prompt_rows = prompt_rows if fixed else max(prompt_rows - len(spec.tokenize.prefix), 1)
    mixed = list(dict.fromkeys(texts))
    random.Random(0).shuffle(mixed)  # so that those that are timed have the whole file's lengths
    streams = defaultdict[str, Iterator[str]](partial(unseen, mixed))
    read = _weight_read(matrices)
    for size in sizes:
        if with_peers and device.type == "cuda" and fixed:
            encoders["compiled"] = peers.compiled_peer(spec, model, tokenizer, size)
        floors = {MATMULS: _bare_matmuls(matrices, round(size * prompt_rows)), WEIGHT_READ: read}
        rows += _race(encoders, floors, streams, size, device)
    return rows


def _embeds(encoder: Encoder, prompts: Sequence[str]) -> torch.Tensor:
    return encoder.encode(prompts).prompt_embeds


def _race(
    encoders: Mapping[str, peers.Encode],
    floors: Mapping[str, Work],
    streams: MutableMapping[str, Iterator[str]],
    size: int,
    device: torch.device,
) -> list[PromptRow]:
    """Times lone prompts by their median, and a job by its mean, which counts graph captures."""

    def fed(name: str) -> Work:
        return lambda: encoders[name](list(itertools.islice(streams[name], size)))

    common = [f"{size} and {n}: a red fox in the snow" for n in range(size)]
    ours, *others = (encode(common) for encode in encoders.values())
    errors = (row_errors(result, ours).mean().item() for result in others)
    differences = dict(zip(list(encoders)[1:], errors, strict=True))
    del ours, others
    works = {**floors, **{name: fed(name) for name in encoders}}
    if device.type != "cuda":
        calls = time_each_call(works, device, turns=3, calls=2, pause=0)
    elif size == 1:
        calls = time_each_call(works, device, turns=5, calls=6, pause=IDLE_SECONDS)
    else:
        calls = time_each_call(works, device, 8, max(_JOB_PROMPTS // (8 * size), 1), pause=0)
    average = statistics.median if size == 1 else statistics.fmean
    times = {name: average(seconds) for name, seconds in calls.items()}
    return [
        PromptRow(
            name=name,
            prompts=size,
            seconds_per_prompt=took / size,
            times_matmuls=took / times[MATMULS],
            difference=differences.get(name),
            times_weight_read=took / times[WEIGHT_READ],
            slowest_call_seconds=max(calls[name]),
        )
        for name, took in times.items()
    ]
