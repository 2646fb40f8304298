"""What checksums cost a job: checksums.py MODEL_FOLDER RAM_DISK PROMPT_FILE.

One engine writes new prompts in turns, with the checksums and with a constant in their place.
"""

import statistics
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

from flux2_te.bench.prompts import unseen
from flux2_te.config.options import Options
from flux2_te.jobs import folder
from flux2_te.jobs.writer import Task
from flux2_te.outputs.contents import Contents
from flux2_te.outputs.formats import FORMATS
from flux2_te.prompts.read import read_prompts
from flux2_te.runtime.start import start_pipeline
from flux2_te.spec import resolve

ROUNDS, COUNT = 3, 400
model, place, file = sys.argv[1:]
texts = unseen([prompt.text for prompt in read_prompts(file)])
spec, encode = start_pipeline(resolve(Options(model, dtype="bf16")), ROUNDS * COUNT)
ways = {"with checksums": folder.checksum, "without": lambda parts: "0" * 16}


def rate(way: str) -> float:
    folder.checksum, some = ways[way], list(islice(texts, COUNT))
    with tempfile.TemporaryDirectory(dir=place) as root:

        def write(number: int, data: memoryview) -> None:
            task, contents = Task("", 99, [f"{number}.safetensors"]), Contents(spec, ["x"], [99])
            folder._store(FORMATS["safetensors"], Path(root), task, contents, data)

        began = time.perf_counter()
        encode(some, write)
        return COUNT / (time.perf_counter() - began)


rate("without")
rounds = [[rate(way) for way in ways] for _ in range(ROUNDS)]
ours, bare = map(statistics.median, zip(*rounds, strict=True))
print(f"with checksums {ours:.1f} a second, and without {bare:.1f}: {ours / bare:.1%}")
