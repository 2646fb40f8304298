"""The settings of a `TextEncoder`, as keywords or as the flags of `flux2-te run`. No torch."""

from dataclasses import dataclass

from flux2_te.config.options import Options
from flux2_te.config.run_settings import GpuMemory, parse_size
from flux2_te.errors import Flux2TEError


@dataclass(frozen=True)
class Settings:
    precision: str = "auto"
    gpu_memory: str | int = "auto"
    cache_memory: str | int = "auto"

    def check(self, as_flags: bool = False) -> None:
        """Raises for a bad value, under the name that the user gave it."""
        Options(precision=self.precision)
        if self.gpu_memory != "auto":
            GpuMemory.parse(self.gpu_memory, "--gpu-memory" if as_flags else "gpu_memory")
        self.cache_bytes("--cache-memory" if as_flags else "cache_memory")

    def cache_bytes(self, name: str = "cache_memory") -> int | None:
        """Returns the size of the store of results, or None for its default."""
        word = str(self.cache_memory).strip().lower()
        if word == "auto":
            return None
        if word in ("none", "0"):
            return 0
        try:
            return parse_size(word)
        except Flux2TEError:
            raise Flux2TEError(
                f"{name} is auto, none or a size with its unit, such as 8GiB, not {word!r}"
            ) from None
