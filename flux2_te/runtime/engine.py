"""A spec on a device: one batch of token ids in, its embeddings out, as the plan says."""

import gc
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from flux2_te.config.layouts import BLIND
from flux2_te.model.blind_row import BlindRow
from flux2_te.model.forward import Ops, forward
from flux2_te.model.rotary import Rotary, layer_tables
from flux2_te.model.rows import BLIND_ROW, FIRST_COMPUTED
from flux2_te.model.weights import DTYPES
from flux2_te.planning.plan import Plan
from flux2_te.runtime.graphs import Graphs
from flux2_te.runtime.inputs import Batch, Embedder
from flux2_te.runtime.isolation import isolated
from flux2_te.runtime.placement import Weights
from flux2_te.spec import Spec


class Engine:
    def __init__(
        self, spec: Spec, plan: Plan, weights: Weights, ops: Ops, rotaries: Sequence[Rotary]
    ) -> None:
        self.spec, self.plan = spec.using(precision=plan.precision, dtype=plan.dtype), plan
        self.weights, self.ops, self.rotaries = weights, ops, rotaries
        self.device = torch.device(plan.device)
        self.graphs = Graphs(self.device) if plan.graphs else None
        self._embedder = Embedder(weights.embedding, spec, plan)
        shape = FIRST_COMPUTED, len(spec.taps), spec.config.hidden
        self._constants = torch.zeros(shape, dtype=DTYPES[plan.dtype], device=self.device)
        self._lacks_blind_row = BLIND in spec.layout(1).lands
        self._lock = threading.Lock()
        self._cuda, self._card = self.device.type == "cuda", self.device.index
        self._stream = -1  # the last caller's, by its address
        self._downloads = torch.cuda.Stream(self.device) if self._cuda else None

    def variant(self, spec: Spec) -> "Engine":
        """For another length or template, on the same weights. The two must not run at once."""
        size = max(self.plan.batch_size // -(-spec.tokenize.limit // self.spec.tokenize.limit), 1)
        plan = replace(self.plan, graphs=False, kept_vectors=0, batch_size=size)
        with torch.inference_mode(False):
            rotaries = layer_tables(spec.config, spec.tokenize.limit, self.device)
            return Engine(spec, plan, self.weights, self.ops, rotaries)

    def run(self, prompts: Sequence[Sequence[int]]) -> tuple[Tensor, ...]:
        """Embeddings [prompts, rows, width], and each prompt's largest magnitude.

        It takes up to the plan's batch size, and on a GPU returns before they are computed.
        """
        with self._lock:
            if self._cuda and torch._C._cuda_getCurrentRawStream(self._card) != self._stream:
                self._move_to(torch.cuda.current_stream(self.device))
            batch = self._embedder.pack(prompts)
            if self.graphs is not None:
                return self.graphs.run(self._compute, batch)
            return self._compute(batch, self.send(batch.packed))

    def _move_to(self, stream: torch.cuda.Stream) -> None:
        """Calls write to the same buffers, so they must not overlap, nor outlast those buffers."""
        torch.cuda.synchronize(self.device)
        graphs = self.graphs.inputs() if self.graphs else []
        for buffer in (self._embedder.vectors, self._constants, *graphs):
            buffer.record_stream(stream)
        self._stream = stream.cuda_stream

    def _compute(self, batch: Batch, packed: Tensor) -> tuple[Tensor, ...]:
        taps, layers, final_gain = self.spec.taps, self.weights.layers, self.weights.final_gain
        x, rows, sources = self._embedder.unpack(batch, packed)
        lead = FIRST_COMPUTED if len(sources) else 0
        out = self._constants.new_empty(lead + len(x), len(taps), x.shape[1])
        blind = None
        if self._lacks_blind_row:
            blind = BlindRow(self._embedder.pad_vector(), self.spec.config)
            layers = blind.beside(layers)
        with isolated(self.device, self.plan.arithmetic):
            forward(self.ops, x, layers, self.rotaries, final_gain, rows, taps, out[lead:])
        if blind:
            self._constants[BLIND_ROW] = blind.tapped(taps, final_gain)
            self._lacks_blind_row = False
        if lead:
            out[:lead] = self._constants
            out = out.index_select(0, sources)
        out = out.view(batch.prompts, -1, self.spec.width)
        return out, torch.linalg.vector_norm(out.flatten(1), torch.inf, 1)

    def send(self, tensor: Tensor) -> Tensor:
        """To the device, without waiting for a card's earlier work."""
        return tensor.to(self.device, non_blocking=self._cuda)

    def download(self, results: Sequence[Tensor]) -> tuple[list[Tensor], Callable[[], None]]:
        """Host tensors that fill while the next batch computes, and the wait for them."""
        if self._downloads is None:
            return [result.cpu() for result in results], lambda: None
        self._downloads.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._downloads):
            copies = [result.to("cpu", non_blocking=True) for result in results]
        for result in results:
            result.record_stream(self._downloads)
        return copies, self._downloads.record_event(torch.cuda.Event(blocking=True)).synchronize

    def release_scratch(self) -> None:
        """Give back the memory that earlier batches left in graphs and in torch's cache."""
        gc.collect()  # a failed batch's tensors live on in its traceback
        with self._lock:
            if self._cuda:
                torch.cuda.synchronize(self.device)
            if self.graphs is not None:
                self.graphs.clear()
            torch.cuda.empty_cache()
