"""The library's face. torch is imported only once the options and the model have been checked."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from flux2_te.config.options import Options
from flux2_te.config.recipes import MAX_LENGTH
from flux2_te.errors import Flux2TEError
from flux2_te.runtime.start import start
from flux2_te.spec import resolve
from flux2_te.tokenizer.tokens import check_prompt

if TYPE_CHECKING:
    import torch

    from flux2_te.runtime.engine import Engine


@dataclass(frozen=True)
class Embeddings:
    """Tensors on the encoder's device. They are the caller's: no later call writes to them."""

    prompt_embeds: torch.Tensor  # [prompts, length, layers * hidden]
    attention_mask: torch.Tensor  # int64 [prompts, length]; 1 for text rows
    text_ids: torch.Tensor  # int64 [prompts, length, 4]; zeros, then the row number


class Encoder:
    """A loaded text encoder. Make one with `Encoder.load`."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str] | None = None,
        *,
        tokenizer: str | os.PathLike[str] | None = None,
        recipe: str | None = None,
        layers: str | Sequence[int] | None = None,
        max_length: int = MAX_LENGTH,
        batch_size: int | None = None,
        device: str | torch.device = "auto",
        backend: str = "auto",
        precision: str = "auto",
        dtype: str | None = None,
        max_memory: str | int | None = None,
    ) -> Encoder:
        """Load a model. The arguments are the flags of `flux2-te encode`.

        Without `dtype`, results are fp32 if the precision is, and bf16 otherwise.
        """
        options = Options.parse(
            model=None if model is None else os.fspath(model),
            tokenizer=None if tokenizer is None else os.fspath(tokenizer),
            recipe=recipe,
            layers=layers,
            max_length=max_length,
            batch_size=batch_size,
            device=str(device),
            backend=backend,
            precision=precision,
            dtype=dtype,
            max_memory=max_memory,
        )
        return cls(start(resolve(options)))

    @property
    def device(self) -> torch.device:
        return self._engine.device

    def encode(self, prompts: str | Iterable[str]) -> Embeddings:
        """Encode one prompt or several, in order. Calls from several threads take turns."""
        from flux2_te.runtime.loop import on_device

        lone = isinstance(prompts, (str, bytes, dict)) or not hasattr(prompts, "__iter__")
        texts: list[Any] = [prompts] if lone else list(prompts)
        if not texts:
            raise Flux2TEError("there are no prompts to encode")
        for number, text in enumerate(texts, 1):
            check_prompt(text, f"prompt {number}")
        tokens, tensors = on_device(self._engine, texts)
        self._engine.spec.tokenize.warn_of_cuts(((t.text, t.uncut) for t in tokens), "prompt")
        return Embeddings(*tensors)
