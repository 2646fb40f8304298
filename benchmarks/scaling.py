"""Time and memory of 10,000 and 100,000 prompts on a small model (Linux): scaling.py FOLDER.

It runs one layer of `tiny` at 48 rows, to show what a job's own bookkeeping costs, and then runs
the job again with nothing to do.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.record import record

FLAGS = ["--model", "tiny", "--layers", "1", "--max-length", "48", "--batch-size", "64"]


def job(scratch: str) -> tuple[float, float]:
    arguments = ["-m", "flux2_te", "encode", "--file", f"{scratch}/p.txt", "-o", f"{scratch}/out/"]
    began = time.perf_counter()
    command, to_stderr = [sys.executable, *arguments, *FLAGS], [(os.POSIX_SPAWN_DUP2, 2, 1)]
    child = os.posix_spawn(sys.executable, command, os.environ, file_actions=to_stderr)
    _, status, usage = os.wait4(child, 0)
    assert status == 0
    return time.perf_counter() - began, usage.ru_maxrss / 1024


rows = []
for count in (10_000, 100_000):
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as scratch:
        Path(scratch, "p.txt").write_text("\n".join(f"a red fox, {n}" for n in range(count)))
        (seconds, peak), (again, _) = job(scratch), job(scratch)
    rows.append({"Prompts": count, "Seconds": seconds, "Peak, MiB": peak, "Rerun, seconds": again})
record(rows, gpu=False)
