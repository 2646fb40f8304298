"""The tensors that a program finds in a `TextEncoder`, and what torch's functions do with them.

A `MappedTensor` reports the device and the dtype that the program gave it, while its values stay
in their file. A function that reads it gets a copy on that device. A write gives it and all its
views other values, so one that still shows the stored values has never been changed.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flux2_te.hosts.transformers.weights import op_kinds, streamed_ops, tracking
from flux2_te.hosts.transformers.weights.tracking import TrackedTensor, release
from flux2_te.hosts.transformers.weights.weight import Weight
from flux2_te.torch_private import ignoring_subclasses, is_inspected_by_compiler, shares_storage

DEVICE_TYPES = ("cpu", "cuda", "mps")
Function = Callable[..., Any]
_is_moving_model = ContextVar("is_moving_model", default=False)


class MappedTensor(TrackedTensor):
    @classmethod
    def __torch_function__(
        cls, function: Function, types: object, values: tuple[Any, ...] = (), named: Any = None
    ) -> Any:
        if torch.compiler.is_compiling():
            return _outside_the_graph(function, values, named or {})
        # The linear layers and the norms come first, since a forward has hundreds of each.
        if function is F.linear and len(values) == 3 and _is_only_read(values[1]):
            x, matrix, bias = values
            return streamed_ops.linear(x, matrix.shown, bias)
        if function is Tensor.mul and not named and _is_only_read(values[0]):
            kept = values[0].shown.kept
            if kept is not None:
                return kept * values[1]
        named = named or {}
        if function is F.embedding and _is_only_read(values[1]) and named["max_norm"] is None:
            ids, table = values
            if table.shown.existing_values() is None:
                return streamed_ops.embedding(ids, table.shown)
        if is_inspected_by_compiler():
            return _outside_the_graph(function, values, named)
        name, is_property = op_kinds.name_of(function)
        if values and isinstance(values[0], MappedTensor):
            answer = _without_values(function, name, values, named)
            if answer is not NotImplemented:
                return answer
        if name in op_kinds.BOOKKEEPING or (is_property and name not in op_kinds.VIEW_PROPERTIES):
            with ignoring_subclasses():
                return function(*values, **named)
        if name in op_kinds.EXPORTS and values[0].device.type == "cpu":
            release(values[0])
            return function(*values, **named)
        written = op_kinds.written_by(function, name, values, named)
        if any(isinstance(tensor, MappedTensor) for tensor in written):
            return _write(function, values, named, written)
        return _read(function, values, named)


@torch.compiler.disable
def _outside_the_graph(function: Function, values: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """torch.compile cannot describe a tensor that is not where it says, so this one is released."""
    for tensor in op_kinds.tensors_in([values, list(named.values())]):
        release(tensor)
    return function(*values, **named)


def new_tensor(weight: Weight) -> MappedTensor:
    return tracking.show(tracking.raw_data(weight.placeholder()), MappedTensor, weight)


@contextmanager
def moving_model() -> Iterator[None]:
    """Within the block, `.to()` and its like change only what a tensor reports."""
    token = _is_moving_model.set(True)
    try:
        yield
    finally:
        _is_moving_model.reset(token)


def needs_gradient(*tensors: Tensor) -> bool:
    if not torch.is_grad_enabled():
        return False
    with ignoring_subclasses():
        return any(tensor.requires_grad for tensor in tensors)


def _is_only_read(tensor: object) -> bool:
    """Whether it is a whole weight that has no values yet, and needs none for autograd."""
    if type(tensor) is not MappedTensor or tensor.backing is not None:
        return False
    return not (torch.is_grad_enabled() and needs_gradient(tensor))


def _without_values(function: Function, name: str, values: tuple[Any, ...], named: Any) -> Any:
    """Answers a call that needs no copy on the device, or returns NotImplemented."""
    tensor, *rest = values
    if name in op_kinds.CONVERSIONS and not tensor.is_view:
        return _converted(function, tensor, rest, named)
    if name == "copy_" and rest and _show_the_same(tensor, rest[0]):
        return tensor
    if tensor.backing is not None:
        return NotImplemented
    if name in op_kinds.LAYOUT:
        return function(_without_storage(tensor), *rest, **named)
    if name in op_kinds.PLACE:
        return function(_empty_twin(tensor), *rest, **named)
    if name == "contiguous" and not rest and not named:
        return tensor
    return NotImplemented


def _without_storage(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _empty_twin(tensor: Tensor) -> Tensor:
    return torch.empty([0] * tensor.ndim, dtype=tensor.dtype, device=tensor.device)


def _show_the_same(tensor: MappedTensor, other: object) -> bool:
    if not isinstance(other, MappedTensor) or tensor.is_view or other.is_view:
        return False
    is_same = tensor.shown.stored is other.shown.stored and tensor.dtype == other.dtype
    return is_same and not needs_gradient(tensor, other)


def _converted(function: Function, tensor: MappedTensor, rest: list[Any], named: Any) -> Any:
    """Moves or casts a whole weight. An empty tensor shows what the arguments ask for."""
    weight = tensor.shown
    before = _empty_twin(tensor)
    after = function(before, *rest, **named)
    if after is before:
        return tensor
    if not isinstance(after, Tensor):  # the name that `.type()` gives
        return after
    if needs_gradient(tensor):
        return NotImplemented
    if after.is_meta:
        return _without_storage(tensor).to(after.dtype)
    keeps_stored_values = after.dtype == weight.dtype or not weight.is_rounded
    can_report = after.device.type in DEVICE_TYPES and after.is_floating_point()
    if _is_moving_model.get() and keeps_stored_values and can_report:
        return new_tensor(weight.moved(after.device, after.dtype))
    if tensor.backing is None:
        return weight.new_copy(after.device).to(after.dtype)
    return NotImplemented


class _Argument(NamedTuple):
    given: MappedTensor
    ordinary: Tensor  # what the function gets in its place
    backing: Tensor  # the whole weight's values, in which that lies
    version: int


def _argument(tensor: MappedTensor) -> _Argument:
    weight = tensor.shown
    if needs_gradient(tensor):
        tracking.prepare_for_autograd(tensor)
    if tensor.backing is not None:
        with ignoring_subclasses():
            ordinary = tensor.as_subclass(Tensor)
        return _Argument(tensor, ordinary, tensor.backing, ordinary._version)
    # Code that looks through the matrices must not leave them all on the card.
    values = None if len(weight.stored.shape) == 2 else weight.owner.resident(weight)
    if values is None:
        values = weight.values()
    return _Argument(tensor, values, values, values._version)


def _with_ordinary_tensors(value: Any, arguments: list[_Argument]) -> Any:
    if isinstance(value, MappedTensor):
        arguments.append(_argument(value))
        return arguments[-1].ordinary
    if type(value) in (list, tuple):
        return type(value)(_with_ordinary_tensors(item, arguments) for item in value)
    return value


def _with_tracked_views(result: Any, arguments: list[_Argument]) -> Any:
    if type(result) in (list, tuple):
        return type(result)(_with_tracked_views(item, arguments) for item in result)
    if type(result) is not Tensor or result.layout != torch.strided:
        return result
    for given, ordinary, backing, _ in arguments:
        if result is ordinary:
            return given
        if shares_storage(result, backing):
            return tracking.track(result, MappedTensor, given.shown, backing, True)
    return result


def _read(function: Function, values: tuple[Any, ...], named: dict[str, Any]) -> Any:
    arguments: list[_Argument] = []
    values = _with_ordinary_tensors(values, arguments)
    named = {name: _with_ordinary_tensors(value, arguments) for name, value in named.items()}
    if not arguments:  # ours lies in a container of an unknown kind
        with ignoring_subclasses():
            return function(*values, **named)
    result = _with_tracked_views(function(*values, **named), arguments)
    for argument in arguments:
        if argument.ordinary._version != argument.version:  # a write that no name announced
            release(argument.given)
    return result


def _write(
    function: Function, values: tuple[Any, ...], named: dict[str, Any], written: list[Tensor]
) -> Any:
    # Each write makes the weight's other aliases ordinary too, so they are passed over.
    writes = [tracking.Write(tensor) for tensor in written if isinstance(tensor, MappedTensor)]
    result = function(*values, **named)
    for write in writes:
        write.finish()
    return result
