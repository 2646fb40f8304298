"""An engine's whole model with a KV cache. It reads prompts, or one more token of each sequence.

The cache begins with the rows that all prompts have in common, such as an instruction's. Then
comes one slot for each sequence that may run at once.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from flux2_te.engine.capture import allocates_late
from flux2_te.engine.engine import Engine
from flux2_te.engine.packing import Shape
from flux2_te.engine.request import SharedPrefix, States
from flux2_te.model import cpu_matmul
from flux2_te.model.forward import forward
from flux2_te.model.rotary import Rotary
from flux2_te.model.row_inputs import DeepStack, RowInputs
from flux2_te.model.rows import Rows, Span, describe
from flux2_te.model.torch_ops import rotate
from flux2_te.model.weights import DTYPES, KVCache
from flux2_te.planning.needs import MOST_PACKED_ROWS, ROWS_READ_AT_ONCE, sequence_bytes

_GRAPH_ROWS = (16, 64, 128)  # a batch that empties takes these sizes, so that few are captured
# To launch or capture a pass takes as long as ten tokens. So one short text's cache and graphs
# stay for the next, and its prompt is padded to a multiple of this step.
_KEPT_ROWS = 1024
_PROMPT_STEP = 128


@dataclass(eq=False)
class Running:
    """One prompt on its way through the decoder."""

    ids: Sequence[int]
    number: int  # its place in its job, which seeds its random numbers
    inputs: RowInputs
    slot: int = 0
    sampled: int = 0  # how many new tokens the device has been asked for
    tokens: list[int] = field(default_factory=list)  # those that the host has read
    has_ended: bool = False


def _common_count(sequences: Sequence[Running]) -> int:
    """Counts the leading tokens that all share. Each keeps a row of its own, for its logits."""
    if len(sequences) == 1 or any(each.inputs.tensors() for each in sequences):
        return 0
    count = 0
    for column in zip(*(each.ids[:-1] for each in sequences), strict=False):
        if len(set(column)) > 1:
            break
        count += 1
    return count


class CachedModel:
    def __init__(self, engine: Engine, sequences: Sequence[Running], new_tokens: int) -> None:
        """Makes as many slots as the plan has room for, and reads the common rows."""
        table = engine.weights.embedding
        head = engine.weights.head
        assert isinstance(table, Tensor) and head is not None
        self._engine = engine
        self._table = table
        self._head = head
        self._dtype = DTYPES[engine.plan.arithmetic]  # a CPU's table and head may be narrower
        self._states = States((engine.config.depth,), final_norm=True)

        self._common = _common_count(sequences)
        self._slot_rows = max(len(each.ids) for each in sequences) - self._common + new_tokens
        self.slots = min(len(sequences), self._fitting_slots())
        if self.slots > 1 and engine.graphs:  # the plan counts on their memory
            engine.release_scratch()

        self._first_id = max(sequences[0].ids[0], 0)
        prefix = engine.prefixes.computed(SharedPrefix((self._first_id,)), self._states)
        self._first_row = prefix.keys_and_values[:, 0].to(engine.device)  # computed in fp32
        self._spare_row = self._common + self.slots * self._slot_rows  # for a graph's idle rows
        is_short = self.slots == 1 and self._spare_row <= self._kept_rows
        self._is_kept = is_short and engine.kept_graphs is not None
        self._graphs = engine.kept_graphs if self._is_kept else engine.generating_graphs
        self._cache, self.last_tokens = (
            self._kept_buffers() if self._is_kept else self._own_buffers()
        )
        if self._common:
            self._cache[:, 0] = self._first_row
            common = Running(sequences[0].ids[: self._common], 0, RowInputs())
            for pieces in self._passes([(common, 1)]):
                self._read(pieces)

    def _fitting_slots(self) -> int:
        plan = self._engine.plan
        size = partial(sequence_bytes, self._engine.config, self._dtype.itemsize)
        room = plan.sequences * size(plan.workload.context) - (size(self._common) - size(0))
        return min(max(room // size(self._slot_rows), plan.sequences), plan.most_sequences)

    @property
    def _kept_rows(self) -> int:
        return min(_KEPT_ROWS, self._engine.plan.workload.context)

    def _kept_buffers(self) -> tuple[Tensor, Tensor]:
        engine = self._engine
        if engine.kept_slot is None:
            engine.drop_generating_graphs()  # an earlier call's scratch is of no more use
            engine.kept_slot = self._new_buffers(self._kept_rows + 1)
        return engine.kept_slot

    def _own_buffers(self) -> tuple[Tensor, Tensor]:
        engine = self._engine
        if not engine.plan.has_spare_sequence:
            engine.drop_generating_graphs()
        if self._graphs is not None:
            self._graphs.clear()  # they read an earlier call's buffers
        return self._new_buffers(self._spare_row + 1)

    @torch.inference_mode(False)  # a later call outside that mode must be able to write them
    def _new_buffers(self, rows: int) -> tuple[Tensor, Tensor]:
        """Returns a KV cache, and room for each slot's last token."""
        depth, width = self._first_row.shape
        cache = self._table.new_empty(depth, rows, width, dtype=self._dtype)
        last_tokens = torch.zeros(self.slots, dtype=torch.int64, device=self._engine.device)
        return cache, last_tokens

    def _embed(self, ids: Tensor) -> Tensor:
        return self._table.index_select(0, ids).to(self._dtype)

    def _logits(self, states: Tensor) -> Tensor:
        if states.is_cpu:
            return cpu_matmul.linear(states, self._head, self._engine.plan.may_round_one_row)
        return F.linear(states, self._head)

    def _span(self, sequence: Running, start: int, rows: int, position: int) -> Span:
        """The first slot follows the common rows, so it needs no second stretch of the cache."""
        cache_start = sequence.slot * self._slot_rows
        common = self._common if sequence.slot else 0
        return Span(start, rows, rows, position, cache_start=cache_start, common=common)

    def prefill(self, sequences: Sequence[Running]) -> Tensor:
        """Reads prompts into their slots, and returns their logits."""
        unread = [(sequence, self._begin(sequence)) for sequence in sequences]
        if self._may_replay_prompt(sequences[0]):
            return self._logits(self._read_padded(*unread[0]))
        last_states = [self._read(pieces) for pieces in self._passes(unread)]
        return self._logits(torch.cat(last_states))

    def _may_replay_prompt(self, sequence: Running) -> bool:
        is_plain = not (self._common or sequence.inputs.tensors())
        return self._is_kept and is_plain and self._engine.plan.weights_stay

    def _read_padded(self, sequence: Running, first: int) -> Tensor:
        """Returns a prompt's last state, from a graph that prompts of like length share.

        The pads follow the prompt, so it never sees them, and new tokens overwrite their keys.
        """
        engine = self._engine
        length = len(sequence.ids)
        end = min(length + -length % _PROMPT_STEP, self._cache.shape[1] - 1)
        ids = [*sequence.ids[first:], *[sequence.ids[-1]] * (end - length)]
        span = self._span(sequence, 0, len(ids), first)
        packed = torch.tensor([*describe([span], len(ids)), *ids], dtype=torch.int32, device="cpu")
        compute = partial(self._read_span, span)
        shape = Shape(prompts=1, rows=len(ids), longest=len(ids))
        graphs = None if allocates_late() else self._graphs  # each would keep scratch
        states = engine.run_as_graph(graphs, compute, shape, packed)
        return states[length - first - 1, None]

    def _read_span(self, span: Span, packed: Tensor) -> Tensor:
        table, ids = packed.split([len(packed) - span.rows, span.rows])
        rows = Rows([span], table, longest=span.rows)
        return self._last_states(self._embed(ids), rows, self._engine.rotaries)

    def _begin(self, sequence: Running) -> int:
        """Returns how many of a prompt's tokens the cache has already."""
        if self._common:
            return self._common
        if sequence.ids[0] != self._first_id or len(sequence.ids) == 1:
            return 0
        self._cache[:, sequence.slot * self._slot_rows] = self._first_row
        return 1

    def _passes(
        self, unread: Sequence[tuple[Running, int]]
    ) -> Iterator[list[tuple[Running, range]]]:
        """Groups the unread positions into forwards. A prompt with its own inputs runs alone."""
        pieces: list[tuple[Running, range]] = []
        rows = 0
        for sequence, first in unread:
            length = len(sequence.ids)
            for start in range(first, length, ROWS_READ_AT_ONCE):
                positions = range(start, min(start + ROWS_READ_AT_ONCE, length))
                needed = ROWS_READ_AT_ONCE if sequence.inputs.tensors() else len(positions)
                if rows + needed > ROWS_READ_AT_ONCE:
                    yield pieces
                    pieces = []
                    rows = 0
                pieces.append((sequence, positions))
                rows += needed
        if pieces:
            yield pieces

    def _read(self, pieces: Sequence[tuple[Running, range]]) -> Tensor:
        """Runs one forward. Returns the last state of each prompt that ends in it."""
        engine = self._engine
        spans = []
        ids: list[int] = []
        ends = []
        for sequence, positions in pieces:
            spans.append(self._span(sequence, len(ids), len(positions), positions.start))
            ids += sequence.ids[positions.start : positions.stop]
            if positions.stop == len(sequence.ids):
                ends.append(len(ids) - 1)

        sequence, positions = pieces[0]
        inputs = sequence.inputs.take(slice(positions.start, positions.stop)).to(engine.device)
        if inputs.embeddings is None:
            x = self._embed(engine.send(torch.tensor(ids, device="cpu")))
        else:
            x = inputs.embeddings.to(self._dtype, copy=True).contiguous()
        rotaries = engine.rotaries
        if inputs.rotary is not None:
            rotaries = [self._own_rotary(sequence, positions.start)] * len(rotaries)
        table = torch.frombuffer(describe(spans, len(ids)), dtype=torch.int32)
        rows = Rows(spans, engine.send(table), longest=max(span.rows for span in spans))
        states = self._last_states(x, rows, rotaries, inputs.deepstack)
        return states[engine.send(torch.tensor(ends, dtype=torch.int64, device="cpu"))]

    def _own_rotary(self, sequence: Running, first: int) -> Rotary:
        """Shifts a prompt's own table so that its last row's position is its place in the cache.

        New tokens can then take the common table. A cached first token's key is shifted too.
        """
        config = self._engine.config
        rotary = RowInputs(rotary=sequence.inputs.rotary).to(self._engine.device).rotary
        assert rotary is not None
        last = len(rotary.cos) - 1
        shifted = rotary.aligned(last, self._engine.rotaries[0].take(slice(last, last + 1)))
        if first == 1:
            row = self._cache[:, sequence.slot * self._slot_rows, : config.kv_width]
            keys = row.unflatten(1, (config.kv_heads, -1))
            keys.copy_(rotate(keys, None, shifted, slice(1), config))
        return shifted

    def step(self, sequences: Sequence[Running]) -> Tensor:
        """Reads each sequence's last token, which is in `last_tokens`, and returns its logits."""
        engine = self._engine
        spans = [
            self._span(sequence, row, 1, len(sequence.ids) + sequence.sampled - 1)
            for row, sequence in enumerate(sequences)
        ]
        count = len(spans)
        if self._graphs is not None:
            count = min(size for size in (*_GRAPH_ROWS, self.slots) if size >= len(spans))
        spans += [Span(row, 1, 1, cache_start=self._spare_row) for row in range(len(spans), count)]

        compute = partial(self._step, spans)
        table = torch.frombuffer(describe(spans, count), dtype=torch.int32)
        shape = Shape(prompts=count, rows=count, longest=1)
        states = engine.run_as_graph(self._graphs, compute, shape, table)
        # In the graph, cuBLAS would take a second workspace, which is slow to give back.
        return self._logits(states[: len(sequences)])

    def _step(self, spans: list[Span], table: Tensor) -> Tensor:
        x = self._embed(self.last_tokens[: len(spans)])
        return self._last_states(x, Rows(spans, table, longest=1), self._engine.rotaries)

    def _last_states(
        self, x: Tensor, rows: Rows, rotaries: Sequence[Rotary], deepstack: DeepStack = DeepStack()
    ) -> Tensor:
        """Returns the last state of each row, and adds the rows' keys and values to the cache."""
        weights = self._engine.weights
        cache = self._cache
        stays_packed = self._engine.plan.multiplies_packed and len(x) <= MOST_PACKED_ROWS
        layers = weights.undecoded_layers() if stays_packed else weights.first_layers(len(cache))
        with_cache = (
            replace(layer, past=KVCache(own)) for layer, own in zip(layers, cache, strict=True)
        )
        out = x.new_empty(len(x), 1, x.shape[1])
        ops = self._engine.generating_ops
        taps = self._states.taps
        forward(ops, x, with_cache, rotaries, weights.final_norm, rows, taps, out, deepstack)
        return out[:, 0]
