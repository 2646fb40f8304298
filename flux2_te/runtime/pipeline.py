"""Tokenizing, the device, the copy to the host and the writing, all at once and all bounded."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress

import torch
from torch import Tensor

from flux2_te.runtime.engine import Engine, explaining_gpu_errors

log = logging.getLogger("flux2_te")

Write = Callable[[int, memoryview], None]  # a prompt's number, and its embedding's bytes
Writes = list[Future[None]]  # of one batch

_WRITERS = 8


class _Download:
    """Copies results to the host beside the next batch's compute."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def start(self, results: Sequence[Tensor]) -> tuple[list[Tensor], Callable[[], None]]:
        """The host's tensors, and a function that waits until they are filled."""
        if self._stream is None:
            return [result.cpu() for result in results], lambda: None
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        with torch.cuda.stream(self._stream):
            copies = [result.to("cpu", non_blocking=True) for result in results]
        for result in results:
            result.record_stream(self._stream)
        done = torch.cuda.Event(blocking=True)
        done.record(self._stream)
        return copies, done.synchronize


class Pipeline:
    """Threads take turns at the device, and one's first batches overlap another's last writes."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self._size = engine, engine.plan.batch_size
        self._download, self._turn = _Download(engine.trunk.device), threading.Lock()
        self._flying: deque[Writes] = deque()  # every thread's
        self._depth = 1 if engine.plan.streamed_layers else 2  # streamed batches are large and slow

    def encode(
        self, texts: Sequence[str], write: Write, advance: Callable[[int], object] = int
    ) -> None:
        """Call `write` for each text from a writer thread, once its embedding has been checked."""

        def finish(number: int, embeds: Tensor, peak: Tensor, filled: Callable[[], None]) -> None:
            filled()
            self.engine.check_result([texts[number]], [peak.item()])
            write(number, embeds.view(-1).view(torch.uint8).numpy().data)

        ours: deque[Writes] = deque()

        def land(keep: int) -> None:
            while len(ours) > keep:
                advance(len([future.result() for future in ours.popleft()]))

        pool = ThreadPoolExecutor(_WRITERS)
        advice = "not even one prompt fits. Free the card, or use --device cpu"
        try:
            with explaining_gpu_errors(advice):
                with self._turn:
                    for first, (embeds, peaks), filled in self._launch(texts):
                        rows = enumerate(zip(embeds, peaks, strict=True), first)
                        ours.append([pool.submit(finish, n, *row, filled) for n, row in rows])
                        self._flying.append(ours[-1])
                        self._settle(self._depth)
                        land(self._depth)
                land(0)
        finally:
            pool.shutdown(cancel_futures=True)

    def _settle(self, keep: int) -> None:
        while len(self._flying) > keep:
            for future in self._flying.popleft():
                with suppress(CancelledError):  # by a call that failed
                    future.exception()

    def _launch(
        self, texts: Sequence[str]
    ) -> Iterator[tuple[int, list[Tensor], Callable[[], None]]]:
        """Each batch's first number, its results on the host, and the wait for them."""
        engine, done = self.engine, 0
        while done < len(texts):
            batch = [tokens.ids for tokens in engine.spec.tokenize(texts[done : done + self._size])]
            try:
                results, filled = self._download.start(engine.trunk.run(batch))
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise
                self._size = len(batch) // 2
                log.warning("the GPU ran out of memory; going on in batches of %d", self._size)
            if len(batch) > self._size:  # here, since the handler's traceback holds the tensors
                self._settle(0)
                engine.trunk.release_scratch()
                continue
            yield done, results, filled
            done += len(batch)
