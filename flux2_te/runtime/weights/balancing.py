"""Evens out each matrix's input columns against its weights' columns, so that INT8 loses less.

    x W' = (x / s) (W s)',    s = sqrt(RMS of x's column / RMS of W's column)

The division folds into what makes x: a norm's gain, or the rows of V or of up. So a balanced model
is an ordinary one with the same hidden states. The inputs are those of one built-in text.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flux2_te.checkpoint.tensors import Lazy, Readable, Table
from flux2_te.config.shapes import Config
from flux2_te.model.rotary import Rotary, layer_tables
from flux2_te.model.torch_ops import gated, rms_norm, rotate
from flux2_te.runtime.isolation import isolated

# Qwen's ids for a caption of an old fisherman, in klein's template. They need no tokenizer, and
# serve other vocabularies too, since the large columns are much the same for any tokens.
TEXT_IDS = (
    *(151644, 872, 198, 32, 6548, 315, 458, 2310, 7640, 4753, 304, 264, 13753, 11174, 67412, 11),
    *(296, 2459, 264, 4179, 389, 264, 22360, 21944, 518, 63819, 13, 42374, 1435, 11, 220, 18, 2613),
    *(31631, 2732, 389, 19300, 3015, 11, 323, 264, 1841, 15804, 330, 55653, 16608, 3263, 24079),
    *(3100, 11, 25600, 7990, 315, 2070, 11, 220, 18, 20, 3821, 4531, 26, 11682, 11, 64665, 13),
    *(151645, 198, 151644, 77091, 198),
)
_VALUES_AT_ONCE = 2**22
_MOST_FACTOR = 256  # either way, for a column whose inputs or weights are nothing
_LEAST_OPENING = 0.1  # of the median gate's


def _row_chunks(stored: Readable, device: torch.device) -> Iterator[tuple[slice, Tensor]]:
    """Yields a matrix as new fp32 tensors of a few rows, from one copy of it in bf16."""
    stored.read_into(whole := torch.empty(stored.shape, dtype=torch.bfloat16, device=device))
    step = max(_VALUES_AT_ONCE // stored.shape[1], 1)
    for first in range(0, len(whole), step):
        yield slice(first, first + step), whole[first : first + step].float()


class Factors(NamedTuple):
    """What a matrix's columns and its rows are multiplied by."""

    columns: Tensor
    rows: Tensor | None = None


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
        columns, rows = (f if f is None else f.to(device) for f in self.factors or (None, None))
        for some, chunk in _row_chunks(self.stored, device):
            if columns is not None:
                chunk *= columns
            yield some, chunk if rows is None else chunk.mul_(rows[some, None])


def _factors(inputs: Tensor, weights: Tensor) -> Tensor:
    """Returns s from the mean squares of both sides' columns. Its median is 1."""
    logs = (inputs.clamp_min(1e-30).log() - weights.clamp_min(1e-30).log()) / 4
    return (logs - logs.median()).exp().clamp(1 / _MOST_FACTOR, _MOST_FACTOR)


def _mean_squares(x: Tensor) -> Tensor:
    """The first token's huge values count too. Without them deep layers err twice as much."""
    return x.square().mean(0)


def _with_gates_ajar(h: Tensor, ups: Tensor) -> Tensor:
    """Returns the mean squares of the gated `ups`, as if the text had left no gate shut.

    A prompt may open such a gate, and its column, scaled up from nothing, would drown the others.
    """
    gated_squares = _mean_squares(h)
    up_squares = _mean_squares(ups)
    openings = gated_squares / up_squares
    median = openings.where(openings > 0, torch.nan).nanmedian().nan_to_num()
    return gated_squares.maximum(up_squares * median * _LEAST_OPENING)


class _Layer:
    """Runs the text through one layer, and changes the layer's tensors as it goes."""

    def __init__(
        self, tensors: Mapping[str, Readable], index: int, config: Config, device: torch.device
    ) -> None:
        prefix = f"layers.{index}."
        self._config = config
        self._own = {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}
        self.vectors: dict[str, Tensor] = {}
        self.matrices: dict[str, Factors] = {}
        for name, stored in self._own.items():
            if len(stored.shape) == 1:
                self.vectors[name] = torch.empty(stored.shape, dtype=torch.float32, device=device)
                stored.read_into(self.vectors[name])

    def _products(self, x: Tensor, *names: str) -> tuple[list[Tensor], Tensor]:
        """Returns each projection of `x`, and the sum of the squares in each weights' column."""
        products = []
        squares = x.new_zeros(x.shape[1])
        for name in names:
            parts = []
            for _, chunk in _row_chunks(self._own[f"{name}.weight"], x.device):
                parts.append(F.linear(x, chunk))
                squares += chunk.square_().sum(0)
            products.append(torch.cat(parts, 1) + self.vectors.get(f"{name}.bias", 0))
        return products, squares

    def _after_norm(self, x: Tensor, norm: str, *names: str) -> list[Tensor]:
        gain = self.vectors[f"{norm}.weight"]
        h = rms_norm(x, gain, self._config.eps)
        products, squares = self._products(h, *names)
        # The gain is stored in bf16, so the factors follow its rounding.
        stored = (gain / _factors(_mean_squares(h), squares)).bfloat16().float()
        factors = torch.where(stored == 0, 1, gain / stored)
        self.vectors[f"{norm}.weight"] = stored
        self.matrices |= dict.fromkeys(names, Factors(factors))
        return products

    def _divide_rows(self, name: str, factors: Tensor) -> None:
        self.matrices[name] = self.matrices[name]._replace(rows=1 / factors)
        if f"{name}.bias" in self.vectors:
            self.vectors[f"{name}.bias"] /= factors

    def attention(self, x: Tensor, rotary: Rotary) -> Tensor:
        config = self._config
        names = [f"self_attn.{name}_proj" for name in "qkvo"]
        products = self._after_norm(x, "input_layernorm", *names[:3])
        q, k, v = (product.unflatten(1, (-1, config.head_size)) for product in products)
        q = rotate(q, self.vectors.get("self_attn.q_norm.weight"), rotary, slice(None), config)
        k = rotate(k, self.vectors.get("self_attn.k_norm.weight"), rotary, slice(None), config)
        q, k, v = (each.transpose(0, 1)[None] for each in (q, k, v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        h = mixed[0].transpose(0, 1).flatten(1)
        (product,), squares = self._products(h, names[3])
        # Heads that share a KV head must share their factors.
        shape = config.kv_heads, config.heads // config.kv_heads, config.head_size
        shared = _factors(_mean_squares(h).view(shape).mean(1), squares.view(shape).mean(1))
        self._divide_rows(names[2], shared.flatten())
        columns = shared[:, None].expand(shape).flatten()
        self.matrices[names[3]] = Factors(columns)
        return x + product

    def mlp(self, x: Tensor) -> Tensor:
        gate, up, down = (f"mlp.{name}_proj" for name in ("gate", "up", "down"))
        gates, ups = self._after_norm(x, "post_attention_layernorm", gate, up)
        h = gated(gates, ups, self._config.activation)
        (product,), squares = self._products(h, down)
        factors = _factors(_with_gates_ajar(h, ups), squares)
        self._divide_rows(up, factors)
        self.matrices[down] = Factors(factors)
        return x + product


def balances(
    table: Table, tensors: Mapping[str, Readable], config: Config, count: int, device: torch.device
) -> Iterator[Balance]:
    """Yields the balance of each of the first `count` layers, on the host."""
    ids = [id % config.vocabulary for id in TEXT_IDS]
    table.take(ids, x := torch.empty(len(ids), config.hidden, dtype=table.dtype, device="cpu"))
    x = x.to(device, torch.float32)
    for index, rotary in enumerate(layer_tables(config, len(ids), device)[:count]):
        layer = _Layer(tensors, index, config, device)
        prefix = f"layers.{index}."
        with isolated(device, "fp32"):
            x = layer.mlp(layer.attention(x, rotary))
        balance: Balance = {prefix + name: vector.cpu() for name, vector in layer.vectors.items()}
        for name, (columns, rows) in layer.matrices.items():
            on_host = Factors(columns.cpu(), None if rows is None else rows.cpu())
            balance[f"{prefix}{name}.weight"] = on_host
        yield balance


def balanced(tensors: Mapping[str, Readable], balance: Balance) -> dict[str, Readable]:
    """Returns the tensors that the balance names, as it changes them."""
    return {
        name: Balanced(tensors[name], new)
        if isinstance(new, Factors)
        else Lazy(tuple(new.shape), partial(Tensor.copy_, other=new))
        for name, new in balance.items()
    }
