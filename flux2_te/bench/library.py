"""The public kernels, checked and then timed as a caller runs them: with no CUDA graph."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from flux2_te.bench.kernels import WORST_ERROR, Ceilings, KernelRow, against_ceiling, repeat
from flux2_te.bench.timing import race
from flux2_te.kernels import feed_forward, rotary_embedding, rotary_tables
from flux2_te.model import torch_ops
from flux2_te.verify.accuracy import row_errors

_HEAD = 128
_HEADS = 32
_THETAS = {"default": 1e6, "sliding_attention": 1e4}
_BERT = (768, 3072)


@dataclass(frozen=True)
class Part:
    name: str
    ours: Callable[..., Tensor]
    theirs: Callable[..., Tensor]  # in plain torch; given wider inputs, it is the reference
    inputs: tuple[Tensor, ...]
    flops: float = 0.0
    moved_bytes: float = 0.0


def _eager_rotary(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    turned = [(a * cos - b * sin).to(x.dtype), (a * sin + b * cos).to(x.dtype)]
    return torch.stack(turned, -1).flatten(-2) if interleaved else torch.cat(turned, -1)


def _our_tables(positions: Tensor) -> Tensor:
    default, *named = _THETAS.items()
    tables = rotary_tables(_HEAD, len(positions), default[1], dict(named), device=positions.device)
    return torch.cat([half for table in tables.values() for half in table], -1)


def _usual_tables(positions: Tensor) -> Tensor:
    exponents = torch.arange(0, _HEAD, 2).to(positions) / _HEAD
    angles = [positions.outer(theta**-exponents) for theta in _THETAS.values()]
    return torch.cat([half for each in angles for half in (each.cos(), each.sin())], -1)


def parts(device: torch.device, dtype: torch.dtype) -> Iterator[Part]:
    cuda = device.type == "cuda"
    generator = torch.Generator(device).manual_seed(0)

    def random(*shape: int, scale: float = 1.0) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=dtype).mul_(scale)

    roomy = cuda and torch.cuda.mem_get_info(device)[0] > 2**33
    batch = 8 if roomy else 1
    rows = 4096 if cuda else 128
    cos, sin = rotary_tables(_HEAD, rows, 1e6, device=device)["default"]
    x = random(batch, rows, _HEADS, _HEAD)
    for layout, inputs in (
        ("BSHD", (x, cos[:, None], sin[:, None])),
        ("BHSD", (x.view(batch, _HEADS, rows, _HEAD), cos, sin)),
    ):
        for pairing, interleaved in (("interleaved", True), ("halves", False)):
            ours = partial(rotary_embedding, interleaved=interleaved)
            theirs = partial(_eager_rotary, interleaved=interleaved)
            moved = 2 * (x.nbytes + cos.nbytes)
            yield Part(f"rotary_embedding {pairing} {layout}", ours, theirs, inputs, 0, moved)
    positions = torch.arange(512.0, device=device)
    yield Part("rotary_tables, two thetas", _our_tables, _usual_tables, (positions,))
    narrow, wide = _BERT
    first = random(wide, narrow, scale=narrow**-0.5), random(wide)
    second = random(narrow, wide, scale=wide**-0.5), random(narrow)
    block = (random(rows, narrow), *first, *second)
    flops = 4 * rows * narrow * wide
    for name in ("gelu", "gelu_tanh", "relu"):
        ours, theirs = (partial(f, activation=name) for f in (feed_forward, torch_ops.feed_forward))
        yield Part(f"feed_forward {name}", ours, theirs, block, flops)


def measure_part(part: Part, precision: str, ceilings: Ceilings, compiled: bool) -> KernelRow:
    device = part.inputs[0].device
    inputs = part.inputs
    on_host = device.type != "cuda" or not (part.flops or part.moved_bytes)
    wide = [tensor.cpu().double() if on_host else tensor.float() for tensor in inputs]
    error = row_errors(part.ours(*inputs).to(wide[0].device), part.theirs(*wide)).max().item()
    del wide
    if not error <= WORST_ERROR[precision]:
        return KernelRow(part.name, None, error)
    functions = {"ours": part.ours, "theirs": part.theirs}
    if compiled and not on_host:
        torch.compiler.reset()  # one function serves several parts
        functions["compiled"] = torch.compile(part.theirs, dynamic=False)
    calls = 1 if on_host else 50  # before each wait, as in a model's many layers
    works = {who: repeat(partial(function, *inputs), calls) for who, function in functions.items()}
    times = {who: seconds / calls for who, seconds in race(works, device, 5, 0.03).items()}
    rate = against_ceiling(part.flops, part.moved_bytes, times["ours"], ceilings)
    seconds = times["ours"], times["theirs"], times.get("compiled")
    return KernelRow(part.name, None, error, *seconds, *(rate if rate[0] else (None, None, None)))
