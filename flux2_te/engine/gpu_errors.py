"""Turns torch's errors about memory and about the card into ours."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from flux2_te.errors import HOST_ADVICE, Flux2TEError, OutOfMemory
from flux2_te.planning.no_gpu import no_kernel_image

LOADING_ADVICE = "lower --max-memory, or use --device cpu"


def as_out_of_memory(error: Exception, gpu_advice: str) -> OutOfMemory | None:
    """Returns our error if `error` is a shortage of memory."""
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
        return OutOfMemory(HOST_ADVICE, "the machine")
    is_on_a_mac = "MPS backend out of memory" in str(error)  # a plain RuntimeError
    if is_on_a_mac or isinstance(error, torch.OutOfMemoryError):
        return OutOfMemory(gpu_advice)
    return None


@contextmanager
def explaining_gpu_errors(advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        shortage = as_out_of_memory(error, advice)
        if shortage is not None:
            raise shortage from None
        if "CUDA" not in str(error):  # torch, cuBLAS and Triton share no class, only this word
            raise
        if "no kernel image" in str(error):
            raise Flux2TEError(no_kernel_image()) from None
        raise Flux2TEError(f"the GPU failed: {str(error).splitlines()[0]}") from None
