"""Changes an attribute, or the environment, for the length of a block."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

_MISSING = object()


@contextmanager
def overriding(owner: object, name: str, value: object, *, create: bool = False) -> Iterator[None]:
    """Sets an attribute for a block, and then restores it.

    A missing one raises AttributeError unless `create`, so a library's renaming is not overlooked.
    """
    was_own = name in _own_attributes(owner)
    if was_own:
        original = _own_attributes(owner)[name]  # getattr would unwrap a class's staticmethod
    elif create:
        original = getattr(owner, name, _MISSING)
    else:
        original = getattr(owner, name)
    setattr(owner, name, value)
    # A property, a slot and an nn.Module's child keep the value elsewhere, and are set back.
    hides_inherited = not was_own and name in _own_attributes(owner)
    try:
        yield
    finally:
        if hides_inherited or original is _MISSING:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


def _own_attributes(owner: object) -> Mapping[str, object]:
    return getattr(owner, "__dict__", {})


@contextmanager
def overriding_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables for a block. What the block itself changes is undone too."""
    original = dict(os.environ)
    try:
        os.environ.update(variables)
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original)
