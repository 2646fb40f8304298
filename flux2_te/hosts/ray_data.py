"""The encoder as a callable over columns, which is what Ray Data's `map_batches` takes."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from flux2_te.config.options import Options
from flux2_te.errors import Flux2TEError
from flux2_te.spec import resolve
from flux2_te.text.loading import load_embedder
from flux2_te.tokenizer.tokens import check_prompt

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
        """Loads the model. `flags` are those of `Encoder.load`."""
        if dtype not in _TYPES:
            raise Flux2TEError(f"dtype must be fp32 or fp16, which NumPy has, not {dtype!r}")
        options = Options.parse(model=model, dtype=dtype, **flags)
        self._embedder = load_embedder(resolve(options))
        self._column = column
        self._type = _TYPES[dtype]

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        column = self._column
        spec = self._embedder.spec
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
        counts = spec.tokenize.count(texts)
        spec.tokenize.warn_of_cuts(zip(texts, counts, strict=True), "row")
        mask = spec.mask(counts)
        embeds = np.zeros((*mask.shape, spec.width), self._type)

        def keep(number: int, data: memoryview) -> None:
            rows = np.frombuffer(data, self._type).reshape(-1, spec.width)
            embeds[number, : len(rows)] = rows

        self._embedder.stream(texts, keep)
        rows = {"row_count": np.array(spec.row_counts(counts))} if spec.recipe.varies else {}
        return {**batch, "prompt_embeds": embeds, "attention_mask": mask, **rows}
