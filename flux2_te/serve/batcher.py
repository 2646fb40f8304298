"""One thread owns the engine. It takes what is waiting as a batch, and never waits for more."""

from __future__ import annotations

import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

from flux2_te.errors import Flux2TEError, OutOfMemory, log
from flux2_te.tokenizer.tokens import Tokens

if TYPE_CHECKING:
    from flux2_te.runtime.engine import Engine

MAX_WAITING = 256  # prompts


class Busy(Exception):
    """The request could be sent again later."""


class _Item(NamedTuple):
    prompt: Tokens
    result: Future[memoryview]


class Batcher:
    def __init__(self, load: Callable[[], Engine], on_failure: Callable[[], None]) -> None:
        self.engine: Engine | None = None  # while it is ready
        self.failure: BaseException | None = None
        self._load, self._on_failure = load, on_failure
        self._waiting: queue.SimpleQueue[_Item | None] = queue.SimpleQueue()
        self._admitting = threading.Lock()
        self._thread = threading.Thread(target=self._work)

    def __enter__(self) -> Batcher:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        """Finishes what was accepted."""
        self._waiting.put(None)
        self._thread.join()

    def submit(self, prompts: Sequence[Tokens]) -> list[Future[memoryview]]:
        """Accepts all of these prompts or none. Each result is one embedding's bytes."""
        with self._admitting:
            if self.engine is None:
                raise Busy("the model is not ready")
            if self._waiting.qsize() + len(prompts) > MAX_WAITING:
                raise Busy(f"the queue is full: at most {MAX_WAITING} prompts may wait")
            items = [_Item(prompt, Future()) for prompt in prompts]
            for item in items:
                self._waiting.put(item)
        return [item.result for item in items]

    def _take(self, most: int) -> list[_Item] | None:
        """None once it is time to stop. What a client has cancelled is dropped."""
        items = [self._waiting.get()]
        while len(items) < most and not self._waiting.empty():
            items.append(self._waiting.get())
        if items == [None]:
            return None
        if items[-1] is None:
            self._waiting.put(None)
        return [item for item in items if item and item.result.set_running_or_notify_cancel()]

    def _work(self) -> None:
        batch: list[_Item] | None = []
        try:
            engine = self._load()
            size = engine.plan.batch_size
            for warm in (1, 2, 3, size) * 2 if engine.plan.graphs else ():  # captures their graphs
                blanks = [_Item(Tokens("", [0], 1), Future()) for _ in range(min(warm, size))]
                _encode(engine, blanks)
            self.engine = engine
            log.info("ready")
            while (batch := self._take(size)) is not None:
                _encode(engine, batch)
        except BaseException as error:  # the card's state is unknown, so the service ends
            with self._admitting:
                self.engine, self.failure = None, error
            self._on_failure()
            while batch is not None:
                for item in (item for item in batch if not item.result.done()):
                    item.result.set_exception(
                        Busy("the encoder failed, and the service is stopping")
                    )
                batch = self._take(MAX_WAITING)


def _encode(engine: Engine, batch: list[_Item]) -> None:
    from flux2_te.runtime.loop import on_host

    results = deque(item.result for item in batch)
    try:
        for fetch in chain.from_iterable(on_host(engine, [item.prompt for item in batch])):
            try:
                results[0].set_result(fetch())
            except Flux2TEError as error:
                results[0].set_exception(error)
            results.popleft()
    except OutOfMemory:
        for result in results:
            result.set_exception(Busy("the GPU is out of memory"))
