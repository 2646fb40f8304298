"""Plans for machines that people own, with every preset."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from flux2_te.config.options import Options
from flux2_te.config.recipes import DEV, KLEIN
from flux2_te.config.shapes import PUBLISHED
from flux2_te.planning import host
from flux2_te.planning.advice import ways_to_be_faster
from flux2_te.planning.hardware import Gpu, Machine
from flux2_te.planning.needs import Files
from tests.planning.plans import plan_of

GIB = 2**30
LAYERS = {"klein-4b": (27, 202e6), "klein-9b": (27, 386e6), "dev": (30, 1112e6)}  # in 16 bits


def computer(ram, name=None, capability=0, vram=0, amd="", **more):
    """A desktop takes 4 GiB of main memory, and 0.8 GiB of a card's."""
    gpu = name and Gpu(name, capability, int((vram - 0.8) * GIB), amd)
    if amd:
        more["triton_problem"] = "not NVIDIA"
    return Machine(gpu, 0, bool(gpu), host_bytes=(ram - 4) * GIB, host_total=ram * GIB, **more)


# Where the layers of klein-4b, klein-9b and dev are: all on the GPU, or pinned, in files or both.
MACHINES = [
    (computer(16, "GTX 1660", 75, 6), "torch fp32", "both both both"),
    (computer(16, "GTX 1080", 61, 8), "torch fp32", "gpu both both"),
    (computer(16, "RTX 2060", 75, 6), "torch fp16", "both both both"),
    (computer(16, "RTX 2060 Super", 75, 8), "torch fp16", "gpu both both"),
    (computer(32, "RTX 3060", 86, 12), "triton bf16", "gpu gpu both"),
    (computer(16, "RTX 4060", 89, 8), "triton bf16", "gpu both both"),
    (computer(32, "RTX 4060", 89, 8), "triton bf16", "gpu pinned both"),
    (computer(64, "RTX 4090", 89, 24), "triton bf16", "gpu gpu pinned"),
    (computer(32, "RX 7900", 0, 24, "gfx1100"), "torch bf16", "gpu gpu both"),
    (computer(8, mps=True), "torch bf16", "files files files"),
    (computer(16, mps=True), "torch bf16", "gpu gpu files"),
    (computer(64, mps=True), "torch bf16", "gpu gpu gpu"),
]


def plan(machine, preset="klein-4b", sixteen_bits=True, **options):
    recipe = DEV if preset == "dev" else KLEIN
    files = Files(are_sixteen_bits=sixteen_bits)
    return plan_of(Options(**options), machine, PUBLISHED[preset], recipe, files=files)


def place(made):
    if not made.streamed_layers:
        return "gpu"
    if 0 < made.pinned_layers < made.streamed_layers:
        return "both"
    return "pinned" if made.pinned_layers else "files"


@pytest.mark.parametrize(("machine", "how", "places"), MACHINES)
def test_each_preset(machine, how, places):
    plans = [plan(machine, preset) for preset in LAYERS]
    assert {f"{made.backend} {made.precision}" for made in plans} == {how}
    assert " ".join(map(place, plans)) == places


@pytest.mark.parametrize("limit", [None, 3, 8, 24])
@pytest.mark.parametrize("machine", [row[0] for row in MACHINES])
def test_no_memory_is_overcommitted_in_a_container_either(machine, limit):
    if limit:
        free, total = min(machine.host_bytes, (limit - 1) * GIB), limit * GIB
        machine = replace(machine, host_bytes=free, host_total=min(machine.host_total, total))
    for preset, (count, size) in LAYERS.items():
        made = plan(machine, preset)
        kept, pinned = (count - made.streamed_layers) * size, made.pinned_layers * size
        assert kept < (machine.gpu.free_bytes if machine.gpu else machine.host_bytes)
        assert not pinned or (2 * pinned < machine.host_bytes and machine.host_total > 12 * GIB)


def test_beside_an_image_model_16_gb_pin_only_some_layers():
    small, large = (computer(ram, "RTX 4060", 89, 8) for ram in (16, 32))
    assert [place(plan(m, max_memory=768 * 2**20)) for m in (small, large)] == ["both", "pinned"]
    ways = ways_to_be_faster(plan(small, max_memory=768 * 2**20), small)
    assert "quantised file" in ways[0] and "main memory" in ways[1]
    assert not ways_to_be_faster(plan(small), small)


def test_a_card_without_tensor_cores_keeps_16_bits_only_where_the_files_have_them():
    pascal = computer(32, "GTX 1080", 61, 8)
    assert plan(pascal).packed and not plan(pascal).streamed_layers
    assert not plan(pascal, sixteen_bits=False).packed
    assert not plan(computer(32, "Tesla P40", 61, 24)).packed


@pytest.mark.parametrize(
    ("name", "capability", "precision"),
    [
        ("NVIDIA TITAN RTX", 75, "fp16"),
        ("Tesla T4", 75, "fp16"),
        ("Tesla V100-SXM2-16GB", 70, "fp16"),
        ("NVIDIA T400 4GB", 75, "fp32"),
        ("NVIDIA GeForce MX450", 75, "fp32"),
    ],
)
def test_fp16_is_chosen_for_tensor_cores_and_its_results_are_fp32(name, capability, precision):
    made = plan(computer(32, name, capability, 16))
    assert (made.precision, made.dtype) == (precision, "fp32")


def test_emulated_fp8_is_named_and_held_only_where_it_fits():
    made = plan(machine := computer(16), precision="fp8")
    assert "emulated" in made.describe() and "emulated" in ways_to_be_faster(made, machine)[0]
    assert not made.streamed_layers and plan(machine, "dev", precision="fp8").streamed_layers


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, (50, 64)),
        ({"memory.max": "max\n"}, (50, 64)),
        (
            {
                "memory.max": "16\n",
                "memory.current": "15\n",
                "memory.stat": "anon 9\nfile 6\nactive_file 1\ninactive_file 4\n",
            },
            (6, 16),
        ),
        (
            {
                "memory/memory.limit_in_bytes": "16\n",
                "memory/memory.usage_in_bytes": "10\n",
                "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 2\n",
            },
            (8, 16),
        ),
        ({"memory.max": "16", "memory.current": "16", "memory.stat": ""}, (1, 16)),
    ],
)
def test_a_containers_use_counts_but_not_its_cached_files(tmp_path, monkeypatch, files, expected):
    (tmp_path / "memory").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=50, total=64))
    assert host.host_memory() == expected


@pytest.mark.parametrize(("counted", "status", "expected"), [(3, 0, 3), (9, 0, 7), (3, 6, 7)])
def test_on_windows_free_memory_is_nvmls_where_that_is_lower(
    monkeypatch, counted, status, expected
):
    from flux2_te.planning import machine, nvml

    def fill(_, memory):
        memory.contents.free = counted
        return 0

    library = SimpleNamespace(nvmlInit_v2=int, nvmlShutdown=int, nvmlDeviceGetMemoryInfo=fill)
    library.nvmlDeviceGetHandleByUUID = lambda uuid, _: status if uuid == b"GPU-a-b" else 1
    monkeypatch.setattr(nvml, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(nvml.ctypes, "CDLL", {"nvml.dll": library}.__getitem__)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (7, 10))
    for name in ("memory_allocated", "memory_reserved"):
        monkeypatch.setattr(torch.cuda, name, lambda _: 0)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1, raising=False)
    assert machine._free_bytes(0, SimpleNamespace(uuid="a-b", total_memory=10)) == expected


@pytest.mark.gpu
def test_the_real_nvml_finds_the_card(monkeypatch):
    from flux2_te.planning import nvml

    if sys.platform == "linux":
        monkeypatch.setattr(nvml, "_library_name", lambda: "libnvidia-ml.so.1")
    card = torch.cuda.get_device_properties(0)
    held = torch.empty(2**30, dtype=torch.uint8, device="cuda")
    assert 0 < nvml.free_bytes(str(card.uuid)) <= card.total_memory - held.nbytes
