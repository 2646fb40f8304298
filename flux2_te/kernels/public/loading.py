"""The four tensors of one plain feed-forward block, from any model's checkpoint."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from flux2_te.checkpoint.containers.folder import list_tensors
from flux2_te.checkpoint.containers.lone_file import with_siblings
from flux2_te.checkpoint.containers.safetensors_header import read_shard
from flux2_te.checkpoint.hub import Hub, is_hub_id
from flux2_te.checkpoint.sources import Folder
from flux2_te.checkpoint.tensors import FileTensor
from flux2_te.config.options import user_path
from flux2_te.errors import Flux2TEError, naming_read_errors

_NAMINGS = (("intermediate.dense", "output.dense"), ("mlp.fc1", "mlp.fc2"))  # BERT's, DINOv2's

Checkpoint = str | os.PathLike[str] | Mapping[str, Tensor]


class FeedForwardWeights(NamedTuple):
    w1: Tensor
    b1: Tensor | None
    w2: Tensor
    b2: Tensor | None


def _open(checkpoint: Checkpoint) -> tuple[str, Collection[str], Callable[[str], Tensor]]:
    if isinstance(checkpoint, Mapping):
        return "the state dict", checkpoint, lambda name: torch.as_tensor(checkpoint[name])
    if not isinstance(checkpoint, str | os.PathLike):
        kind = type(checkpoint).__name__
        raise Flux2TEError(f"a checkpoint is a path, a hub id or a state dict, not a {kind}")
    origin = os.fspath(checkpoint)
    path = user_path(os.fspath(checkpoint))
    names: Collection[str]
    find: Callable[[str], FileTensor]
    if path.is_file():
        if path.suffix.lower() != ".safetensors":
            raise Flux2TEError(f"{origin} is no .safetensors file; pickles are never loaded")
        found = {k: v for shard in with_siblings(path) for k, v in read_shard(shard).items()}
        names = found
        find = found.__getitem__
    elif path.is_dir():
        _, names, find = list_tensors(Folder(path))
    elif is_hub_id(origin) and path.suffix != ".safetensors":
        _, names, find = list_tensors(Hub(origin, "pass a folder or a .safetensors file"))
    else:
        raise Flux2TEError(f"{origin!r} is not a file, a folder or a hub id (owner/name)")

    def read(name: str) -> Tensor:
        tensor = find(name)
        tensor.check(name, tensor.shape)
        return tensor.read()

    return origin, names, read


def _under(prefix: str, stored: Collection[str], origin: str) -> list[str | None]:
    lead = prefix.rstrip(".") + "." if prefix else ""
    for layers in _NAMINGS:
        if f"{lead}{layers[0]}.weight" in stored:
            names = [f"{lead}{layer}.{part}" for layer in layers for part in ("weight", "bias")]
            return [n if n in stored or n.endswith("weight") else None for n in names]
    endings = [f".{first}.weight" for first, _ in _NAMINGS]
    others = [name.removesuffix(end) for name in stored for end in endings if name.endswith(end)]
    hint = f"one prefix that has one is {min(others)!r}" if others else "pass names"
    raise Flux2TEError(f"{origin} has no intermediate.dense or mlp.fc1 under {prefix!r}; {hint}")


def load_feed_forward(
    checkpoint: Checkpoint,
    prefix: str | None = None,
    *,
    names: Sequence[str | None] | None = None,
    device: torch.device | str = "cpu",
    dtype: torch.dtype | None = None,
) -> FeedForwardWeights:
    """Copies of (w1, b1, w2, b2), from a hub id, a folder, a .safetensors file or a state dict.

    Give a layer's `prefix` in BERT's or DINOv2's naming, or four `names`, with None for no bias.
    """
    if (prefix is None) == (names is None):
        raise Flux2TEError("give either a layer's prefix or names")
    if names is not None and (len(names) != 4 or None in (names[0], names[2])):
        raise Flux2TEError(f"names must be those of w1, b1, w2 and b2, not {names!r}")
    if dtype is not None and not getattr(dtype, "is_floating_point", False):
        raise Flux2TEError(f"dtype must be one of torch's float types, not {dtype!r}")
    with naming_read_errors():
        origin, stored, read = _open(checkpoint)
        names = names or _under(prefix or "", stored, origin)
        missing = [name for name in names if name is not None and name not in stored]
        if missing:
            raise Flux2TEError(f"{origin}: the tensor {missing[0]} is missing")
        tensors = {name: read(name) for name in names if name is not None}
    for name, tensor in tensors.items():
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise Flux2TEError(f"{origin}: {name} is {tensor.dtype}; quantised blocks are not read")
    w1 = tensors[str(names[0])]
    w2 = tensors[str(names[2])]
    shapes = (w1.shape, w1.shape[:1], (*w2.shape[:1], *w1.shape[:1]), w2.shape[:1])
    pairs = [(tensors[name], shape) for name, shape in zip(names, shapes, strict=True) if name]
    if w1.ndim != 2 or any(tensor.shape != shape for tensor, shape in pairs):
        found = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in tensors.items())
        raise Flux2TEError(f"{origin}: these are not two nn.Linear layers in a row: {found}")
    copies = {n: t.detach().to(device, dtype or w1.dtype, copy=True) for n, t in tensors.items()}
    return FeedForwardWeights._make(copies[name] if name else None for name in names)
