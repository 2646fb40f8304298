"""The library's face. torch is imported only once the options and the model have been checked."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar, overload

from flux2_te.config.chats import INSTRUCTION, TOP_K, TOP_P, chat_for, instruction_for, sampling_for
from flux2_te.config.options import Options
from flux2_te.errors import Flux2TEError
from flux2_te.spec import resolve
from flux2_te.text.embedder import Embedder
from flux2_te.text.loading import load_embedder
from flux2_te.tokenizer.rewrites import one_line
from flux2_te.tokenizer.tokens import check_prompt

if TYPE_CHECKING:
    import torch

Pipe = TypeVar("Pipe")


@dataclass(frozen=True)
class Embeddings:
    """Tensors on the encoder's device. They are the caller's: no later call writes to them."""

    prompt_embeds: torch.Tensor  # [prompts, length, layers * hidden]
    attention_mask: torch.Tensor  # int64 [prompts, length]; 1 for text rows
    text_ids: torch.Tensor  # int64 [prompts, length, 4]; zeros, then the row number
    row_counts: tuple[int, ...]  # of each prompt; any rows after those are zeros


class Encoder:
    """A loaded text encoder. Make one with `Encoder.load`."""

    def __init__(self, embedder: Embedder) -> None:
        self.embedder = embedder

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str] | None = None,
        *,
        tokenizer: str | os.PathLike[str] | None = None,
        recipe: str | None = None,
        layers: str | Sequence[int] | None = None,
        max_length: int | None = None,
        batch_size: int | None = None,
        device: str | torch.device = "auto",
        backend: str = "auto",
        precision: str = "auto",
        dtype: str | None = None,
        max_memory: str | int | None = None,
        pad_side: str | None = None,
    ) -> Encoder:
        """Load a model, or reach a service. The arguments are the flags of `flux2-te encode`.

        Without `dtype`, results are fp32 if the precision is or a CPU chooses it, and else bf16.
        """
        options = Options.parse(
            model=model,
            tokenizer=tokenizer,
            recipe=recipe,
            layers=layers,
            max_length=max_length,
            batch_size=batch_size,
            device=device,
            backend=backend,
            precision=precision,
            dtype=dtype,
            max_memory=max_memory,
            pad_side=pad_side,
        )
        return cls(load_embedder(resolve(options)))

    @property
    def device(self) -> torch.device:
        return self.embedder.device

    def encode(self, prompts: str | Iterable[str]) -> Embeddings:
        """Encode one prompt or several, in order. Calls from several threads take turns."""
        texts = _listed(prompts)
        counts, embeds, mask, text_ids = self.embedder.encode(texts)
        spec = self.embedder.spec
        spec.tokenize.warn_of_cuts(zip(texts, counts, strict=True), "prompt")
        return Embeddings(embeds, mask, text_ids, tuple(spec.row_counts(counts)))

    @overload
    def upsample(self, prompts: str, **options: Any) -> str: ...
    @overload
    def upsample(self, prompts: Iterable[str], **options: Any) -> list[str]: ...
    def upsample(  # type: ignore[misc]
        self,
        prompts: str | Iterable[str],
        *,
        system: str = INSTRUCTION,
        temperature: float | None = None,
        top_k: int = TOP_K,
        top_p: float = TOP_P,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        seed: int | None = None,
        max_new_tokens: int | None = None,
        think: bool | None = None,
        keep: str | Iterable[str] = (),
    ) -> str | list[str]:
        """Rewrite one prompt or several as longer ones, as `flux2-te upsample` does.

        `system` is the instruction's text. The whole model then stays loaded until `unload`.
        """
        spec = self.embedder.spec
        words = [keep] if isinstance(keep, str) else keep
        instruction = instruction_for(spec.recipe, system, think, words)
        sampling = sampling_for(
            chat_for(spec.recipe, spec.config),
            instruction,
            max_new_tokens,
            temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty,
            seed=secrets.randbits(62) if seed is None else seed,
        )
        rewrites = self.embedder.upsample(_listed(prompts), instruction, sampling)
        texts = [one_line(text) for text in rewrites]
        return texts[0] if isinstance(prompts, str) else texts

    def attach(self, pipe: Pipe) -> Pipe:
        """Serve as the text encoder of a diffusers pipeline, which is returned."""
        from flux2_te.hosts.diffusers import attach

        attach(self.embedder, pipe)
        return pipe

    def unload(self) -> None:
        """Give back all GPU memory. The next call loads the model again."""
        self.embedder.unload()

    def __enter__(self) -> Encoder:
        return self

    def __exit__(self, *_: object) -> None:
        self.unload()


def _listed(prompts: Any) -> list[str]:
    kind = type(prompts).__name__
    if hasattr(type(prompts), "columns"):
        raise Flux2TEError(f'a {kind} is a table; pass one column, as in table["prompt"]')
    if isinstance(prompts, Mapping):
        raise Flux2TEError(f"prompt 1 is {kind}, not text; pass its values, or one of them")
    if isinstance(prompts, set | frozenset):
        raise Flux2TEError(f"a {kind} has no order for the results to follow; pass a list")
    lone = isinstance(prompts, str | bytes) or not hasattr(prompts, "__iter__")
    lone = lone or getattr(prompts, "ndim", None) == 0
    texts = [prompts] if lone else list(prompts)
    if not texts:
        raise Flux2TEError("there are no prompts")
    for number, text in enumerate(texts, 1):
        check_prompt(text, f"prompt {number}")
    return texts
