"""Times dataset jobs on a GPU: dataset.py MODEL_FOLDER RAM_DISK DISK PROMPT_FILE...

Each job is a whole process. The diffusers loop saves the same tensors, without syncing them.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.record import record
from flux2_te.prompts.read import read_prompts

BATCH = 16
DIFFUSERS = f"""
import json, sys, torch
from diffusers import Flux2KleinPipeline
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer
folder, source, out = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).cuda()
tokenizer, prompts = AutoTokenizer.from_pretrained(folder), json.load(open(source))
torch.set_grad_enabled(False)
for first in range(0, len(prompts), {BATCH}):
    some = prompts[first : first + {BATCH}]
    embeds = Flux2KleinPipeline._get_qwen3_prompt_embeds(model, tokenizer, some).cpu()
    for n, one in enumerate(embeds.split(1), first):
        save_file({{"prompt_embeds": one}}, f"{{out}}/{{n}}.safetensors")
"""
model, ram_disk, disk, *files = sys.argv[1:]
prompts = [prompt.text for file in files for prompt in read_prompts(file)]


def whole_process(place: str, *arguments: str) -> float:
    with tempfile.TemporaryDirectory(dir=place) as scratch:
        source, out = Path(scratch, "prompts.json"), Path(scratch, "out")
        source.write_text(json.dumps(prompts))
        out.mkdir()
        filled = [{"SOURCE": source, "OUT": out}.get(word, word) for word in arguments]
        began = time.perf_counter()
        run = subprocess.run([sys.executable, *filled], capture_output=True, text=True)
        assert run.returncode == 0, run.stderr
        return time.perf_counter() - began


job = ("-m", "flux2_te", "encode", "--file", "SOURCE", "-o", "OUT", "--model", model)
jobs = {
    "diffusers, to a disk, not synced": (disk, "-c", DIFFUSERS, model, "SOURCE", "OUT"),
    "flux2-te, to that disk, each file synced": (disk, *job),
    "flux2-te, to a RAM disk": (ram_disk, *job),
}
times = {name: whole_process(*arguments) for name, arguments in jobs.items()}
record(
    [
        {
            "Job": name,
            "Prompts": len(prompts),
            "Seconds": took,
            "Prompts a second": len(prompts) / took,
        }
        for name, took in times.items()
    ]
)
