"""Runs transformers' logits processors inside our sampler, on the ids that they would be given."""

from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor

from flux2_te.config.sampling import Sampling
from flux2_te.errors import Flux2TEError
from flux2_te.model.sampler import Process

SETTINGS = ("min_new_tokens", "forced_eos_token_id", "logits_processor")


def _processors(settings: Mapping[str, Any], ids: Tensor, sampling: Sampling) -> list[Any]:
    """Returns them in transformers' order, which has the program's own last."""
    length = ids.shape[1]
    found: list[Any] = []
    least = settings.get("min_new_tokens")
    if least and sampling.stops:
        kind = transformers.MinNewTokensLengthLogitsProcessor
        found.append(kind(length, least, list(sampling.stops), device=ids.device))
    forced = settings.get("forced_eos_token_id")
    if forced is not None:
        longest = length + sampling.max_new_tokens
        found.append(transformers.ForcedEOSTokenLogitsProcessor(longest, forced, device=ids.device))
    return [*found, *(settings.get("logits_processor") or ())]


def process_for(
    settings: Mapping[str, Any], ids: Tensor, sampling: Sampling, pad_id: int
) -> Process | None:
    """Returns what serves one call of `generate`, if its settings need any processor."""
    processors = _processors(settings, ids, sampling)
    if not processors:
        return None
    stops = ids.new_tensor(sampling.stops)
    has_ended = torch.zeros_like(ids[:, 0], dtype=torch.bool)

    def process(scores: Tensor, last_tokens: Tensor | None) -> Tensor:
        nonlocal ids, has_ended
        if last_tokens is not None:
            tokens = last_tokens.to(ids).masked_fill(has_ended, pad_id)
            has_ended = has_ended | (tokens[:, None] == stops).any(1)
            ids = torch.cat([ids, tokens[:, None]], 1)
        processed = scores.to(ids.device)
        for processor in processors:
            processed = processor(ids, processed)
        if sampling.temperature and (processed.amax(1) == -torch.inf).any():
            raise Flux2TEError("the logits processors have left no token to draw")
        return processed.to(scores.device)

    return process
