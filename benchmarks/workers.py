"""Times one Ray worker against the plain job: workers.py PLACE PROMPT_FILE COUNT ENCODE_FLAG...

Whole processes take turns. The rate is read from the files' times, after the first tenth.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

from benchmarks.record import record
from flux2_te.prompts.read import read_prompts

ROUNDS = int(os.environ.get("ROUNDS", "3"))
place, file, count, *flags = sys.argv[1:]
texts = islice(cycle(prompt.text for prompt in read_prompts(file)), int(count))
prompts = [f"{number}. {text}" for number, text in enumerate(texts)]


def job(*more: str) -> tuple[float, float, float]:
    """Seconds to the first file, prompts a second, and seconds after the last file."""
    with tempfile.TemporaryDirectory(dir=place) as scratch:
        Path(scratch, "in.json").write_text(json.dumps(prompts))
        command = [
            "-m",
            "flux2_te",
            "encode",
            "--file",
            f"{scratch}/in.json",
            "-o",
            f"{scratch}/o/",
        ]
        began = time.time()
        run = subprocess.run([sys.executable, *command, *flags, *more], capture_output=True)
        ended = time.time()
        assert run.returncode == 0, run.stderr
        times = sorted(path.stat().st_mtime for path in Path(scratch).glob("o/*.safetensors"))
    assert len(times) == len(prompts)
    steady = [moment for moment in times if moment > times[len(times) // 10] + 0.01]
    rate = len(steady) / (times[-1] - times[len(times) // 10])
    return times[0] - began, rate, ended - times[-1]


runs: dict[str, list[tuple[float, float, float]]] = {"The plain job": [], "One worker": []}
turns = [("The plain job", ()), ("One worker", ("--workers", "1"))]
for _ in range(ROUNDS):
    turns.reverse()
    for name, more in turns:
        runs[name].append(job(*more))
rows = []
for name, results in runs.items():
    first, rate, after = map(statistics.mean, zip(*results, strict=True))
    rows.append(
        {"Job": name, "First file, s": first, "Prompts a second": rate, "After the last, s": after}
    )
record(rows, gpu="cpu" not in flags)
