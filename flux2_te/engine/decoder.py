"""Generates text with an engine's layers: the one forward, a KV cache, the head and a sampler."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flux2_te.config.sampling import Sampling
from flux2_te.engine.engine import Engine
from flux2_te.engine.gpu_errors import explaining_gpu_errors
from flux2_te.engine.isolation import isolated
from flux2_te.engine.packing import Shape, shared_count
from flux2_te.engine.request import NO_TOKEN, SharedPrefix, States
from flux2_te.errors import Flux2TEError
from flux2_te.model.forward import forward
from flux2_te.model.rotary import Rotary
from flux2_te.model.row_inputs import DeepStack, RowInputs
from flux2_te.model.rows import Rows, Span, describe
from flux2_te.model.sampler import NOT_FINITE, Sampler
from flux2_te.model.torch_ops import rotate
from flux2_te.model.weights import KVCache
from flux2_te.planning.needs import MOST_PACKED_ROWS, ROWS_READ_AT_ONCE

Ids = Sequence[int]
Watch = Callable[[int, list[int]], object]  # is given a prompt's number, and its tokens so far
_STEPS_AHEAD = 2  # of the token that the host reads, so that the card always has work
_ADVICE = "lower --batch-size or --max-new-tokens, or use --precision int8"


class _Sequence(NamedTuple):
    ids: Ids
    number: int  # its place in its job, which seeds its random numbers
    inputs: RowInputs


class Decoder:
    """Takes an engine whose workload generates. It serves one thread at a time."""

    def __init__(self, engine: Engine) -> None:
        table = engine.weights.embedding
        head = engine.weights.head
        assert isinstance(table, Tensor) and head is not None
        self.engine = engine
        self._table = table
        self._head = head
        self._states = States((engine.config.depth,), final_norm=True)

    def generate(
        self,
        prompts: Sequence[Ids],
        sampling: Sampling,
        watch: Watch | None = None,
        numbers: Sequence[int] = (),
        inputs: Sequence[RowInputs] = (),
    ) -> list[list[int]]:
        """Returns each prompt's new tokens, which end with a stop token or at the limit.

        `numbers` are the prompts' places in their job, if it has others too. Where a prompt's
        `inputs` have a rotary table, its new tokens' positions go on from its last row's.
        """
        numbers = numbers or range(len(prompts))
        inputs = inputs or [RowInputs()] * len(prompts)
        sequences = [_Sequence(*each) for each in zip(prompts, numbers, inputs, strict=True)]
        engine = self.engine
        size = engine.plan.sequences
        generated: list[list[int]] = []
        with (
            explaining_gpu_errors(_ADVICE),
            isolated(engine.device, engine.plan.arithmetic),
            torch.no_grad(),
        ):
            engine.follow_current_stream()
            prefix = SharedPrefix((max(prompts[0][0], 0),))
            for first in range(0, len(prompts), size):
                batch = slice(first, first + size)
                steps = self._steps(sequences[batch], prefix, sampling)
                generated += self._collect(steps, numbers[batch], sampling, watch)
        return generated

    def _collect(
        self,
        steps: Iterator[Tensor],
        numbers: Sequence[int],
        sampling: Sampling,
        watch: Watch | None,
    ) -> list[list[int]]:
        """Takes steps until every sequence has stopped."""
        generated: list[list[int]] = [[] for _ in numbers]
        unfinished = set(range(len(numbers)))
        for tokens in self._on_host(steps):
            for n in sorted(unfinished):
                if tokens[n] == NOT_FINITE:
                    name = self.engine.weights.name
                    raise Flux2TEError(f"the weights of {name} may hold NaN or be damaged")
                generated[n].append(tokens[n])
                if tokens[n] in sampling.stops:
                    unfinished.remove(n)
                if watch:
                    watch(numbers[n], generated[n])
            if not unfinished:
                break
        return generated

    def _on_host(self, steps: Iterator[Tensor]) -> Iterator[list[int]]:
        """Yields the steps' tokens as numbers. On a card they come a little after their launch."""
        ahead = _STEPS_AHEAD if self.engine.plan.graphs else 0
        downloads: deque[tuple[list[Tensor], Callable[[], None]]] = deque()

        def oldest() -> list[int]:
            (tokens,), wait = downloads.popleft()
            wait()
            return tokens.tolist()

        for tokens in steps:
            downloads.append(self.engine.download([tokens]))
            if len(downloads) > ahead:
                yield oldest()
        while downloads:
            yield oldest()

    def _steps(
        self, sequences: Sequence[_Sequence], prefix: SharedPrefix, sampling: Sampling
    ) -> Iterator[Tensor]:
        """Yields each step's tokens on the device, with no wait for them."""
        engine = self.engine
        count = len(sequences)
        lengths = [len(sequence.ids) for sequence in sequences]
        prefix_rows = engine.prefixes.computed(prefix, self._states).keys_and_values
        depth, _, width = prefix_rows.shape
        cache = self._table.new_empty(depth, count, max(lengths) + sampling.max_new_tokens, width)
        cache[:, :, :1] = prefix_rows.to(engine.device)[:, None]
        logits = torch.stack(
            [self._prefill(each, prefix, cache[:, n, None]) for n, each in enumerate(sequences)]
        )

        prompts = [[id for id in sequence.ids if id != NO_TOKEN] for sequence in sequences]
        sampler = Sampler(sampling, prompts, [sequence.number for sequence in sequences], logits)
        graphs = engine.generating_graphs
        if graphs is not None:
            graphs.clear()  # an earlier batch's graph has that batch's cache
        shape = Shape(prompts=count, rows=count, longest=1)
        tokens = torch.empty(count, dtype=torch.int64, device=engine.device)
        for done in range(sampling.max_new_tokens - 1):
            chosen = sampler(logits)
            yield chosen
            torch.clamp_min(chosen, 0, out=tokens)
            spans = [Span(n, 1, 1, length + done) for n, length in enumerate(lengths)]
            table = torch.frombuffer(describe(spans, count), dtype=torch.int32)
            step = partial(self._step, tokens, cache, spans)
            # In the graph, cuBLAS would take a second workspace, which is slow to give back.
            logits = F.linear(engine.run_as_graph(graphs, step, shape, table), self._head)
        yield sampler(logits)

    def _prefill(self, sequence: _Sequence, prefix: SharedPrefix, cache: Tensor) -> Tensor:
        """Fills one prompt's KV cache, whose first row is the prefix's, and returns its logits."""
        engine = self.engine
        length = len(sequence.ids)
        inputs = sequence.inputs.to(engine.device)
        rotaries = engine.rotaries
        if inputs.rotary is not None:
            rotaries = [self._ending_in_place(inputs.rotary, cache)] * len(rotaries)
        shared = shared_count(prefix.ids, sequence.ids, length)
        for first in range(shared, length, ROWS_READ_AT_ONCE):
            chunk = slice(first, first + ROWS_READ_AT_ONCE)
            own = inputs.take(chunk)
            if own.embeddings is None:
                ids = torch.tensor(sequence.ids[chunk], device=engine.device)
                x = self._table.index_select(0, ids)
            else:
                x = own.embeddings.to(self._table.dtype, copy=True).contiguous()
            rows = Rows.on(engine.device, [Span(0, len(x), len(x), first)])
            last = self._last_states(x, rows, cache, rotaries, own.deepstack)[-1]
        return F.linear(last, self._head)

    def _ending_in_place(self, rotary: Rotary, cache: Tensor) -> Rotary:
        """Shifts a prompt's own table so that its last row's position is its place in the cache.

        New tokens can then take the common table. The cached first token's key is shifted too.
        """
        config = self.engine.config
        last = len(rotary.cos) - 1
        shifted = rotary.aligned(last, self.engine.rotaries[0].take(slice(last, last + 1)))
        keys = cache[:, 0, 0, : config.kv_width].unflatten(1, (config.kv_heads, -1))
        keys.copy_(rotate(keys, None, shifted, slice(1), config))
        return shifted

    def _step(self, tokens: Tensor, cache: Tensor, spans: list[Span], table: Tensor) -> Tensor:
        x = self._table.index_select(0, tokens)
        return self._last_states(x, Rows(spans, table, longest=1), cache, self.engine.rotaries)

    def _last_states(
        self,
        x: Tensor,
        rows: Rows,
        cache: Tensor,
        rotaries: Sequence[Rotary],
        deepstack: DeepStack = DeepStack(),
    ) -> Tensor:
        """Returns the last state of each row, and adds the rows' keys and values to the cache."""
        weights = self.engine.weights
        stays_packed = self.engine.plan.multiplies_packed and len(x) <= MOST_PACKED_ROWS
        layers = weights.undecoded_layers() if stays_packed else weights.first_layers(len(cache))
        with_cache = (
            replace(layer, past=KVCache(own)) for layer, own in zip(layers, cache, strict=True)
        )
        out = x.new_empty(len(x), 1, x.shape[1])
        ops = self.engine.generating_ops
        taps = self._states.taps
        forward(ops, x, with_cache, rotaries, weights.final_norm, rows, taps, out, deepstack)
        return out[:, 0]
