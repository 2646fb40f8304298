"""Rotary tables. Angles are float64: in fp32, position 512 is already off by 3e-5."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Integral, Real
from typing import NamedTuple

import torch
from torch import Tensor

from flux2_te.config.shapes import Config
from flux2_te.errors import Flux2TEError

DEFAULT = "default"


class Rotary(NamedTuple):
    cos: Tensor  # fp32 [positions, head size / 2]
    sin: Tensor

    def take(self, rows: slice | Tensor) -> "Rotary":
        return Rotary(self.cos[rows], self.sin[rows])

    def to(self, device: torch.device) -> "Rotary":
        return Rotary(self.cos.to(device), self.sin.to(device))

    def aligned(self, row: int, target: "Rotary") -> "Rotary":
        """Adds one angle to all rows, so that this row gets the angles of `target`'s only row.

        Attention depends only on the differences between angles, so it stays as it is.
        """
        cos = target.cos * self.cos[row] + target.sin * self.sin[row]
        sin = target.sin * self.cos[row] - target.cos * self.sin[row]
        return Rotary(self.cos * cos - self.sin * sin, self.sin * cos + self.cos * sin)


def _places(positions: object) -> Tensor:
    if isinstance(positions, Tensor):
        return positions.cpu().double()
    if isinstance(positions, Integral) and int(positions) >= 0:
        return torch.arange(int(positions), dtype=torch.float64, device="cpu")
    if not isinstance(positions, Real):
        with suppress(TypeError, ValueError):
            return torch.tensor(positions, dtype=torch.float64, device="cpu")
    raise Flux2TEError(f"positions must be a count, a list or a tensor, not {positions!r:.80}")


def _table(positions: Tensor, frequencies: Tensor, device: torch.device | str) -> Rotary:
    angles = positions[..., None] * frequencies
    return Rotary(angles.cos().float().to(device), angles.sin().float().to(device))


def rotary_tables(
    head_dim: int,
    positions: int | Sequence[float] | Tensor,
    theta: float,
    named: Mapping[str, float] | None = None,
    *,
    device: torch.device | str = "cpu",
) -> dict[str, Rotary]:
    """(cos, sin) of position * theta^(-2i / head_dim), under "default" and under each name.

    `positions` is a count from 0, or the positions themselves, in any shape.
    """
    if not isinstance(head_dim, Integral) or head_dim <= 0 or head_dim % 2:
        raise Flux2TEError(f"head_dim must be even and positive, not {head_dim!r}")
    if not isinstance(named, Mapping | None):
        raise Flux2TEError(f"named must map names to thetas, and is {named!r}")
    if named and DEFAULT in named:
        raise Flux2TEError(f"{DEFAULT!r} is the name of theta's own table")
    thetas = {DEFAULT: theta, **(named or {})}
    for name, value in thetas.items():
        if not isinstance(value, Real) or not 0 < float(value) < math.inf:
            raise Flux2TEError(f"the theta of {name!r} must be a positive number, not {value!r}")
    places = _places(positions)
    exponents = torch.arange(0, head_dim, 2, dtype=torch.float64, device="cpu") / head_dim

    built = {
        value: _table(places, float(value) ** -exponents, device) for value in set(thetas.values())
    }
    return {name: built[value] for name, value in thetas.items()}


def layer_tables(
    config: Config, positions: int | Sequence[int], device: torch.device | str
) -> list[Rotary]:
    """Returns each layer's table: the one that its type names, or else the default one."""
    if config.frequencies:
        frequencies = torch.tensor(config.frequencies, dtype=torch.float64, device="cpu")
        return [_table(_places(positions), frequencies, device)] * config.depth
    named = dict(config.named_thetas)
    tables = rotary_tables(config.head_size, positions, config.theta, named, device=device)
    kinds = config.layer_types or (DEFAULT,) * config.depth
    return [tables.get(kind, tables[DEFAULT]) for kind in kinds]
