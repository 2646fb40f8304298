import json

import pytest

from tests.references import run_python

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 120: 99}


@pytest.mark.parametrize("capability", SHARED_KIB)
def test_kernels_compile_within_the_cards_shared_memory(capability):
    limit = SHARED_KIB[capability] * 1024
    run = run_python("-m", "tests.kernels.compile_for", capability, limit)
    assert run.returncode == 0, run.stderr[-3000:]
    shared = json.loads(run.stdout.splitlines()[-1])
    kernels = {"norm_kernel", "rotate_keys_kernel", "attention_kernel", "activation_kernel"}
    kernels |= {"strided_rotary_kernel", "unpack_kernel", "gather_kernel", "pointer_matmul_kernel"}
    kernels |= {"unrotate_kernel", "packed_matmul_kernel", "rotate_kernel"}
    kernels |= {"matvec_kernel", "quantize_chunks_kernel", "token_attention_kernel", "merge_kernel"}
    if capability == 90:
        kernels |= {"matmul_kernel", "activated_matmul_kernel"}
        kernels |= {"thin_qkv_kernel", "thin_parts_kernel", "thin_gate_kernel"}
    assert shared.keys() == kernels
    assert shared["attention_kernel"] > 32 * 1024  # far less if pointers count as unaligned
    assert max(shared.values()) <= limit, shared


def test_the_kernels_for_packed_weights_compile():
    """CI runs this on the oldest Triton too, whose interpreter takes more than its compiler."""
    run = run_python("-m", "tests.kernels.compile_for", 86, 99 * 1024, "only-packed")
    assert run.returncode == 0, run.stderr[-3000:]
    assert len(json.loads(run.stdout.splitlines()[-1])) == 4
