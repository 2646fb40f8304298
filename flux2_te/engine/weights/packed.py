"""Layers that reach the card as they are stored, and are decoded or widened there."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flux2_te.checkpoint.quant.base import is_packed, packed_pieces, sixteen_bit_type
from flux2_te.checkpoint.tensor_names import MATRICES, NORMS, layer_of
from flux2_te.checkpoint.tensors import Lazy, Readable, Stored
from flux2_te.engine.weights.loading import Reads, fill_layer, layer_reads
from flux2_te.engine.weights.unpacking import Unpacker, coded, typed
from flux2_te.model.weights import DTYPES, Layer, PackedMatrix

_Key = tuple[int, int]  # a block's address, and a layer's index


class Packed:
    """A form of layer: its files' bytes in one block, decoded into `scratch` for each use.

    A tensor that is not quantised lies there in the type that the ops take. But on a card that
    must compute in fp32, a model that is stored in 16 bits keeps its own type.
    """

    def __init__(self, tensors: Mapping[str, Stored], scratch: Layer, unpacker: Unpacker) -> None:
        self._tensors = tensors
        self._scratch = scratch
        self._unpacker = unpacker
        self._dtype = scratch.mlp_norm.dtype
        self._matrix_type = DTYPES.get(sixteen_bit_type(tensors) or "", self._dtype)
        if scratch.qkv.weight.dtype == torch.float16:
            self._matrix_type = torch.float16
        self._places: dict[int, dict[str, list[slice]]] = {}
        self._sizes: dict[int, int] = {}
        self._decodes: dict[_Key, tuple[Layer, Reads]] = {}
        self._unpacking = threading.Lock()
        self._undecoded: dict[_Key, Layer] = {}
        for name, stored in tensors.items():
            index = layer_of(name)
            if index is not None:
                places = self._places.setdefault(index, {}).setdefault(name, [])
                for size, room in packed_pieces(stored, self._type_of(stored).itemsize):
                    start = self._sizes.get(index, 0)
                    places.append(slice(start, start + size))
                    self._sizes[index] = start + room

    def _type_of(self, stored: Stored) -> torch.dtype:
        return self._matrix_type if len(stored.shape) == 2 else self._dtype

    def size(self, index: int) -> int:
        return self._sizes[index]

    def _views(self, block: Tensor, index: int) -> dict[str, list[Tensor]]:
        """Returns each tensor's parts in the block. One that is not quantised is its own part."""
        views = {}
        for name, places in self._places[index].items():
            stored = self._tensors[name]
            if is_packed(stored):
                pairs = zip(stored.parts, places, strict=True)
                views[name] = [typed(part, block[place]) for part, place in pairs]
            else:
                views[name] = [block[places[0]].view(self._type_of(stored)).view(stored.shape)]
        return views

    def reads(self, block: Tensor, index: int) -> Reads:
        reads: Reads = []
        for name, views in self._views(block, index).items():
            stored = self._tensors[name]
            parts = stored.parts if is_packed(stored) else [stored]
            reads += [partial(p.read_into, view) for p, view in zip(parts, views, strict=True)]
        return reads

    def _sources(self, views: Mapping[str, list[Tensor]]) -> dict[str, Readable]:
        sources: dict[str, Readable] = {}
        for name, parts in views.items():
            stored = self._tensors[name]
            if is_packed(stored):
                sources[name] = self._unpacker.source(stored, parts)
            else:
                sources[name] = Lazy(stored.shape, partial(Tensor.copy_, other=parts[0]))
        return sources

    def _norms(self, views: Mapping[str, list[Tensor]], index: int) -> dict[str, Any]:
        """The norms' weights serve where they lie, which saves launches."""
        names = {field: f"layers.{index}.{name}.weight" for field, name in NORMS.items()}
        return {field: views[name][0] for field, name in names.items() if name in views}

    def layer(self, block: Tensor, index: int) -> Layer:
        key = block.data_ptr(), index
        if key not in self._decodes:
            views = self._views(block, index)
            no_norms: dict[str, Any] = dict.fromkeys(NORMS)
            decodes = layer_reads(replace(self._scratch, **no_norms), self._sources(views), index)
            self._decodes[key] = replace(self._scratch, **self._norms(views, index)), decodes
        layer, decodes = self._decodes[key]
        for decode in decodes:
            decode()
        return layer

    def unpack_into(self, layer: Layer, pinned_block: Tensor, index: int) -> None:
        """Fills a plain layer from the host's block, which passes through `scratch`."""
        with self._unpacking:
            block = self._scratch.storage[: len(pinned_block)]
            block.copy_(pinned_block, non_blocking=True)
            fill_layer(layer, self._sources(self._views(block, index)), index)

    def undecoded_layer(self, block: Tensor, index: int) -> Layer:
        """Returns the layer with matrices that multiply straight from the block, in Triton."""
        key = block.data_ptr(), index
        if key not in self._undecoded:
            views = self._views(block, index)
            fields = self._norms(views, index)
            for field, names in MATRICES.items():
                multiply = self._multiply(views, [f"layers.{index}.{name}" for name in names])
                blank = getattr(self._scratch, field).weight
                fields[field] = PackedMatrix(blank, multiply=multiply)
            self._undecoded[key] = replace(self._scratch, **fields)
        return self._undecoded[key]

    def _multiply(
        self, views: Mapping[str, list[Tensor]], projections: list[str]
    ) -> Callable[[Tensor, Tensor, bool], None]:
        from flux2_te.kernels.packed_matmul import packed_matmul

        pieces = []
        for projection in projections:
            weight = f"{projection}.weight"
            (bias,) = views.get(f"{projection}.bias", [None])
            pieces.append((coded(self._tensors[weight], views[weight]), bias))
        return partial(packed_matmul, pieces)
