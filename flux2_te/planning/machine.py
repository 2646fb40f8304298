"""Looks at this machine for the plan."""

import os
import shutil
import sys
import sysconfig
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from flux2_te.config.run_settings import RunSettings
from flux2_te.planning import cpu, nvml
from flux2_te.planning.compute import triton_obstacle
from flux2_te.planning.hardware import Gpu, Machine
from flux2_te.planning.host import host_memory
from flux2_te.planning.no_gpu import nvidia_card, why_unseen
from flux2_te.planning.triton_install import how_to_install_triton


def probe(device: str, idle: bool = False) -> Machine:
    """The machine, as far as `device` concerns it: no other card is opened.

    With `idle` that one is not opened either, and all of its memory counts as free.
    """
    interpreter = is_interpreted()
    problem = _triton_problem(interpreter)
    wants_cuda = device not in ("cpu", "mps")
    count = torch.cuda.device_count() if wants_cuda and torch.cuda.is_available() else 0
    gpu = None
    index = 0
    if count:
        index = int(device[5:]) if ":" in device else torch.cuda.current_device()
    if index < count:
        card = torch.cuda.get_device_properties(index)
        free = card.total_memory if idle else _free_bytes(index, card)
        gpu = _gpu(card, free)
    mps = torch.backends.mps.is_available()
    nvidia = nvidia_card() if wants_cuda and not count else None
    free, total = host_memory()
    return Machine(
        gpu=gpu,
        gpu_index=index,
        gpu_count=count,
        mps=mps,
        triton_problem=problem,
        interpreter=interpreter,
        host_bytes=free,
        host_total=total,
        old_triton=bool(gpu and old_triton()),
        unseen_gpu=nvidia and why_unseen(nvidia, torch.version.cuda),
        cpu_has_bf16=gpu is None and cpu.has_bf16(),
        cpu_int8=None if gpu else cpu.int8_matmul(),
    )


def _gpu(card: Any, free_bytes: int) -> Gpu:
    if torch.version.hip:  # whose major and minor look like NVIDIA's: gfx1030 has 10 and 3
        return Gpu(card.name, 0, free_bytes, card.gcnArchName.partition(":")[0])
    return Gpu(card.name, 10 * card.major + card.minor, free_bytes)


def _free_bytes(index: int, card: Any) -> int:
    try:
        free = torch.cuda.mem_get_info(index)[0]
    except RuntimeError as error:
        if "out of memory" not in str(error):
            raise
        return 0  # too full even to be opened
    counted = nvml.free_bytes(str(getattr(card, "uuid", "")))
    if counted is not None:
        free = min(free, counted)
    used = torch.cuda.memory_allocated(index)
    total = card.total_memory
    free += torch.cuda.memory_reserved(index) - used
    share = getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1)(index)  # torch 2.6
    return min(free, int(share * total) - used) if share < 1 else free


def idle_cards() -> list[Machine]:
    """Returns a `Machine` for each CUDA GPU, without opening any."""
    count = probe("cuda", idle=True).gpu_count
    return [probe(f"cuda:{index}", idle=True) for index in range(count)]


def probe_triton(capability: int) -> str | None:
    """Why a card cannot run the kernels, if it cannot."""
    machine = Machine(triton_problem=_triton_problem(False), interpreter=is_interpreted())
    return triton_obstacle(RunSettings(), machine, Gpu("the card", capability, 0), "bf16")


@cache
def triton_release() -> str | None:
    """Returns the name and the version of Triton's package, if one is installed."""
    for name in ("triton-windows", "triton", "pytorch-triton"):
        with suppress(metadata.PackageNotFoundError):
            return f"{name} {metadata.version(name)}"
    return None


@cache
def old_triton() -> bool:
    """Whether Triton lacks what Hopper's matmuls use."""
    release = triton_release()
    return release is not None and tuple(map(int, release.split()[1].split(".")[:2])) < (3, 6)


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def _triton_problem(interpreter: bool) -> str | None:
    if torch.version.hip:
        return "the kernels are written for NVIDIA cards"
    if find_spec("triton") is None:
        return f"Triton is not installed. {how_to_install_triton(torch.__version__)}"
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    if sys.platform == "win32" and not (has_headers or interpreter):
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        return (
            "Triton needs Python's headers, which a portable build lacks. Copy the folders "
            f"include and libs from python.org's Python {version} into {sys.base_prefix}"
        )
    if interpreter or sys.platform != "linux":  # triton-windows brings its own compiler
        return None
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler, and neither gcc nor clang is on PATH"
    if not has_headers:
        return "Triton needs Python's headers (python3-dev), and Python.h is missing"
    return None
