"""What a call of the stand-in returns."""

from collections.abc import Iterable, Iterator
from typing import Any

from flux2_te.hosts.trunk.pending import Pending, PendingTuple, value_of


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
        return value_of(self._fields[key]) if isinstance(key, str) else self.to_tuple()[key]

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
