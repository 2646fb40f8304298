"""Times each precision that this machine runs, and diffusers, so that its owner can choose.

They are loaded one at a time, since a small card could not hold two.
"""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec

import torch

from flux2_te.bench import peers
from flux2_te.bench.prompts import IDLE_SECONDS, unseen
from flux2_te.bench.timing import time_each_call
from flux2_te.encoder import Encoder
from flux2_te.engine.gpu_errors import explaining_gpu_errors
from flux2_te.engine.release import release_memory
from flux2_te.errors import Flux2TEError, log
from flux2_te.model.weights import DTYPES
from flux2_te.planning.hardware import Machine
from flux2_te.spec import Spec, resolve
from flux2_te.text.local import LocalEmbedder

DIFFUSERS = "diffusers"
_MOST_EXACT_FIRST = ("fp32", "fp16", "bf16", "int8", "fp8")
_WORTH_SOME_ERROR = 1.15  # times as fast


@dataclass(frozen=True)
class Choice:
    name: str  # a precision, or DIFFUSERS
    seconds: float | None = None  # for one prompt
    peak_bytes: int | None = None  # of a GPU's memory
    is_streamed: bool = False
    obstacle: str | None = None  # why it was not timed


def _worth_timing(spec: Spec, machine: Machine) -> list[str]:
    """Returns the default precision, and the others for which this machine has the hardware."""
    plan = spec.plan(machine)
    if plan.device == "cpu":
        on_cpu = {"fp32": True, "bf16": machine.cpu_has_bf16, "int8": bool(machine.cpu_int8)}
        return [name for name, is_quick in on_cpu.items() if is_quick]
    capability = machine.gpu.capability if machine.gpu else 0
    has_fp8 = capability >= 89 and plan.backend == "triton"
    return [plan.precision, *(["int8"] if capability >= 80 else []), *(["fp8"] if has_fp8 else [])]


def _time(
    name: str,
    load: Callable[[], tuple[peers.Encode, bool]],
    texts: Sequence[str],
    device: torch.device,
) -> Choice:
    cuda = device.type == "cuda"
    prompts = unseen(texts)
    with explaining_gpu_errors("it does not fit"):
        encode, is_streamed = load()
        if cuda:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(device)
        calls, pause = (11, IDLE_SECONDS) if cuda else (3, 0)
        work = {name: lambda: encode([next(prompts)])}
        seconds = statistics.median(time_each_call(work, device, 1, calls, pause)[name])
    return Choice(
        name, seconds, torch.cuda.max_memory_reserved(device) if cuda else None, is_streamed
    )


def measure_choices(
    spec: Spec, machine: Machine, precisions: Sequence[str], texts: Sequence[str]
) -> list[Choice]:
    plan = spec.plan(machine)
    device = torch.device(plan.device)

    def ours(precision: str) -> tuple[peers.Encode, bool]:
        options = replace(spec.options, precision=precision, batch_size=1)
        embedder = LocalEmbedder.loaded(resolve(options, spec.checkpoint))
        encoder = Encoder(embedder)
        is_streamed = device.type == "cuda" and bool(embedder.engine().plan.streamed_layers)
        return lambda prompts: encoder.encode(prompts).prompt_embeds, is_streamed

    def theirs() -> tuple[peers.Encode, bool]:
        dtype = DTYPES[plan.arithmetic]
        weights = spec.config.depth * spec.config.layer_parameters * dtype.itemsize
        if device.type != "cuda" and 1.2 * weights > machine.host_bytes:  # which would not raise
            raise Flux2TEError("it does not fit in main memory")
        model = peers.transformers_model(spec, device, dtype)
        return peers.diffusers_peer(spec, model, peers.transformers_tokenizer(spec)), False

    names = _worth_timing(spec, machine) if "auto" in precisions else precisions
    loads: dict[str, Callable] = {name: partial(ours, name) for name in names}
    if find_spec("diffusers") and find_spec("transformers") and not spec.config.named_thetas:
        loads[DIFFUSERS] = theirs
    choices = []
    for name, load in loads.items():
        log.info("timing one prompt: %s", name)
        try:
            choices.append(_time(name, load, texts, device))
        except (Flux2TEError, ImportError) as error:  # an old diffusers lacks these pipelines
            cause = "it is too old" if isinstance(error, ImportError) else str(error)
            choices.append(Choice(name, obstacle=cause))
        release_memory()
    return choices


def best(choices: Sequence[Choice]) -> str | None:
    """Returns the most exact precision that is nearly the fastest.

    FP8 has three times INT8's error, so it is chosen only where nothing else was timed.
    """
    times = {c.name: c.seconds for c in choices if c.seconds and c.name != DIFFUSERS}
    times = {name: seconds for name, seconds in times.items() if name != "fp8"} or times
    near = (name for name in times if times[name] <= _WORTH_SOME_ERROR * min(times.values()))
    return min(near, key=_MOST_EXACT_FIRST.index, default=None)
