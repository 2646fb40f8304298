"""How the trunk shares a card with its host."""

import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch

from flux2_te.checkpoint.opening import open_checkpoint
from flux2_te.config.run_settings import GpuMemory, RunSettings
from flux2_te.engine import loader, release
from flux2_te.engine.session import Session
from flux2_te.errors import OutOfMemory
from flux2_te.hosts.trunk.prompt import Prompt
from flux2_te.hosts.trunk.trunk import Trunk
from tests import references as ref
from tests.engine import pretend

NOTHING_HELD = RunSettings(device="cuda:0", batch_size=1, gpu_memory=GpuMemory(offloads=True))
HELD = """
import dataclasses, sys, numpy as np, torch
from flux2_te.checkpoint.containers.synthetic import SHAPES, RandomCheckpoint
from flux2_te.engine.release import leaving_nothing
from tests.hosts.trunk.test_memory import *
model = RandomCheckpoint("4b", dataclasses.replace(SHAPES["klein-4b"], vocabulary=272))
trunk = Trunk(model.name, model.config, model.tensors(3), 0, host := Host())
options, results = dataclasses.replace(NOTHING_HELD, precision=sys.argv[1]), []
for _ in range(3):
    with leaving_nothing():
        results.append(trunk.states([prompt(512)], [1, 3], options)[3].cpu())
    assert host.pinned >= 3 * model.config.layer_parameters
assert torch.equal(results[1], results[2]) and torch.equal(results[0], results[1])
reserved = torch.cuda.memory_reserved(), torch.cuda.max_memory_reserved()
trunk.unload()
assert host.pinned == 0
print(*reserved)
"""


class Host:
    def __init__(self, evictable=0, on_request=0):
        self.evictable, self._on_request, self.asked = evictable, on_request, []
        self.pinned = 0

    def pinnable_bytes(self):
        return 2**32 - self.pinned

    def check_cancelled(self):
        pass

    def count_pinned(self, change):
        self.pinned += change

    def evictable_bytes(self, device):
        return self.evictable

    def make_room(self, size, device):
        self.asked.append(size)
        self.evictable = min(size, self._on_request)


def prompt(rows=9):
    places = np.arange(rows)
    return Prompt(places % 200 + 20, places < 7, places)


@pytest.fixture
def encode(monkeypatch):
    """Plans for a card with 1 MiB free, runs on the CPU, and gives the rows."""
    pretend.card(monkeypatch, 2**20)
    monkeypatch.setattr(
        Session, "_settle", lambda *_: None
    )  # the plan's device is not the asked one
    monkeypatch.setattr(torch.Tensor, "to", _never_to_a_card(torch.Tensor.to))
    model = open_checkpoint("tiny")

    def run(host, **options):
        trunk = Trunk(model.name, model.config, model.tensors(2), 0, host)
        options = replace(NOTHING_HELD, **options)
        return [trunk.states([prompt()], [2], options)[2].float() for _ in range(2)][1]

    return run


def _never_to_a_card(to):
    return lambda x, *given, **named: x if given == ("cuda:0",) else to(x, *given, **named)


@pytest.mark.parametrize(
    ("host", "is_asked", "is_on_the_cpu"),
    [(Host(2**30), False, False), (Host(0, 2**30), True, False), (Host(), True, True)],
)
def test_the_hosts_weights_give_way_before_the_cpu_is_used(
    encode, caplog, host, is_asked, is_on_the_cpu
):
    expected = encode(None, device="cpu")
    assert (encode(host) - expected).norm() < 0.02 * expected.norm()
    assert (bool(host.asked), "encoded on the CPU" in caplog.text) == (is_asked, is_on_the_cpu)


@pytest.mark.parametrize(
    ("host", "overruns", "is_asked", "is_on_the_cpu"),
    [
        (Host(2**31), 1, False, False),
        (Host(2**30, 2**31), 1, True, False),
        (Host(2**32), 3, False, True),
    ],
)
def test_a_load_that_overruns_is_freed_and_planned_again_with_less(
    encode, monkeypatch, caplog, host, overruns, is_asked, is_on_the_cpu
):
    expected = encode(None, device="cpu")
    build_engine, alive, left_free = loader.build_engine, weakref.WeakSet(), []

    def overrunning(stored, plan, retained, gpu, check_cancelled):
        assert not alive
        left_free.append(gpu and 2**20 + host.evictable - gpu.free_bytes)
        engine = build_engine(stored, plan, retained, gpu, check_cancelled)
        if len(left_free) <= overruns:
            alive.add(engine)
            error = OutOfMemory("")  # this frame and the error hold each other, as a future's do
            raise error
        return engine

    monkeypatch.setattr(loader, "build_engine", overrunning)
    assert (encode(host) - expected).norm() < 0.02 * expected.norm()
    assert left_free[:2] == [0, 2**30]
    assert (bool(host.asked), "encoded on the CPU" in caplog.text) == (is_asked, is_on_the_cpu)


def test_a_prompt_that_the_cpu_has_taken_over_can_be_cancelled(encode):
    class Cancelled(Host):
        def check_cancelled(self):
            raise InterruptedError

    with pytest.raises(InterruptedError):
        encode(Cancelled())


def test_a_broken_triton_is_tried_once_and_plain_streamed_layers_need_none(encode, monkeypatch):
    pytest.importorskip("triton")
    tries = []
    monkeypatch.setattr(
        "flux2_te.kernels.warmup.choose_and_compile_ops", lambda *_: tries.append(1) or 1 / 0
    )
    encode(Host(2**30))
    assert tries == []
    encode(Host(2**30), precision="fp32")
    assert tries == [1]


@pytest.mark.parametrize(
    ("before", "added", "is_thorough", "searches"),
    [
        (2**25, 4096, True, []),
        (2**25, 2**23, True, [True]),
        (2**25, 2**23, False, []),
        (4096, 2**23, False, [False]),
    ],
)
def test_the_slow_search_for_graphs_is_rare(monkeypatch, before, added, is_thorough, searches):
    sizes, made = iter([before, before + added]), []
    monkeypatch.setattr(release, "_allocated", lambda: next(sizes))
    monkeypatch.setattr(release, "_drop_workspaces", made.append)
    with release.leaving_nothing(is_thorough):
        pass
    assert made == searches


@pytest.mark.gpu
@pytest.mark.parametrize("allocator", ["native", "cudaMallocAsync"])  # the second is ComfyUI's
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_nothing_is_held_between_prompts_and_the_layers_get_pinned(precision, allocator):
    if precision == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("FP8 needs sm_89")
    run = ref.run_python("-c", HELD, precision, PYTORCH_CUDA_ALLOC_CONF=f"backend:{allocator}")
    assert run.returncode == 0, run.stderr
    between, peak = map(int, run.stdout.split())
    assert between == 0 and peak <= 0.75 * 2**30


@pytest.mark.gpu
def test_only_the_last_calls_results_stay_pinned():
    model = open_checkpoint("tiny")
    trunk = Trunk(model.name, model.config, model.tensors(2))
    settings = RunSettings(device="cuda")
    first = trunk.states([prompt(9)], [2], settings)[2]
    trunk.states([prompt(10)], [2], settings)
    kept = [trunk._results.get(prompt(rows).key()) for rows in (9, 10)]
    assert [rows.is_pinned() for rows in kept] == [False, True]
    assert torch.equal(trunk.states([prompt(9)], [2], settings)[2], first)
