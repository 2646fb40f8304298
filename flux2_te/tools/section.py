"""One table of a config, whose values are checked as they are taken."""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from flux2_te.errors import Flux2TEError

_KINDS = {str: "text", bool: "true or false", list: "a list", dict: "a table", float: "a number"}


@dataclass(frozen=True)
class Section:
    values: dict[str, Any]
    file: Path
    place: str = ""
    fill: Callable[[str], str] = str  # the trainer's own placeholders

    def error(self, message: str) -> Flux2TEError:
        return Flux2TEError(f"{self.file}{self.place and ', '}{self.place}: {message}")

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        value = self.values.get(key)
        if value is None:
            return default
        if kind is str and isinstance(value, str):
            return self.fill(value)
        if kind is float:  # YAML reads 5e-2 as text, and the trainers as a number
            try:
                return float(value)
            except (TypeError, ValueError, OverflowError):
                pass
        if isinstance(value, kind) or (kind is bool and value in (0, 1)):
            return value
        raise self.error(f"{key} must be {_KINDS[kind]}, not {reprlib.repr(value)}")

    def need(self, key: str, kind: type) -> Any:
        if not (value := self.get(key, kind)):
            raise self.error(f"{key} is missing")
        return value

    def _inner(self, values: dict[str, Any], name: str) -> "Section":
        return replace(self, values=values, place=f"{self.place}{self.place and '.'}{name}")

    def table(self, key: str) -> "Section":
        return self._inner(self.get(key, dict, {}), key)

    def tables(self, key: str) -> list["Section"]:
        items = self.get(key, list, [])
        if not all(isinstance(item, dict) for item in items):
            raise self.error(f"{key} must be a list of tables")
        return [self._inner(item, f"{key}[{number}]") for number, item in enumerate(items)]

    def path(self, key: str) -> Path:
        """Returns a path that exists. As in the trainer, it is taken from the working folder."""
        path = Path(self.need(key, str))
        if "\0" in str(path) or not path.exists():
            message = f"{key} {str(path)!r} does not exist"
            if not path.is_absolute():
                message += (
                    ". As in the trainer, it is taken from the working folder: run both there"
                )
            raise self.error(message)
        return path

    def refuse(self, key: str, why: str) -> None:
        if self.values.get(key):
            raise self.error(f"{key} {why}")
