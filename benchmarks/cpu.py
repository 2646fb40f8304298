"""One prompt on the CPU in fp32, against diffusers (Linux): cpu.py MODEL_FOLDER."""

import re
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path

from benchmarks.record import record

PROMPTS = [
    "A red fox crosses a snowy field at dawn, its breath hanging in the cold air. " * 4,
    "Three fishing boats lie beside an old stone pier, their nets drying under gulls. " * 4,
    "Inside some dim workshop, one clockmaker bends over brass wheels by lamplight. " * 4,
]
folder = sys.argv[1]


def load(who: str):
    if who == "flux2-te":
        from flux2_te import Encoder

        return Encoder.load(folder, device="cpu", precision="fp32").encode
    import torch
    from diffusers import Flux2KleinPipeline
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return lambda prompt: Flux2KleinPipeline._get_qwen3_prompt_embeds(model, tokenizer, prompt)


def measure(who: str) -> None:
    unshared = [0]

    def watch() -> None:
        while True:
            status = Path("/proc/self/status").read_text()
            unshared[0] = max(unshared[0], int(re.search(r"RssAnon:\s*(\d+)", status)[1]) * 1024)
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    encode, times = load(who), []
    for prompt in PROMPTS:
        began = time.perf_counter()
        encode(prompt)
        times.append(time.perf_counter() - began)
    print(statistics.median(times), unshared[0])


if len(sys.argv) > 2:
    measure(sys.argv[2])
else:
    rows = []
    for who in ("diffusers", "flux2-te"):  # apart, since both at once need over 24 GB
        output = subprocess.check_output([sys.executable, "-m", "benchmarks.cpu", folder, who])
        seconds, memory = map(float, output.split())
        rows.append({"Encoder": who, "Seconds": seconds, "Unshared memory, GB": memory / 1e9})
    record(rows, gpu=False)
