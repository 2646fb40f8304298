"""Chooses each prompt's next token from its logits. It stays on their device, and never waits."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from flux2_te.config.sampling import Sampling

NOT_FINITE = -1  # stands for a token where the logits are NaN or infinite


class Sampler:
    def __init__(
        self,
        sampling: Sampling,
        prompts: Sequence[Sequence[int]],
        numbers: Sequence[int],
        like: Tensor,
    ) -> None:
        """A prompt's draws depend on only the seed and its own one of the `numbers`."""
        self._sampling = sampling
        self._step = 0
        seeds = ([sampling.seed, number] for number in numbers)
        draws = [np.random.default_rng(seed).random(sampling.max_new_tokens) for seed in seeds]
        self._exact = torch.float32 if like.is_mps else torch.float64  # of the running sums
        self._draws = torch.from_numpy(np.stack(draws, 1)).to(like.device, self._exact)
        self._new = torch.zeros_like(like, dtype=torch.bool)
        self._given = torch.zeros_like(self._new)
        for given, ids in zip(self._given, [] if sampling.as_comfyui else prompts, strict=False):
            given[list(ids)] = True

    def _penalized(self, logits: Tensor) -> Tensor:
        scores = logits.float()
        sampling = self._sampling
        factor = sampling.repetition_penalty
        if factor != 1:
            lowered = torch.where(scores < 0, scores * factor, scores / factor)
            scores = torch.where(self._given | self._new, lowered, scores)
        if sampling.presence_penalty:
            scores = scores - sampling.presence_penalty * self._new
        return scores

    def weights(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each token's odds against the likeliest, from that one down, and their ids."""
        sampling = self._sampling
        scores, ids = self._penalized(logits).sort(descending=True, stable=True)
        odds = ((scores - scores[:, :1]).to(self._exact) / sampling.temperature).exp()
        if 0 < sampling.top_k < scores.shape[1]:
            odds *= scores >= scores[:, sampling.top_k - 1, None]  # ties are kept
        if sampling.min_p and sampling.as_comfyui:
            odds *= odds >= sampling.min_p
        if sampling.top_p < 1:
            sums = odds.cumsum(1)
            most = sampling.top_p * sums[:, -1:]
            is_kept = sums - odds < most if sampling.top_p_keeps_crossing else sums <= most
            odds[:, 1:] *= is_kept[:, 1:]
        if sampling.min_p and not sampling.as_comfyui:
            odds *= odds >= sampling.min_p
        return odds, ids

    def __call__(self, logits: Tensor) -> Tensor:
        """Returns the next token of each prompt, or NOT_FINITE."""
        if self._sampling.temperature == 0:
            tokens = self._penalized(logits).argmax(1, keepdim=True)
        else:
            odds, ids = self.weights(logits)
            sums = odds.cumsum(1)
            places = torch.searchsorted(sums, self._draws[self._step, :, None] * sums[:, -1:])
            tokens = ids.gather(1, places.clamp_max_(ids.shape[1] - 1))
        self._new.scatter_(1, tokens, True)
        self._step += 1
        return torch.where(logits.amax(1) < torch.inf, tokens[:, 0], NOT_FINITE)
