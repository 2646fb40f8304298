"""Runs code when a program imports a module. It is imported as Python starts, so it is small."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Patch = Callable[[ModuleType], None]


class _Watcher:
    """A finder that finds nothing itself, and patches a module once that has been run."""

    def __init__(self) -> None:
        self.patches: dict[str, list[Patch]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.patches:
            return None
        others = [finder for finder in sys.meta_path if finder is not self]
        others = [finder for finder in others if hasattr(finder, "find_spec")]
        specs = (finder.find_spec(name, path, target) for finder in others)
        spec: Any = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            for patch in self.patches.pop(module.__name__, []):
                patch(module)

        spec.loader.exec_module = execute_and_patch
        return spec


_watcher = _Watcher()


def when_imported(name: str, patch: Patch) -> None:
    """Calls `patch` with the module now, or as soon as the program has imported it."""
    if name in sys.modules:
        patch(sys.modules[name])
        return
    _watcher.patches.setdefault(name, []).append(patch)
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
