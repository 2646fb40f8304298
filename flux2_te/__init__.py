"""FLUX.2 prompt embeddings. The names in `__all__` are the library's public surface.

Each is imported when it is first used, so that the command line is ready for Ctrl-C at once.
"""

from importlib import import_module

from flux2_te.version import VERSION as __version__

TYPE_CHECKING = False  # type checkers know this name, and `typing` is slow to import
if TYPE_CHECKING:
    from flux2_te.encoder import Embeddings, Encoder
    from flux2_te.errors import Flux2TEError, Flux2TEWarning
    from flux2_te.hosts.pipeline import attach
    from flux2_te.hosts.ray_data import BatchEncoder
    from flux2_te.hosts.transformers.text_encoder import TextEncoder
    from flux2_te.outputs.dataset import load

__all__ = [
    "BatchEncoder",
    "Embeddings",
    "Encoder",
    "Flux2TEError",
    "Flux2TEWarning",
    "TextEncoder",
    "__version__",
    "attach",
    "load",
]
_MODULES = {
    "BatchEncoder": "hosts.ray_data",
    "Embeddings": "encoder",
    "Encoder": "encoder",
    "Flux2TEError": "errors",
    "Flux2TEWarning": "errors",
    "TextEncoder": "hosts.transformers.text_encoder",
    "attach": "hosts.pipeline",
    "kernels": "kernels",
    "load": "outputs.dataset",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_module(f"{__name__}.{_MODULES[name]}")
    return module if name == "kernels" else getattr(module, name)


def __dir__() -> list[str]:
    return [*globals(), *_MODULES]
