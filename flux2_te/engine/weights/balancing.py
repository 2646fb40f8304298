"""Evens out each matrix's input columns against its weights' columns, so that INT8 loses less.

    x W' = (x / s) (W s)',    s = sqrt(RMS of x's column / RMS of W's column)

The division folds into what makes x: a norm's weight, or the rows of V or of up. So a balanced
model is an ordinary one with the same hidden states. `calibration.py` measures the inputs.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from flux2_te.checkpoint.tensor_names import MATRICES, NORMS
from flux2_te.checkpoint.tensors import Lazy, Readable, Table
from flux2_te.config.shapes import Config
from flux2_te.engine.weights.calibration import Measured, MeasuredLayer, measure_layers, row_chunks

_MOST_FACTOR = 256  # either way, for a column whose inputs or weights are nothing
_LEAST_OPENING = 0.1  # of the median gate's


class Factors(NamedTuple):
    """What a matrix's columns and its rows are multiplied by."""

    columns: Tensor
    rows: Tensor | None = None

    def to(self, device: torch.device | str) -> "Factors":
        rows = None if self.rows is None else self.rows.to(device)
        return Factors(self.columns.to(device), rows)


Balance = dict[str, Tensor | Factors]  # by name: each new vector, and each matrix's factors


@dataclass(frozen=True)
class Balanced:
    """A matrix with its factors, if it has any."""

    stored: Readable
    factors: Factors | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    def read_into(self, target: Tensor) -> None:
        for rows, chunk in self.chunks(target.device):
            target[rows] = chunk

    def chunks(self, device: torch.device) -> Iterator[tuple[slice, Tensor]]:
        factors = self.factors.to(device) if self.factors else None
        for rows, chunk in row_chunks(self.stored, device):
            if factors:
                chunk *= factors.columns
            if factors and factors.rows is not None:
                chunk *= factors.rows[rows, None]
            yield rows, chunk


def _factors(inputs: Tensor, weights: Tensor) -> Tensor:
    """Returns s from the mean squares of both sides' columns. Its median is 1."""
    logs = (inputs.clamp_min(1e-30).log() - weights.clamp_min(1e-30).log()) / 4
    return (logs - logs.median()).exp().clamp(1 / _MOST_FACTOR, _MOST_FACTOR)


def _with_gates_ajar(gated_squares: Tensor, up_squares: Tensor) -> Tensor:
    """Returns the mean squares of the down matrix's input, as if the text had left no gate shut.

    A prompt may open such a gate, and its column, scaled up from nothing, would drown the others.
    """
    openings = gated_squares / up_squares
    median = openings.where(openings > 0, torch.nan).nanmedian().nan_to_num()
    return gated_squares.maximum(up_squares * median * _LEAST_OPENING)


class _LayerBalance:
    """Works out one layer's new vectors and its matrices' factors, by their names in a layer."""

    def __init__(self, layer: MeasuredLayer, config: Config) -> None:
        self.vectors = dict(layer.vectors)
        self.factors: dict[str, Factors] = {}
        self._fold_into_norm("attention_norm", "qkv", layer.matrices["qkv"])
        self._fold_into_values(layer.matrices["attention_out"], config)
        self._fold_into_norm("mlp_norm", "gate_up", layer.matrices["gate_up"])
        self._fold_into_ups(layer.matrices["gate_up"], layer.matrices["down"])

    def _fold_into_norm(self, norm: str, matrix: str, measured: Measured) -> None:
        name = f"{NORMS[norm]}.weight"
        old = self.vectors[name]
        wanted = _factors(measured.input_squares, measured.weight_squares)
        # The norm's weight is stored in bf16, so the factors follow its rounding.
        new = (old / wanted).bfloat16().float()
        self.vectors[name] = new
        columns = torch.where(new == 0, 1, old / new)
        self.factors |= dict.fromkeys(MATRICES[matrix], Factors(columns))

    def _divide_rows(self, projection: str, divisors: Tensor) -> None:
        self.factors[projection] = self.factors[projection]._replace(rows=1 / divisors)
        bias = f"{projection}.bias"
        if bias in self.vectors:
            self.vectors[bias] = self.vectors[bias] / divisors

    def _fold_into_values(self, attention_out: Measured, config: Config) -> None:
        # Heads that share a KV head must share their factors.
        shape = config.kv_heads, config.heads // config.kv_heads, config.head_size
        inputs = attention_out.input_squares.view(shape).mean(1)
        weights = attention_out.weight_squares.view(shape).mean(1)
        shared = _factors(inputs, weights)
        self._divide_rows("self_attn.v_proj", shared.flatten())
        self.factors["self_attn.o_proj"] = Factors(shared[:, None].expand(shape).flatten())

    def _fold_into_ups(self, gate_up: Measured, down: Measured) -> None:
        _, up_squares = gate_up.output_squares
        inputs = _with_gates_ajar(down.input_squares, up_squares)
        columns = _factors(inputs, down.weight_squares)
        self._divide_rows("mlp.up_proj", columns)
        self.factors["mlp.down_proj"] = Factors(columns)


def balances(
    table: Table, tensors: Mapping[str, Readable], config: Config, count: int, device: torch.device
) -> Iterator[Balance]:
    """Yields the balance of each of the first `count` layers, on the host."""
    for index, layer in enumerate(measure_layers(table, tensors, config, count, device)):
        found = _LayerBalance(layer, config)
        balance: Balance = {}
        for name, vector in found.vectors.items():
            balance[f"layers.{index}.{name}"] = vector.cpu()
        for name, factors in found.factors.items():
            balance[f"layers.{index}.{name}.weight"] = factors.to("cpu")
        yield balance


def balanced(tensors: Mapping[str, Readable], balance: Balance) -> dict[str, Readable]:
    """Returns the tensors that the balance names, as it changes them."""
    changed: dict[str, Readable] = {}
    for name, new in balance.items():
        if isinstance(new, Factors):
            changed[name] = Balanced(tensors[name], new)
        else:
            changed[name] = Lazy(tuple(new.shape), partial(Tensor.copy_, other=new))
    return changed
