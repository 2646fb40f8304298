"""The two ops that read large matrices, for weights that do not stay on their device."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flux2_te.checkpoint.host_tensor import HostTensor
from flux2_te.hosts.transformers.weights.weight import Weight

LARGEST_PIECE_BYTES = 2**27  # of a matrix, on the card at one time


def embedding(ids: Tensor, weight: Weight) -> Tensor:
    """Looks the tokens up in main memory, so that only their vectors reach the device."""
    table = weight.stored.table()
    wanted = ids.flatten().tolist()
    if not all(0 <= token < table.shape[0] for token in wanted):
        raise IndexError(f"a token id is outside the vocabulary of {table.shape[0]}")
    vectors = torch.empty(len(wanted), table.shape[1], dtype=table.dtype, device="cpu")
    table.take(wanted, vectors)
    return vectors.to(weight.device, weight.dtype).view(*ids.shape, table.shape[1])


def _pieces(weight: Weight) -> list[Weight]:
    """Splits a large matrix, such as the output head, by its rows."""
    stored = weight.stored
    if weight.size <= LARGEST_PIECE_BYTES or not isinstance(stored, HostTensor):
        return [weight]
    count = -(-weight.size // LARGEST_PIECE_BYTES)
    parts = (HostTensor(rows, stored.check_mapping) for rows in stored.values.chunk(count))
    return [Weight(part, weight.device, weight.dtype, weight.owner, "") for part in parts]


def _resident(weight: Weight) -> Tensor | None:
    return weight.owner.resident(weight) if weight.kept is None else weight.kept


def _fetched(weight: Weight) -> Tensor:
    if weight.device.type == "cuda":  # or pinned chunks would pile up behind a busy card
        torch.cuda.current_stream(weight.device).synchronize()
    return weight.values()


def _product(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    values = _resident(weight)
    if values is not None:
        return F.linear(x, values, bias)
    products = [F.linear(x, _fetched(piece)) for piece in _pieces(weight)]
    product = products[0] if len(products) == 1 else torch.cat(products, -1)
    return product if bias is None else product + bias.to(product.dtype)


class _Linear(torch.autograd.Function):
    """Finds a frozen matrix again for the backward pass, where autograd would have kept it.

    It saves nothing even for a resident one, since checkpointing needs each run to save the same.
    """

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Weight) -> Tensor:
        context.weight = weight
        return _product(x, weight, None).detach()  # a view could not be written in place later

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        (gradient,) = gradients
        values = _resident(context.weight)
        if values is not None:
            return gradient @ values.to(gradient.dtype), None
        pieces = _pieces(context.weight)
        parts = gradient.split([piece.stored.shape[0] for piece in pieces], -1)
        pairs = zip(parts, pieces, strict=True)
        products = [part @ _fetched(piece).to(part.dtype) for part, piece in pairs]
        return torch.stack(products).sum(0), None


def linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    """Returns `F.linear` of a weight that needs no gradient."""
    if not (x.requires_grad and torch.is_grad_enabled()):
        return _product(x, weight, bias)
    product = _Linear.apply(x, weight)
    return product if bias is None else product + bias.to(product.dtype)
