"""Each kind of desktop CPU, in a process where torch is kept to that kind's instructions."""

from pathlib import Path

import pytest
import torch

from tests import references as ref

KINDS = {  # the flag that this CPU needs to stand in, oneDNN's and torch's limits, and what is seen
    "Zen 4": ("avx512_bf16", "ALL", "avx512", "True AVX512_VNNI"),
    "Rocket Lake": ("avx512_vnni", "AVX512_CORE_VNNI", "avx512", "False AVX512_VNNI"),
    "Skylake-X": ("avx512bw", "AVX512_CORE", "avx512", "False AVX2"),
    "Alder Lake": ("avx_vnni", "AVX2_VNNI", "avx2", "False VNNI"),
    "Zen 3": ("avx2", "AVX2", "avx2", "False AVX2"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_matmuls_are_right(kind):
    flag, onednn, aten, seen = KINDS[kind]
    info = Path("/proc/cpuinfo")
    if not info.exists() or flag not in info.read_text().split():
        pytest.skip(f"this CPU is not known to have {flag}")
    if torch.__version__ < "2.6":  # whose own INT8 matmul is a plain loop
        seen = seen.replace("AVX512_VNNI", "VNNI")
    tests = Path(__file__).with_name("test_cpu_matmul.py")
    result = ref.run_python(
        *("-m", "pytest", "-q", "-p", "no:cacheprovider", "--noconftest", tests),
        ONEDNN_MAX_CPU_ISA=onednn,
        ATEN_CPU_CAPABILITY=aten,
        FLUX2_TE_TEST_CPU=seen,
    )
    assert result.returncode == 0, result.stdout[-3000:]
