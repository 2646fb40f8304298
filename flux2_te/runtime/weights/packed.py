"""Weights that reach the card as they are stored, and are decoded or widened there."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from flux2_te.checkpoint.quant.base import Decoded, packed_pieces, sixteen_bit_type
from flux2_te.checkpoint.quant.comfy_grouped import GroupedInt8
from flux2_te.checkpoint.quant.comfy_int8 import Int8
from flux2_te.checkpoint.tensor_names import layer_of
from flux2_te.checkpoint.tensors import FLOATS, FileTensor, Lazy, Readable, Stored
from flux2_te.model.weights import DTYPES, Layer
from flux2_te.planning.memory import QUANTIZERS
from flux2_te.planning.plan import Plan
from flux2_te.runtime.weights.loading import GAINS, layer_reads

_UPLOADING = threading.Semaphore(QUANTIZERS)  # each holds a packed matrix
_checked: set[object] = set()


def _type(part: FileTensor) -> torch.dtype:
    return getattr(torch, part.kind) if part.dtype in FLOATS else torch.uint8


def _unpack(stored: Decoded, parts: list[Tensor], target: Tensor) -> None:
    from flux2_te.kernels.unpack import unpack
    from flux2_te.kernels.unrotate import unrotate

    if isinstance(stored, Int8):
        unrotate(parts, target, stored.group)
    elif isinstance(stored, GroupedInt8):
        unrotate(parts, target, stored.rotation, stored.bits, stored.scaled_together)
    else:
        unpack(str(stored.packing), parts, target, stored.interleaved_head)


def _upload(part: FileTensor, target: Tensor) -> None:
    part.read_into(target.view(getattr(torch, part.kind)).view(part.shape))


def _by_kernel(stored: Decoded, target: Tensor) -> None:
    with _UPLOADING:
        parts = [target.new_empty(part.shape, dtype=_type(part)) for part in stored.parts]
        for part, place in zip(stored.parts, parts, strict=True):
            _upload(part, place)
        _unpack(stored, parts, target)
        del parts, place


def _check(stored: Decoded, device: torch.device, dtype: torch.dtype) -> None:
    """Compiles its kernel, and holds the first rows against the host's decoder."""
    case = (stored.kind, stored.shape[1] % 16, stored.parts[-1].dtype, device, dtype)
    if case in _checked:
        return
    rows = min(stored.interleaved_head or 4, stored.shape[0])
    codes, *scales = (part.read().view(_type(part)) for part in stored.parts)
    ours = torch.empty(rows, stored.shape[1], dtype=dtype, device=device)
    _unpack(stored, [part.to(device) for part in (codes[:rows], *scales)], ours)
    theirs = torch.empty(ours.shape, dtype=torch.float32, device="cpu")
    stored.table().take(list(range(rows)), theirs)
    if not torch.equal(ours.cpu().nan_to_num(), theirs.to(dtype).nan_to_num()):
        raise ValueError(f"the kernel for {stored.kind} gives wrong values")
    _checked.add(case)


def decoded_by_kernels(
    tensors: Mapping[str, Stored], device: torch.device, dtype: torch.dtype
) -> dict[str, Readable]:
    sources: dict[str, Readable] = dict(tensors)
    for name, stored in tensors.items():
        if isinstance(stored, Decoded) and stored.packing:
            _check(stored, device, dtype)
            sources[name] = Lazy(stored.shape, partial(_by_kernel, stored))
    return sources


class Packed:
    """A form of layer: its files' bytes in one block, decoded into `scratch` for each use.

    A matrix that has no kernel lies there decoded, in the arithmetic's type. Cards without bf16
    compute in fp32 on the torch ops, and there a 16-bit matrix keeps its own type.
    """

    def __init__(self, tensors: Mapping[str, Stored], scratch: Layer, plan: Plan) -> None:
        self._narrow = sixteen_bit_type(tensors) if plan.backend == "torch" else None
        self._tensors, self._scratch, self._dtype = tensors, scratch, scratch.mlp_gain.dtype
        self._places: dict[int, dict[str, list[slice]]] = {}
        self._sizes: dict[int, int] = {}
        self._decodes: dict[tuple[int, int], tuple[Layer, list[Callable[[], object]]]] = {}
        for name, stored in tensors.items():
            if (index := layer_of(name)) is not None:
                places = self._places.setdefault(index, {}).setdefault(name, [])
                for size, room in packed_pieces(stored, self._type_of(stored).itemsize):
                    start = self._sizes.get(index, 0)
                    places.append(slice(start, start + size))
                    self._sizes[index] = start + room

    def _type_of(self, stored: Stored) -> torch.dtype:
        return DTYPES[self._narrow] if self._narrow and len(stored.shape) == 2 else self._dtype

    def size(self, index: int) -> int:
        return self._sizes[index]

    def _steps(self, block: Tensor, index: int) -> tuple[list[Callable[[], object]], dict]:
        """The calls that fill the block, and its tensors as sources."""
        reads: list[Callable[[], object]] = []
        sources: dict[str, Readable] = {}
        for name, places in self._places[index].items():
            stored = self._tensors[name]
            if isinstance(stored, Decoded) and stored.packing:
                pairs = list(zip(stored.parts, places, strict=True))
                reads += [partial(_upload, part, block[place]) for part, place in pairs]
                parts = [block[place].view(_type(part)) for part, place in pairs]
                sources[name] = Lazy(stored.shape, partial(_unpack, stored, parts))
            else:
                values = block[places[0]].view(self._type_of(stored)).view(stored.shape)
                reads.append(partial(stored.read_into, values))
                sources[name] = Lazy(stored.shape, partial(Tensor.copy_, other=values))
        return reads, sources

    def reads(self, block: Tensor, index: int) -> list[Callable[[], object]]:
        return self._steps(block, index)[0]

    def layer(self, block: Tensor, index: int) -> Layer:
        if (key := (block.data_ptr(), index)) not in self._decodes:
            bare: dict = dict.fromkeys(GAINS)  # gains serve where they lie, which saves launches
            sources = self._steps(block, index)[1]
            decodes = layer_reads(replace(self._scratch, **bare), sources, index)
            for field, name in GAINS.items():
                for place in self._places[index].get(f"layers.{index}.{name}.weight", ()):
                    bare[field] = block[place].view(self._dtype)
            self._decodes[key] = replace(self._scratch, **bare), decodes
        layer, decodes = self._decodes[key]
        for decode in decodes:
            decode()
        return layer
