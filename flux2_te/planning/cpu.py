"""What this CPU's matmuls are seen to do.

Its flags do not settle that, since `ONEDNN_MAX_CPU_ISA` and `ATEN_CPU_CAPABILITY` keep torch from
instructions that it has. Nothing is timed, so a busy machine makes the same choices as an idle one.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from flux2_te import torch_private
from flux2_te.planning.hardware import Int8Matmul


@cache
def has_onednn() -> bool:
    """Whether oneDNN has quick kernels here. On an Apple or ARM CPU, torch's defaults are best."""
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return is_x86 and torch.backends.mkldnn.is_available()


@cache
def onednn_is_quickest_in_fp32() -> bool:
    """MKL, which is torch's default, leaves AMD's AVX-512 unused, and takes 2.4 times as long.

    With AVX2 alone, MKL is a fifth quicker.
    """
    return has_onednn() and torch.backends.cpu.get_cpu_capability() == "AVX512"


@cache
def has_bf16() -> bool:
    """Whether bf16 matmuls run on instructions of their own, and so are quicker than fp32's.

    Those take a subnormal number for zero. Where bf16 is widened to fp32, it counts.
    """
    if not (torch_private.has_avx512_bf16() and torch.backends.mkldnn.is_available()):
        return False
    subnormal = torch.ones(32, 64, dtype=torch.int16, device="cpu").view(torch.bfloat16)
    large = torch.full((32, 64), 2.0**100, dtype=torch.bfloat16, device="cpu")
    with torch.autocast("cpu", enabled=False):
        return not F.linear(subnormal, large).any()


def _is_exact(way: Int8Matmul, codes: Tensor) -> bool:
    weight = torch.full((64, codes.shape[1]), 127, dtype=torch.int8, device="cpu")
    truth = 127 * codes.sum(1, keepdim=True).expand(-1, len(weight))
    if way is Int8Matmul.AVX512_VNNI:
        sums = torch_private.int_mm(codes, weight.T)
    else:
        unsigned = weight.view(torch.uint8) + 128
        sums = torch_private.OnednnInt8(codes, len(weight)).times(unsigned, zero_point=128).T
    return torch.equal(sums.long(), truth)


@cache
def int8_matmul() -> Int8Matmul | None:
    """Returns the quickest way whose extreme sums are right. Others saturate in silence."""
    if not has_onednn():
        return None
    full = torch.full((64, 256), 127, dtype=torch.int8, device="cpu")
    full[32:] = -127
    # Each pair has one large code, at a place that varies, so any other pairing would saturate.
    places = torch.randint(
        2, (64, 128, 1), generator=torch.Generator().manual_seed(0), device="cpu"
    )
    paired = full.view(64, 128, 2).scatter(2, places, 0).flatten(1)
    ways = {Int8Matmul.VNNI: full, Int8Matmul.AVX2: paired}
    if torch.backends.cpu.get_cpu_capability() == "AVX512" and torch_private.has_vnni():
        ways = {Int8Matmul.AVX512_VNNI: full} | ways
    for way, codes in ways.items():
        if _is_exact(way, codes):
            return way
    return None
