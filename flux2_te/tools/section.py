"""One table of a config, whose values are checked as they are taken."""

import re
import reprlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from flux2_te.errors import Flux2TEError

_KINDS = {str: "text", bool: "true or false", list: "a list", dict: "a table", float: "a number"}
UNKNOWN = "is not known to flux2-te, and may change what the trainer caches"
LIVE = "`flux2-te run` needs no cache, and serves any config"
_OF_TEXT = re.compile(
    r"caption|prompt|trigger|token|encoder|embed|revision|(^|_)text(_|$)|qwen|mistral|krea"
)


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
        value = self.get(key, kind)
        if not value:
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
        """Raises if a setting is on that no cache of ours can serve."""
        if self.values.get(key):
            raise self.error(f"{key} {why}. {LIVE}")

    def unknown(self, known: str, only_of_text: bool = False) -> str | None:
        """Returns a key that is turned on, and is not among the words of `known`.

        A section that holds much besides the model and the captions passes `only_of_text`.
        """
        keys = (str(key) for key, value in self.values.items() if value)
        keys = (key for key in keys if key not in known.split())
        return next((key for key in keys if not only_of_text or _OF_TEXT.search(key)), None)

    def refuse_unknown(self, known: str, only_of_text: bool = False) -> None:
        key = self.unknown(known, only_of_text)
        if key:
            raise self.error(f"{key[:100]} {UNKNOWN}. {LIVE}")
