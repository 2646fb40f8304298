"""Values that are computed when a host reads them, so that unread layers never load."""

from collections.abc import Callable, Iterator
from typing import Any


class Pending:
    """A value that is computed once, when it is first needed."""

    def __init__(self, compute: Callable[[], Any]) -> None:
        self._compute = compute
        self._values: list[Any] = []  # the value, once it is known

    def value(self) -> Any:
        if not self._values:
            self._values.append(self._compute())
        return self._values[0]

    @classmethod
    def __torch_function__(cls, call: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        """Serves calls such as `torch.stack`, which read a tuple's items without asking it."""
        return call(*map(_settled, args), **{k: _settled(v) for k, v in (kwargs or {}).items()})


def _settled(item: Any) -> Any:
    if isinstance(item, PendingTuple):
        return tuple(item)
    return value_of(item)


def value_of(item: Any) -> Any:
    return item.value() if isinstance(item, Pending) else item


class PendingTuple(tuple):
    """A tuple that shows the values of its pending items."""

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return PendingTuple(found) if isinstance(index, slice) else value_of(found)

    def __iter__(self) -> Iterator[Any]:
        return map(value_of, super().__iter__())

    def __add__(self, other: Any) -> Any:
        return tuple(self) + other

    def __radd__(self, other: Any) -> Any:
        return other + tuple(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)
