"""Chooses each sequence's next token from its logits. It stays on their device, and never waits."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from flux2_te.config.sampling import Sampling

NOT_FINITE = -1  # stands for a token where the logits are NaN or infinite
_MOST_TIES = 64  # with the last of the top k, that are kept too

# Changes the scores, after the penalties. It is also given the step before's tokens, if any.
Process = Callable[[Tensor, Tensor | None], Tensor]


class Sampler:
    """It has a row for each sequence that runs."""

    def __init__(
        self,
        sampling: Sampling,
        vocabulary: int,
        device: torch.device,
        process: Process | None = None,
    ) -> None:
        self._sampling = sampling
        self._process = process
        self._last_tokens: Tensor | None = None
        self._generators: list[np.random.Generator] = []
        self._exact = torch.float32 if device.type == "mps" else torch.float64  # of running sums
        self._has_penalty = sampling.repetition_penalty != 1 or sampling.presence_penalty != 0
        columns = vocabulary if self._has_penalty else 0
        self._is_given = torch.zeros(0, columns, dtype=torch.bool, device=device)
        self._is_new = self._is_given

    def add(self, prompts: Sequence[Sequence[int]], numbers: Sequence[int]) -> None:
        """Adds rows. A prompt's draws depend on only the seed and its own one of the `numbers`."""
        sampling = self._sampling
        self._generators += [np.random.default_rng([sampling.seed, number]) for number in numbers]
        if not self._has_penalty:
            return
        is_given = self._is_given.new_zeros(len(prompts), self._is_given.shape[1])
        self._is_new = torch.cat([self._is_new, is_given])
        if not sampling.as_comfyui:
            rows = [row for row, ids in enumerate(prompts) for _ in ids]
            is_given[rows, [id for ids in prompts for id in ids]] = True
        self._is_given = torch.cat([self._is_given, is_given])

    def keep(self, rows: Sequence[int], indices: Tensor) -> None:
        """Drops all other rows. `indices` are the same rows, on the device."""
        self._generators = [self._generators[row] for row in rows]
        if self._has_penalty:
            self._is_given = self._is_given[indices]
            self._is_new = self._is_new[indices]

    def _scores(self, logits: Tensor) -> Tensor:
        sampling = self._sampling
        if not self._has_penalty and self._process is None:
            return logits
        scores = logits.to(torch.float32, copy=self._process is not None)
        factor = sampling.repetition_penalty
        if factor != 1:
            lowered = torch.where(scores < 0, scores * factor, scores / factor)
            scores = torch.where(self._is_given | self._is_new, lowered, scores)
        if sampling.presence_penalty:
            scores = scores - sampling.presence_penalty * self._is_new
        if self._process is not None:
            scores = self._process(scores, self._last_tokens)
        return scores

    def _candidates(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Returns scores and their ids, from the best down. Equal ones go by their ids."""
        count = self._sampling.top_k + _MOST_TIES
        if not self._sampling.top_k or count >= scores.shape[1]:
            return scores.sort(descending=True, stable=True)
        ids = scores.topk(count, sorted=False).indices.sort().values
        best, order = scores.gather(1, ids).sort(descending=True, stable=True)
        return best, ids.gather(1, order)

    def weights(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the odds of tokens against the likeliest, from that one down, and their ids."""
        sampling = self._sampling
        scores, ids = self._candidates(self._scores(logits))
        scores = scores.to(self._exact)
        odds = ((scores - scores[:, :1]) / sampling.temperature).exp()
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

    def _drawn(self, logits: Tensor) -> Tensor:
        odds, ids = self.weights(logits)
        sums = odds.cumsum(1)
        numbers = [[generator.random()] for generator in self._generators]
        draws = torch.tensor(numbers, dtype=self._exact, device="cpu")
        draws = draws.to(logits.device, non_blocking=logits.is_cuda)
        places = torch.searchsorted(sums, draws * sums[:, -1:])
        return ids.gather(1, places.clamp_max_(ids.shape[1] - 1))

    def __call__(self, logits: Tensor) -> Tensor:
        """Returns the next token of each row, or NOT_FINITE."""
        if self._sampling.temperature == 0:
            tokens = self._scores(logits).argmax(1, keepdim=True)
        else:
            tokens = self._drawn(logits)
        if self._has_penalty:
            self._is_new.scatter_(1, tokens, True)
        self._last_tokens = tokens[:, 0]
        return torch.where(logits.amax(1) < torch.inf, tokens[:, 0], NOT_FINITE)
