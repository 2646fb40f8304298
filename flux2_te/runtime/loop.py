"""The one batch loop. It splits, halves what does not fit, and gives out only checked results."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, islice, tee

import numpy as np
import torch
from torch import Tensor

from flux2_te.errors import Flux2TEError, OutOfMemory, log
from flux2_te.runtime.engine import Engine
from flux2_te.tokenizer.tokens import Tokens, quote

Fetch = Callable[[], memoryview]  # waits for one prompt's embedding, checks it, and gives its bytes


def _batches(
    engine: Engine, prompts: Iterable[Tokens]
) -> Iterator[tuple[list[Tokens], tuple[Tensor, ...]]]:
    """Launches each batch when it is asked for. A size that has shrunk holds for this call."""
    waiting, size = iter(prompts), engine.plan.batch_size
    while batch := list(islice(waiting, size)):
        results = None
        with suppress(torch.OutOfMemoryError):
            results = engine.run([prompt.ids for prompt in batch])
        if results is not None:
            yield batch, results
            continue
        engine.release_scratch()
        if len(batch) == 1:
            raise OutOfMemory("not even one prompt fits. Free the card, or use --device cpu")
        waiting, size = chain(batch, waiting), len(batch) // 2
        log.warning("the GPU ran out of memory; going on in batches of %d", size)


def _check(engine: Engine, prompt: Tokens, peak: float) -> None:
    if peak < torch.inf:
        return
    fault = (
        f"is not finite: the weights of {engine.spec.checkpoint.name} may hold NaN or be damaged"
    )
    if peak == torch.inf and engine.plan.dtype == "fp16":
        fault = "overflows fp16; use --dtype bf16 or fp32"
    raise Flux2TEError(f"the embedding of {quote(prompt.text)} {fault}")


def on_host(engine: Engine, prompts: Iterable[Tokens]) -> Iterator[list[Fetch]]:
    """For each batch, a call for each prompt. Any thread may make it, and one can fail alone."""

    def fetch(filled: Callable[[], None], prompt: Tokens, rows: Tensor, peak: Tensor) -> memoryview:
        filled()
        _check(engine, prompt, peak.item())
        rows = rows[: len(engine.spec.layout(prompt.uncut).lands)]
        return rows.view(-1).view(torch.uint8).numpy().data

    for batch, results in _batches(engine, prompts):
        copies, filled = engine.download(results)
        yield [partial(fetch, filled, *one) for one in zip(batch, *copies, strict=True)]


def on_device(engine: Engine, texts: Sequence[str]) -> tuple[list[Tokens], list[Tensor]]:
    """The tokens, and the embeddings, mask and text ids, each as one tensor.

    The card idles until the first batch is launched, so all that can come after that does.
    """
    ahead, stream = tee(engine.spec.tokenize.in_steps(texts, engine.plan.batch_size))
    batches = _batches(engine, stream)
    try:
        _, (embeds, peaks) = next(batches)
        prompts = list(ahead)
        mask = engine.spec.mask([prompt.uncut for prompt in prompts])
        if (done := len(embeds)) < len(prompts):
            rest = (0, 0, 0, mask.shape[1] - embeds.shape[1], 0, len(prompts) - done)
            embeds = torch.nn.functional.pad(embeds, rest)
        for _, (part, more) in batches:
            embeds[len(peaks) : len(peaks) + len(part), : part.shape[1]] = part
            peaks = torch.cat([peaks, more])
        text_ids = np.zeros((*mask.shape, 4), np.int64)
        text_ids[..., 3] = np.arange(mask.shape[1])
        described = [engine.send(torch.from_numpy(array)) for array in (mask, text_ids)]
    except torch.OutOfMemoryError:
        raise OutOfMemory("the results do not fit: encode fewer prompts in one call") from None
    for prompt, peak in zip(prompts, peaks.tolist(), strict=True):  # the one wait for the device
        _check(engine, prompt, peak)
    return prompts, [embeds, *described]


@contextmanager
def explaining_gpu_errors(advice: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise OutOfMemory(advice) from None
    except RuntimeError as error:
        if "CUDA" not in str(error):  # torch, cuBLAS and Triton share no class, only this word
            raise
        raise Flux2TEError(f"the GPU failed: {str(error).splitlines()[0]}") from None
