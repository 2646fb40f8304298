"""Puts the weights where the plan says: on the device, streamed to it, or left in their files."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, zip_longest

import torch
from torch import Tensor

from flux2_te.checkpoint.host_tensor import HostTensor
from flux2_te.checkpoint.quant.base import Decoded
from flux2_te.checkpoint.quant.comfy_int8 import runs_as_stored
from flux2_te.checkpoint.tensor_names import EMBEDDING, FINAL_NORM, layer_of
from flux2_te.checkpoint.tensors import FileTensor, Readable, Stored, Table
from flux2_te.model.known_rows import Known
from flux2_te.model.weights import DTYPES, Layer
from flux2_te.planning.memory import decoded_at_once, spread_evenly
from flux2_te.planning.plan import Plan
from flux2_te.runtime.fallback import trying_triton
from flux2_te.runtime.weights.balancing import Balance, balanced, balances
from flux2_te.runtime.weights.loading import (
    Form,
    Plain,
    Reads,
    blank_layer,
    fill_layer,
    layer_reads,
    loading_on,
    run_all,
    table_reads,
)
from flux2_te.runtime.weights.mapped import CopiedLayers, MappedLayers
from flux2_te.runtime.weights.packed import Packed
from flux2_te.runtime.weights.pinning import PinnedLayers
from flux2_te.runtime.weights.streaming import StreamedLayers
from flux2_te.runtime.weights.unpacking import Unpacker, check_kernels
from flux2_te.spec import Spec

_MOST_KNOWN = 64  # a host's prompts may each begin with another token


@dataclass
class HostCache:
    """What the host can keep for a later engine of the same weights and precision."""

    pinned: PinnedLayers = field(default_factory=PinnedLayers)
    known: dict[object, Known] = field(default_factory=dict)  # by all that decides them
    balances: list[Balance] = field(default_factory=list)  # for INT8, of the first layers
    # The device's own layers, from an engine that gives way to one with other taps.
    resident: list[Layer] = field(default_factory=list)
    evictable: int = 0  # bytes of the card that a host program holds, and gives up when we allocate
    pinnable: float = math.inf  # bytes more that a host program lets us pin
    is_interactive: bool = False  # as in `Machine`
    has_spoken: bool = False  # an engine has logged its plan

    def take_over(self, layers: Iterable[Layer]) -> None:
        """Keeps an engine's layers for the next one, if they are all on the device."""
        self.resident = layers if isinstance(layers, list) else []

    def remember(self, key: object, known: Known) -> None:
        self.known = dict([*self.known.items(), (key, known)][-_MOST_KNOWN:])


@dataclass(frozen=True)
class Weights:
    embedding: Table | Tensor  # on the host, or whole on the device
    head: Tensor | None  # the output matrix, where text is written
    layers: Iterable[Layer]
    final_gain: Tensor | None
    example: Layer  # for its shapes and types; its values can be anything
    kept: HostCache
    unquantized: Callable[[], Iterator[Layer]]  # reads them again, one at a time, in bf16

    def undecoded_layers(self) -> Iterable[Layer]:
        """Returns the layers of a plan that multiplies straight from packed weights."""
        assert isinstance(self.layers, StreamedLayers) and isinstance(self.layers.form, Packed)
        return self.layers.layers(self.layers.form.undecoded_layer)

    def prepare_for_graph(self) -> bool:
        """Returns whether a CUDA graph may hold a pass over the layers."""
        return not isinstance(self.layers, StreamedLayers) or self.layers.prepare_for_graph()


def _read_again(
    spec: Spec, sources: Mapping[str, Readable], device: torch.device
) -> Iterator[Layer]:
    layer = blank_layer(spec.config, "bf16", device)
    for index in range(max(spec.taps)):
        with loading_on(device) as pool:
            run_all(pool, layer_reads(layer, sources, index))
        yield layer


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


def _fill(block: Tensor, form: Form, index: int, pinned: Mapping[int, Tensor]) -> Reads:
    if index in pinned:
        return [partial(block.copy_, pinned[index], non_blocking=True)]
    return form.reads(block, index)


def _resident_layers(
    spec: Spec, sources: Mapping[str, Readable], blank: Callable[[], Layer], kept: HostCache
) -> tuple[list[Layer], Reads]:
    layers = kept.resident[: max(spec.taps)]
    kept.resident = []
    pinned = {} if kept.pinned.are_packed else kept.pinned.blocks
    reads: Reads = []
    for index in range(len(layers), max(spec.taps)):
        layer = blank()
        layers.append(layer)
        if index in pinned:
            reads.append(partial(layer.storage.copy_, pinned[index], non_blocking=True))
        else:
            reads.append(partial(fill_layer, layer, sources, index))
    return layers, reads


def _needs_card(spec: Spec, sources: Mapping[str, Readable], plan: Plan) -> bool:
    """Whether a layer's block is computed, and so cannot be filled by the host alone."""
    for name, stored in spec.tensors.items():
        is_read = isinstance(stored, FileTensor | HostTensor | Decoded)
        is_decoded = not plan.packed and sources[name] is not stored
        if layer_of(name) is not None and (is_decoded or not is_read):
            return True
    return plan.quantizes and not plan.packed


def _streamed_layers(
    spec: Spec, sources: Mapping[str, Readable], plan: Plan, example: Layer, kept: HostCache
) -> tuple[StreamedLayers, Reads]:
    """Returns layers that are packed, or streamed, or both."""
    device = example.storage.device
    count = max(spec.taps)
    form: Form = Plain(spec.config, plan.precision, sources)
    if plan.packed:
        unpacker = Unpacker(plan.unpacks_in_triton, decoded_at_once(spec.config))
        form = Packed(spec.tensors, example, unpacker)
    kept.pinned.keep_only(plan.packed)

    streamed = spread_evenly(plan.streamed_layers, count)
    to_pin = kept.pinned.make_room(streamed, plan.pinned_layers, plan.pinnable_layers)
    resident: list[Layer | Tensor | None] = []
    reads: Reads = []
    for index in range(count):
        if index in streamed:
            resident.append(None)
        elif index < plan.unpacked_layers:
            layer = blank_layer(spec.config, plan.precision, device)
            resident.append(layer)
            if isinstance(form, Packed) and index in kept.pinned.blocks:
                reads.append(partial(form.unpack_into, layer, kept.pinned.blocks[index], index))
            else:
                reads.append(partial(fill_layer, layer, sources, index))
        else:
            block = example.storage.new_empty(form.size(index))
            resident.append(block)
            reads += _fill(block, form, index, kept.pinned.blocks)

    buffers = [] if plan.packed else [example.storage]
    while streamed and len(buffers) < 2:
        buffers.append(example.storage.new_empty(max(map(form.size, streamed))))
    if to_pin:
        buffer = buffers[-1] if _needs_card(spec, sources, plan) else None
        reads.append(partial(kept.pinned.pin, form, to_pin, device, buffer))
    return StreamedLayers(resident, buffers, form, device, kept.pinned), reads


def _layers(
    spec: Spec, sources: Mapping[str, Readable], plan: Plan, kept: HostCache
) -> tuple[Iterable[Layer], Layer, Reads]:
    """Returns the layers, an example, and the calls that load them."""
    device = torch.device(plan.device)
    blank = partial(blank_layer, spec.config, plan.precision, device, plan.arithmetic)
    if not (plan.streamed_layers or plan.packed):
        layers, reads = _resident_layers(spec, sources, blank, kept)
        return layers, layers[0] if layers else blank(), reads
    kept.resident = []
    example = blank()
    if device.type == "cuda":
        streamed, reads = _streamed_layers(spec, sources, plan, example, kept)
        return streamed, example, reads
    is_direct = plan.backend == "torch" and device.type == "cpu"
    mapped = MappedLayers.of(example, spec.tensors) if is_direct else None
    return mapped or CopiedLayers(example, sources, max(spec.taps)), example, []


def _to_decode(spec: Spec, plan: Plan) -> dict[str, Stored]:
    is_int8 = plan.precision == "int8"
    return {n: t for n, t in spec.tensors.items() if not (is_int8 and runs_as_stored(t))}


def _decoded_on_card(spec: Spec, plan: Plan) -> Mapping[str, Readable]:
    """Returns the tensors. Those that need decoding travel as they are stored."""
    return {**spec.tensors, **Unpacker(plan.unpacks_in_triton).from_files(_to_decode(spec, plan))}


def _check_kernels(spec: Spec, plan: Plan) -> None:
    device = torch.device(plan.device)
    with trying_triton(), torch.cuda.device(device):
        dtype = DTYPES[plan.arithmetic]
        check_kernels(_to_decode(spec, plan), device, dtype, plan.multiplies_packed)


def _tables(spec: Spec, plan: Plan) -> tuple[Table | Tensor, Tensor | None, Reads]:
    """Returns the embedding table, the output head, and the calls that load them."""
    reads: Reads = []

    def on_device(stored: Stored) -> Tensor:
        matrix = torch.empty(stored.shape, dtype=DTYPES[plan.arithmetic], device=plan.device)
        reads.extend(table_reads(stored, matrix))
        return matrix

    stored = spec.tensors[EMBEDDING]
    if spec.head is None:
        return on_device(stored) if plan.whole_table else stored.table(), None, reads
    embedding = on_device(stored)
    return embedding, embedding if spec.head is stored else on_device(spec.head), reads


@contextmanager
def loading_weights(spec: Spec, plan: Plan, kept: HostCache) -> Iterator[Weights]:
    """Reads the layers in other threads while the block runs. They are whole once it ends."""
    device = torch.device(plan.device)
    final_gain = None
    if FINAL_NORM in spec.tensors:
        final_gain = spec.tensors[FINAL_NORM].read().to(device, DTYPES[plan.arithmetic], copy=True)
    checks: Reads = []
    if plan.unpacks_in_triton and device.type == "cuda":
        if plan.backend == "torch" and plan.packed and plan.streamed_layers:
            checks.append(partial(_check_kernels, spec, plan))  # nothing else runs Triton meanwhile
        else:
            _check_kernels(spec, plan)
    sources = _decoded_on_card(spec, plan) if device.type == "cuda" else spec.tensors
    if plan.precision == "int8":
        sources = _balanced(spec, sources, device, kept)
    layers, example, layers_reads = _layers(spec, sources, plan, kept)
    embedding, head, tables_reads = _tables(spec, plan)
    # In turns, so that pinned layers cross the bus while the tables are read from their file.
    in_turns = chain.from_iterable(zip_longest(tables_reads, layers_reads))
    reads = [*checks, *filter(None, in_turns)]
    again = partial(_read_again, spec, sources, device)
    with loading_on(device) as pool:
        running = list(map(pool.submit, reads))
        yield Weights(embedding, head, layers, final_gain, example, kept, again)
        for read in running:
            read.result()
