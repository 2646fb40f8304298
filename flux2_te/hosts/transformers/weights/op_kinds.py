"""What a torch function does with a tensor, as far as its name and its arguments say."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

# These need no values, and must get the tensor itself.
BOOKKEEPING = frozenset(
    {
        *("size", "dim", "ndimension", "numel", "nelement", "__len__", "__dir__", "is_shared"),
        *("is_floating_point", "is_complex", "is_signed", "is_inference", "is_same_size"),
        *("requires_grad_", "detach_", "retain_grad", "backward", "grad", "register_hook"),
        *("register_post_accumulate_grad_hook", "_has_compatible_shallow_copy_type"),
    }
)
# These depend on the shape and the dtype alone.
LAYOUT = frozenset(
    {"stride", "is_contiguous", "storage_offset", "element_size", "itemsize", "nbytes"}
)
# These depend on the device and the dtype alone.
PLACE = frozenset(
    {
        *("is_cuda", "is_cpu", "is_mps", "get_device", "is_pinned"),
        *("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"),
    }
)
CONVERSIONS = frozenset({"to", "cuda", "cpu", "type", "float", "half", "bfloat16", "double"})
VIEW_PROPERTIES = frozenset({"T", "mT", "H", "mH", "real"})
# Writes to what these return could not be noticed.
EXPORTS = frozenset({"numpy", "__array__", "__dlpack__"})

_OPERATORS = ("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow", "matmul")
_WRITING_OPERATORS = {"__setitem__", *(f"__i{operator}__" for operator in _OPERATORS)}


def name_of(function: Callable[..., Any]) -> tuple[str, bool]:
    """Returns a function's name, or its property's, and whether it belongs to a property."""
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        return getattr(getattr(function, "__self__", None), "__name__", ""), True
    return name.partition(".")[0], False  # an overload is named as in add_.Tensor


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def written_by(
    function: Callable[..., Any], name: str, values: tuple[Any, ...], named: Mapping[str, Any]
) -> list[Tensor]:
    """Returns the tensors that a call writes to, by torch's conventions."""
    written = list(tensors_in(named.get("out")))
    is_in_place = name.endswith("_") and not name.endswith("__")
    is_collective = str(getattr(function, "__module__", "")).startswith("torch.distributed")
    if is_in_place or is_collective or name in _WRITING_OPERATORS or named.get("inplace"):
        first = values[0] if values else next(iter(named.values()), None)
        written += tensors_in(first)
    return written
