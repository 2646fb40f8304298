"""FLUX.2 prompt embeddings. The names in `__all__` are the library's public surface."""

from flux2_te.batches import BatchEncoder
from flux2_te.encoder import Embeddings, Encoder
from flux2_te.errors import Flux2TEError, Flux2TEWarning
from flux2_te.outputs.dataset import load
from flux2_te.version import VERSION as __version__

__all__ = [
    "BatchEncoder",
    "Embeddings",
    "Encoder",
    "Flux2TEError",
    "Flux2TEWarning",
    "__version__",
    "load",
]
