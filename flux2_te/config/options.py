"""The choices a caller can make, checked as far as that needs neither a model nor a machine."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path

from flux2_te.config.recipes import MAX_LENGTH, RECIPES
from flux2_te.errors import Flux2TEError

DEFAULT_MODEL = "klein-4b"
BACKENDS = ("auto", "triton", "torch")
PRECISIONS = ("auto", "bf16", "fp32", "fp8")
DTYPE_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4}
LONGEST_LENGTH = 32768  # keeps offsets within one prompt inside 32 bits


@dataclass(frozen=True)
class Options:
    model: str | None = None
    tokenizer: str | None = None
    recipe: str | None = None
    layers: tuple[int, ...] | None = None
    max_length: int = MAX_LENGTH
    batch_size: int | None = None
    device: str = "auto"
    backend: str = "auto"
    precision: str = "auto"
    dtype: str | None = None  # None keeps the arithmetic's type
    max_memory: int | None = None  # bytes of GPU memory
    prompt_count: int | None = None  # where a job knows it, so that a short one prepares less

    def __post_init__(self) -> None:
        check_choice("--backend", self.backend, BACKENDS)
        check_choice("--precision", self.precision, PRECISIONS)
        if self.dtype is not None:
            check_choice("--dtype", self.dtype, DTYPE_BYTES)
        if self.recipe is not None:
            check_choice("--recipe", self.recipe, RECIPES)
        if not re.fullmatch(r"auto|cpu|mps|cuda(:[0-9]+)?", self.device):
            raise Flux2TEError(
                f"--device must be auto, cpu, mps, cuda or cuda:N, not {self.device!r}"
            )
        if not _is_whole(self.max_length) or not 1 <= self.max_length <= LONGEST_LENGTH:
            raise Flux2TEError(
                f"--max-length must be from 1 to {LONGEST_LENGTH}, not {self.max_length!r}"
            )
        if self.batch_size is not None and not (_is_whole(self.batch_size) and self.batch_size > 0):
            raise Flux2TEError(f"--batch-size must be 1 or more, not {self.batch_size!r}")

    @property
    def model_name(self) -> str:
        if self.model is not None:
            return self.model
        return os.environ.get("FLUX2_TE_MODEL") or DEFAULT_MODEL


def _is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def check_choice(flag: str, value: object, allowed: Collection[str]) -> None:
    if value not in allowed:
        raise Flux2TEError(f"{flag} must be one of {', '.join(allowed)}, not {value!r}")


def parse_layers(layers: str | Sequence[int] | None) -> tuple[int, ...] | None:
    """Taps from "9,18,27" or from numbers. Their range is checked against the model later."""
    if layers is None:
        return None
    if isinstance(layers, str):
        if re.fullmatch(r"\s*-?[0-9]{1,9}\s*(,\s*-?[0-9]{1,9}\s*)*", layers):
            return tuple(int(tap) for tap in layers.split(","))
    elif isinstance(layers, Collection) and len(layers) and all(map(_is_whole, layers)):
        return tuple(int(tap) for tap in layers)
    raise Flux2TEError(f"--layers must be whole numbers such as 9,18,27, not {layers!r}")


def parse_size(size: str | int | None) -> int | None:
    """Bytes, from a number of them or from text such as "6GiB", "1.5GB" or "800M"."""
    if size is None:
        return None
    found = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?(?:([kmgt])(ib|b|i)?)?", str(size).lower())
    if not found or not float(found[1]):
        raise Flux2TEError(f"--max-memory must be a size such as 6GiB, not {size!r}")
    power = "kmgt".index(found[2]) + 1 if found[2] else 0
    return int(float(found[1]) * (1000 if found[3] == "b" else 1024) ** power)


def user_path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's own raises for an unknown user)
