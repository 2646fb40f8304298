"""Rewrites prompts with the model's own weights: from text to ids for the decoder, and back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import starmap
from typing import TYPE_CHECKING

from flux2_te.checkpoint.whole_model import whole_model
from flux2_te.config.chats import chat_for
from flux2_te.config.sampling import Sampling
from flux2_te.errors import Flux2TEError, warn
from flux2_te.spec import Spec
from flux2_te.tokenizer.tokens import check_prompt, quote

if TYPE_CHECKING:
    from flux2_te.runtime.decoder import Decoder


def one_line(text: str) -> str:
    """Joins a rewrite's lines, since a prompt on several would be read back as several."""
    return " ".join(text.split())


class Upsampling:
    """One request, checked against the model before any weights load."""

    def __init__(self, spec: Spec, texts: Sequence[str], system: str, sampling: Sampling) -> None:
        if spec.service:
            raise Flux2TEError("a service only encodes. To upsample, give the weights' own path")
        check_prompt(system, "the instruction")
        whole, chat = whole_model(spec.checkpoint), chat_for(spec.recipe, spec.config)
        recipe = chat.recipe(spec.recipe, system, spec.config)
        self._tokenize = spec.tokenize.variant(whole.context, recipe)
        self._prompts = list(self._tokenize.in_steps(texts, 256))
        longest = max(self._prompts, key=lambda prompt: prompt.uncut)
        room = whole.room_for(longest.uncut, sampling.max_new_tokens, quote(longest.text))
        self._sampling = replace(sampling, stops=self._tokenize.ids_of(chat.stops))
        # The template's first token is the same for every instruction.
        first = spec.tokenize.variant(room, recipe)
        first.prefix = first.prefix[:1]
        self.spec = replace(spec, recipe=recipe, tokenize=first).for_decoding(whole, room)

    def text_of(self, ids: list[int]) -> str:
        return self._tokenize.text_of(ids)

    def write(
        self,
        decoder: Decoder,
        so_far: Callable[[str], object] | None = None,
        ended: Callable[[int, list[int]], object] | None = None,
    ) -> list[list[int]]:
        """Returns the new tokens. `so_far` gets a growing text, and `ended` each whole one."""
        sampling = self._sampling

        def watch(number: int, ids: list[int]) -> None:
            if so_far:
                so_far(self.text_of(ids))
            if ended and (ids[-1] in sampling.stops or len(ids) == sampling.max_new_tokens):
                ended(number, ids)

        return decoder.write([prompt.ids for prompt in self._prompts], sampling, watch)

    def rewrite(self, number: int, ids: list[int]) -> str:
        """Returns a prompt's rewrite, and warns if that is unfinished or empty."""
        original, text = self._prompts[number].text, self.text_of(ids)
        about = f"the rewrite of {quote(original)}"
        if ids[-1] not in self._sampling.stops:
            warn(f"{about} is unfinished: it reached the limit of {len(ids):,} new tokens", 5)
        if not text.strip():
            warn(f"{about} is empty, so the prompt is kept as it was", 5)
        return text if text.strip() else original

    def texts(self, written: list[list[int]]) -> list[str]:
        return list(starmap(self.rewrite, enumerate(written)))
