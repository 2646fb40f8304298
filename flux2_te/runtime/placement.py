"""Puts the weights where the plan says: on the device, streamed to it, or left in their files."""

from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flux2_te.checkpoint.layout import EMBEDDING, FINAL_NORM
from flux2_te.checkpoint.tensors import Stored, Table
from flux2_te.config.shapes import Config
from flux2_te.model.weights import DTYPES, Layer
from flux2_te.planning.plan import Plan
from flux2_te.runtime.loading import READERS, MappedLayers, blank_layer, fill_layer
from flux2_te.runtime.streaming import Pinned, StreamedLayers, spread_evenly


@dataclass(frozen=True)
class Weights:
    embedding: Table  # on the host
    layers: Iterable[Layer]
    final_gain: Tensor | None
    example: Layer  # for its shapes and types; its values can be anything


@contextmanager
def loading_weights(
    config: Config, tensors: Mapping[str, Stored], count: int, plan: Plan, pinned: Pinned
) -> Iterator[Weights]:
    """Reads `count` layers in other threads while the block runs. They are whole once it ends."""
    device, final_gain = torch.device(plan.device), None
    cuda, blank = device.type == "cuda", partial(blank_layer, config, plan.precision, device)
    if FINAL_NORM in tensors:
        final_gain = tensors[FINAL_NORM].read().to(device, DTYPES[plan.arithmetic], copy=True)
    streamed = spread_evenly(plan.streamed_layers, count)
    slots = [None if index in streamed else blank() for index in range(count)]
    resident = {index: layer for index, layer in enumerate(slots) if layer is not None}
    example = next(iter(resident.values())) if resident and not streamed else blank()
    layers: Iterable[Layer] = list(resident.values())
    if streamed and cuda:
        layers = StreamedLayers(slots, [example, blank()], tensors, device, pinned)
    elif streamed:
        layers = MappedLayers(example, tensors, count)
    if cuda:
        torch.cuda.current_stream(device).synchronize()  # readers write on other streams
    pool = ThreadPoolExecutor(READERS if cuda else 1)
    try:
        reads: list[Future[Any]] = [
            pool.submit(fill_layer, layer, tensors, i) for i, layer in resident.items()
        ]
        if isinstance(layers, StreamedLayers) and plan.pinned:
            reads.append(pool.submit(layers.pin))
        yield Weights(tensors[EMBEDDING].table(), layers, final_gain, example)
        for read in reads:
            read.result()
    finally:
        pool.shutdown(cancel_futures=True)
    if cuda:
        torch.cuda.synchronize(device)
