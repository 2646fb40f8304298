"""The library's face. torch is imported only once the options and the model have been checked."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from flux2_te.errors import Flux2TEError
from flux2_te.options import Options, parse_layers
from flux2_te.recipes import MAX_LENGTH
from flux2_te.spec import resolve
from flux2_te.tokenizer import check_prompt, warn_if_cut

if TYPE_CHECKING:
    import torch

    from flux2_te.engine import Engine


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
    ) -> Encoder:
        """Load a model. The arguments are the flags of `flux2-te encode`.

        Without `dtype`, results are fp32 if the precision is, and bf16 otherwise.
        """
        options = Options(
            model=None if model is None else os.fspath(model),
            tokenizer=None if tokenizer is None else os.fspath(tokenizer),
            recipe=recipe,
            layers=parse_layers(layers),
            max_length=max_length,
            batch_size=batch_size,
            device=str(device),
            backend=backend,
            precision=precision,
            dtype=dtype,
        )
        spec = resolve(options)
        from flux2_te.engine import start

        return cls(start(spec, options))

    @property
    def device(self) -> torch.device:
        return self._engine.trunk.device

    def encode(self, prompts: str | Iterable[str]) -> Embeddings:
        """Encode one prompt or several, in order. Calls from several threads take turns."""

        from flux2_te.engine import explaining_memory

        lone = isinstance(prompts, str | bytes) or not isinstance(prompts, Iterable)
        texts: list[Any] = [prompts] if lone else list(prompts)
        if not texts:
            raise Flux2TEError("there are no prompts to encode")
        for number, text in enumerate(texts, 1):
            check_prompt(text, f"prompt {number}")
        engine, size = self._engine, self._engine.plan.batch_size
        lengths, peaks = [], []
        with explaining_memory("lower batch_size, or encode fewer prompts in one call"):
            for first in range(0, len(texts), size):
                batch = engine.spec.tokenize(texts[first : first + size])
                for index, tokens in enumerate(batch, first):
                    warn_if_cut(texts[index], tokens, f"prompt {index + 1}")
                    lengths.append(len(tokens.ids))
                part, peak = engine.trunk.run([tokens.ids for tokens in batch])
                peaks.append(peak)
                if first == 0:
                    whole = len(texts) == len(part)
                    embeds = part if whole else part.new_empty(len(texts), *part.shape[1:])
                if embeds is not part:
                    embeds[first : first + size] = part
            mask, text_ids = _describe_rows(lengths, engine.spec.max_length, self.device)
        engine.check_result(texts, [peak for batch in peaks for peak in batch.tolist()])
        return Embeddings(embeds, mask, text_ids)


def _describe_rows(lengths: list[int], rows: int, device: torch.device) -> list[torch.Tensor]:
    """The mask and the text ids, made on the host while the card is busy."""
    import torch

    positions = np.arange(rows, dtype=np.int64)
    mask = (positions < np.array(lengths)[:, None]).astype(np.int64)
    text_ids = np.zeros((len(lengths), rows, 4), np.int64)
    text_ids[..., 3] = positions
    cuda = device.type == "cuda"
    return [torch.from_numpy(array).to(device, non_blocking=cuda) for array in (mask, text_ids)]
