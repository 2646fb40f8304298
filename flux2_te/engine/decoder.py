"""Generates text by continuous batching: a finished sequence's slot goes to the next prompt."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from flux2_te.config.sampling import Sampling
from flux2_te.engine.cached_model import CachedModel, Running
from flux2_te.engine.engine import Engine
from flux2_te.engine.gpu_errors import explaining_gpu_errors
from flux2_te.engine.isolation import isolated
from flux2_te.engine.request import NO_TOKEN
from flux2_te.errors import Flux2TEError
from flux2_te.model.row_inputs import RowInputs
from flux2_te.model.sampler import NOT_FINITE, Process, Sampler

Watch = Callable[[int, list[int]], object]  # is given a prompt's number, and its tokens so far
_STEPS_AHEAD = 2  # of the token that the host reads, so that the card always has work
_REFILL_SHARE = 8  # reading prompts takes a pass of its own, so one slot in this many must be free
_ADVICE = "write fewer prompts at once or fewer new tokens, or use the precision int8"


class _Download(NamedTuple):
    """One step's tokens on their way to the host."""

    sequences: list[Running]
    tokens: Tensor
    wait: Callable[[], None]


class _Batch:
    """The sequences that run, in the order of the sampler's rows and of the last tokens."""

    def __init__(
        self, engine: Engine, sequences: list[Running], sampling: Sampling, process: Process | None
    ) -> None:
        self._engine = engine
        self._sampling = sampling
        self._model = CachedModel(engine, sequences, sampling.max_new_tokens)
        self._sampler = Sampler(sampling, engine.config.vocabulary, engine.device, process)
        self._is_in_lockstep = process is not None  # which expects every row at every step
        self._free_slots = deque(range(self._model.slots))
        self._waiting = deque(sequences)
        self._running: list[Running] = []

    @property
    def has_work(self) -> bool:
        return bool(self._running or self._waiting)

    def _admit(self) -> list[Running]:
        count = min(len(self._free_slots), len(self._waiting))
        if count < min(self._model.slots // _REFILL_SHARE, len(self._waiting)):
            return []
        admitted = [self._waiting.popleft() for _ in range(count)]
        for sequence in admitted:
            sequence.slot = self._free_slots.popleft()
        return admitted

    def launch_step(self) -> _Download:
        """Has the device choose one more token for each sequence, and does not wait for that."""
        logits = [self._model.step(self._running)] if self._running else []
        admitted = self._admit()
        if admitted:
            logits.append(self._model.prefill(admitted))
            prompts = [[id for id in each.ids if id != NO_TOKEN] for each in admitted]
            self._sampler.add(prompts, [each.number for each in admitted])
            self._running = self._running + admitted
        tokens = self._sampler(torch.cat(logits) if len(logits) > 1 else logits[0])
        torch.clamp_min(tokens, 0, out=self._model.last_tokens[: len(tokens)])
        for sequence in self._running:
            sequence.sampled += 1
        (on_host,), wait = self._engine.download([tokens])
        return _Download(self._running, on_host, wait)

    def retire(self) -> None:
        """Frees the slots of the sequences that have stopped, or are at the limit."""
        limit = self._sampling.max_new_tokens
        goes_on = [not each.has_ended and each.sampled < limit for each in self._running]
        if all(goes_on) or (self._is_in_lockstep and any(goes_on)):
            return
        rows = [row for row, stays in enumerate(goes_on) if stays]
        pairs = zip(self._running, goes_on, strict=True)
        self._free_slots += [each.slot for each, stays in pairs if not stays]
        self._running = [self._running[row] for row in rows]
        indices = self._engine.send(torch.tensor(rows, dtype=torch.int64, device="cpu"))
        self._model.last_tokens[: len(rows)] = self._model.last_tokens[indices]
        self._sampler.keep(rows, indices)


class Decoder:
    """Takes an engine whose workload generates. It serves one thread at a time."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        sampling: Sampling,
        watch: Watch | None = None,
        numbers: Sequence[int] = (),
        inputs: Sequence[RowInputs] = (),
        process: Process | None = None,
    ) -> list[list[int]]:
        """Returns each prompt's new tokens, which end with a stop token or at the limit.

        `numbers` are the prompts' places in their job, if it has others too. Where a prompt's
        `inputs` have a rotary table, its new tokens' positions go on from its last row's.
        With `process`, the prompts must be no more than the plan's `sequences`.
        """
        numbers = numbers or range(len(prompts))
        inputs = inputs or [RowInputs()] * len(prompts)
        sequences = [Running(*each) for each in zip(prompts, numbers, inputs, strict=True)]
        engine = self.engine
        assert process is None or len(prompts) <= engine.plan.sequences
        # A processor may have a state, and must see no step after the last.
        ahead = _STEPS_AHEAD if engine.plan.graphs and process is None else 0
        with (
            explaining_gpu_errors(_ADVICE),
            isolated(engine.device, engine.plan.arithmetic),
            torch.no_grad(),
        ):
            engine.follow_current_stream()
            batch = _Batch(engine, sequences, sampling, process)
            downloads: deque[_Download] = deque()
            while batch.has_work:
                downloads.append(batch.launch_step())
                if len(downloads) > ahead:
                    self._collect(downloads.popleft(), sampling, watch)
                batch.retire()
            for download in downloads:
                self._collect(download, sampling, watch)
        return [sequence.tokens for sequence in sequences]

    def _collect(self, download: _Download, sampling: Sampling, watch: Watch | None) -> None:
        download.wait()
        for sequence, token in zip(download.sequences, download.tokens.tolist(), strict=True):
            if sequence.has_ended:  # the device was a few steps ahead
                continue
            if token == NOT_FINITE:
                name = self.engine.weights.name
                raise Flux2TEError(f"the weights of {name} may hold NaN or be damaged")
            sequence.tokens.append(token)
            sequence.has_ended = token in sampling.stops
            if watch:
                watch(sequence.number, sequence.tokens)
