"""A loaded trunk: token ids in, joined taps out, as the plan says."""

import gc
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor

from flux2_te.model.forward import Ops, forward
from flux2_te.model.pad_row import PadRow
from flux2_te.model.rotary import Rotary
from flux2_te.model.rows import Span
from flux2_te.model.weights import DTYPES
from flux2_te.planning.plan import Plan
from flux2_te.runtime.graphs import Graphs
from flux2_te.runtime.inputs import Batch, Embedder
from flux2_te.runtime.placement import Weights
from flux2_te.spec import Spec


class Trunk:
    def __init__(
        self, weights: Weights, ops: Ops, rotaries: Sequence[Rotary], plan: Plan, spec: Spec
    ) -> None:
        self._rotaries = rotaries
        self.weights, self.ops, self.device = weights, ops, torch.device(plan.device)
        self.graphs = Graphs(self.device) if plan.graphs else None
        self._plan, self._taps, self._length = plan, spec.taps, spec.max_length
        self._pads_left, self._config = spec.recipe.pads_left, spec.config
        self._pad_row: Tensor | None = None
        self._embedder = Embedder(
            weights.embedding, spec.tokenize.pad_id, spec.max_length, self._pads_left, plan
        )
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
        weights, plan, taps = self.weights, self._plan, self._taps
        x, rows = self._embedder.unpack(batch, packed)
        out = x.new_empty(len(x) + self._pads_left, len(taps), x.shape[1], dtype=DTYPES[plan.dtype])
        layers, pad = weights.layers, None
        if self._pads_left and self._pad_row is None:
            pad = PadRow(self._embedder.pad_vector(), self._config)
            layers = pad.beside(layers)
        with _own_settings(self.device, plan.arithmetic):
            forward(
                self.ops, x, layers, self._rotaries, weights.final_gain, rows, taps, out[: len(x)]
            )
            if pad:
                self._pad_row = pad.joined(taps, weights.final_gain)
        out = out.flatten(1)
        if self._pad_row is not None:
            out[-1] = self._pad_row
            out = out.index_select(0, self.send(_left_padded(batch.spans, self._length, len(x))))
        out = out.view(len(batch.spans), self._length, -1)
        return out, torch.linalg.vector_norm(out.flatten(1), torch.inf, 1)


def _left_padded(spans: Sequence[Span], length: int, pad_row: int) -> Tensor:
    """For each row of the result, the computed row that fills it."""
    index = np.full((len(spans), length), pad_row)
    for rows, (start, count, _) in zip(index, spans, strict=True):
        rows[-count:] = np.arange(start, start + count)
    return torch.from_numpy(index.ravel())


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
