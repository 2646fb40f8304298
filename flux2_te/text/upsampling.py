"""Rewrites prompts with the model's own weights: from text to ids for the decoder, and back."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from flux2_te.config.chats import Instruction, chat_for
from flux2_te.config.sampling import Sampling
from flux2_te.engine.session import Session
from flux2_te.errors import Flux2TEError, shortened, warn
from flux2_te.spec import Spec
from flux2_te.tokenizer.rewrites import REASONING_TOKENS, Rewrite, with_words, without_reasoning
from flux2_te.tokenizer.tokens import check_prompt, quote

if TYPE_CHECKING:
    from flux2_te.engine.decoder import Decoder


class Upsampling:
    """The prompts of one call, checked against the model before any weights load."""

    def __init__(
        self, spec: Spec, texts: Sequence[str], instruction: Instruction, sampling: Sampling
    ) -> None:
        if spec.options.precision == "fp8":
            raise Flux2TEError("--precision fp8 only encodes. To write text in 8 bits, use int8")
        check_prompt(instruction.system, "the instruction")
        whole = spec.whole_model
        chat = chat_for(spec.recipe, spec.config, instruction.thinks)
        recipe = chat.recipe(spec.recipe, instruction.system, spec.config)
        self._tokenize = spec.tokenize.variant(whole.context, recipe)
        self._prompts = list(self._tokenize.in_steps(texts, 256))
        longest = max(self._prompts, key=lambda prompt: prompt.uncut)
        room = whole.room_for(longest.uncut, sampling.max_new_tokens, quote(longest.text))
        self._sampling = replace(sampling, stops=self._tokenize.ids_of(chat.stops))
        self._keep = instruction.keep
        # The numbers of the prompts to rewrite. Trainers use the empty one to mean no caption.
        self.wanted = [n for n, text in enumerate(texts) if text.strip() or instruction.fills_empty]
        self.weights = replace(spec.weights, tensors=whole.tensors, head=whole.head)
        self.workload = replace(
            spec.workload(), depth=spec.config.depth, context=room, sequences=len(self.wanted)
        )

    def load(self, session: Session) -> Decoder:
        """Has the session load the whole model. It keeps the layers that it has."""
        session.weights = self.weights
        engine = session.engine(self.workload)
        from flux2_te.engine.decoder import Decoder

        return Decoder(engine)

    def _answer(self, ids: list[int]) -> str:
        return without_reasoning(self._tokenize.text_of(ids, REASONING_TOKENS))

    def _rewrite(self, number: int, ids: list[int]) -> Rewrite:
        original = self._prompts[number].text
        answer = self._answer(ids)
        is_unfinished = ids[-1] not in self._sampling.stops
        if not answer.strip():
            return Rewrite(original, is_unfinished, is_missing=True)
        return Rewrite(with_words(answer, original, self._keep), is_unfinished)

    def generate(
        self,
        decoder: Decoder,
        ended: Callable[[int, Rewrite], object],
        done: Collection[int] = (),
        so_far: Callable[[str], object] | None = None,
    ) -> None:
        """Gives `ended` each rewrite that is not `done`, and `so_far` a growing text."""
        sampling = self._sampling

        def watch(number: int, ids: list[int]) -> None:
            if so_far:
                so_far(self._answer(ids))
            if ids[-1] in sampling.stops or len(ids) == sampling.max_new_tokens:
                ended(number, self._rewrite(number, ids))

        numbers = [number for number in self.wanted if number not in done]
        if numbers:
            decoder.generate([self._prompts[n].ids for n in numbers], sampling, watch, numbers)

    def warn_of_faults(self, rewrites: Sequence[Rewrite], names: Sequence[str], level: int) -> None:
        """Gives one warning for each kind. `level` is the caller's `stacklevel`."""
        named = list(zip(names, rewrites, strict=True))
        limit = self._sampling.max_new_tokens
        cut = [name for name, rewrite in named if rewrite.is_unfinished]
        if cut:
            warn(
                f"rewrites that are unfinished, at the limit of {limit:,} new tokens "
                f"({len(cut):,}): {shortened(cut, 20)}",
                level + 1,
            )
        kept = [name for name, rewrite in named if rewrite.is_missing]
        if kept:
            warn(
                f"prompts that are kept as they were, since the model gave no answer "
                f"({len(kept):,}): {shortened(kept, 20)}",
                level + 1,
            )
