"""The node beside ComfyUI's own encoder on a GPU (Linux): comfyui.py COMFYUI CLIP_NAME PROMPTS.

Run it with ComfyUI's Python. Each prompt is new, the card is idle before it, and its time ends
with the result on the host.
"""

import gc
import statistics
import sys
import time
from pathlib import Path

import torch

from benchmarks.record import record
from flux2_te.comfyui import NODE_CLASS_MAPPINGS
from flux2_te.prompts.read import read_prompts
from flux2_te.verify.accuracy import row_errors

root, name, file = sys.argv[1:]
sys.path.insert(0, root)
import comfy.sd  # noqa: E402

prompts = list(dict.fromkeys(prompt.text for prompt in read_prompts(file)))[:24]


@torch.inference_mode()
def measure(label: str, load) -> tuple[dict[str, object], torch.Tensor]:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    clip, times = load(), []
    for text in prompts:
        time.sleep(0.1)
        began = time.perf_counter()
        ((embeds, _),) = clip.encode_from_tokens_scheduled(clip.tokenize(text))
        times.append(time.perf_counter() - began)
    row = {
        "Loader": label,
        "Median, ms": statistics.median(times) * 1e3,
        "First prompt, s": times[0],
        "GPU between prompts, GiB": torch.cuda.memory_reserved() / 2**30,
        "GPU peak, GiB": torch.cuda.max_memory_reserved() / 2**30,
    }
    return row, embeds


node = NODE_CLASS_MAPPINGS["Flux2TELoader"]()
ours = [
    measure(f"flux2-te, `gpu_memory` {hold}", lambda h=hold: node.load_clip(name, gpu_memory=h)[0])
    for hold in ("none", "all")
]
path = str(Path(root, "models/text_encoders", name))
own = measure("Load CLIP", lambda: comfy.sd.load_clip([path], clip_type=comfy.sd.CLIPType.FLUX2))
for _, embeds in ours:
    assert row_errors(embeds, own[1]).mean() < 0.1, "the two loaders did not do the same job"
record([row for row, _ in (own, *ours)])
