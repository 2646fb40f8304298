"""The one interface to an encoder that takes text, whether it runs here or in a service."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from flux2_te.config.chats import Instruction
from flux2_te.config.options import Options
from flux2_te.config.sampling import Sampling
from flux2_te.errors import Flux2TEError
from flux2_te.spec import Spec, resolve

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Write = Callable[[int, memoryview], None]  # is given a prompt's number, and its embedding's bytes
Advance = Callable[[int], object]  # is given how many more prompts are done


class Encoded(NamedTuple):
    token_counts: list[int]  # with the template, and before any cut
    embeds: Tensor
    mask: Tensor
    text_ids: Tensor


class Embedder(ABC):
    def __init__(self, spec: Spec) -> None:
        self.spec = spec  # `load` settles its device, precision and dtype
        self._digests: dict[str, str] = {}  # so that untouched files are hashed once

    @abstractmethod
    def load(self) -> None:
        """Makes it ready now. Otherwise its first call does."""

    @abstractmethod
    def unload(self) -> None:
        """Gives back its memory. The next call loads it again."""

    @abstractmethod
    def encode(self, texts: Sequence[str], variant: Spec | None = None) -> Encoded:
        """Returns tensors on `device`. `variant` is from `spec.variant`."""

    @abstractmethod
    def stream(self, texts: Sequence[str], write: Write, advance: Advance = lambda _: None) -> None:
        """Encodes any number of texts in bounded memory, and calls `write` from other threads."""

    @abstractmethod
    def upsample(
        self, texts: Sequence[str], instruction: Instruction, sampling: Sampling
    ) -> list[str]: ...

    @abstractmethod
    def check_unchanged(self) -> None:
        """Raises if results that it gave earlier might not be its results now."""

    @property
    def device(self) -> torch.device:
        import torch

        name = self.spec.options.device
        try:
            return torch.empty(0, device="cpu" if name == "auto" else name).device
        except (AssertionError, RuntimeError):
            raise Flux2TEError(f"--device {name}: torch cannot use it here") from None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the options and no weights. The copy opens the same files when it is used."""
        identity = self.spec.identity(self._digests)
        options = self.spec.portable_options()
        return _reopen, (type(self), options, identity, dict(self._digests))


def _reopen(
    kind: type[Embedder], options: Options, identity: tuple[str, ...], digests: dict[str, str]
) -> Embedder:
    spec = resolve(options)
    if spec.identity(digests) != identity:
        raise Flux2TEError(f"{options.model} has changed since this encoder was pickled")
    return kind(spec)


def mask_and_text_ids(spec: Spec, token_counts: list[int]) -> tuple[Tensor, Tensor]:
    """Returns both on the host."""
    import torch

    mask = spec.mask(token_counts)
    text_ids = np.zeros((*mask.shape, 4), np.int64)
    text_ids[..., 3] = np.arange(mask.shape[1])
    return torch.from_numpy(mask), torch.from_numpy(text_ids)
