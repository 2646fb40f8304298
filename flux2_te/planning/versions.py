"""The releases that a measurement or a fault depends on."""

import platform
from contextlib import suppress
from importlib import metadata

from flux2_te.version import VERSION


def versions() -> dict[str, str]:
    found = {"flux2-te": VERSION, "python": platform.python_version()}
    found["system"] = platform.platform()
    for name in ("torch", "triton", "triton-windows", "tokenizers", "transformers", "diffusers"):
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found
