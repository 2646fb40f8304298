"""Weights that are loaded as a plan says. One batch of requests goes in, and its rows come out.

A CUDA graph holds addresses. So the engine has one buffer each for the prefix cache, the rotary
tables and the tokens' vectors, and drops its graphs when it has to replace one.
"""

import gc
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from flux2_te.engine.graphs import Compute, Graphs
from flux2_te.engine.isolation import isolated
from flux2_te.engine.packing import Batch, Shape, pack
from flux2_te.engine.prefixes import Prefixes
from flux2_te.engine.request import Request, SharedPrefix, States
from flux2_te.engine.token_vectors import INLINE_BYTES, TokenVectors
from flux2_te.engine.weights.placement import Weights
from flux2_te.model.cpu_generating import CpuGeneratingOps
from flux2_te.model.cpu_ops import CpuOps
from flux2_te.model.forward import Ops, forward
from flux2_te.model.fp16_ops import Fp16Ops
from flux2_te.model.prefix import PrefixCache
from flux2_te.model.rotary import layer_tables
from flux2_te.model.row_inputs import DeepStack
from flux2_te.model.rows import gather_indices
from flux2_te.model.torch_ops import TorchOps
from flux2_te.model.weights import DTYPES, Layer
from flux2_te.planning.plan import Plan

_TEMPLATE_TOKENS = 128  # positions that are made ready beyond a usual prompt's rows


class Backend(Ops, Protocol):
    def gather_rows(self, rows: Tensor, sources: Tensor) -> tuple[Tensor, Tensor]:
        """`rows[sources]` with the taps joined, and a peak for each prompt.

        That is NaN if the prompt has one, or else infinity if it has that, or else finite.
        """


class Engine:
    def __init__(self, plan: Plan, weights: Weights, prefixes: Prefixes) -> None:
        workload = plan.workload
        self.plan = plan
        self.weights = weights
        self.prefixes = prefixes
        self.config = weights.config
        self.device = torch.device(plan.device)

        # `build.py` puts Triton's ops in the place of these, once each kind of work comes.
        encoding_ops = CpuOps if plan.lean_cpu_ops else TorchOps
        self.ops: Backend = encoding_ops(self.config, wide_stream=True)
        self.generating_ops: Backend = TorchOps(self.config, wide_stream=True)
        if plan.precision == "fp16":
            self.ops = self.generating_ops = Fp16Ops(self.config)
        elif self.device.type == "cpu":
            self.generating_ops = CpuGeneratingOps(
                self.config,
                wide_stream=True,
                may_round_one_row=plan.may_round_one_row,
                packs_int8=plan.packs_int8,
            )
        self.fewest_rows = math.inf  # of a batch that `ops` are ready for
        self.graphs = self._new_graphs()
        self.generating_graphs = self._new_graphs()  # they read one call's KV cache
        # The KV cache and the last token that short texts share, and the graphs that read them.
        self.kept_slot: tuple[Tensor, Tensor] | None = None
        self.kept_graphs = self._new_graphs()

        positions = max(workload.rows + _TEMPLATE_TOKENS, workload.context)
        self.rotaries = layer_tables(self.config, positions, self.device)
        self.vectors = self._new_vectors(plan.batch_size * workload.rows + 1)
        self._prefix_cache: PrefixCache | None = None
        self._prefix_shape: tuple[int, States] | None = None
        self._cached_prefix: SharedPrefix | None = None  # None until the cache is filled

        self._lock = threading.RLock()
        self._last_stream: torch.cuda.Stream | None = None
        self._download_stream: torch.cuda.Stream | None = None
        if self.device.type == "cuda":
            self._last_stream = torch.cuda.current_stream(self.device)
            self._download_stream = torch.cuda.Stream(self.device)

    def run(self, requests: Sequence[Request]) -> tuple[Tensor, Tensor]:
        """Returns [requests, rows, width], and the peaks that `Backend.gather_rows` gives.

        Each request must be able to join the first. On a GPU it returns before they are computed.
        """
        first = requests[0]
        with self._lock:
            self.use_prefix(first.prefix, first.states)
            self._grow_for(requests)
            batch = pack(requests, self.vectors, self.plan.workload.rows)
            compute = partial(self.compute, batch)
            graphs = self.graphs if first.inputs is None else None
            # A graph of the batch that fills the prefix cache would fill it at every replay.
            is_filled = self._cached_prefix is not None
            rows = self.run_as_graph(graphs, compute, batch.shape, batch.packed, is_filled)
            layouts = [request.layout for request in requests]
            indices = gather_indices(batch.spans, layouts, len(first.prefix.ids))
            with torch.cuda.device_of(rows):  # Triton launches on the current card
                return self.ops.gather_rows(rows, self.send(torch.from_numpy(indices)))

    def compute(self, batch: Batch, packed: Tensor) -> Tensor:
        """Returns [rows, taps, hidden]: the prefix cache's rows, and then the batch's."""
        request = batch.requests[0]
        states = request.states
        cache = self._prefix_cache
        assert cache is not None
        layers = self.layers()
        arithmetic = self.plan.arithmetic
        if self._cached_prefix is None:
            # The cache fills as the forward takes each layer, so streamed ones are copied once.
            plain_layers = self.weights.first_layers(states.depth)
            layers = self.prefixes.filling(cache, request.prefix, states, plain_layers)
            arithmetic = "fp32"
        final_norm = self.weights.final_norm if states.final_norm else None

        x, rows = batch.unpack(packed, self.vectors)
        x = x.to(DTYPES[self.plan.arithmetic])  # a CPU's whole table may be narrower
        rotaries = self.rotaries
        deepstack = DeepStack()
        if request.inputs is not None:
            inputs = request.inputs.to(self.device)
            if inputs.rotary is not None:  # the prefix cache has its first token at position 0
                own_table = inputs.rotary.aligned(0, rotaries[0].take(slice(1)))
                rotaries = [own_table] * states.depth
            unshared = inputs.take(slice(batch.spans[0].shared, None))
            if unshared.embeddings is not None:
                x[: len(unshared.embeddings)] = unshared.embeddings
            deepstack = unshared.deepstack

        cached_rows = len(cache.states)
        taps = states.taps
        out = cache.states.new_empty(cached_rows + len(x), len(taps), self.config.hidden)
        own_out = out[cached_rows:]
        with isolated(self.device, arithmetic):
            forward(self.ops, x, layers, rotaries, final_norm, rows, taps, own_out, deepstack)
        out[:cached_rows] = cache.states
        self._cached_prefix = request.prefix
        return out

    def layers(self) -> Iterator[Layer]:
        """Yields the layers as the ops take them, for the prefix that was used last."""
        cache = self._prefix_cache
        assert cache is not None
        depth = len(cache.keys_and_values)
        return cache.attach(self.weights.first_layers(depth), self.config)

    def use_prefix(self, prefix: SharedPrefix, states: States) -> None:
        """Puts a prefix into the cache. The first new one is left for a batch, except in FP8."""
        with self._lock:
            self.follow_current_stream()
            shape = len(prefix.ids), states
            if prefix == self._cached_prefix and shape == self._prefix_shape:
                return
            is_another = self._cached_prefix is not None and shape == self._prefix_shape
            self._cached_prefix = None
            if self._prefix_cache is None or shape != self._prefix_shape:
                self._drop_graphs()
                self._prefix_cache = self.prefixes.blank(prefix, states)
                self._prefix_shape = shape
            found = self.prefixes.find(prefix, states)
            if found is None and self.prefixes.have_anchors:
                found = self.prefixes.computed(prefix, states)
            if found is not None:
                for buffer, values in zip(self._prefix_cache, found, strict=True):
                    buffer.copy_(values)
                self._cached_prefix = prefix
            elif is_another and self.graphs is not None and self.plan.weights_stay:
                self.prefixes.refill(self._prefix_cache, prefix, states, self.graphs)
                self._cached_prefix = prefix

    def use_ops(self, ops: Backend, fewest_rows: int) -> None:
        self._drop_graphs()
        self.ops = ops
        self.fewest_rows = fewest_rows

    def _grow_for(self, requests: Sequence[Request]) -> None:
        """Enlarges the buffers for requests that are longer than the plan's."""
        positions = max(request.layout.position_count for request in requests)
        if positions > len(self.rotaries[0].cos):
            self._drop_graphs()
            self.drop_generating_graphs()
            self.rotaries = layer_tables(self.config, 1 << positions.bit_length(), self.device)
        tokens = 1 + sum(len(request.ids) for request in requests)
        if not self.vectors.can_hold(tokens):
            self._drop_graphs()
            self.vectors = self._new_vectors(tokens)

    def _new_vectors(self, tokens: int) -> TokenVectors:
        capacity = max(tokens, self.plan.kept_vectors)
        dtype = DTYPES[self.plan.arithmetic]
        return TokenVectors(self.weights.embedding, capacity, dtype, self.device)

    def _new_graphs(self) -> Graphs | None:
        plan = self.plan
        if not plan.graphs:
            return None
        if plan.streamed_layers:  # there is room for one prompt's, and batches need none
            return Graphs(self.device, 0, single_rows=2 * plan.workload.rows)
        return Graphs(self.device, plan.batch_size * plan.workload.rows)

    def _drop_graphs(self) -> None:
        """A shape must then come twice again, so that alternating requests never capture."""
        if self.graphs is not None:
            self.graphs.forget()

    def drop_generating_graphs(self) -> None:
        for graphs in (self.generating_graphs, self.kept_graphs):
            if graphs is not None:
                graphs.clear()
        self.kept_slot = None

    def run_as_graph(
        self,
        graphs: Graphs | None,
        compute: Compute,
        shape: Shape,
        packed: Tensor,
        may_replay: bool = True,
    ) -> Tensor:
        """Returns `compute` of the device's copy of `packed`, from a CUDA graph where it can."""
        if graphs is None or not self.weights.prepare_for_graph():
            return compute(self.send(packed))
        if not may_replay:
            graphs.note(shape)
            return compute(self.send(packed))
        return graphs.run(compute, shape, packed)

    def follow_current_stream(self) -> None:
        """Waits if the caller is on another CUDA stream than the last, since they share buffers."""
        if self._last_stream is None:
            return
        stream = torch.cuda.current_stream(self.device)
        if stream == self._last_stream:
            return
        torch.cuda.synchronize(self.device)
        self.drop_generating_graphs()
        buffers = [self.vectors.values, *(self._prefix_cache or ())]
        if self.graphs is not None:
            buffers += self.graphs.inputs()
        for buffer in buffers:
            buffer.record_stream(stream)
        self._last_stream = stream

    def send(self, tensor: Tensor) -> Tensor:
        """Copies to the device, without waiting for a card's earlier work."""
        is_cuda = self.device.type == "cuda"
        if is_cuda and tensor.nbytes > INLINE_BYTES:
            tensor = tensor.pin_memory()
        return tensor.to(self.device, non_blocking=is_cuda)

    def download(self, results: Sequence[Tensor]) -> tuple[list[Tensor], Callable[[], None]]:
        """Returns host tensors that fill while the next batch computes, and the wait for them."""
        stream = self._download_stream
        if stream is None:
            return [result.cpu() for result in results], lambda: None
        stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(stream):
            copies = [result.to("cpu", non_blocking=True) for result in results]
        for result in results:
            result.record_stream(stream)
        return copies, stream.record_event(torch.cuda.Event(blocking=True)).synchronize

    def release_scratch(self) -> None:
        """Gives back the memory that earlier batches left in graphs and in torch's cache."""
        gc.collect()  # a failed batch's tensors live on in its traceback
        with self._lock:
            if self.graphs is not None:
                self.graphs.clear()
            self.drop_generating_graphs()
            torch.cuda.empty_cache()
