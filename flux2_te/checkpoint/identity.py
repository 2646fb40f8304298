"""A digest of every byte of the weights in use, at the cost of a read only when a file changed."""

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from flux2_te.checkpoint.adapter import Merged
from flux2_te.checkpoint.change_time import change_time
from flux2_te.checkpoint.tensors import Stored, stamp_of
from flux2_te.errors import Flux2TEError


class WeightFiles:
    def __init__(self, tensors: Mapping[str, Stored]) -> None:
        self._tensors = dict(sorted(tensors.items()))
        self._stamps = {p: s for tensor in tensors.values() for p, s in tensor.files().items()}

    def identify(self, known: dict[str, str]) -> str:
        """The digest, from `known` if the files are untouched. `known` is left holding only it."""
        stamp = self._stamp()
        digest = known.get(stamp) or self._digest()
        known.clear()
        known[stamp] = digest
        return digest

    def _stamp(self) -> str:
        """Returns a hash that stands for these tensors in these files, while they are untouched.

        It includes each file's change time, which a copy that keeps the other times cannot set.
        """
        files = [(str(p), stamp, change_time(p)) for p, stamp in sorted(self._stamps.items())]
        # An adapter's scales are in its config, which is none of those files.
        scales = [tensor.scale for tensor in self._tensors.values() if isinstance(tensor, Merged)]
        named = ascii((files, [*self._tensors, *scales]))
        return hashlib.sha256(named.encode()).hexdigest()

    def _digest(self) -> str:
        """Hashes every tensor. The result does not depend on the files' places or sharding."""
        with ThreadPoolExecutor(8) as pool:
            digests = list(pool.map(lambda tensor: tensor.digest(), self._tensors.values()))
        named = list(zip(self._tensors, digests, strict=True))
        return hashlib.sha256(repr(named).encode()).hexdigest()

    def check_unchanged(self) -> None:
        for path, stamp in self._stamps.items():
            if not path.exists() or stamp_of(path.stat()) != stamp:
                raise Flux2TEError(f"{path} changed while it was in use")
