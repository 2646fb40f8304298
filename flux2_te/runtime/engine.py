"""A spec on a device: one batch of token ids in, its embeddings out, as the plan says."""

import gc
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from flux2_te.config.layouts import Layout
from flux2_te.model.anchors import CAPTION, PAD_POSITIONS, blank_anchors
from flux2_te.model.forward import Ops, forward
from flux2_te.model.known_rows import Known, computing
from flux2_te.model.rotary import Rotary, layer_tables
from flux2_te.model.rows import FIRST_KNOWN, landing
from flux2_te.model.weights import DTYPES, Layer
from flux2_te.planning.plan import Plan
from flux2_te.runtime.graphs import Compute, Graphs
from flux2_te.runtime.inputs import INLINE_BYTES, Batch, Embedder
from flux2_te.runtime.isolation import isolated
from flux2_te.runtime.weights.placement import Weights
from flux2_te.spec import Spec


class Backend(Ops, Protocol):
    def land(self, rows: Tensor, sources: Tensor) -> tuple[Tensor, Tensor]:
        """`rows[sources]` with the taps joined, and a peak for each prompt.

        That is NaN if the prompt has one, or else infinity if it has that, or else finite.
        """


class Engine:
    def __init__(
        self, spec: Spec, plan: Plan, weights: Weights, ops: Backend, rotaries: Sequence[Rotary]
    ) -> None:
        self.spec = spec.using(precision=plan.precision, dtype=plan.dtype)
        self.plan = plan
        self.weights = weights
        self.ops = ops
        self.rotaries = rotaries
        self.device = torch.device(plan.device)
        self.graphs = self._new_graphs() if plan.graphs else None
        self._embedder = Embedder(weights.embedding, spec, plan)
        self._prefix = tuple(spec.tokenize.prefix)
        has_norm = weights.final_gain is not None
        self._known_key = self._prefix, spec.tokenize.pad_id, spec.taps, plan.dtype, has_norm
        kept = weights.kept.known.get(self._known_key)
        self._known = kept.to(self.device) if kept else self._unknown()
        self._knows = bool(kept)
        self._lock = threading.Lock()
        self._cuda = self.device.type == "cuda"
        self._stream = torch.cuda.current_stream(self.device) if self._cuda else None  # last used
        self._downloads = torch.cuda.Stream(self.device) if self._cuda else None

    def _new_graphs(self) -> Graphs:
        if self.plan.streamed_layers:  # there is room for one prompt's, and batches need none
            return Graphs(self.device, 0, single_rows=2 * self.spec.usual_tokens)
        return Graphs(self.device, self.plan.batch_size * self.spec.usual_tokens)

    def _unknown(self) -> Known:
        config = self.spec.config
        taps = self.spec.taps
        count = len(self._prefix)
        zeros = partial(torch.zeros, device=self.device)
        return Known(
            zeros(max(taps), count, 2 * config.kv_width, dtype=DTYPES[self.plan.arithmetic]),
            zeros(max(taps), dtype=torch.float32),
            zeros(FIRST_KNOWN + count, len(taps), config.hidden, dtype=DTYPES[self.plan.dtype]),
            *blank_anchors(config, max(taps) if self.plan.precision == "fp8" else 0, self.device),
        )

    def learn_early(self) -> None:
        """In FP8, computes the known rows now, from weights that are not quantised again."""
        if self._knows or self.plan.precision != "fp8":
            return
        torch.cuda.empty_cache()  # what quantising took is cached for other streams than this one
        self._learn(self.weights.unquantized())

    def prefix_keys_and_values(self) -> Tensor:
        """Returns those of the template's leading tokens, as [layers, tokens, 2 * KV width]."""
        if not self._knows:
            self._learn(self.weights.layers)
        return self._known.keys_and_values

    def _learn(self, layers: Iterable[Layer]) -> None:
        with isolated(self.device, "fp32"):
            for _ in self._learning(layers):
                pass

    def _learning(self, layers: Iterable[Layer]) -> Iterator[Layer]:
        spec = self.spec
        ids = list(self._prefix)
        rotaries = self.rotaries
        gain = self.weights.final_gain
        pad = [spec.tokenize.pad_id]
        if self.plan.precision == "fp8":
            ids += spec.tokenize.after_prefix(CAPTION)
            rotaries = layer_tables(spec.config, [*range(len(ids)), *PAD_POSITIONS], self.device)
            ids += pad * len(PAD_POSITIONS)
        vectors = self._embedder.look_up(pad + ids)
        yield from computing(self._known, vectors, layers, rotaries, gain, spec.taps, spec.config)
        self.weights.kept.remember(self._known_key, self._known.to("cpu"))
        self._knows = True

    def layers(self) -> Iterator[Layer]:
        """Yields the layers as the ops take them, with their prefix and anchors."""
        return self._known.beside(self.weights.layers, self.spec.config)

    def variant(self, spec: Spec) -> "Engine":
        """Returns an engine for another length or template. The two must not run at once."""
        size = max(self.plan.batch_size // -(-spec.usual_tokens // self.spec.usual_tokens), 1)
        plan = replace(self.plan, graphs=False, kept_vectors=0, batch_size=size)
        with torch.inference_mode(False):
            rotaries = layer_tables(spec.config, spec.tokenize.limit, self.device)
            engine = Engine(spec, plan, self.weights, self.ops, rotaries)
            engine.learn_early()
        return engine

    def run(
        self, prompts: Sequence[Sequence[int]], layouts: Sequence[Layout] = ()
    ) -> tuple[Tensor, ...]:
        """Embeddings [prompts, rows, width], and peaks, as `Backend.land` gives them.

        It takes up to the plan's batch size, and on a GPU returns before they are computed.
        Without `layouts`, the prompts are laid out as the recipe says.
        """
        with self._lock:
            if self._cuda and (stream := torch.cuda.current_stream(self.device)) != self._stream:
                self._move_to(stream)
            batch = self._embedder.pack(prompts, layouts)
            if batch.layouts[0].positions:
                rows = self._compute(batch, self.send(batch.packed))
            else:
                rows = self.run_as_graph(self._compute, batch)
            sources = torch.from_numpy(landing(batch.spans, batch.layouts, len(self._prefix)))
            with torch.cuda.device_of(rows):  # Triton launches on the current card
                return self.ops.land(rows, self.send(sources))

    def run_as_graph(self, compute: Compute, batch: Batch) -> Tensor:
        """Returns `compute(batch, its bytes on the device)`, from a CUDA graph where it can."""
        if self.graphs is None or not self.weights.prepare_for_graph():
            return compute(batch, self.send(batch.packed))
        return self.graphs.run(compute, batch, may_capture=self._knows)

    def _move_to(self, stream: torch.cuda.Stream) -> None:
        """Waits for the last stream, since calls share buffers and must not overlap."""
        torch.cuda.synchronize(self.device)
        graphs = self.graphs.inputs() if self.graphs else []
        for buffer in (self._embedder.vectors, *self._known, *graphs):
            buffer.record_stream(stream)
        self._stream = stream

    def _compute(self, batch: Batch, packed: Tensor) -> Tensor:
        """The known rows' results, and then the batch's."""
        taps = self.spec.taps
        gain = self.weights.final_gain
        known = self._known
        rotaries = self.rotaries
        lead = len(self._known.results)
        if positions := batch.layouts[0].positions:  # a table of its own, with a line for each row
            rotaries = layer_tables(self.spec.config, positions, self.device)
        x, rows = self._embedder.unpack(batch, packed)
        out = known.results.new_empty(lead + len(x), len(taps), x.shape[1])
        layers = self.layers() if self._knows else self._learning(self.weights.layers)
        with isolated(self.device, self.plan.arithmetic if self._knows else "fp32"):
            forward(self.ops, x, layers, rotaries, gain, rows, taps, out[lead:])
        out[:lead] = known.results
        return out

    def send(self, tensor: Tensor) -> Tensor:
        """To the device, without waiting for a card's earlier work."""
        if self._cuda and tensor.nbytes > INLINE_BYTES:
            tensor = tensor.pin_memory()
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
