"""From a checkpoint's tensors to layers: merged, in the plan's precision, on its device."""

import math
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple, Protocol

import torch

from flux2_te.checkpoint.quant.base import Decoded
from flux2_te.checkpoint.quant.comfy_int8 import runs_as_stored
from flux2_te.checkpoint.tensor_names import MATRICES, NORMS, layer_shapes
from flux2_te.checkpoint.tensors import FileTensor, Readable, Stored
from flux2_te.config.shapes import Config
from flux2_te.engine.isolation import isolated
from flux2_te.engine.weights.balancing import Balanced
from flux2_te.model import int8
from flux2_te.model.fp8 import FP8, quantize_rows
from flux2_te.model.weights import DTYPES, Layer, Matrix
from flux2_te.planning.needs import QUANTIZERS

READERS = 8
_TABLE_PIECES = 32
Reads = list[Callable[[], object]]  # they may run in any order, and in any threads
_QUANTIZING = threading.Semaphore(QUANTIZERS)  # each holds a matrix in bf16
_CODES = {"fp8": FP8, "int8": torch.int8}


class Blocks(Protocol):
    """Numbered blocks of bytes, which are read from a model's files."""

    def size(self, index: int) -> int: ...

    def reads(self, block: torch.Tensor, index: int) -> Reads:
        """Returns the calls that fill the block from the files."""


class Form(Blocks, Protocol):
    """How a layer lies in one block."""

    def layer(self, block: torch.Tensor, index: int) -> Layer:
        """Returns the layer, ready on the current stream until the next is asked for."""


def readers(device: torch.device) -> ThreadPoolExecutor:
    if device.type != "cuda":
        return ThreadPoolExecutor(1)
    return ThreadPoolExecutor(READERS, initializer=partial(torch.cuda.set_device, device))


@contextmanager
def loading_on(device: torch.device) -> Iterator[ThreadPoolExecutor]:
    """Gives reader threads. They write on another stream, so the card is awaited at both ends."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    pool = readers(device)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def run_all(pool: ThreadPoolExecutor, reads: Reads) -> None:
    """Runs the reads, and raises an error of theirs only once all have ended."""
    for read in wait([pool.submit(read) for read in reads]).done:
        read.result()


def table_reads(stored: Stored, target: torch.Tensor) -> Reads:
    """Returns calls that fill `target` with a large matrix, each with some of its rows."""
    if not (target.is_cuda and isinstance(stored, FileTensor | Decoded)):
        return [partial(stored.read_into, target)]
    reads: Reads = []
    first_row = 0
    parts = [part.read() for part in stored.parts] if isinstance(stored, Decoded) else []
    for rows in target.chunk(_TABLE_PIECES):
        if isinstance(stored, Decoded):
            reads.append(partial(stored.decode_into, parts, rows, first_row))
        else:
            row_bytes = stored.size // len(target)
            start = stored.start + first_row * row_bytes
            own = replace(stored, shape=tuple(rows.shape), start=start, size=len(rows) * row_bytes)
            reads.append(partial(own.read_into, rows))
        first_row += len(rows)
    return [partial(_read_and_wait, read) for read in reads]


def _read_and_wait(read: Callable[[], object]) -> None:
    """Behind a queue of other copies, reads that ran ahead would pile up in pinned memory."""
    read()
    torch.cuda.current_stream().record_event(torch.cuda.Event(blocking=True)).synchronize()


def blank_layer(
    config: Config, precision: str, device: torch.device, arithmetic: str = "bf16"
) -> Layer:
    """A layer whose tensors are all views of one block, so that one copy can move it.

    `arithmetic` is the type of the norms and biases beside 8-bit weights.
    """
    lay_out = partial(_lay_out, config, precision, arithmetic=arithmetic)
    return lay_out(torch.empty(lay_out(None)[1], dtype=torch.uint8, device=device))[0]


def _lay_out(
    config: Config, precision: str, storage: torch.Tensor | None, arithmetic: str = "bf16"
) -> tuple[Layer, int]:
    """Lays a layer out in `storage`, and returns it and its size. None only measures it."""
    codes = _CODES.get(precision)
    used = 0
    matrix_type = codes or DTYPES[precision]
    dtype = DTYPES[arithmetic if codes else precision]
    if precision == "fp16":  # which only the matrices have
        dtype = torch.float32
    nothing = torch.empty(0, device="cpu")

    def take(*shape: int, dtype: torch.dtype = dtype) -> torch.Tensor:
        nonlocal used
        start = used
        size = math.prod(shape) * dtype.itemsize
        used += -(-size // 512) * 512
        return nothing if storage is None else storage[start : start + size].view(dtype).view(shape)

    def matrix(outputs: int, inputs: int, bias: bool) -> Matrix:
        return Matrix(
            take(outputs, inputs, dtype=matrix_type),
            take(outputs) if bias else None,
            take(outputs, dtype=torch.float32) if codes else None,
        )

    layer = Layer(
        attention_norm=take(config.hidden),
        qkv=matrix(config.q_width + 2 * config.kv_width, config.hidden, config.qkv_bias),
        q_norm=take(config.head_size) if config.qk_norm else None,
        k_norm=take(config.head_size) if config.qk_norm else None,
        attention_out=matrix(config.hidden, config.q_width, config.attention_bias),
        mlp_norm=take(config.hidden),
        gate_up=matrix(2 * config.mlp_width, config.hidden, config.mlp_bias),
        down=matrix(config.hidden, config.mlp_width, config.mlp_bias),
        storage=nothing if storage is None else storage,
    )
    return layer, used


def layer_reads(layer: Layer, tensors: Mapping[str, Readable], index: int) -> Reads:
    """Returns calls that between them fill `layer`."""
    reads: Reads = []
    for field, name in NORMS.items():
        norm_weight = getattr(layer, field)
        if norm_weight is not None:
            reads.append(partial(tensors[f"layers.{index}.{name}.weight"].read_into, norm_weight))
    for field, names in MATRICES.items():
        matrix = getattr(layer, field)
        start = 0
        for name in names:
            weight = tensors[f"layers.{index}.{name}.weight"]
            part = matrix.part(start, start + weight.shape[0])
            reads.append(partial(_fill_weight, part, weight))
            if part.bias is not None:
                reads.append(partial(tensors[f"layers.{index}.{name}.bias"].read_into, part.bias))
            start += weight.shape[0]
    return reads


class MatrixPlace(NamedTuple):
    layer: int
    field: str
    rows: slice


@cache
def matrix_places(config: Config) -> dict[str, MatrixPlace]:
    """Returns where each matrix lies once it is merged, by its name in a checkpoint."""
    shapes = layer_shapes(config)
    places = {}
    for field, names in MATRICES.items():
        start = 0
        for name in names:
            end = start + shapes[f"{name}.weight"][0]
            for index in range(config.depth):
                places[f"layers.{index}.{name}.weight"] = MatrixPlace(
                    index, field, slice(start, end)
                )
            start = end
    return places


def fill_layer(layer: Layer, tensors: Mapping[str, Readable], index: int) -> Layer:
    for read in layer_reads(layer, tensors, index):
        read()
    return layer


def _fill_weight(matrix: Matrix, stored: Readable) -> None:
    weight = matrix.weight
    scales = matrix.scales
    if scales is None:
        stored.read_into(weight)
    elif matrix.is_int8 and runs_as_stored(stored):
        codes, its_scales = stored.parts
        codes.read_into(weight)
        if math.prod(its_scales.shape) == 1:
            scales.fill_(its_scales.read().item())
        else:
            its_scales.read_into(scales[:, None])
    else:
        quantize = int8.quantize_rows if matrix.is_int8 else quantize_rows
        source = stored if isinstance(stored, Balanced) else Balanced(stored, None)
        with _QUANTIZING, isolated(weight.device, "fp32"):
            for rows, chunk in source.chunks(weight.device):
                weight[rows], scales[rows] = quantize(chunk)


class Plain:
    """A form of layer: one block that holds it as the ops take it."""

    def __init__(self, config: Config, precision: str, tensors: Mapping[str, Readable]) -> None:
        self._lay_out = partial(_lay_out, config, precision)
        self._tensors = tensors
        self._size = self._lay_out(None)[1]
        self._views = dict[int, Layer]()

    def size(self, index: int) -> int:
        return self._size

    def reads(self, block: torch.Tensor, index: int) -> Reads:
        return layer_reads(self._lay_out(block)[0], self._tensors, index)

    def layer(self, block: torch.Tensor, index: int) -> Layer:
        address = block.data_ptr()
        if address not in self._views:
            self._views[address] = self._lay_out(block)[0]
        return self._views[address]
