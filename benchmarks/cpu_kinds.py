"""Runs a benchmark's contenders in processes of their own, each as one kind of CPU (Linux)."""

import json
import os
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path

# Each kind's flag, and the limits that keep a newer CPU to it. MKL, which is transformers' fp32,
# obeys neither limit.
WITH_BF16 = "AVX-512 with bf16"
_ALL_KINDS = {
    WITH_BF16: ("avx512_bf16", {}),
    "AVX-VNNI": ("avx_vnni", {"ONEDNN_MAX_CPU_ISA": "AVX2_VNNI", "ATEN_CPU_CAPABILITY": "avx2"}),
    "AVX2 alone": ("avx2", {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}),
}
_FLAGS = Path("/proc/cpuinfo").read_text().split()
KINDS = {kind: limits for kind, (flag, limits) in _ALL_KINDS.items() if flag in _FLAGS}
NEWEST = next(iter(KINDS))  # that this machine can be


def in_child(module: str, kind: str, *arguments: str) -> dict[str, float]:
    """Runs a benchmark again with more arguments, and returns the last line that it prints."""
    command = [sys.executable, "-m", f"benchmarks.{module}", *sys.argv[1:], *arguments]
    output = subprocess.check_output(command, env=os.environ | KINDS[kind], text=True)
    print(kind, *arguments, output.splitlines()[-1], file=sys.stderr)
    return json.loads(output.splitlines()[-1])


def _gigabytes(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024 / 1e9


def time_prompts(load: Callable[[], Callable[[str], object]], prompts: Iterable[str]) -> None:
    """Prints the times and the peaks of memory. The first prompt's time includes the loading."""
    unshared = [0.0]

    def watch() -> None:
        while True:
            unshared[0] = max(unshared[0], _gigabytes("RssAnon"))
            time.sleep(0.05)

    threading.Thread(target=watch, daemon=True).start()
    times = []
    began = time.perf_counter()
    encode = load()
    for prompt in prompts:
        encode(prompt)
        times.append(time.perf_counter() - began)
        began = time.perf_counter()
    figures = {
        "The first prompt, s": times[0],
        "A later one, s": statistics.median(times[1:]),
        "Unshared memory, GB": unshared[0],
        "With mapped files, GB": _gigabytes("VmHWM"),
    }
    print(json.dumps(figures))


def beside_the_first(
    figures: dict[str, dict[str, float]], headings: tuple[str, str], case: str
) -> list[dict[str, object]]:
    """Returns a row for each contender of `time_prompts`, with its ratio to the first one."""
    first = next(iter(figures))
    return [
        dict(zip(headings, (case if who == first else "", who), strict=True))
        | own
        | {f"Times {first}": own["A later one, s"] / figures[first]["A later one, s"]}
        for who, own in figures.items()
    ]


def read_ahead(*paths: str) -> None:
    """Puts files into the system's cache, from which an earlier contender may have pushed them."""
    for path in map(Path, paths):
        for file in path.glob("*.safetensors") if path.is_dir() else [path]:
            with file.open("rb") as opened:
                while opened.read(2**24):
                    pass
