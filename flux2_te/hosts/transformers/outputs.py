"""What a call returns. Each value is computed when it is read, so unread layers never load."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any


class Pending:
    """A value that is computed once, when it is first needed."""

    def __init__(self, compute: Callable[[], Any]) -> None:
        self.value = cache(compute)

    @classmethod
    def __torch_function__(cls, call: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        """Serves calls such as `torch.stack`, which read a tuple's items without asking it."""
        return call(*map(_settled, args), **{k: _settled(v) for k, v in (kwargs or {}).items()})


def _settled(item: Any) -> Any:
    if isinstance(item, PendingTuple):
        return tuple(item)
    return _value(item)


def _value(item: Any) -> Any:
    return item.value() if isinstance(item, Pending) else item


class PendingTuple(tuple):
    """A tuple that shows the values of its pending items."""

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return PendingTuple(found) if isinstance(index, slice) else _value(found)

    def __iter__(self) -> Iterator[Any]:
        return map(_value, super().__iter__())

    def __add__(self, other: Any) -> Any:
        return tuple(self) + other

    def __radd__(self, other: Any) -> Any:
        return other + tuple(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


class Output:
    """Reads like transformers' `ModelOutput`: by attribute, by name or by number.

    It is no Mapping, because accelerate would then read every value, the logits too.
    """

    def __init__(self, traced: Any, fields: dict[str, Any], last_hidden_state: Pending) -> None:
        self._traced, self._fields, self._last = traced, fields, last_hidden_state

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in self._fields:
            return self[name]
        if name == "last_hidden_state":
            return self._last.value()
        value = getattr(self._traced, name)  # None, or another name for one of the fields
        same = (key for key in self._fields if self._traced[key] is value)
        return value if value is None else self[next(same, name)]

    def __getitem__(self, key: Any) -> Any:
        return _value(self._fields[key]) if isinstance(key, str) else self.to_tuple()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self._traced)(**self).__reduce__()

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self._fields else default

    def keys(self) -> Iterable[str]:
        return self._fields.keys()

    def values(self) -> Iterable[Any]:
        return self.to_tuple()

    def items(self) -> Iterable[tuple[str, Any]]:
        return zip(self._fields, self.to_tuple(), strict=True)

    def to_tuple(self) -> PendingTuple:
        return PendingTuple(self._fields.values())
