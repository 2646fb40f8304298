"""One thread runs the engine. It takes what is waiting as a batch, and never waits for more."""

from __future__ import annotations

import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

from flux2_te.config.run_settings import DTYPE_BYTES
from flux2_te.errors import Flux2TEError, NoRoom, OutOfMemory, log
from flux2_te.spec import Spec
from flux2_te.text.local import LocalEmbedder
from flux2_te.tokenizer.tokens import Tokens

if TYPE_CHECKING:
    from flux2_te.engine.loop import Fetch

    _Launched = list[tuple[Future[memoryview], Fetch | Exception]]

MAX_WAITING = 256  # prompts
# Every size up to this gets a graph, so that launches need not compete with replies for Python. It
# also leaves the card work to do while the last batch's clients read their replies and ask again.
_GRAPHED_BATCH = 4
_BATCH_BYTES = 2**28  # of results, past which a batch takes no further prompt
_AHEAD = 2  # batches on the card


class Busy(Exception):
    """The request could be sent again later."""


class _Item(NamedTuple):
    prompt: Tokens
    result: Future[memoryview]


class Batcher:
    def __init__(
        self,
        embedder: LocalEmbedder,
        on_failure: Callable[[], None],
        idle_seconds: float | None = None,
        wait_for_room: Callable[[], object] = lambda: None,
    ) -> None:
        self._wait_for_room = wait_for_room  # for more results, beside those not yet sent
        self.spec: Spec | None = None  # the engine's, from when it is first ready
        self.finished = 0  # batches, by which a client tells a slow service from a stalled one
        self.failure: BaseException | None = None
        self._embedder = embedder
        self._on_failure = on_failure
        self._idle = idle_seconds
        self._waiting: queue.SimpleQueue[_Item | None] = queue.SimpleQueue()
        self._admitting = threading.Lock()
        self._thread = threading.Thread(target=self._work)

    @property
    def is_loaded(self) -> bool:
        return self.spec is not None and self._embedder.session.loaded is not None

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
            if self.spec is None:
                raise Busy("the model is not ready")
            if self._waiting.qsize() + len(prompts) > MAX_WAITING:
                raise Busy(f"the queue is full: at most {MAX_WAITING} prompts may wait")
            items = {prompt.text: _Item(prompt, Future()) for prompt in prompts}  # each once
            for item in items.values():
                self._waiting.put(item)
        return [items[prompt.text].result for prompt in prompts]

    def _next(self) -> _Item | None:
        if self.is_loaded:
            with suppress(queue.Empty):
                return self._waiting.get(timeout=self._idle)
            self._embedder.unload()
            log.info("idle: the model is unloaded")
        return self._waiting.get()

    def _result_bytes(self, item: _Item | None) -> int:
        if item is None or self.spec is None:
            return 0
        (rows,) = self.spec.row_counts([item.prompt.uncut])
        return rows * self.spec.width * DTYPE_BYTES[str(self.spec.options.dtype)]

    def _take(self, most: int) -> list[_Item] | None:
        """Takes a batch from the queue, less what was cancelled. None means stop."""
        items = [self._next()]
        self._wait_for_room()
        size = self._result_bytes(items[0])
        while len(items) < most and size < _BATCH_BYTES and not self._waiting.empty():
            items.append(self._waiting.get())
            size += self._result_bytes(items[-1])
        if items[-1] is None:
            self._waiting.put(None)
        if items == [None]:
            return None
        return [item for item in items if item and item.result.set_running_or_notify_cancel()]

    def _begin(self) -> int:
        """Loads the model, captures the usual batches' graphs, and gives the batch size."""
        self._embedder.load()
        spec = self._embedder.spec
        plan = self._embedder.engine().plan
        size = plan.batch_size
        warming_sizes = [1]
        if plan.graphs and spec.recipe.has_fixed_rows(spec.tokenize.limit):
            size = min(size, _GRAPHED_BATCH)
            warming_sizes = [*range(1, size + 1)] * 2  # a shape gets its graph the second time
        ids = [0] * (1 + spec.recipe.dropped)
        for count in warming_sizes:
            blanks = [_Item(Tokens("", ids, len(ids)), Future()) for _ in range(count)]
            _await(_launch(self._embedder, blanks))
        _ = spec.fingerprint  # read once here, and not for every reply
        self.spec = spec
        log.info("ready")
        return size

    def _start(self, batch: list[_Item]) -> _Launched:
        try:
            self._embedder.load()
        except NoRoom:
            refusal = Busy("the GPU has no room to load the model again")
            return [(item.result, refusal) for item in batch]
        except Flux2TEError as error:  # its files have changed
            for item in batch:
                item.result.set_exception(Flux2TEError(f"{error}; the service is stopping"))
            raise
        return _launch(self._embedder, batch)

    def _has_graphs(self) -> bool:
        engine = self._embedder.session.loaded
        return engine is not None and engine.plan.graphs

    def _serve(self, size: int, taken: list[_Item]) -> None:
        """Runs batches until told to stop. The card gets its next work before replies are sent."""
        flying: deque[_Launched] = deque()

        def launch() -> bool:
            batch = self._take(size)
            if batch is not None:
                taken.extend(batch)
                flying.append(self._start(batch))
            return batch is not None

        def run_ahead() -> None:
            while self._has_graphs() and len(flying) < _AHEAD:
                if self._waiting.empty() or not launch():
                    return

        while flying or launch():
            run_ahead()
            outcomes = _await(flying.popleft())
            run_ahead()
            for result, outcome in outcomes:
                if isinstance(outcome, Exception):
                    result.set_exception(outcome)
                else:
                    result.set_result(outcome)
            outcomes.clear()
            self.finished += 1
            taken[:] = [item for item in taken if not item.result.done()]

    def _work(self) -> None:
        taken: list[_Item] = []
        try:
            self._serve(self._begin(), taken)
        except BaseException as error:  # the card's state is unknown, so the service ends
            with self._admitting:
                self.spec = None
                self.failure = error
            self._on_failure()
            refusal = Busy("the encoder failed, and the service is stopping")
            for batch in chain([taken], iter(lambda: self._take(MAX_WAITING), None)):
                for item in (item for item in batch if not item.result.done()):
                    item.result.set_exception(refusal)


def _launch(embedder: LocalEmbedder, batch: list[_Item]) -> _Launched:
    from flux2_te.engine.loop import run_to_host

    fetches: list[Fetch | Exception] = []
    requests = [embedder.make_request(item.prompt) for item in batch]
    with suppress(OutOfMemory):
        fetches.extend(chain.from_iterable(run_to_host(embedder.engine(), requests)))
    fetches += [Busy("the device is out of memory")] * (len(batch) - len(fetches))
    return list(zip((item.result for item in batch), fetches, strict=True))


def _await(launched: _Launched) -> list[tuple[Future[memoryview], memoryview | Exception]]:
    def outcome(fetch: Fetch | Exception) -> memoryview | Exception:
        try:
            return fetch if isinstance(fetch, Exception) else fetch()
        except Flux2TEError as error:
            return error

    return [(result, outcome(fetch)) for result, fetch in launched]
