"""The one batch loop. It forms batches, halves what does not fit, and checks the results."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flux2_te.engine.engine import Engine
from flux2_te.engine.gpu_errors import as_out_of_memory
from flux2_te.engine.request import Request
from flux2_te.errors import Flux2TEError, OutOfMemory, log

Fetch = Callable[[], memoryview]  # waits for one request's result, checks it, and gives its bytes


class Check(NamedTuple):
    """Whether a batch's results are finite. It holds none of them."""

    requests: list[Request]
    peaks: Tensor  # one for each request, which is finite only if all its values are
    model: str
    dtype: str

    def of_all(self) -> None:
        """Waits for the device, and raises if a result is not finite."""
        for request, peak in zip(self.requests, self.peaks.tolist(), strict=True):
            self.of_one(request, peak)

    def of_one(self, request: Request, peak: float) -> None:
        if peak < torch.inf:
            return
        fault = f"is not finite: the weights of {self.model} may hold NaN or be damaged"
        if peak == torch.inf and self.dtype == "fp16":
            fault = "overflows fp16; use --dtype bf16 or fp32"
        raise Flux2TEError(f"the embedding of {request.name} {fault}")


class Launched(NamedTuple):
    """A batch that the device may still be computing."""

    embeds: Tensor  # [requests, rows, width]
    check: Check  # which must pass before they are given out


def _next_batch(candidates: list[Request], most_rows: int) -> list[Request]:
    """Returns the first requests that can run together and fit. The very first always does."""
    first = candidates[0]
    longest = first.rows
    batch = [first]
    for request in candidates[1:]:
        longest = max(longest, request.rows)
        if (len(batch) + 1) * longest > most_rows or not request.can_join(first):
            break
        batch.append(request)
    return batch


def run_batches(engine: Engine, requests: Iterable[Request]) -> Iterator[Launched]:
    """Launches each batch when it is asked for. A size that has shrunk holds for this call."""
    waiting = iter(requests)
    batch_size = engine.plan.batch_size
    candidates: list[Request] = []  # taken from `waiting`, and not yet run
    while True:
        candidates += islice(waiting, max(batch_size - len(candidates), 0))
        if not candidates:
            return
        batch = _next_batch(candidates[:batch_size], batch_size * engine.plan.workload.rows)
        try:
            embeds, peaks = engine.run(batch)
        except (RuntimeError, MemoryError) as error:
            shortage = as_out_of_memory(error, "Free the card, or use --device cpu")
            if shortage is None:
                raise
        else:
            del candidates[: len(batch)]
            yield Launched(embeds, Check(batch, peaks, engine.weights.name, engine.plan.dtype))
            continue
        engine.release_scratch()  # only here has the error let go of the batch's tensors
        if len(batch) == 1:
            raise OutOfMemory(f"not even one prompt fits. {shortage.advice}", shortage.holder)
        batch_size = len(batch) // 2
        log.warning("%s ran out of memory; going on in batches of %d", shortage.holder, batch_size)


def _fetch(
    wait: Callable[[], None], check: Check, request: Request, rows: Any, peak: Any
) -> memoryview:
    wait()
    check.of_one(request, peak.item())
    return rows[: len(request.layout.sources)].reshape(-1).data


def run_to_host(engine: Engine, requests: Iterable[Request]) -> Iterator[list[Fetch]]:
    """Yields, for each batch, a call that fetches each result. Any thread may make one."""
    for embeds, check in run_batches(engine, requests):
        on_device = [embeds.view(torch.uint8), check.peaks.float()[:, None]]
        (as_bytes, peaks), wait = engine.download(on_device)
        # As NumPy's arrays, since each call of torch would give up the GIL.
        results = zip(check.requests, as_bytes.numpy(), peaks.numpy(), strict=True)
        yield [partial(_fetch, wait, check, *result) for result in results]
