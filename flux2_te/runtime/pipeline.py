"""Keeps the device busy while threads write what it has finished, with few batches in flight."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress

from flux2_te.runtime.engine import Engine
from flux2_te.runtime.loop import Fetch, explaining_gpu_errors, on_host
from flux2_te.tokenizer.tokens import places_of

Write = Callable[[int, memoryview], None]  # a prompt's number, and its embedding's bytes
Writes = list[Future[None]]  # of one batch

_WRITERS = 8


class Pipeline:
    """Encodes to writer threads. One caller's first batches overlap another's last writes."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._turn = threading.Lock()
        self._flying: deque[Writes] = deque()  # every thread's
        self._depth = 1 if engine.plan.streamed_layers else 2  # streamed batches are large and slow

    def encode(
        self, texts: Sequence[str], write: Write, advance: Callable[[int], object] = lambda _: None
    ) -> None:
        """Call `write` for each text from a writer thread."""
        places = places_of(texts)
        prompts = self.engine.spec.tokenize.in_steps(list(places), self.engine.plan.batch_size)
        ours = deque[Writes]()
        numbers = iter(places.values())

        def finish(number: int, fetch: Fetch) -> None:
            write(number, fetch())

        def land(keep: int) -> None:
            while len(ours) > keep:
                advance(len([future.result() for future in ours.popleft()]))

        pool = ThreadPoolExecutor(_WRITERS)
        try:
            with explaining_gpu_errors("free the card, or use --device cpu"):
                with self._turn:
                    for batch in on_host(self.engine, prompts):
                        writes = [pool.submit(finish, n, f) for f in batch for n in next(numbers)]
                        ours.append(writes)
                        self._flying.append(ours[-1])
                        self._settle()
                        land(self._depth)
                land(0)
        finally:
            pool.shutdown(cancel_futures=True)

    def _settle(self) -> None:
        while len(self._flying) > self._depth:
            for future in self._flying.popleft():
                with suppress(CancelledError):  # by a call that failed
                    future.exception()
