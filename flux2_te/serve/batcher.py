"""One thread owns the encoder. It takes what is waiting as a batch, and never waits for more."""

from __future__ import annotations

import logging
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, NamedTuple

from flux2_te.errors import Flux2TEError

if TYPE_CHECKING:
    from flux2_te.runtime.engine import Engine

log = logging.getLogger("flux2_te")

MAX_WAITING = 256  # prompts


class Busy(Exception):
    """The request could be sent again later."""


class _Item(NamedTuple):
    text: str
    ids: list[int]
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

    def submit(self, texts: Sequence[str], ids: Sequence[list[int]]) -> list[Future[memoryview]]:
        """Accepts all of these prompts or none. Each result is one embedding's bytes."""
        with self._admitting:
            if self.engine is None:
                raise Busy("the model is not ready")
            if self._waiting.qsize() + len(texts) > MAX_WAITING:
                raise Busy(f"the queue is full: at most {MAX_WAITING} prompts may wait")
            items = [_Item(text, some, Future()) for text, some in zip(texts, ids, strict=True)]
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
                engine.trunk.run([[0]] * min(warm, size))
            self.engine = engine
            log.info("ready")
            while (batch := self._take(size)) is not None:
                if batch:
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
    import torch

    try:
        embeds, peaks = engine.trunk.run([item.ids for item in batch])
    except torch.OutOfMemoryError:
        embeds = None
    if embeds is None:
        engine.trunk.release_scratch()
        if len(batch) == 1:
            return batch[0].result.set_exception(Busy("the GPU is out of memory"))
        _encode(engine, batch[: len(batch) // 2])
        return _encode(engine, batch[len(batch) // 2 :])
    embeds = embeds.to("cpu", non_blocking=embeds.is_cuda)
    for item, rows, peak in zip(batch, embeds, peaks.tolist(), strict=True):  # tolist waits
        try:
            engine.check_result([item.text], [peak])
            item.result.set_result(rows.view(-1).view(torch.uint8).numpy().data)
        except Flux2TEError as error:
            item.result.set_exception(error)
