"""The private parts of torch that we use, since no public name serves on all supported releases.

`tests/test_private_names.py` holds each against the installed torch.
"""

from typing import Any

import torch

scaled_mm = torch._scaled_mm  # the FP8 matmul; F.scaled_mm came in torch 2.10
ignoring_subclasses = torch._C.DisableTorchFunctionSubclass  # within it, a subclass's ops are plain


def is_held_by_torch(tensor: Any) -> bool:
    """Whether something besides its Python object holds it, as a view or an autograd graph does."""
    return tensor._use_count() > 1


def shares_storage(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    return torch._C._is_alias_of(tensor, other)  # type: ignore[attr-defined]


def is_inspected_by_compiler() -> bool:
    """Whether torch.compile itself is running, as it does when it examines a graph's inputs."""
    return torch._guards.TracingContext.try_get() is not None


def has_global_forward_hooks() -> bool:
    """Whether the program has registered a forward hook for every module."""
    module = torch.nn.modules.module
    return bool(module._global_forward_hooks or module._global_forward_pre_hooks)


def int_mm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """The INT8 matmul, with INT32 sums."""
    return torch._int_mm(a, b)


def onednn_linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Returns x @ weight.T from oneDNN, to which torch itself gives no fp32 matmul on x86."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


class OnednnInt8:
    """The operand of an INT8 matmul that oneDNN has packed."""

    def __init__(self, codes: torch.Tensor, usual_rows: int) -> None:
        self._packed = torch.ops.onednn.qlinear_prepack(codes, [usual_rows, codes.shape[1]])
        self._one = torch.ones(1, dtype=torch.float32, device="cpu")
        self._zero = torch.zeros(1, dtype=torch.int64, device="cpu")

    def times(self, rows: torch.Tensor, zero_point: int = 0) -> torch.Tensor:
        """Returns (rows - zero_point) @ codes.T in fp32. The rows must be unsigned."""
        operands = rows, 1.0, zero_point, self._packed, self._one, self._zero
        return torch.ops.onednn.qlinear_pointwise(
            *operands, None, 1.0, 0, torch.float32, "none", [], ""
        )


class OnednnInt8Convolution:
    """The same product as a 1 x 1 convolution, which AVX2 also runs from packed weights."""

    _GEOMETRY = [1, 1], [0, 0], [1, 1], 1  # stride, padding, dilation and groups

    def __init__(self, codes: torch.Tensor) -> None:
        self._one = torch.ones(1, dtype=torch.float32, device="cpu")
        self._zero = torch.zeros(1, dtype=torch.int64, device="cpu")
        one_pixel = [1, codes.shape[1], 1, 1]
        self._packed = torch.ops.onednn.qconv_prepack(
            codes[:, :, None, None], self._one, 1.0, 0, *self._GEOMETRY, one_pixel
        )

    def times(self, rows: torch.Tensor) -> torch.Tensor:
        """Returns rows @ codes.T in fp32. The rows must be unsigned."""
        pixels = rows[None, :, None, :].permute(0, 3, 1, 2)
        operands = pixels, 1.0, 0, self._packed, self._one, self._zero
        sums = torch.ops.onednn.qconv2d_pointwise(
            *operands, None, *self._GEOMETRY, 1.0, 0, torch.float32, "none", [], ""
        )
        return sums[0, :, :, 0].T


def has_vnni() -> bool:
    """Whether the CPU has AVX-512 VNNI, and torch's INT8 matmul uses it."""
    return torch.__version__ >= "2.6" and torch.cpu._is_vnni_supported()


def has_avx512_bf16() -> bool:
    """Every CPU with AMX has it too."""
    return torch.cpu._is_avx512_bf16_supported()


def has_cpu_tf32() -> bool:
    """Whether the CPU can round fp32 matmuls to TF32, which torch does from 2.9."""
    return torch.cpu._is_amx_fp16_supported()


def drop_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def free_pinned_memory() -> None:
    if hasattr(torch._C, "_host_emptyCache"):  # torch 2.5 cannot free it
        torch._C._host_emptyCache()


def end_failed_capture(card: int, pool: Any) -> None:
    """Takes the allocator out of capture mode, where a failed CUDA graph leaves it."""
    if hasattr(torch._C, "_cuda_endAllocateToPool"):
        torch._C._cuda_endAllocateToPool(card, pool)
    else:  # its name before torch 2.8
        vars(torch._C)["_cuda_endAllocateCurrentStreamToPool"](card, pool)
    torch._C._cuda_releasePool(card, pool)
