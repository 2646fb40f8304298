"""Runs one built-in text through the stored weights, and measures what each matrix is given."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flux2_te.checkpoint.tensor_names import MATRICES, NORMS
from flux2_te.checkpoint.tensors import Readable, Table
from flux2_te.config.shapes import Config
from flux2_te.engine.isolation import isolated
from flux2_te.model.exact_ops import ExactOps
from flux2_te.model.forward import Residual, run_layer
from flux2_te.model.rotary import layer_tables
from flux2_te.model.rows import Rows, Span
from flux2_te.model.torch_ops import VALUES_AT_ONCE
from flux2_te.model.weights import Layer, Matrix

# Qwen's ids for a caption of an old fisherman, in klein's template. They need no tokenizer, and
# serve other vocabularies too, since the large columns are much the same for any tokens.
TEXT_IDS = (
    *(151644, 872, 198, 32, 6548, 315, 458, 2310, 7640, 4753, 304, 264, 13753, 11174, 67412, 11),
    *(296, 2459, 264, 4179, 389, 264, 22360, 21944, 518, 63819, 13, 42374, 1435, 11, 220, 18, 2613),
    *(31631, 2732, 389, 19300, 3015, 11, 323, 264, 1841, 15804, 330, 55653, 16608, 3263, 24079),
    *(3100, 11, 25600, 7990, 315, 2070, 11, 220, 18, 20, 3821, 4531, 26, 11682, 11, 64665, 13),
    *(151645, 198, 151644, 77091, 198),
)


class Measured(NamedTuple):
    """What one matrix saw. Each tensor has one number for each column."""

    input_squares: Tensor  # their mean over the text
    weight_squares: Tensor  # their sum
    output_squares: list[Tensor]  # their mean, for each of the matrix's projections


class MeasuredLayer(NamedTuple):
    vectors: dict[str, Tensor]  # the norms' weights and the biases in fp32, by name in the layer
    matrices: dict[str, Measured]  # by the fields of `Layer`


def row_chunks(stored: Readable, device: torch.device) -> Iterator[tuple[slice, Tensor]]:
    """Yields a matrix as new fp32 tensors of a few rows, from one copy of it in bf16."""
    whole = torch.empty(stored.shape, dtype=torch.bfloat16, device=device)
    stored.read_into(whole)
    step = max(VALUES_AT_ONCE // stored.shape[1], 1)
    for first in range(0, len(whole), step):
        rows = slice(first, first + step)
        yield rows, whole[rows].float()


def _mean_squares(x: Tensor) -> Tensor:
    """The first token's huge values count too. Without them deep layers err twice as much."""
    return x.square().mean(0)


@dataclass(frozen=True, kw_only=True)
class _UnreadMatrix(Matrix):
    """Projections that are read when they multiply, so that memory holds only one."""

    name: str
    projections: list[tuple[Readable, Tensor | None]]  # each one's weight and bias


@dataclass(frozen=True)
class _MeasuringOps(ExactOps):
    measured: dict[str, Measured] = field(default_factory=dict)

    def products(self, x: Tensor, matrix: Matrix, dtype: torch.dtype) -> list[Tensor]:
        assert isinstance(matrix, _UnreadMatrix)
        products = []
        weight_squares = x.new_zeros(x.shape[1])
        for weight, bias in matrix.projections:
            parts = []
            for _, chunk in row_chunks(weight, x.device):
                parts.append(F.linear(x, chunk))
                weight_squares += chunk.square_().sum(0)
            product = torch.cat(parts, 1)
            products.append(product if bias is None else product + bias)
        output_squares = [_mean_squares(product) for product in products]
        self.measured[matrix.name] = Measured(_mean_squares(x), weight_squares, output_squares)
        return products


def _read_vectors(tensors: Mapping[str, Readable], device: torch.device) -> dict[str, Tensor]:
    vectors = {}
    for name, stored in tensors.items():
        if len(stored.shape) == 1:
            vectors[name] = torch.empty(stored.shape, dtype=torch.float32, device=device)
            stored.read_into(vectors[name])
    return vectors


def _unread_layer(tensors: Mapping[str, Readable], vectors: Mapping[str, Tensor]) -> Layer:
    nothing = torch.empty(0, device="cpu")
    fields: dict[str, Any] = {norm: vectors.get(f"{name}.weight") for norm, name in NORMS.items()}
    for matrix, names in MATRICES.items():
        projections = [(tensors[f"{name}.weight"], vectors.get(f"{name}.bias")) for name in names]
        fields[matrix] = _UnreadMatrix(nothing, name=matrix, projections=projections)
    return Layer(storage=nothing, **fields)


def measure_layers(
    table: Table, tensors: Mapping[str, Readable], config: Config, count: int, device: torch.device
) -> Iterator[MeasuredLayer]:
    """Yields what each of the first `count` layers sees of the text, in fp32."""
    ids = [id % config.vocabulary for id in TEXT_IDS]
    embedded = torch.empty(len(ids), config.hidden, dtype=table.dtype, device="cpu")
    table.take(ids, embedded)
    x = Residual(embedded.to(device, torch.float32))
    rows = Rows.on(device, [Span(start=0, rows=len(ids), keys=len(ids))])
    rotaries = layer_tables(config, len(ids), device)
    for index in range(count):
        lead = f"layers.{index}."
        own = {name.removeprefix(lead): t for name, t in tensors.items() if name.startswith(lead)}
        vectors = _read_vectors(own, device)
        ops = _MeasuringOps(config)
        with isolated(device, "fp32"):
            run_layer(ops, x, _unread_layer(own, vectors), rotaries[index], rows)
        yield MeasuredLayer(vectors, ops.measured)
