"""Keeps the device busy while threads write what it has finished, with few batches in flight."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from flux2_te.engine.request import Request
from flux2_te.text.embedder import Advance, Write
from flux2_te.tokenizer.tokens import places_of

if TYPE_CHECKING:
    from flux2_te.engine.engine import Engine
    from flux2_te.engine.loop import Fetch

Writes = list[Future[None]]  # of one batch
_WRITERS = 8


class Writing:
    """One caller's texts, and those of its batches that threads are still writing."""

    def __init__(
        self,
        texts: Sequence[str],
        write: Write,
        advance: Advance,
        pool: ThreadPoolExecutor,
        all_callers: deque[Writes],
    ) -> None:
        self._places = places_of(texts)
        self.distinct_texts = list(self._places)
        self._write = write
        self._advance = advance
        self._pool = pool
        self._all_callers = all_callers
        self._own: deque[Writes] = deque()

    def launch(self, engine: Engine, requests: Iterable[Request]) -> None:
        """Runs one request for each distinct text. It returns before the last are written."""
        from flux2_te.engine.loop import run_to_host

        most_in_flight = 1 if engine.plan.streamed_layers else 2  # streamed batches are large
        places = iter(self._places.values())
        for batch in run_to_host(engine, requests):
            writes = []
            for fetch in batch:
                writes += [self._pool.submit(self._finish, place, fetch) for place in next(places)]
            self._own.append(writes)
            self._all_callers.append(writes)
            self._wait_for_all_callers(most_in_flight)
            self.wait(most_in_flight)

    def _finish(self, place: int, fetch: Fetch) -> None:
        self._write(place, fetch())

    def _wait_for_all_callers(self, most_in_flight: int) -> None:
        while len(self._all_callers) > most_in_flight:
            for future in self._all_callers.popleft():
                with suppress(CancelledError):  # by a call that failed
                    future.exception()

    def wait(self, most_in_flight: int) -> None:
        """Waits for its oldest batches, and raises their errors."""
        while len(self._own) > most_in_flight:
            writes = self._own.popleft()
            for future in writes:
                future.result()
            self._advance(len(writes))


class Writers:
    """One caller's first batches may overlap another's last writes."""

    def __init__(self) -> None:
        self._in_flight: deque[Writes] = deque()

    @contextmanager
    def writing(self, texts: Sequence[str], write: Write, advance: Advance) -> Iterator[Writing]:
        """The block launches the batches. Leaving it waits until all are written."""
        from flux2_te.engine.gpu_errors import explaining_gpu_errors

        pool = ThreadPoolExecutor(_WRITERS)
        writing = Writing(texts, write, advance, pool, self._in_flight)
        try:
            with explaining_gpu_errors("free the card, or use --device cpu"):
                yield writing
                writing.wait(0)
        finally:
            pool.shutdown(cancel_futures=True)
