"""The one batch loop. It splits, halves what does not fit, and gives out only checked results."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice, tee
from typing import Any, NamedTuple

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


class _Launched(NamedTuple):
    """A batch that the device may still be computing."""

    prompts: list[Tokens]
    embeds: Tensor  # [prompts, rows, width]
    peaks: Tensor  # one for each prompt, which is finite only if all its values are


def _shortage(error: Exception, gpu_advice: str) -> OutOfMemory | None:
    """Returns our error if `error` is a shortage of memory."""
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
        return OutOfMemory(HOST_ADVICE, "the machine")
    is_on_a_mac = "MPS backend out of memory" in str(error)  # a plain RuntimeError
    if is_on_a_mac or isinstance(error, torch.OutOfMemoryError):
        return OutOfMemory(gpu_advice)
    return None


def _count_that_fits(prompts: list[Tokens], most_rows: int) -> int:
    """Returns how many of the first prompts fit, once padded to their longest. One always does."""
    longest = 0
    for count, prompt in enumerate(prompts, 1):
        longest = max(longest, len(prompt.ids))
        if count * longest > most_rows:
            return max(count - 1, 1)
    return len(prompts)


def _batches(engine: Engine, prompts: Iterable[Tokens]) -> Iterator[_Launched]:
    """Launches each batch when it is asked for. A size that has shrunk holds for this call."""
    waiting = iter(prompts)
    batch_size = engine.plan.batch_size
    candidates: list[Tokens] = []  # taken from `waiting`, and not yet run
    while True:
        candidates += islice(waiting, max(batch_size - len(candidates), 0))
        if not candidates:
            return
        count = _count_that_fits(candidates[:batch_size], batch_size * engine.spec.usual_tokens)
        batch = candidates[:count]
        layouts = [prompt.layout for prompt in batch if prompt.layout]
        try:
            launched = _Launched(batch, *engine.run([prompt.ids for prompt in batch], layouts))
        except (RuntimeError, MemoryError) as error:
            shortage = _shortage(error, "Free the card, or use --device cpu")
            if shortage is None:
                raise
        else:
            del candidates[:count]
            yield launched
            continue
        engine.release_scratch()  # only here has the error let go of the batch's tensors
        if count == 1:
            raise OutOfMemory(f"not even one prompt fits. {shortage.advice}", shortage.holder)
        batch_size = count // 2
        log.warning("%s ran out of memory; going on in batches of %d", shortage.holder, batch_size)


def _check_finite(spec: Spec, prompt: Tokens, peak: float) -> None:
    if peak < torch.inf:
        return
    fault = f"is not finite: the weights of {spec.checkpoint.name} may hold NaN or be damaged"
    if peak == torch.inf and spec.options.dtype == "fp16":
        fault = "overflows fp16; use --dtype bf16 or fp32"
    which = "a prompt" if prompt.layout else quote(prompt.text)  # a host gives only ids
    raise Flux2TEError(f"the embedding of {which} {fault}")


def _check_all_finite(spec: Spec, prompts: Iterable[Tokens], peaks: Tensor) -> None:
    """Waits for the device."""
    for prompt, peak in zip(prompts, peaks.tolist(), strict=True):
        _check_finite(spec, prompt, peak)


def on_host(engine: Engine, prompts: Iterable[Tokens]) -> Iterator[list[Fetch]]:
    """Yields, for each batch, a call that fetches each prompt. Any thread may make one."""

    def fetch(wait: Callable[[], None], prompt: Tokens, rows: Any, peak: Any) -> memoryview:
        wait()
        _check_finite(engine.spec, prompt, peak.item())
        row_count = len(engine.spec.layout(prompt.uncut).lands)
        return rows[:row_count].reshape(-1).data

    for batch in _batches(engine, prompts):
        results = [batch.embeds.view(torch.uint8), batch.peaks.float()[:, None]]
        (embeds, peaks), wait = engine.download(results)
        # As NumPy's arrays, since each call of torch would give up the GIL.
        each_prompt = zip(batch.prompts, embeds.numpy(), peaks.numpy(), strict=True)
        yield [partial(fetch, wait, prompt, rows, peak) for prompt, rows, peak in each_prompt]


def _mask_and_text_ids(spec: Spec, token_counts: list[int]) -> list[Tensor]:
    mask = spec.mask(token_counts)
    text_ids = np.zeros((*mask.shape, 4), np.int64)
    text_ids[..., 3] = np.arange(mask.shape[1])
    return [torch.from_numpy(mask), torch.from_numpy(text_ids)]


def _scatter(batch: _Launched, places: Mapping[str, Sequence[int]], out: Tensor) -> None:
    """Copies each prompt's rows to all its places in `out`."""
    for prompt, rows in zip(batch.prompts, batch.embeds, strict=True):
        for place in places[prompt.text]:
            out[place, : len(rows)] = rows


def on_device(engine: Engine, texts: Sequence[str]) -> tuple[list[int], list[Tensor]]:
    """Returns the token counts, and the embeddings, mask and text ids, each as one tensor.

    The card idles until the first batch is launched, so all that can come after that does.
    """
    spec = engine.spec
    places = places_of(texts)  # a text that comes twice is encoded once
    to_count, to_run = tee(spec.tokenize.in_steps(list(places), engine.plan.batch_size))
    batches = _batches(engine, to_run)
    try:
        first = next(batches)
        prompts = {prompt.text: prompt for prompt in to_count}
        token_counts = [prompts[text].uncut for text in texts]
        mask, text_ids = map(engine.send, _mask_and_text_ids(spec, token_counts))
        embeds = first.embeds
        peaks = first.peaks
        if len(first.prompts) < len(texts):
            embeds = embeds.new_zeros(*mask.shape, spec.width)
            _scatter(first, places, embeds)
        del first  # so that later batches can have its memory
        for batch in batches:
            _scatter(batch, places, embeds)
            peaks = torch.cat([peaks, batch.peaks])
    except (RuntimeError, MemoryError) as error:
        shortage = _shortage(error, "")
        if shortage is None:
            raise
        advice = "the results do not fit: encode fewer prompts in one call"
        raise OutOfMemory(advice, shortage.holder) from None
    _check_all_finite(spec, prompts.values(), peaks)
    return token_counts, [embeds, mask, text_ids]


def laid_out(engine: Engine, prompts: Sequence[Tokens]) -> tuple[Tensor, Callable[[], None]]:
    """Runs prompts whose layouts have one length. Returns their rows, and the check of those.

    The check waits for the device, so the caller can do other work first.
    """
    batches = list(_batches(engine, prompts))
    embeds = batches[0].embeds
    peaks = batches[0].peaks
    if len(batches) > 1:
        embeds = torch.cat([batch.embeds for batch in batches])
        peaks = torch.cat([batch.peaks for batch in batches])
    return embeds, partial(_check_all_finite, engine.spec, prompts, peaks)


def from_service(
    spec: Spec, texts: Sequence[str], device: torch.device
) -> tuple[list[int], list[Tensor]]:
    """Returns what `on_device` does, from a service."""
    assert spec.service and spec.options.dtype
    token_counts = spec.tokenize.count(texts)
    mask, text_ids = _mask_and_text_ids(spec, token_counts)
    embeds = torch.empty(*mask.shape, spec.width, dtype=DTYPES[spec.options.dtype], device="cpu")
    as_bytes = embeds.view(len(texts), -1).view(torch.uint8).numpy()

    def keep(number: int, data: memoryview) -> None:
        as_bytes[number, : len(data)] = data
        as_bytes[number, len(data) :] = 0

    spec.service.encode(spec.options.dtype, texts, keep)
    return token_counts, [tensor.to(device) for tensor in (embeds, mask, text_ids)]


@contextmanager
def explaining_gpu_errors(advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        shortage = _shortage(error, advice)
        if shortage is not None:
            raise shortage from None
        if "CUDA" not in str(error):  # torch, cuBLAS and Triton share no class, only this word
            raise
        if "no kernel image" in str(error):
            raise Flux2TEError(no_kernel_image()) from None
        raise Flux2TEError(f"the GPU failed: {str(error).splitlines()[0]}") from None
