"""The node beside ComfyUI's own encoder on a GPU (Linux): comfyui.py COMFYUI CLIP_NAME PROMPT_FILE.

Run it with ComfyUI's Python. Each prompt is new, and its time ends with the result on the host.
"""

import gc
import re
import statistics
import sys
import time
from pathlib import Path

import torch

from flux2_te.comfyui import NODE_CLASS_MAPPINGS
from flux2_te.prompts.read import read_prompts
from flux2_te.verify.accuracy import row_errors

root, name, file = sys.argv[1:]
sys.path[0] = root
import comfy.sd  # noqa: E402

WARM, TIMED = 4, 20
prompts = list(dict.fromkeys(prompt.text for prompt in read_prompts(file)))[: WARM + TIMED]


def resident_gib() -> float:
    return int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**20


@torch.inference_mode()
def measure(label: str, load) -> tuple[float, torch.Tensor]:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before, clip, times = resident_gib(), load(), []
    for text in prompts:
        began = time.perf_counter()
        ((embeds, _),) = clip.encode_from_tokens_scheduled(clip.tokenize(text))
        times.append(time.perf_counter() - began)
    seconds = statistics.median(times[WARM:])
    held, peak = torch.cuda.memory_reserved() / 2**30, torch.cuda.max_memory_reserved() / 2**30
    print(f"{label}: {seconds * 1e3:.1f} ms, the first {times[0]:.1f} s", end="; ")
    print(f"GPU {held:.2f} GiB, peak {peak:.2f}; main memory {resident_gib() - before:+.2f} GiB")
    return seconds, embeds


node = NODE_CLASS_MAPPINGS["Flux2TELoader"]()
ours = {
    hold: measure(f"gpu_memory {hold}", lambda h=hold: node.load_clip(name, gpu_memory=h)[0])
    for hold in ("none", "all")
}
path = str(Path(root, "models/text_encoders", name))
own = measure("Load CLIP", lambda: comfy.sd.load_clip([path], clip_type=comfy.sd.CLIPType.FLUX2))
for hold, (seconds, embeds) in ours.items():
    error = row_errors(embeds, own[1]).mean()
    print(f"{hold}: {seconds / own[0]:.3f} x its time, and a mean row error of {error:.4f} from it")
