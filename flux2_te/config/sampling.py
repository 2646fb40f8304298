"""How the next token is chosen, and when writing stops."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from flux2_te.errors import Flux2TEError

_RANGES = {  # the kind, the least, the most, and those in words
    "temperature": (Real, 0, math.inf, "0 or more"),
    "top_k": (Integral, 0, math.inf, "a whole number, 0 or more"),
    "top_p": (Real, 0, 1, "from 0 to 1"),
    "min_p": (Real, 0, 1, "from 0 to 1"),
    "repetition_penalty": (Real, 1e-30, math.inf, "above 0"),
    "presence_penalty": (Real, -math.inf, math.inf, "a number"),
    "seed": (Integral, 0, math.inf, "a whole number, 0 or more"),
    "max_new_tokens": (Integral, 1, math.inf, "a whole number, 1 or more"),
}


def check_range(name: str, value: Any, shown: str) -> None:
    """`shown` is the option's name as the user knows it."""
    kind, least, most, words = _RANGES[name]
    is_number = isinstance(value, kind) and not isinstance(value, bool)
    if not (is_number and least <= value <= most and abs(value) != math.inf):
        raise Flux2TEError(f"{shown} must be {words}, not {value!r}")


@dataclass(frozen=True)
class Sampling:
    """The options have transformers' meanings, and each default here turns its option off."""

    max_new_tokens: int
    temperature: float = 0.0  # 0 takes the likeliest token
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # divides the scores of the prompt's tokens and of new ones
    presence_penalty: float = 0.0  # is taken from the scores of new tokens alone
    seed: int = 0
    stops: tuple[int, ...] = ()
    as_comfyui: bool = False  # it penalises no token of the prompt, and applies min-p before top-p
    top_p_keeps_crossing: bool = True  # the token that takes the sum past top-p is kept

    def __post_init__(self) -> None:
        for name in _RANGES:
            check_range(name, getattr(self, name), f"--{name.replace('_', '-')}")
