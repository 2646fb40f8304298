"""One run of the benchmark: what was measured, on what, with which versions."""

import platform
import random
import statistics
import string
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import cycle, islice

import torch

from flux2_te.bench.cases import make_cases
from flux2_te.bench.choices import Choice, measure_choices
from flux2_te.bench.kernels import Ceilings, KernelRow, measure_ceilings, measure_kernel
from flux2_te.bench.library import measure_part, parts
from flux2_te.bench.prompts import PromptRow, measure_prompts
from flux2_te.checkpoint.base import public_name
from flux2_te.checkpoint.containers.synthetic import SHAPES, RandomCheckpoint
from flux2_te.config.options import Options
from flux2_te.config.recipes import RECIPES
from flux2_te.engine.gpu_errors import explaining_gpu_errors
from flux2_te.errors import Flux2TEError, log
from flux2_te.model.weights import DTYPES
from flux2_te.planning.machine import probe
from flux2_te.planning.versions import versions
from flux2_te.spec import Spec, resolve
from flux2_te.text.local import LocalEmbedder


@dataclass(frozen=True)
class Report:
    model: str
    device: str
    backend: str
    prompts: str
    median_tokens: float
    versions: dict[str, str]
    ceilings: dict[str, Ceilings]  # by precision, as are the kernels
    kernels: dict[str, list[KernelRow]]
    whole_prompts: list[PromptRow]
    library: dict[str, list[KernelRow]]  # by arithmetic
    choices: Sequence[Choice] = ()


def _made_up_prompts(spec: Spec) -> list[str]:
    """Random letters, about as many tokens as long captions have: 70 to 114 with the template."""
    rng = random.Random(0)
    tokenize = spec.tokenize
    texts = []
    for _ in range(64):
        text = rng.choice(string.ascii_lowercase)
        wanted = min(rng.randint(70, 114) + spec.recipe.dropped, tokenize.limit - 2)
        while tokenize([text])[0].uncut < wanted:
            text += rng.choice(string.ascii_lowercase + "     ")
        texts.append(text)
    return texts


def run_benchmark(
    options: Options,
    shape: str | None,
    precisions: Sequence[str],
    texts: Sequence[str] | None,
    with_peers: bool,
) -> Report:
    machine = probe(options.device)
    if machine.interpreter and options.backend == "triton":
        raise Flux2TEError("TRITON_INTERPRET is set, and the interpreter's times are no timings")
    checkpoint = None
    if options.model is None:
        if shape is None and machine.gpu is None:
            log.info("no CUDA GPU in use: timing the torch backend on the small shape tiny")
        recipe = RECIPES[options.recipe or "klein"]
        small = "tiny-vl" if recipe.family == "qwen3_vl" else "tiny"
        large = recipe.trunk if recipe.trunk in SHAPES else "klein-4b"
        shape = shape or (large if machine.gpu else small)
        # A large table is needed only to fit a real tokenizer.
        table = "tiny" if not options.tokenizer else "klein-4b" if "tiny" in shape else shape
        config = replace(SHAPES[shape], vocabulary=SHAPES[table].vocabulary)
        checkpoint = RandomCheckpoint(f"{shape} shape", config)
    spec = resolve(options, checkpoint, local=True)
    spec.checkpoint.notice = None  # it has been given, and each precision would repeat it
    if with_peers and spec.config.named_thetas:
        raise Flux2TEError(f"--peers: transformers' {spec.config.family} has only one rope theta")
    source = "from a file" if texts else "made up"
    texts = texts or _made_up_prompts(spec)
    for precision in precisions:  # so that one that cannot run is refused at once
        spec.using(precision=precision).plan(machine)
    choices = measure_choices(spec, machine, precisions, [f"0. {text}" for text in texts])
    # Each has its own tokenizer, so that none finds the words that another has met.
    specs = [resolve(replace(options, precision=each), spec.checkpoint) for each in precisions]
    embedders = [LocalEmbedder.loaded(each) for each in specs]
    engines = [embedder.engine() for embedder in embedders]
    device = engines[0].device
    sizes = sorted({1, engines[0].plan.batch_size})
    lengths = [len(tokens.ids) for tokens in spec.tokenize(texts)]
    ceilings = {}
    kernels = {}
    with (
        torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
        explaining_gpu_errors("lower --batch-size, or leave out --peers"),
    ):
        right = []
        for embedder, engine in zip(embedders, engines, strict=True):
            precision = engine.plan.precision
            layers = list(engine.layers())
            log.info("checking and timing each kernel in %s", precision)
            ceilings[precision] = limits = measure_ceilings(device, precision)
            kernels[precision] = [
                measure_kernel(case, layers, size, engine.plan, limits)
                for size in sizes
                for case in make_cases(embedder, layers[0], list(islice(cycle(lengths), size)))
            ]
            if all(row.seconds for row in kernels[precision]):
                right.append(embedder)
        log.info("timing whole prompts, alone and in batches")
        whole = measure_prompts(right, texts, lengths, sizes, with_peers) if right else []
        # It has no FP8, and its sizes are its own, which a cap on memory may not allow.
        kinds = [] if options.max_memory else {engine.plan.arithmetic for engine in engines}
        library = {}
        for kind in sorted(kinds):
            log.info("last, checking and timing flux2_te.kernels in %s", kind)
            ceilings[kind] = limits = ceilings.get(kind) or measure_ceilings(device, kind)
            some = parts(device, DTYPES[kind])
            library[kind] = [measure_part(part, kind, limits, with_peers) for part in some]
    return Report(
        model=public_name(spec.checkpoint.name),
        device=machine.gpu.name if machine.gpu else f"{device.type} ({platform.machine()})",
        backend=engines[0].plan.backend,
        prompts=f"{len(texts):,} {source}",
        median_tokens=statistics.median(lengths),
        versions=versions(),
        ceilings=ceilings,
        kernels=kernels,
        whole_prompts=whole,
        library=library,
        choices=choices,
    )
