"""Embeddings for an image pipeline, which asks for the same few prompts again and again."""

import threading
from functools import lru_cache

from torch import Tensor

from flux2_te.config.recipes import Recipe
from flux2_te.hosts.result_cache import FOR_ONE_PERSON, ResultCache
from flux2_te.text.embedder import Embedder


class Recent:
    def __init__(self, embedder: Embedder) -> None:
        self.embedder = embedder
        self._lock = threading.Lock()
        self._results = ResultCache(FOR_ONE_PERSON)
        self._variant = lru_cache(2)(embedder.spec.variant)

    def encode(self, texts: list[str], length: int, recipe: Recipe) -> list[Tensor]:
        """Returns each prompt's rows, on the host. They must not be written to."""
        spec = self._variant(length, recipe)
        self.embedder.check_unchanged()
        found: dict[str, Tensor] = {}
        new = []
        with self._lock:
            for text in dict.fromkeys(texts):
                rows = self._results.get((text, length, recipe))
                if rows is None:
                    new.append(text)
                else:
                    found[text] = rows
            if new:
                encoded = self.embedder.encode(new, spec)
                counts = encoded.token_counts
                spec.tokenize.warn_of_cuts(zip(new, counts, strict=True), "prompt")
                for text, rows, count in zip(
                    new, encoded.embeds, spec.row_counts(counts), strict=True
                ):
                    found[text] = rows[:count].to("cpu", copy=len(new) > 1)
                    self._results.keep((text, length, recipe), found[text])
        return [found[text] for text in texts]
