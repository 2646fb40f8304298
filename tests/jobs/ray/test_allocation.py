import random
from contextlib import ExitStack
from dataclasses import replace

import pytest

from flux2_te import Flux2TEError
from flux2_te.checkpoint.containers.synthetic import RandomCheckpoint
from flux2_te.config.options import Options
from flux2_te.config.recipes import KLEIN
from flux2_te.config.shapes import PUBLISHED
from flux2_te.jobs.preflight import Workers
from flux2_te.jobs.ray.allocation import Allocation, Node, allocate, chunk_size, common_precision
from flux2_te.jobs.ray.driver import Driver
from flux2_te.planning.hardware import Gpu, Int8Matmul, Machine
from flux2_te.spec import resolve
from tests.planning.plans import plan_of

HEAD, SMALL, LARGE = Node("h", "", 0, 0), Node("s", "", 8, 0), Node("l", "", 32, 4)
H100, T4 = Machine(Gpu("H100", 90, 2**36)), Machine(Gpu("T4", 75, 2**34))


@pytest.mark.parametrize(
    ("asked", "device", "nodes", "expected"),
    [
        (None, "auto", [HEAD, SMALL, LARGE, LARGE], Allocation(8, None, [LARGE, LARGE])),
        (3, "cuda", [SMALL, LARGE], Allocation(3, None, [LARGE])),
        (None, "auto", [HEAD, SMALL, SMALL], Allocation(2, 8, [SMALL, SMALL])),
        (5, "cpu", [SMALL, LARGE], Allocation(5, 8, [SMALL, LARGE])),
        (2, "cpu", [SMALL, LARGE], Allocation(2, 16, [LARGE])),
    ],
)
def test_allocations(asked, device, nodes, expected):
    assert allocate(asked, device, nodes, "it") == expected


@pytest.mark.parametrize(
    ("asked", "device", "nodes", "message"),
    [
        (5, "auto", [LARGE], "each needs a GPU, and it has 4"),
        (1, "cuda", [SMALL], "it has no GPUs"),
        (9, "auto", [HEAD, SMALL], "each needs a CPU, and it has 8"),
        (None, "auto", [HEAD], "each needs a CPU, and it has 0"),
    ],
)
def test_workers_that_would_wait_for_ever_are_refused(asked, device, nodes, message):
    with pytest.raises(Flux2TEError, match=message):
        allocate(asked, device, nodes, "it")


def test_the_precision_suits_every_card():
    spec = resolve(
        Options(), RandomCheckpoint("4b", replace(PUBLISHED["klein-4b"], vocabulary=272))
    )

    def settle(cards, **options):
        return common_precision(spec.using(**options), cards)

    assert [settle([Machine()]), settle([H100] * 2)] == ["fp32", "bf16"]
    assert settle([H100, T4], precision="fp32") == "fp32"
    for options, message in (
        ({}, "bf16 on H100 and fp16 on T4; name one"),
        ({"precision": "fp8"}, "T4 is sm_75"),
        ({"precision": "fp32", "backend": "triton"}, "T4 is sm_75"),
        ({"precision": "bf16", "max_memory": 2**20}, "Raise --max-memory"),
    ):
        with pytest.raises(Flux2TEError, match=message):
            settle([H100, T4], **options)


def test_int8_on_cpus_is_settled_by_what_each_one_has():
    spec = resolve(Options("tiny", device="cpu", precision="int8"))
    with ExitStack() as stack:
        assert Driver(Workers(1, None), stack).precision(spec) == "int8"
    with pytest.raises(Flux2TEError, match="needs an x86 one"):
        common_precision(spec, [Machine(cpu_int8=Int8Matmul.AVX512_VNNI), Machine()])


def test_auto_on_cpus_is_bf16_only_if_all_have_it():
    spec = resolve(Options("tiny", device="cpu"))
    new = Machine(cpu_has_bf16=True)
    assert common_precision(spec, [new, new]) == "bf16"
    assert common_precision(spec, [new, Machine()]) == "fp32"


def test_chunks_are_whole_batches_and_reach_every_worker():
    draw = random.Random(0)
    for _ in range(500):
        tasks, workers, batch = draw.randint(1, 10**5), draw.randint(1, 64), draw.randint(1, 600)
        size = chunk_size(tasks, Allocation(workers, draw.choice([None, 1]), []), batch)
        assert size % batch == 0 < size <= max(batch, 480)
        assert size == batch or tasks // size >= workers


def test_on_a_card_only_a_given_batch_size_is_sure_to_divide_a_chunk():
    """The limit that docs/ray.md sets on its promise of the same bits."""
    config, workers = PUBLISHED["klein-4b"], Allocation(1, None, [])
    own = plan_of(Options(max_memory=2**31), H100, config, KLEIN).batch_size
    assert chunk_size(200, workers, None) % own and not chunk_size(200, workers, own) % own
