"""Writes text with an engine's layers: the one forward, a KV cache, the output head, a sampler."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from flux2_te.config.sampling import Sampling
from flux2_te.errors import Flux2TEError
from flux2_te.model.forward import forward
from flux2_te.model.rows import Rows, Span, describe
from flux2_te.model.sampler import NOT_FINITE, Sampler
from flux2_te.model.weights import Prefix
from flux2_te.planning.memory import MOST_PACKED_ROWS, ROWS_READ_AT_ONCE
from flux2_te.runtime.engine import Engine
from flux2_te.runtime.inputs import Batch, in_common
from flux2_te.runtime.isolation import isolated
from flux2_te.runtime.loop import explaining_gpu_errors

Ids = Sequence[int]
Watch = Callable[[int, list[int]], object]  # is given a prompt's number, and its tokens so far
_STEPS_AHEAD = 2  # of the token that the host reads, so that the card always has work
_ADVICE = "lower --batch-size or --max-new-tokens, or use --precision int8"


class Decoder:
    """Takes an engine whose spec has a head. It serves one thread at a time."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        table = engine.weights.embedding
        head = engine.weights.head
        assert isinstance(table, Tensor) and head is not None
        self._table = table
        self._head = head
        with explaining_gpu_errors(_ADVICE):
            self._first_rows = engine.prefix_keys_and_values()

    def _states(self, ids: Tensor, rows: Rows, cache: Tensor) -> Tensor:
        """Returns the last state of each row, and adds the rows' keys and values to the cache."""
        engine = self.engine
        x = self._table.index_select(0, ids)
        stays_packed = engine.plan.multiplies_packed and len(ids) <= MOST_PACKED_ROWS
        weights = engine.weights.undecoded_layers() if stays_packed else engine.weights.layers
        cached = zip(weights, cache, strict=True)
        layers = (replace(layer, prefix=Prefix(kept, None)) for layer, kept in cached)
        out = x.new_empty(len(x), 1, x.shape[1])
        gain = engine.weights.final_gain
        forward(engine.ops, x, layers, engine.rotaries, gain, rows, engine.spec.taps, out)
        return out[:, 0]

    def _read(self, prompt: Ids, cache: Tensor) -> Tensor:
        """Fills one prompt's cache, and returns its logits."""
        engine = self.engine
        shared = in_common(engine.spec.tokenize.prefix, prompt)
        cache[:, 0, :shared] = self._first_rows[:, :shared]
        for ids in torch.tensor(prompt[shared:], device=engine.device).split(ROWS_READ_AT_ONCE):
            rows = Rows.on(engine.device, [Span(0, len(ids), len(ids), shared)])
            last = self._states(ids, rows, cache)[-1]
            shared += len(ids)
        return F.linear(last, self._head)

    def _step(self, tokens: Tensor, cache: Tensor, batch: Batch, table: Tensor) -> Tensor:
        return self._states(tokens, Rows(batch.spans, table, 1), cache)

    def _tokens(
        self, prompts: Sequence[Ids], numbers: Sequence[int], sampling: Sampling
    ) -> Iterator[Tensor]:
        """Yields each step's tokens on the device, with no wait for them."""
        engine = self.engine
        count = len(prompts)
        lengths = list(map(len, prompts))
        depth, _, width = self._first_rows.shape
        cache = self._table.new_empty(depth, count, max(lengths) + sampling.max_new_tokens, width)
        logits = torch.stack([self._read(ids, cache[:, n, None]) for n, ids in enumerate(prompts)])
        sampler = Sampler(sampling, prompts, numbers, logits)
        graphs = engine.graphs
        if graphs is not None:
            graphs.clear()  # an earlier batch's graph has that batch's cache
        tokens = torch.empty(count, dtype=torch.int64, device=engine.device)
        step = partial(self._step, tokens, cache)
        for done in range(sampling.max_new_tokens - 1):
            yield (chosen := sampler(logits))
            torch.clamp_min(chosen, 0, out=tokens)
            spans = [Span(n, 1, 1, length + done) for n, length in enumerate(lengths)]
            table = torch.frombuffer(describe(spans, count), dtype=torch.int32)
            batch = Batch(spans, [], count, 1, table)
            # In the graph, cuBLAS would take a second workspace, which is slow to give back.
            logits = F.linear(engine.run_as_graph(step, batch), self._head)
        yield sampler(logits)

    def _on_host(self, steps: Iterator[Tensor]) -> Iterator[list[int]]:
        """Yields the steps' tokens as numbers. On a card they come a little after their launch."""
        ahead = _STEPS_AHEAD if self.engine.plan.graphs else 0
        coming = deque[Callable]()

        def read(tokens: list[Tensor], filled: Callable[[], None]) -> list[int]:
            filled()
            return tokens[0].tolist()

        for tokens in steps:
            coming.append(partial(read, *self.engine.download([tokens])))
            if len(coming) > ahead:
                yield coming.popleft()()
        yield from (late() for late in coming)

    def _write_batch(
        self,
        prompts: Sequence[Ids],
        numbers: Sequence[int],
        sampling: Sampling,
        watch: Watch | None,
    ) -> list[list[int]]:
        written: list[list[int]] = [[] for _ in prompts]
        going = set(range(len(prompts)))
        for tokens in self._on_host(self._tokens(prompts, numbers, sampling)):
            for n in sorted(going):
                if tokens[n] == NOT_FINITE:
                    name = self.engine.spec.checkpoint.name
                    raise Flux2TEError(f"the weights of {name} may hold NaN or be damaged")
                written[n].append(tokens[n])
                if tokens[n] in sampling.stops:
                    going.remove(n)
                if watch:
                    watch(numbers[n], written[n])
            if not going:
                break
        return written

    def write(
        self,
        prompts: Sequence[Ids],
        sampling: Sampling,
        watch: Watch | None = None,
        numbers: Sequence[int] = (),
    ) -> list[list[int]]:
        """Returns each prompt's new tokens, which end with a stop token or at the limit.

        `numbers` are the prompts' places in their job, if it has others too.
        """
        numbers = numbers or range(len(prompts))
        plan = self.engine.plan
        written = list[list[int]]()
        with (
            explaining_gpu_errors(_ADVICE),
            isolated(self.engine.device, plan.arithmetic),
            torch.no_grad(),
        ):
            for first in range(0, len(prompts), plan.batch_size):
                some = slice(first, first + plan.batch_size)
                written += self._write_batch(prompts[some], numbers[some], sampling, watch)
        return written
