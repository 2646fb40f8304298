"""Computes each shared prefix's cache once, and keeps a copy of it in main memory."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from flux2_te.engine.graphs import Graphs
from flux2_te.engine.isolation import isolated
from flux2_te.engine.packing import Shape
from flux2_te.engine.request import SharedPrefix, States
from flux2_te.engine.weights.placement import Weights
from flux2_te.model.anchors import CAPTION_IDS, PAD_POSITIONS
from flux2_te.model.prefix import PrefixCache
from flux2_te.model.rotary import Rotary, layer_tables
from flux2_te.model.rows import Rows, Span
from flux2_te.model.weights import DTYPES, Layer
from flux2_te.planning.plan import Plan

_MOST_KEPT = 64  # a host's prompts may each begin with another token


class _PrefixRows(NamedTuple):
    ids: list[int]  # the pad token, the prefix, and then any rows for the anchors
    rotaries: list[Rotary]
    rows: Rows


class Prefixes:
    def __init__(self, plan: Plan, weights: Weights, kept: dict[object, PrefixCache]) -> None:
        """`kept` may come from an earlier engine, and outlive this one."""
        self._plan = plan
        self._weights = weights
        self._kept = kept
        self._device = torch.device(plan.device)
        self._refilled: tuple[PrefixCache, _PrefixRows] | None = None
        self.have_anchors = plan.precision == "fp8"

    @property
    def have_been_computed(self) -> bool:
        return bool(self._kept)

    def _key(self, prefix: SharedPrefix, states: States) -> object:
        return prefix, states, self._plan.dtype

    @torch.inference_mode(False)  # a later call outside that mode must be able to write to it
    def blank(self, prefix: SharedPrefix, states: States) -> PrefixCache:
        return PrefixCache.blank(
            self._weights.config,
            len(prefix.ids),
            states.taps,
            self.have_anchors,
            kv_dtype=DTYPES[self._plan.arithmetic],
            states_dtype=DTYPES[self._plan.dtype],
            device=self._device,
        )

    def find(self, prefix: SharedPrefix, states: States) -> PrefixCache | None:
        """Returns the copy in main memory, if the cache has been computed."""
        return self._kept.get(self._key(prefix, states))

    def _rows_of(self, prefix: SharedPrefix) -> _PrefixRows:
        config = self._weights.config
        ids = list(prefix.ids)
        pad_positions: tuple[int, ...] = ()
        if self.have_anchors:
            ids += prefix.caption_ids or [id % config.vocabulary for id in CAPTION_IDS]
            pad_positions = PAD_POSITIONS
        keys = len(ids)
        rotaries = layer_tables(config, [*range(keys), *pad_positions], self._device)
        ids += [prefix.pad_id] * len(pad_positions)
        # The first row is in no span, and so attends to nothing.
        rows = Rows.on(self._device, [Span(start=1, rows=len(ids), keys=keys)])
        return _PrefixRows([prefix.pad_id, *ids], rotaries, rows)

    def _fill(
        self,
        cache: PrefixCache,
        states: States,
        layers: Iterable[Layer],
        given: _PrefixRows,
        embedded: Tensor,
    ) -> Iterator[Layer]:
        weights = self._weights
        final_norm = weights.final_norm if states.final_norm else None
        return cache.fill(
            embedded, layers, given.rotaries, given.rows, final_norm, states.taps, weights.config
        )

    def _keep(self, cache: PrefixCache, prefix: SharedPrefix, states: States) -> None:
        copy = PrefixCache(*(tensor.to("cpu", copy=True) for tensor in cache))
        self._kept[self._key(prefix, states)] = copy
        if len(self._kept) > _MOST_KEPT:
            del self._kept[next(iter(self._kept))]

    def filling(
        self, cache: PrefixCache, prefix: SharedPrefix, states: States, layers: Iterable[Layer]
    ) -> Iterator[Layer]:
        """Yields the layers for a forward, and fills the cache on the way."""
        given = self._rows_of(prefix)
        yield from self._fill(cache, states, layers, given, self._weights.look_up(given.ids))
        self._keep(cache, prefix, states)

    def refill(
        self, cache: PrefixCache, prefix: SharedPrefix, states: States, graphs: Graphs
    ) -> None:
        """Fills the cache in a pass of its own, which becomes a CUDA graph.

        Where a host has no template, each prompt may begin with a new token. To launch this pass
        takes longer than transformers takes for a whole prompt.
        """
        if self._refilled is None or self._refilled[0] is not cache:
            self._refilled = cache, self._rows_of(prefix)  # which the graph goes on reading
        given = self._refilled[1]
        _ = given.rows.span_keys  # made during a capture, they would lie in the graphs' scratch

        def compute(embedded: Tensor) -> Tensor:
            layers = self._weights.first_layers(states.depth)
            for _ in self._fill(cache, states, layers, given, embedded):
                pass
            return cache.states

        embedded = self._weights.look_up([prefix.pad_id, *prefix.ids])
        with isolated(self._device, "fp32"):
            graphs.run(compute, Shape(prompts=0, rows=len(embedded), longest=0), embedded)
        self._keep(cache, prefix, states)

    @torch.inference_mode(False)  # the reader threads could not write to inference tensors
    def computed(self, prefix: SharedPrefix, states: States) -> PrefixCache:
        """Returns the copy in main memory. A new one takes a pass of its own over the layers."""
        if self.find(prefix, states) is None:
            layers = self._weights.first_layers(states.depth)
            if self.have_anchors:  # which are exact products with the weights as they were stored
                torch.cuda.empty_cache()  # what quantising took is cached for other streams
                layers = islice(self._weights.unquantized(), states.depth)
            cache = self.blank(prefix, states)
            with isolated(self._device, "fp32"):
                for _ in self.filling(cache, prefix, states, layers):
                    pass
        return self._kept[self._key(prefix, states)]
