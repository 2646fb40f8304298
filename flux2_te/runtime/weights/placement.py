"""Puts the weights where the plan says: on the device, streamed to it, or left in their files."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from flux2_te.checkpoint.quant.comfy_int8 import runs_as_stored
from flux2_te.checkpoint.tensor_names import EMBEDDING, FINAL_NORM
from flux2_te.checkpoint.tensors import Readable, Table
from flux2_te.errors import log
from flux2_te.model.known_rows import Known
from flux2_te.model.weights import DTYPES, Layer
from flux2_te.planning.memory import spread_evenly
from flux2_te.planning.plan import Plan
from flux2_te.runtime.fallback import trying_triton
from flux2_te.runtime.weights import loading
from flux2_te.runtime.weights.balancing import Balance, balanced, balances
from flux2_te.runtime.weights.loading import Plain, blank_layer, fill_layer
from flux2_te.runtime.weights.mapped import CopiedLayers, MappedLayers
from flux2_te.runtime.weights.packed import Packed, decoded_by_kernels
from flux2_te.runtime.weights.streaming import (
    Pinned,
    PinningFailed,
    StreamedLayers,
    copy_pinned,
    pin_from_files,
)
from flux2_te.spec import Spec

Reads = list[Callable[[], object]]
_MOST_KNOWN = 64  # a host's prompts may each begin with another token


@dataclass
class HostCache:
    """What the host can keep for a later engine of the same weights and precision."""

    pinned: dict[bool, Pinned] = field(default_factory=dict)  # by whether layers are packed
    known: dict[object, Known] = field(default_factory=dict)  # by all that decides them
    balances: list[Balance] = field(default_factory=list)  # for INT8, of the first layers
    # The device's own layers, from an engine that gives way to one with other taps.
    resident: list[Layer] = field(default_factory=list)
    evictable: int = 0  # bytes of the card that a host program holds, and gives up when we allocate
    has_spoken: bool = False  # an engine has logged its plan
    # Pinning takes longer than several prompts from the files, so it can be left until after one.
    pins_later: bool = False
    to_pin: Callable[[], None] | None = None
    pinning: Future[None] | None = None
    may_pin: bool = True  # until it has failed

    def take_over(self, layers: Iterable[Layer]) -> None:
        """Keeps an engine's layers for the next one, if they are all on the device."""
        self.resident = layers if isinstance(layers, list) else []

    def try_to_pin(self, pin: Callable[[], None]) -> None:
        try:
            pin()
        except PinningFailed as cause:
            self.may_pin = False
            log.warning("layers are read from their files, since pinning failed (%s)", cause)

    def pin_in_background(self) -> None:
        """Starts what an engine left for later."""
        if self.to_pin and (self.pinning is None or self.pinning.done()):
            worker = ThreadPoolExecutor(1)
            self.pinning = worker.submit(self.try_to_pin, self.to_pin)
            worker.shutdown(wait=False)
        self.to_pin = None

    def remember(self, key: object, known: Known) -> None:
        self.known = dict([*self.known.items(), (key, known)][-_MOST_KNOWN:])


@dataclass(frozen=True)
class Weights:
    embedding: Table | Tensor  # on the host, or whole on the device
    layers: Iterable[Layer]
    final_gain: Tensor | None
    example: Layer  # for its shapes and types; its values can be anything
    kept: HostCache
    unquantized: Callable[[], Iterator[Layer]]  # reads them again, one at a time, in bf16


def _read_again(
    spec: Spec, sources: Mapping[str, Readable], device: torch.device
) -> Iterator[Layer]:
    def wait() -> None:
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    layer = blank_layer(spec.config, "bf16", device)
    with _readers(device) as pool:
        for index in range(max(spec.taps)):
            wait()
            list(pool.map(lambda read: read(), loading.layer_reads(layer, sources, index)))
            wait()
            yield layer


def _readers(device: torch.device) -> ThreadPoolExecutor:
    if device.type != "cuda":
        return ThreadPoolExecutor(1)
    return ThreadPoolExecutor(loading.READERS, initializer=partial(torch.cuda.set_device, device))


def _balanced(
    spec: Spec, sources: Mapping[str, Readable], device: torch.device, kept: HostCache
) -> Mapping[str, Readable]:
    """Returns the tensors to make INT8 from. Those of a file that is INT8 already cannot change."""
    count = max(spec.taps)
    if any(map(runs_as_stored, spec.tensors.values())):
        return sources
    if len(kept.balances) < count:
        table = spec.tensors[EMBEDDING].table()
        kept.balances = list(balances(table, sources, spec.config, count, device))
        torch.cuda.empty_cache()  # the readers' streams could not use what this one has cached
    changed = (balanced(sources, balance) for balance in kept.balances[:count])
    return {**sources, **{name: new for layer in changed for name, new in layer.items()}}


def _layers(
    spec: Spec, sources: Mapping[str, Readable], plan: Plan, kept: HostCache
) -> tuple[Iterable[Layer], Layer, Reads]:
    """The layers, an example, and the calls that load them."""
    config, tensors, count = spec.config, spec.tensors, max(spec.taps)
    device = torch.device(plan.device)
    blank = partial(blank_layer, config, plan.precision, device, plan.arithmetic)
    if not (plan.streamed_layers or plan.packed):
        layers, kept.resident = kept.resident[:count], []
        reads: Reads = []
        for n in range(len(layers), count):
            layers.append(layer := blank())
            if pieces := kept.pinned.get(False, {}).get(n):
                reads.append(partial(copy_pinned, pieces, layer.storage))
            else:
                reads.append(partial(fill_layer, layer, sources, n))
        return layers, layers[0] if layers else blank(), reads
    kept.resident = []
    example = blank()
    if device.type != "cuda":
        direct = plan.backend == "torch" and device.type == "cpu"
        mapped = MappedLayers.of(example, tensors) if direct else None
        return mapped or CopiedLayers(example, sources, count), example, []

    form = Packed(tensors, example, plan) if plan.packed else Plain(config, plan.precision, sources)
    block, streamed = example.storage.new_empty, spread_evenly(plan.streamed_layers, count)
    blocks = [None if n in streamed else block(form.size(n)) for n in range(count)]
    buffers = [] if plan.packed else [example.storage]
    while streamed and len(buffers) < 2:
        buffers.append(block(max(map(form.size, streamed))))
    reads = [r for n, one in enumerate(blocks) if one is not None for r in form.reads(one, n)]
    if plan.packed not in kept.pinned:
        kept.pinned = {plan.packed: {}}
    pinned = kept.pinned[plan.packed]
    moving = StreamedLayers(blocks, buffers, form, device, pinned)
    needs_card = plan.quantizes or any(sources[name] is not tensors[name] for name in tensors)
    if not (plan.pinned and kept.may_pin):
        return moving, example, reads
    if kept.pins_later and spec.head is None and (plan.packed or not needs_card):
        # A form of its own, since the engine's holds memory on the card.
        blank_on_host = partial(blank_layer, config, plan.precision, torch.device("meta"))
        on_host = (
            Packed(tensors, blank_on_host(), plan)
            if plan.packed
            else Plain(config, plan.precision, tensors)
        )
        if missing := [index for index in streamed if index not in pinned]:
            kept.to_pin = partial(pin_from_files, on_host, missing, pinned, device)
        return moving, example, reads
    return moving, example, [*reads, partial(kept.try_to_pin, moving.pin)]


@contextmanager
def loading_weights(spec: Spec, plan: Plan, kept: HostCache) -> Iterator[Weights]:
    """Reads the layers in other threads while the block runs. They are whole once it ends."""
    tensors = spec.tensors
    device, dtype, final_gain = torch.device(plan.device), DTYPES[plan.arithmetic], None
    cuda = device.type == "cuda"
    if FINAL_NORM in tensors:
        final_gain = tensors[FINAL_NORM].read().to(device, dtype, copy=True)
    sources: Mapping[str, Readable] = tensors
    if cuda and plan.backend == "triton":
        is_int8 = plan.precision == "int8"
        to_decode = {n: t for n, t in tensors.items() if not (is_int8 and runs_as_stored(t))}
        with trying_triton(), torch.cuda.device(device):
            sources = {**tensors, **decoded_by_kernels(to_decode, device, dtype)}
    if plan.precision == "int8":
        sources = _balanced(spec, sources, device, kept)
    layers, example, reads = _layers(spec, sources, plan, kept)
    embedding: Table | Tensor
    if plan.whole_table:
        embedding = torch.empty(tensors[EMBEDDING].shape, dtype=dtype, device=device)
        reads.insert(0, partial(sources[EMBEDDING].read_into, embedding))
    else:
        embedding = tensors[EMBEDDING].table()
    if cuda:
        torch.cuda.current_stream(device).synchronize()  # readers write on other streams
    pool, again = _readers(device), partial(_read_again, spec, sources, device)
    try:
        running = list(map(pool.submit, reads))
        yield Weights(embedding, layers, final_gain, example, kept, again)
        for read in running:
            read.result()
    finally:
        pool.shutdown(cancel_futures=True)
    if cuda:
        torch.cuda.synchronize(device)
