"""Prints a benchmark's rows as the JSON that `results/` holds and `tables.py` reads."""

import json
import os
import re
from pathlib import Path

from flux2_te.planning.versions import versions


def record(rows: list[dict[str, object]], gpu: bool = True) -> None:
    if gpu:
        import torch

        device = torch.cuda.get_device_name()
    else:
        cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
        device = f"{len(os.sched_getaffinity(0))} cores ({cpu})"
    print(json.dumps({"device": device, "versions": versions(), "rows": rows}, indent=1))
