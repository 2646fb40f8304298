"""The encoder as a callable over columns, which is what Ray Data's `map_batches` takes."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from flux2_te.encoder import Encoder
from flux2_te.errors import Flux2TEError, Flux2TEWarning
from flux2_te.jobs.survey import count_tokens
from flux2_te.tokenizer.tokens import check_prompt, describe_cut

_TYPES = {"fp32": np.float32, "fp16": np.float16}


class BatchEncoder:
    """Loads a model once, and adds `prompt_embeds` and `attention_mask` to each batch.

    It runs the pipeline of `flux2-te encode`, so a batch of any size fits on the card.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        column: str = "prompt",
        dtype: str = "fp32",
        **flags: Any,
    ) -> None:
        """`flags` are those of `Encoder.load`."""
        if dtype not in _TYPES:
            raise Flux2TEError(f"dtype must be fp32 or fp16, which NumPy has, not {dtype!r}")
        engine = Encoder.load(model, dtype=dtype, **flags)._engine
        from flux2_te.runtime.pipeline import Pipeline

        self._column, self._type, self._pipeline = column, _TYPES[dtype], Pipeline(engine)

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        column, spec = self._column, self._pipeline.engine.spec
        if not isinstance(batch, Mapping):
            raise Flux2TEError(
                f'a batch must be a dict of columns (batch_format="numpy"), '
                f"not a {type(batch).__name__}"
            )
        if column not in batch:
            raise Flux2TEError(f"the batch has no column {column!r}, only {list(batch)}")
        if isinstance(batch[column], str | bytes):
            raise Flux2TEError(f"the column {column!r} is one value; use map_batches, not map")
        texts = list(batch[column])
        for number, text in enumerate(texts, 1):
            check_prompt(text, f"row {number} of the column {column!r}")
        texts = list(map(str, texts))
        counts, length = count_tokens(spec, texts), spec.max_length
        for number, (text, count) in enumerate(zip(texts, counts, strict=True), 1):
            if count > length:
                cut = describe_cut(text, f"row {number}", count, length)
                warnings.warn(cut, Flux2TEWarning, stacklevel=2)
        embeds = np.empty((len(texts), length, spec.width), self._type)

        def keep(number: int, data: memoryview) -> None:
            embeds[number] = np.frombuffer(data, self._type).reshape(length, -1)

        self._pipeline.encode(texts, keep)
        return {
            **batch,
            "prompt_embeds": embeds,
            "attention_mask": spec.recipe.mask(counts, length),
        }
