"""The one batch loop. It splits, halves what does not fit, and gives out only checked results."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, chain, islice, tee
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flux2_te.errors import HOST_ADVICE, Flux2TEError, OutOfMemory, log
from flux2_te.model.weights import DTYPES
from flux2_te.planning.no_gpu import no_kernel_image
from flux2_te.runtime.engine import Engine
from flux2_te.spec import Spec
from flux2_te.tokenizer.tokens import Tokens, places_of, quote

Fetch = Callable[[], memoryview]  # waits for one prompt's embedding, checks it, and gives its bytes


def _shortage(error: Exception, advice: str) -> OutOfMemory | None:
    """Returns our error if `error` is a shortage of memory. `advice` is for a GPU."""
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
        return OutOfMemory(HOST_ADVICE, "the machine")
    is_on_a_mac = "MPS backend out of memory" in str(error)  # a plain RuntimeError
    return OutOfMemory(advice) if is_on_a_mac or isinstance(error, torch.OutOfMemoryError) else None


def _fitting(batch: list[Tokens], rows: int) -> int:
    """How many of its first prompts have that many rows at most, once padded to their longest."""
    longest = accumulate((len(prompt.ids) for prompt in batch), max)
    return max(sum(count * most <= rows for count, most in enumerate(longest, 1)), 1)


def _batches(
    engine: Engine, prompts: Iterable[Tokens]
) -> Iterator[tuple[list[Tokens], tuple[Tensor, ...]]]:
    """Launches each batch when it is asked for. A size that has shrunk holds for this call."""
    waiting, size = iter(prompts), engine.plan.batch_size
    usual, put_off = engine.spec.usual_tokens, list[Tokens]()
    while batch := [*put_off, *islice(waiting, size - len(put_off))]:
        count = _fitting(batch, size * usual)
        batch, put_off = batch[:count], batch[count:]
        try:
            layouts = [prompt.layout for prompt in batch if prompt.layout]
            results = engine.run([prompt.ids for prompt in batch], layouts)
        except (RuntimeError, MemoryError) as error:
            if (short := _shortage(error, "Free the card, or use --device cpu")) is None:
                raise
        else:
            yield batch, results
            continue
        engine.release_scratch()
        if len(batch) == 1:
            raise OutOfMemory(f"not even one prompt fits. {short.advice}", short.holder)
        waiting, size, put_off = chain(batch, put_off, waiting), len(batch) // 2, []
        log.warning("%s ran out of memory; going on in batches of %d", short.holder, size)


def _check(spec: Spec, prompt: Tokens, peak: float) -> None:
    if peak < torch.inf:
        return
    fault = f"is not finite: the weights of {spec.checkpoint.name} may hold NaN or be damaged"
    if peak == torch.inf and spec.options.dtype == "fp16":
        fault = "overflows fp16; use --dtype bf16 or fp32"
    which = "a prompt" if prompt.layout else quote(prompt.text)  # a host gives only ids
    raise Flux2TEError(f"the embedding of {which} {fault}")


def on_host(engine: Engine, prompts: Iterable[Tokens]) -> Iterator[list[Fetch]]:
    """Yields, for each batch, a call that fetches each prompt. Any thread may make one."""

    def fetch(filled: Callable[[], None], prompt: Tokens, rows: Any, peak: Any) -> memoryview:
        filled()
        _check(engine.spec, prompt, peak.item())
        return rows[: len(engine.spec.layout(prompt.uncut).lands)].reshape(-1).data

    for batch, (embeds, peaks) in _batches(engine, prompts):
        copies, filled = engine.download([embeds.view(torch.uint8), peaks.float()[:, None]])
        arrays = (copy.numpy() for copy in copies)  # each call of torch would give up the GIL
        yield [partial(fetch, filled, *one) for one in zip(batch, *arrays, strict=True)]


def _described(spec: Spec, counts: list[int]) -> list[Tensor]:
    """The mask and the text ids."""
    mask = spec.mask(counts)
    text_ids = np.zeros((*mask.shape, 4), np.int64)
    text_ids[..., 3] = np.arange(mask.shape[1])
    return [torch.from_numpy(mask), torch.from_numpy(text_ids)]


def on_device(engine: Engine, texts: Sequence[str]) -> tuple[list[int], list[Tensor]]:
    """The token counts, and the embeddings, mask and text ids, each as one tensor.

    The card idles until the first batch is launched, so all that can come after that does.
    """
    places = places_of(texts)
    ahead, stream = tee(engine.spec.tokenize.in_steps(list(places), engine.plan.batch_size))
    batches: Iterator[tuple[list[Tokens], tuple[Tensor, ...]]] = _batches(engine, stream)
    try:
        first = batch, (embeds, peaks) = next(batches)
        prompts = {prompt.text: prompt for prompt in ahead}
        counts = [prompts[text].uncut for text in texts]
        described = list(map(engine.send, _described(engine.spec, counts)))
        if len(batch) < len(texts):
            embeds = embeds.new_zeros(*described[0].shape, engine.spec.width)
            peaks, batches = peaks[:0], chain([first], batches)
        del first
        for batch, (part, more) in batches:
            for prompt, rows in zip(batch, part, strict=True):
                for number in places[prompt.text]:
                    embeds[number, : len(rows)] = rows
            peaks = torch.cat([peaks, more])
    except (RuntimeError, MemoryError) as error:
        if short := _shortage(error, ""):
            advice = "the results do not fit: encode fewer prompts in one call"
            raise OutOfMemory(advice, short.holder) from None
        raise
    for prompt, peak in zip(prompts.values(), peaks.tolist(), strict=True):  # the one wait
        _check(engine.spec, prompt, peak)
    return counts, [embeds, *described]


def laid_out(engine: Engine, prompts: Sequence[Tokens]) -> tuple[Tensor, Callable[[], None]]:
    """Runs prompts whose layouts have one length. Returns their rows, and the check of those.

    The check waits for the device, so the caller can do other work first.
    """
    spec, batches = engine.spec, [results for _, results in _batches(engine, prompts)]
    embeds, peaks = map(torch.cat, zip(*batches, strict=True)) if batches[1:] else batches[0]

    def check() -> None:
        for prompt, peak in zip(prompts, peaks.tolist(), strict=True):
            _check(spec, prompt, peak)

    return embeds, check


def from_service(
    spec: Spec, texts: Sequence[str], device: torch.device
) -> tuple[list[int], list[Tensor]]:
    """Returns what `on_device` does, from a service."""
    assert spec.service and spec.options.dtype
    counts, dtype = spec.tokenize.count(texts), DTYPES[spec.options.dtype]
    described = _described(spec, counts)
    embeds = torch.empty(*described[0].shape, spec.width, dtype=dtype, device="cpu")
    rows = embeds.view(len(texts), -1).view(torch.uint8).numpy()

    def keep(number: int, data: memoryview) -> None:
        rows[number, : len(data)], rows[number, len(data) :] = data, 0

    spec.service.encode(spec.options.dtype, texts, keep)
    return counts, [tensor.to(device) for tensor in (embeds, *described)]


@contextmanager
def explaining_gpu_errors(advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if short := _shortage(error, advice):
            raise short from None
        if "CUDA" not in str(error):  # torch, cuBLAS and Triton share no class, only this word
            raise
        if "no kernel image" in str(error):
            raise Flux2TEError(no_kernel_image()) from None
        raise Flux2TEError(f"the GPU failed: {str(error).splitlines()[0]}") from None
