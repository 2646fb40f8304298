"""Puts the weights where the plan says: on the device, streamed to it, or left in their files."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, zip_longest

import torch
from torch import Tensor

from flux2_te.checkpoint.host_tensor import HostTensor
from flux2_te.checkpoint.quant.base import Decoded
from flux2_te.checkpoint.quant.comfy_int8 import runs_as_stored
from flux2_te.checkpoint.tensor_names import EMBEDDING, FINAL_NORM, layer_of
from flux2_te.checkpoint.tensors import FileTensor, Readable, Stored, Table
from flux2_te.checkpoint.trunk_weights import TrunkWeights
from flux2_te.config.shapes import Config
from flux2_te.engine.fallback import trying_triton
from flux2_te.engine.retained import Retained
from flux2_te.engine.token_vectors import take_rows
from flux2_te.engine.weights.balancing import balanced, balances
from flux2_te.engine.weights.loading import (
    Form,
    Plain,
    Reads,
    blank_layer,
    fill_layer,
    layer_reads,
    loading_on,
    matrix_places,
    run_all,
    table_reads,
)
from flux2_te.engine.weights.mapped import CopiedLayers, MappedLayers
from flux2_te.engine.weights.packed import Packed
from flux2_te.engine.weights.streaming import StreamedLayers
from flux2_te.engine.weights.unpacking import Unpacker, check_kernels
from flux2_te.model.weights import DTYPES, Layer
from flux2_te.planning.memory import spread_evenly
from flux2_te.planning.needs import decoded_at_once
from flux2_te.planning.plan import Plan


@dataclass(frozen=True)
class Weights:
    """A trunk's weights, where a plan has put them."""

    name: str
    config: Config
    embedding: Table | Tensor  # on the host, or whole on the device
    head: Tensor | None  # the output matrix, where text is generated
    layers: Iterable[Layer]
    final_norm: Tensor | None
    example: Layer  # for its shapes and types; its values can be anything
    unquantized: Callable[[], Iterator[Layer]]  # reads the layers again, one at a time, in bf16
    check_cancelled: Callable[[], None]  # raises once a host's user has cancelled

    def first_layers(self, count: int) -> Iterator[Layer]:
        is_cuda = self.example.storage.is_cuda
        may_stop = not (is_cuda and torch.cuda.is_current_stream_capturing())
        for layer in islice(self.layers, count):
            if may_stop:
                self.check_cancelled()
            yield layer

    def look_up(self, ids: list[int]) -> Tensor:
        """Returns a few tokens' embeddings, on the device."""
        if isinstance(self.embedding, Tensor):
            return torch.stack([self.embedding[id] for id in ids])
        like = self.example.mlp_norm
        return take_rows(self.embedding, ids, like.is_cuda).to(like, non_blocking=like.is_cuda)

    def resident_layers(self) -> list[Layer]:
        """Returns the first layers, as far as they stay on the device as the ops take them."""
        if isinstance(self.layers, CopiedLayers):
            return self.layers.kept
        return self.layers if isinstance(self.layers, list) else []

    def resident_matrix(self, name: str) -> Tensor | None:
        """Returns a matrix by its name in a checkpoint, if it stays on the device, unquantised."""
        if name == EMBEDDING and isinstance(self.embedding, Tensor):
            return self.embedding
        layers = self.resident_layers()
        place = matrix_places(self.config).get(name)
        if place is None or place.layer >= len(layers):
            return None
        matrix = getattr(layers[place.layer], place.field)
        return matrix.weight[place.rows] if matrix.scales is None else None

    def undecoded_layers(self) -> Iterable[Layer]:
        """Returns the layers of a plan that multiplies straight from packed weights."""
        assert isinstance(self.layers, StreamedLayers) and isinstance(self.layers.form, Packed)
        return self.layers.layers(self.layers.form.undecoded_layer)

    def prepare_for_graph(self) -> bool:
        """Returns whether a CUDA graph may hold a pass over the layers."""
        return not isinstance(self.layers, StreamedLayers) or self.layers.prepare_for_graph()


def _read_again(
    config: Config, depth: int, sources: Mapping[str, Readable], device: torch.device
) -> Iterator[Layer]:
    layer = blank_layer(config, "bf16", device)
    for index in range(depth):
        with loading_on(device) as pool:
            run_all(pool, layer_reads(layer, sources, index))
        yield layer


def _check_kernels(tensors: Mapping[str, Stored], plan: Plan) -> None:
    device = torch.device(plan.device)
    with trying_triton(), torch.cuda.device(device):
        check_kernels(tensors, device, DTYPES[plan.arithmetic], plan.multiplies_packed)


class _Placer:
    """Allocates each part of the weights, and gathers the reads that will fill them."""

    def __init__(self, stored: TrunkWeights, plan: Plan, retained: Retained) -> None:
        self._stored = stored
        self._plan = plan
        self._retained = retained
        self._config = stored.config
        self._depth = plan.workload.depth
        self._device = torch.device(plan.device)
        self._dtype = DTYPES[plan.arithmetic]
        self._sources: Mapping[str, Readable] = stored.tensors  # as the layers are to hold them
        self.checks: Reads = []
        self.table_reads: Reads = []
        self.layer_reads: Reads = []

    def place(self, check_cancelled: Callable[[], None]) -> Weights:
        tensors = self._stored.tensors
        final_norm = None
        if FINAL_NORM in tensors:
            final_norm = tensors[FINAL_NORM].read().to(self._device, self._dtype, copy=True)
        if self._device.type == "cuda":
            self._decode_on_the_card()
        if self._plan.precision == "int8":
            self._balance()
        layers, example = self._layers()
        embedding, head = self._tables()
        again = partial(_read_again, self._config, self._depth, self._sources, self._device)
        return Weights(
            name=self._stored.name,
            config=self._config,
            embedding=embedding,
            head=head,
            layers=layers,
            final_norm=final_norm,
            example=example,
            unquantized=again,
            check_cancelled=check_cancelled,
        )

    def _decode_on_the_card(self) -> None:
        """Lets quantised tensors travel as they are stored."""
        plan = self._plan
        tensors = dict(self._stored.tensors)
        if plan.precision == "int8":
            tensors = {name: each for name, each in tensors.items() if not runs_as_stored(each)}
        if plan.unpacks_in_triton:
            check = partial(_check_kernels, tensors, plan)
            if plan.backend == "torch" and plan.packed and plan.streamed_layers:
                self.checks.append(check)  # nothing else runs Triton meanwhile
            else:
                check()
        self._sources = {**self._sources, **Unpacker(plan.unpacks_in_triton).from_files(tensors)}

    def _balance(self) -> None:
        """Changes the tensors to make INT8 from. Those of a file that is INT8 already must stay."""
        tensors = self._stored.tensors
        if any(map(runs_as_stored, tensors.values())):
            return
        retained = self._retained
        if len(retained.balances) < self._depth:
            table = tensors[EMBEDDING].table()
            found = balances(table, self._sources, self._config, self._depth, self._device)
            retained.balances = list(found)
            torch.cuda.empty_cache()  # the readers' streams could not use what this one has cached
        sources = dict(self._sources)
        for balance in retained.balances[: self._depth]:
            sources |= balanced(self._sources, balance)
        self._sources = sources

    def _blank_layer(self) -> Layer:
        return blank_layer(self._config, self._plan.precision, self._device, self._plan.arithmetic)

    def _layers(self) -> tuple[Iterable[Layer], Layer]:
        """Returns the layers, and an example."""
        plan = self._plan
        if plan.weights_stay:
            layers = self._resident_layers(self._depth)
            return layers, layers[0] if layers else self._blank_layer()
        if self._device.type != "cuda" and not plan.mapped:
            kept = self._resident_layers(self._depth - plan.streamed_layers)
            example = self._blank_layer()
            return CopiedLayers(kept, example, self._sources, self._depth), example
        self._retained.layers = []
        example = self._blank_layer()
        if plan.mapped:
            return MappedLayers(example, self._stored.tensors), example
        return self._streamed_layers(example), example

    def _copy_if_pinned(self, block: Tensor, index: int, is_packed: bool) -> bool:
        """Fills a layer's block from main memory, if an earlier engine has left it there."""
        pinned = self._retained.pinned
        if pinned.are_packed != is_packed or index not in pinned.blocks:
            return False
        self.layer_reads.append(partial(block.copy_, pinned.blocks[index], non_blocking=True))
        return True

    def _resident_layers(self, count: int) -> list[Layer]:
        layers = self._retained.layers[:count]
        self._retained.layers = []
        for index in range(len(layers), count):
            layer = self._blank_layer()
            layers.append(layer)
            if not self._copy_if_pinned(layer.storage, index, is_packed=False):
                self.layer_reads.append(partial(fill_layer, layer, self._sources, index))
        return layers

    def _streamed_layers(self, example: Layer) -> StreamedLayers:
        """Returns layers that are packed, or streamed, or both."""
        plan = self._plan
        pinned = self._retained.pinned
        form: Form = Plain(self._config, plan.precision, self._sources)
        if plan.packed:
            unpacker = Unpacker(plan.unpacks_in_triton, decoded_at_once(self._config))
            form = Packed(self._stored.tensors, example, unpacker)
        pinned.keep_only(plan.packed)

        streamed = spread_evenly(plan.streamed_layers, self._depth)
        to_pin = pinned.make_room(streamed, plan.pinned_layers, plan.pinnable_layers)
        resident: list[Layer | Tensor | None] = []
        for index in range(self._depth):
            if index in streamed:
                resident.append(None)
            elif index < plan.unpacked_layers:
                resident.append(self._unpacked_layer(form, index))
            else:
                block = example.storage.new_empty(form.size(index))
                resident.append(block)
                if not self._copy_if_pinned(block, index, plan.packed):
                    self.layer_reads += form.reads(block, index)

        buffers = [] if plan.packed else [example.storage]
        while streamed and len(buffers) < 2:
            buffers.append(example.storage.new_empty(max(map(form.size, streamed))))
        if to_pin:
            buffer = buffers[-1] if self._needs_card() else None
            self.layer_reads.append(partial(pinned.pin, form, to_pin, self._device, buffer))
        return StreamedLayers(resident, buffers, form, self._device, pinned)

    def _unpacked_layer(self, form: Form, index: int) -> Layer:
        layer = self._blank_layer()
        block = self._retained.pinned.blocks.get(index)
        if isinstance(form, Packed) and block is not None:
            self.layer_reads.append(partial(form.unpack_into, layer, block, index))
        else:
            self.layer_reads.append(partial(fill_layer, layer, self._sources, index))
        return layer

    def _needs_card(self) -> bool:
        """Whether a layer's block is computed, and so cannot be filled by the host alone."""
        plan = self._plan
        for name, stored in self._stored.tensors.items():
            is_read = isinstance(stored, FileTensor | HostTensor | Decoded)
            is_decoded = not plan.packed and self._sources[name] is not stored
            if layer_of(name) is not None and (is_decoded or not is_read):
                return True
        return plan.quantizes and not plan.packed

    def _on_device(self, stored: Stored) -> Tensor:
        stays_narrow = self._plan.backend == "torch" and self._device.type == "cpu"
        dtype = torch.bfloat16 if stays_narrow and stored.kind == "bfloat16" else self._dtype
        matrix = torch.empty(stored.shape, dtype=dtype, device=self._device)
        self.table_reads += table_reads(stored, matrix)
        return matrix

    def _tables(self) -> tuple[Table | Tensor, Tensor | None]:
        """Returns the embedding table and the output head."""
        stored = self._stored
        if not self._plan.whole_table:
            return stored.tensors[EMBEDDING].table(), None
        embedding = self._on_device(stored.tensors[EMBEDDING])
        if not self._plan.workload.generates:
            return embedding, None
        assert stored.head is not None
        return embedding, self._on_device(stored.head) if stored.has_own_head else embedding


@contextmanager
def loading_weights(
    stored: TrunkWeights, plan: Plan, retained: Retained, check_cancelled: Callable[[], None]
) -> Iterator[Weights]:
    """Reads the layers in other threads while the block runs. They are whole once it ends."""
    placer = _Placer(stored, plan, retained)
    weights = placer.place(check_cancelled)
    # In turns, so that pinned layers cross the bus while the tables are read from their file.
    in_turns = chain.from_iterable(zip_longest(placer.table_reads, placer.layer_reads))
    reads = [*placer.checks, *filter(None, in_turns)]
    with loading_on(torch.device(plan.device)) as pool:
        running = [pool.submit(read) for read in reads]
        yield weights
        for read in running:
            check_cancelled()
            read.result()
