"""What a call on our layers returns."""

from collections.abc import Callable, Iterable, Iterator
from operator import getitem, methodcaller
from typing import Any

import torch
from torch import Tensor

from flux2_te.hosts.trunk.pending import Pending, PendingTuple, value_of


class Output:
    """Reads like transformers' `ModelOutput`: by attribute, by name or by number.

    It is no Mapping, because accelerate would then read every value, the logits too.
    """

    def __init__(self, traced: Any, fields: dict[str, Any], last_hidden_state: Pending) -> None:
        self._traced = traced
        self._fields = fields
        self._last = last_hidden_state

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if torch.compiler.is_compiling():
            return _read_whole(getattr, self, name)
        if name in self._fields:
            return self[name]
        if name == "last_hidden_state":
            return self._last.value()
        value = getattr(self._traced, name)  # None, or another name for one of the fields
        same = (key for key in self._fields if self._traced[key] is value)
        return value if value is None else self[next(same, name)]

    def __getitem__(self, key: Any) -> Any:
        if torch.compiler.is_compiling():
            return _read_whole(getitem, self, key)
        if not isinstance(key, str):
            return self.to_tuple()[key]
        if key in self._traced and key not in self._fields:  # an older name of one of them
            return getattr(self, key)
        return value_of(self._fields[key])

    def __setitem__(self, key: str, value: Any) -> None:
        self._fields[key] = value

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_fields", ()):
            self[name] = value
        else:
            super().__setattr__(name, value)

    def __contains__(self, key: str) -> bool:
        return key in self._fields or key in self._traced

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self._traced)(**self).__reduce__()

    def get(self, key: str, default: Any = None) -> Any:
        if key not in self:
            return default
        return self[key]

    def keys(self) -> Iterable[str]:
        return self._fields.keys()

    def values(self) -> Iterable[Any]:
        return self.to_tuple()

    def items(self) -> Iterable[tuple[str, Any]]:
        return zip(self._fields, self.to_tuple(), strict=True)

    def to_tuple(self) -> PendingTuple:
        return PendingTuple(self._fields.values())

    def to(self, *values: Any, **named: Any) -> "Output":
        """Moves each tensor as it is read. accelerate calls this, to follow the inputs' device."""
        move = methodcaller("to", *values, **named)
        fields = {name: _mapped(move, item) for name, item in self._fields.items()}
        return Output(self._traced, fields, _mapped(move, self._last))


@torch.compiler.disable
def _read_whole(read: Callable[[Output, Any], Any], output: Output, key: Any) -> Any:
    """Serves compiled code, which would take the items of a pending tuple without asking it."""
    value = read(output, key)
    return tuple(value) if isinstance(value, PendingTuple) else value


def _mapped(function: Callable[[Tensor], Tensor], item: Any) -> Any:
    if isinstance(item, PendingTuple):
        return PendingTuple(_mapped(function, each) for each in tuple.__iter__(item))

    def compute() -> Any:
        value = value_of(item)
        return function(value) if isinstance(value, Tensor) else value

    return Pending(compute)
