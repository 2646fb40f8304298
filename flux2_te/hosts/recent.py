"""One prompt at a time for an image program, which asks for the same few again and again."""

from __future__ import annotations

import threading
from functools import lru_cache
from typing import TYPE_CHECKING

from flux2_te.runtime.holder import EngineHolder

if TYPE_CHECKING:
    from torch import Tensor

    from flux2_te.config.recipes import Recipe

REMEMBERED = 8

Key = tuple[str, int, "Recipe"]


class Recent:
    def __init__(self, holder: EngineHolder) -> None:
        self.holder = holder
        self._lock = threading.Lock()
        self._known: dict[Key, tuple[Tensor, Tensor]] = {}  # the oldest first
        self._variant = lru_cache(2)(holder.spec.variant)

    def encode(self, texts: list[str], length: int, recipe: Recipe) -> list[tuple[Tensor, Tensor]]:
        """Each prompt's embedding and mask, on the host. They must not be written to."""
        spec = self._variant(length, recipe)
        if spec.service:
            spec.service.check_unchanged()
        keys = [(text, length, recipe) for text in texts]
        with self._lock:
            found = {key: self._known.pop(key) for key in set(keys) if key in self._known}
        if new := list(dict.fromkeys(key[0] for key in keys if key not in found)):
            counts, (embeds, mask, _) = self.holder.encode(new, spec)
            spec.tokenize.warn_of_cuts(zip(new, counts, strict=True), "prompt")
            each = zip(new, embeds, mask.cpu(), spec.row_counts(counts), strict=True)
            for text, rows, text_rows, count in each:
                own = rows[:count].to("cpu", copy=len(new) > 1)
                found[text, length, recipe] = own, text_rows[:count]
        with self._lock:
            self._known = dict([*(self._known | found).items()][-REMEMBERED:])
        return [found[key] for key in keys]
