"""How the engine is asked to run: where, in which precision, and in how much memory."""

import re
from dataclasses import dataclass

from flux2_te.errors import Flux2TEError

DTYPE_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4}
WITH_FP32_ROWS = ("fp32", "fp16")  # the precisions whose activations are fp32 on every device
_LEAST_PLAIN_BYTES = 2**20  # a smaller number with no unit was meant as a share, or as GiB


@dataclass(frozen=True)
class GpuMemory:
    """How much of a card's memory the engine may hold. By default that is all that is free."""

    limit: int | None = None  # bytes
    offloads: bool = False  # every layer is streamed, and nothing stays on the card after a call

    @classmethod
    def parse(cls, given: str | int, name: str) -> "GpuMemory":
        """Reads "none", "all" or a size. `name` is the user's name for the setting."""
        word = str(given).strip().lower()
        if word == "all":
            return cls()
        if word in ("none", "0", ""):
            return cls(offloads=True)
        try:
            return cls(limit=parse_size(word))
        except Flux2TEError:
            raise Flux2TEError(
                f"{name} is none, all or a size with its unit, such as 4GiB, not {word!r}"
            ) from None

    @property
    def is_limited(self) -> bool:
        return self.offloads or self.limit is not None


@dataclass(frozen=True)
class RunSettings:
    """The values are checked where users give them. The plan settles each "auto" and None."""

    device: str = "auto"
    backend: str = "auto"
    precision: str = "auto"
    dtype: str | None = None  # of the results
    batch_size: int | None = None
    gpu_memory: GpuMemory = GpuMemory()


def parse_size(size: str | int | None) -> int | None:
    """Bytes, from a number of them or from text such as "6GiB", "1.5GB" or "800M"."""
    if size is None:
        return None
    found = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?(?:([kmgt])(ib|b|i)?)?", str(size).lower())
    if found:
        power = "kmgt".index(found[2]) + 1 if found[2] else 0
        count = int(float(found[1]) * (1000 if found[3] == "b" else 1024) ** power)
        if count >= _LEAST_PLAIN_BYTES or (power and count):
            return count
    raise Flux2TEError(f"--max-memory must be a size with its unit, such as 6GiB, not {size!r}")
