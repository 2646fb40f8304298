"""The blocks of diffusers' modular pipelines, some of which encode in a function of their module.

No attribute can hide such a function, and replacing it in the module would reach every pipeline.
So the block gets a subclass, which runs the caller's own code with that one name bound anew.
"""

import inspect
from collections.abc import Iterator
from functools import cache
from types import FunctionType
from typing import Any


def with_blocks(part: Any) -> Iterator[Any]:
    yield part
    for inner in getattr(part, "sub_blocks", {}).values():
        yield from with_blocks(inner)


def _caller_of(kind: type, function: str) -> str | None:
    for method in ("encode_prompt", "__call__"):
        found = getattr(kind, method, None)
        if inspect.isfunction(found) and function in inspect.unwrap(found).__code__.co_names:
            return method
    return None


def calls(part: Any, name: str) -> bool:
    """Whether `part` encodes with a method or a function of this name."""
    return hasattr(type(part), name) or bool(_caller_of(type(part), name))


def _blank(kind: type, function: str) -> Any:
    return object.__new__(_subclass(kind, function))


@cache
def _subclass(kind: type, function: str) -> type:
    method = str(_caller_of(kind, function))
    theirs = inspect.unwrap(getattr(kind, method))
    static = isinstance(inspect.getattr_static(kind, method), staticmethod)

    def call(self: Any, *values: Any, **named: Any) -> Any:
        names = theirs.__globals__ | {function: getattr(self, function)}
        ours = FunctionType(theirs.__code__, names, None, theirs.__defaults__, theirs.__closure__)
        return ours(*values, **named) if static else ours(self, *values, **named)

    def reduce(self: Any) -> tuple[Any, ...]:
        return _blank, (kind, function), vars(self)

    members = {method: call, function: None, "__reduce__": reduce, "__module__": kind.__module__}
    return type(kind.__name__, (kind,), members)


def hide(part: Any, name: str, ours: Any) -> None:
    """Makes `part`, and no other of its class, call `ours` for the method or function `name`."""
    if not hasattr(type(part), name):
        part.__class__ = _subclass(part.__class__, name)
    setattr(part, name, ours)
