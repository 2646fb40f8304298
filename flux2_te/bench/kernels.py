"""Checks each kernel, then times the right ones against the ceilings measured on this device."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch

from flux2_te.bench.cases import Case
from flux2_te.bench.timing import Work, graphed, race
from flux2_te.model.fp8 import FP8
from flux2_te.model.weights import DTYPES, Layer
from flux2_te.planning.plan import Plan
from flux2_te.torch_private import int_mm, scaled_mm
from flux2_te.verify.accuracy import row_errors

# The worst row's error against the torch equivalent. bf16 rounds to 2^-9 a few times; in 8 bits a
# last-bit difference before quantising can move a code by a step.
WORST_ERROR = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 1e-2, "fp8": 2e-2, "int8": 2e-2}
FP8_ROUNDING = 2**-4  # where only our kernel ends in FP8 codes
_CALLS = 27  # in one graph, so that its launch does not count


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float  # a large copy, counting bytes read and written
    flops_per_second: float  # a large square matmul in the plan's precision


@dataclass(frozen=True)
class KernelRow:
    name: str
    prompts: int | None  # None for a public kernel, whose sizes are its own
    error: float | None  # None on the torch backend, which is its own equivalent
    seconds: float | None = None  # None for a wrong kernel
    torch_seconds: float | None = None
    compiled_seconds: float | None = None
    rate: float | None = None
    unit: str | None = None
    share: float | None = None


def measure_ceilings(device: torch.device, precision: str) -> Ceilings:
    cuda = device.type == "cuda"
    source = torch.rand(2**27 if cuda else 2**24, device=device)
    side = 8192 if cuda else 1024
    dtype = DTYPES.get(precision, torch.float32)
    a, b = torch.randn(2, side, side, device=device, dtype=dtype)
    product: Work = partial(torch.mm, a, b.T)
    if precision == "fp8" and cuda:
        one = source.new_ones(())
        product = partial(
            scaled_mm, a.to(FP8), b.to(FP8).T, one, one, None, None, torch.bfloat16, True
        )
    if precision == "int8":
        a = (40 * a).to(torch.int8)
        b = (40 * b).to(torch.int8)
        product = partial(int_mm, a, b.T)
    # In a graph copy_ would go to the copy engine, which is slower than a kernel.
    works: dict[str, Work] = {
        "copy": partial(torch.neg, source, out=torch.empty_like(source)),
        "matmul": product,
    }
    times = race({k: graphed(repeat(w, 8), device) for k, w in works.items()}, device, 3, 0.03)
    return Ceilings(16 * source.nbytes / times["copy"], 16 * side**3 / times["matmul"])


def repeat(work: Work, count: int) -> Work:
    def repeated() -> None:
        for _ in range(count):
            work()

    return repeated


def measure_kernel(
    case: Case, layers: Sequence[Layer], prompts: int, plan: Plan, ceilings: Ceilings
) -> KernelRow:
    device = case.input.device
    error = None
    if plan.backend != "torch":
        ours, theirs = (f(case.input.clone(), layers[0]) for f in (case.ours, case.theirs))
        error = row_errors(case.values(ours), case.values(theirs)).max().item()
        rounded_further = isinstance(ours, tuple) and not isinstance(theirs, tuple)
        if not error <= (FP8_ROUNDING if rounded_further else WORST_ERROR[plan.precision]):
            return KernelRow(case.name, prompts, error)
    # Inputs and layers rotate, so that a large batch is not timed from the cache.
    inputs = [case.input.clone() for _ in range(3)]
    calls = {"ours": _CALLS, "theirs": 3}
    works = {}
    for who, count in calls.items():
        turns = itertools.cycle(zip(itertools.cycle(inputs), layers))
        call = partial(lambda f, turns: f(*next(turns)), getattr(case, who), turns)
        works[who] = graphed(repeat(call, count), device)
    times = race(works, device, 3, 0.005)
    seconds, torch_seconds = (times[who] / count for who, count in calls.items())
    rate = against_ceiling(case.flops, case.moved_bytes, seconds, ceilings)
    return KernelRow(case.name, prompts, error, seconds, torch_seconds, None, *rate)


def against_ceiling(
    flops: float, moved_bytes: float, seconds: float, ceilings: Ceilings
) -> tuple[float, str, float]:
    """The rate, its unit and its share, of whichever ceiling binds."""
    floor, amount, unit = max(
        (flops / ceilings.flops_per_second, flops / 1e12, "TFLOP/s"),
        (moved_bytes / ceilings.bytes_per_second, moved_bytes / 1e9, "GB/s"),
    )
    return amount / seconds, unit, floor / seconds
