"""Reaches transformers' own `from_pretrained` in a process where we have replaced it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

wants_real = ContextVar("wants_real", default=False)


@contextmanager
def real_loading() -> Iterator[None]:
    token = wants_real.set(True)
    try:
        yield
    finally:
        wants_real.reset(token)
