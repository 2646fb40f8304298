"""Tells a slow service from a stalled one, while a request waits for its reply."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from flux2_te.errors import Flux2TEError, log

LOOK_SECONDS = 5.0  # before the first question for the service's health, and between two
STALL_SECONDS = 900.0  # in which it finishes no batch. A CPU can take minutes over one.
_TELL_SECONDS = 60.0


@contextmanager
def watching(url: str, progress: Callable[[], object], abort: Callable[[], None]) -> Iterator[None]:
    """Calls `abort` if the service stalls, and then raises with the cause.

    `progress` asks the service for a value that changes as it works, and raises if it is silent.
    """
    ended = threading.Event()
    causes = list[str]()

    def watch() -> None:
        began = moved = time.monotonic()
        told = began - _TELL_SECONDS
        seen = None
        while not causes and not ended.wait(LOOK_SECONDS):
            if time.monotonic() - told >= _TELL_SECONDS:
                told = time.monotonic()
                log.info("waiting for the service at %s (%d s)", url, told - began)
            try:
                if seen != (seen := progress()):
                    moved = time.monotonic()
            except TimeoutError:
                causes.append("it no longer answers /health")
            if time.monotonic() - moved > STALL_SECONDS:
                causes.append(f"it has finished nothing in {STALL_SECONDS:g} s")
        if not ended.is_set():
            abort()

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    except Exception:
        if causes:
            raise Flux2TEError(f"the service at {url} has stalled: {causes[0]}") from None
        raise
    finally:
        ended.set()
