"""The public ops: each checks its arguments, then takes Triton's path or its torch twin's."""

from functools import cache

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from flux2_te.config.options import check_choice
from flux2_te.errors import Flux2TEError, log
from flux2_te.kernels.card import Card, card_of
from flux2_te.model import torch_ops
from flux2_te.planning.machine import old_triton, probe_triton, triton_release

_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_ACTIVATIONS = ("gelu", "gelu_tanh", "relu")


@cache
def _triton_card(device: torch.device) -> Card | None:
    if device.type != "cuda":
        return None
    card = card_of(device)
    problem = probe_triton(card.capability)
    if problem is None and old_triton():
        problem = f"{triton_release()} is older than 3.6"
    if problem:
        log.warning("%s runs torch ops in place of the kernels: %s", device, problem)
        return None
    return card


def _choose(x: Tensor, others: dict[str, Tensor], types: tuple[torch.dtype, ...]) -> Card | None:
    """The card to run the kernels on, or None for the twin."""
    if not isinstance(x, Tensor) or x.dtype not in _TYPES or not x.ndim:
        raise Flux2TEError(f"x must be an fp32, fp16 or bf16 tensor with an axis, not {_what(x)}")
    device = x.device
    for name, tensor in others.items():
        if not isinstance(tensor, Tensor) or tensor.dtype not in (types or (x.dtype,)):
            kind = "floats" if types else f"x's {x.dtype}"
            raise Flux2TEError(f"{name} must be a tensor of {kind}, not {_what(tensor)}")
        if tensor.device != device:
            raise Flux2TEError(f"{name} is on {tensor.device}, and x is on {device}")
    if torch.compiler.is_compiling() or any(map(_more_than_memory, (x, *others.values()))):
        return None
    return _triton_card(device)


def _more_than_memory(tensor: Tensor) -> bool:
    """A kernel would lose a gradient, a tangent or a lazy negation, as in `z.conj().imag`."""
    wants_gradient = tensor.requires_grad and torch.is_grad_enabled()
    return wants_gradient or tensor.is_neg() or unpack_dual(tensor).tangent is not None


def _what(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} {list(value.shape)}"
    return f"a {type(value).__name__}"


def rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = True) -> Tensor:
    """Turns each pair (a, b) of `x`'s last axis into (a cos - b sin, a sin + b cos).

    `x` is [..., head_dim]. `cos` and `sin` are [..., head_dim / 2] and broadcast against it.
    Pairs are (2i, 2i + 1) if `interleaved`, and otherwise (i, i + head_dim / 2). Arithmetic is
    fp32, rounded once into a new contiguous tensor of `x`'s type.
    """
    card = _choose(x, {"cos": cos, "sin": sin}, (*_TYPES, torch.float64))
    half, odd = divmod(x.shape[-1], 2)
    if odd or not half:
        raise Flux2TEError(f"head_dim must be even and positive, and x is {list(x.shape)}")
    try:
        firsts, cosines, sines = torch.broadcast_tensors(x[..., :half], cos, sin)
        if firsts.shape[-1] != half:
            raise RuntimeError  # a head of one pair was stretched
    except RuntimeError:
        raise Flux2TEError(
            f"cos {list(cos.shape)} and sin {list(sin.shape)} do not broadcast against the "
            f"{[*x.shape[:-1], half]} pairs of x {list(x.shape)}"
        ) from None
    if card is None or not firsts.numel():
        return torch_ops.rotary_embedding(x, cos, sin, interleaved).contiguous()
    from flux2_te.kernels.public.strided_rotary import strided_rotary

    with torch.cuda.device(x.get_device()):
        return strided_rotary(firsts, cosines, sines, x.stride(-1), bool(interleaved))


def feed_forward(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    activation: str = "gelu",
) -> Tensor:
    """act(x @ w1.T + b1) @ w2.T + b2, for `x` [..., in], `w1` [hidden, in] and `w2` [out, hidden].

    All have one type, which the result has too. `activation` is "gelu", "gelu_tanh" or "relu".
    """
    check_choice("activation", activation, _ACTIVATIONS)
    biases = {name: bias for name, bias in (("b1", b1), ("b2", b2)) if bias is not None}
    card = _choose(x, {"w1": w1, "w2": w2, **biases}, ())
    for name, weight, bias, inputs in (("1", w1, b1, x.shape[-1:]), ("2", w2, b2, w1.shape[:1])):
        if weight.shape[1:] != inputs:
            raise Flux2TEError(
                f"w{name} must be [outputs, {inputs[0]}], as in nn.Linear, not {list(weight.shape)}"
            )
        if bias is not None and bias.shape != weight.shape[:1]:
            raise Flux2TEError(f"b{name} must be [{len(weight)}], not {list(bias.shape)}")
    kind = "cuda" if x.is_cuda else x.device.type
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        with torch.autocast(kind, enabled=False):
            return feed_forward(x, w1, b1, w2, b2, activation)
    if card is None or not (x.numel() and w1.numel()):
        return torch_ops.feed_forward(x, w1, b1, w2, b2, activation)
    from flux2_te.kernels.public.feed_forward import mlp

    with torch.cuda.device(x.get_device()):
        return mlp(x, w1, b1, w2, b2, activation, card)
