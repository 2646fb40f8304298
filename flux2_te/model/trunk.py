"""A loaded trunk: token ids in, joined taps out, as the plan says."""

import gc
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from flux2_te.checkpoint.config import Config
from flux2_te.checkpoint.layout import EMBEDDING, FINAL_NORM
from flux2_te.checkpoint.tensors import Stored
from flux2_te.model.forward import Ops, forward
from flux2_te.model.graphs import Graphs
from flux2_te.model.inputs import Batch, Embedder
from flux2_te.model.loading import MappedLayers, blank_layer, fill_layer
from flux2_te.model.weights import DTYPES, Layer
from flux2_te.plan import Plan

_READERS = 8


@dataclass(frozen=True)
class Weights:
    embedding: Tensor  # on the host
    layers: Iterable[Layer]
    final_gain: Tensor | None


@contextmanager
def loading_weights(
    config: Config, tensors: Mapping[str, Stored], count: int, plan: Plan
) -> Iterator[Weights]:
    """Reads `count` layers in other threads while the block runs. They are whole once it ends."""
    device, final_gain = torch.device(plan.device), None
    if FINAL_NORM in tensors:
        final_gain = tensors[FINAL_NORM].read().to(device, DTYPES[plan.arithmetic], copy=True)
    if not plan.resident:
        mapped = MappedLayers(blank_layer(config, plan.precision, device), tensors, count)
        yield Weights(tensors[EMBEDDING].read(), mapped, final_gain)
        return
    layers = [blank_layer(config, plan.precision, device) for _ in range(count)]
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()  # readers write on the default stream
    pool = ThreadPoolExecutor(_READERS if device.type == "cuda" else 1)
    try:
        reads = [pool.submit(fill_layer, layer, tensors, i) for i, layer in enumerate(layers)]
        yield Weights(tensors[EMBEDDING].read(), layers, final_gain)
        for read in reads:
            read.result()
    finally:
        pool.shutdown(cancel_futures=True)
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class Trunk:
    def __init__(
        self, weights: Weights, ops: Ops, plan: Plan, taps: Sequence[int], pad_id: int, length: int
    ) -> None:
        self.weights, self.device = weights, torch.device(plan.device)
        self.graphs = Graphs(self.device) if plan.graphs else None
        self.ops, self._plan, self._taps = ops, plan, taps
        self._embedder = Embedder(weights.embedding, pad_id, length, plan.batch_size, self.device)
        self._lock = threading.Lock()
        self._cuda, self._index = self.device.type == "cuda", self.device.index
        self._stream: torch.Stream | None = None

    def run(self, prompts: Sequence[Sequence[int]]) -> tuple[Tensor, ...]:
        """Embeddings [prompts, length, width], and each prompt's largest magnitude.

        There may be up to the plan's batch size of prompts. On a GPU this returns before they
        are computed.
        """
        with self._lock:
            if self._cuda:
                stream = torch.accelerator.current_stream(self._index)
                if stream != self._stream:  # calls share buffers, so they must not overlap
                    torch.cuda.synchronize(self.device)
                    self._stream = stream
            batch = self._embedder.pack(prompts)
            if self.graphs is not None:
                return self.graphs.run(self._compute, batch)
            return self._compute(batch, self.send(batch.packed))

    def send(self, tensor: Tensor) -> Tensor:
        """To the device, without waiting for a card's earlier work."""
        return tensor.to(self.device, non_blocking=self._cuda)

    def release_scratch(self) -> None:
        """Give back the memory that earlier batches left in graphs and in torch's cache."""
        gc.collect()  # a failed batch's tensors live on in its traceback
        with self._lock:
            if self.graphs is not None:
                torch.cuda.synchronize(self.device)
                self.graphs.clear()
            torch.cuda.empty_cache()

    def _compute(self, batch: Batch, packed: Tensor) -> tuple[Tensor, ...]:
        weights, plan = self.weights, self._plan
        x, rows = self._embedder.unpack(batch, packed)
        x = x.to(DTYPES[plan.arithmetic])
        out = x.new_empty(len(x), len(self._taps), x.shape[1], dtype=DTYPES[plan.dtype])
        with _own_settings(self.device, plan.arithmetic):
            forward(self.ops, x, weights.layers, weights.final_gain, rows, self._taps, out)
        out = out.view(len(batch.spans), rows.longest, -1)
        return out, torch.linalg.vector_norm(out.flatten(1), torch.inf, 1)


@contextmanager
def _own_settings(device: torch.device, arithmetic: str) -> Iterator[None]:
    """Keeps a trainer's current card, autocast and TF32 settings out of the forward."""
    with ExitStack() as stack:
        if device.type == "cuda":  # Triton launches on the current card
            stack.enter_context(torch.cuda.device(device))
        stack.enter_context(torch.autocast(device.type, enabled=False))
        matmul = getattr(torch.backends, "cuda" if device.type == "cuda" else "mkldnn").matmul
        if arithmetic == "fp32" and matmul.fp32_precision not in ("none", "ieee"):
            stack.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
            matmul.fp32_precision = "ieee"
        yield
