"""Tokenizing, the device, the copy to the host and the writing, all at once and all bounded."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from flux2_te.engine import Engine, explaining_gpu_errors

log = logging.getLogger("flux2_te")

Write = Callable[[int, memoryview], None]  # a prompt's number, and its embedding's bytes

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


def encode_each(
    engine: Engine, texts: Sequence[str], write: Write, advance: Callable[[int], None]
) -> None:
    """Encode `texts`, and call `write` for each from a writer thread, once it has been checked."""
    download, size = _Download(engine.trunk.device), engine.plan.batch_size

    def finish(number: int, embeds: Tensor, peak: Tensor, wait: Callable[[], None]) -> None:
        wait()
        engine.check_result([texts[number]], [peak.item()])
        write(number, embeds.view(-1).view(torch.uint8).numpy().data)

    flying: deque[list[Future[None]]] = deque()

    def land(keep: int) -> None:
        while len(flying) > keep:
            advance(len([future.result() for future in flying.popleft()]))

    done = 0
    pool = ThreadPoolExecutor(_WRITERS)
    try:
        with explaining_gpu_errors("not even one prompt fits. Free the card, or use --device cpu"):
            while done < len(texts):
                batch = [tokens.ids for tokens in engine.spec.tokenize(texts[done : done + size])]
                try:
                    (embeds, peaks), wait = download.start(engine.trunk.run(batch))
                except torch.OutOfMemoryError:
                    if len(batch) == 1:
                        raise
                    size = len(batch) // 2
                    log.warning("the GPU ran out of memory; going on in batches of %d", size)
                if len(batch) > size:  # here, since the handler's traceback holds the tensors
                    land(0)
                    engine.trunk.release_scratch()
                    continue
                rows = enumerate(zip(embeds, peaks, strict=True), done)
                flying.append([pool.submit(finish, number, *row, wait) for number, row in rows])
                done += len(batch)
                land(1 if engine.plan.streamed_layers else 2)  # streamed batches are large and slow
            land(0)
    finally:
        pool.shutdown(cancel_futures=True)
