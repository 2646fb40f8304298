"""Gives a spec its embedder."""

from flux2_te.spec import ServedSpec, Spec
from flux2_te.text.embedder import Embedder
from flux2_te.text.local import LocalEmbedder
from flux2_te.text.remote import RemoteEmbedder


def load_embedder(
    spec: Spec, prompt_count: int | None = None, owns_process: bool = False
) -> Embedder:
    """Returns one that is ready. The other arguments are those of `LocalEmbedder`."""
    if isinstance(spec, ServedSpec):
        return RemoteEmbedder(spec)
    return LocalEmbedder.loaded(spec, prompt_count, owns_process)
