"""MiniMax H3's encoder on a small PC (Linux): largest.py COMFYUI FOLDER.

That is 50 layers of Qwen3-VL-32B in NVFP4, as FOLDER/32b-nvfp4.safetensors, on a 12 GB card that an
image model has filled. ComfyUI 0.29 has no class for it, so the node's trunk is given token ids.
The plan is told that the machine has 32 GiB of main memory.

Each prompt has 128 ids, and klein 4B samples between prompts.
"""

import statistics
import sys
from pathlib import Path
from unittest.mock import patch

from benchmarks import in_comfyui
from benchmarks.comfyui import LATER_PROMPTS, OURS, WITHOUT_TRITON, layer_bytes, small_card, started
from benchmarks.in_comfyui import GIB, timed

CARD, MAIN_MEMORY, SYSTEMS_MEMORY = 12, 32 * GIB, 3 * GIB
TOKENS = 128


def host_memory() -> tuple[int, int]:
    import psutil

    own = psutil.Process().memory_info()
    return MAIN_MEMORY - SYSTEMS_MEMORY - (own.rss - own.shared), MAIN_MEMORY


def run(path: str) -> dict[str, float]:
    import numpy as np
    import torch

    from flux2_te.checkpoint.opening import open_checkpoint
    from flux2_te.comfyui.sources import FileSource
    from flux2_te.config.run_settings import GpuMemory, RunSettings
    from flux2_te.hosts.trunk.prompt import Prompt

    checkpoint = open_checkpoint(path)
    depth = checkpoint.config.depth
    settings = RunSettings(batch_size=1, gpu_memory=GpuMemory(offloads=True))
    source = FileSource(checkpoint, checkpoint.tensors(depth), checkpoint.config, settings, {})
    places = np.arange(TOKENS)

    def encode(number: int) -> None:
        prompt = Prompt(places * (number + 1), places >= 0, places)
        with source.cleaning_up():
            source.provider(torch.device("cuda")).states([prompt], [depth])[depth].cpu()

    seconds, peaks = [], []
    with patch("flux2_te.planning.machine.host_memory", host_memory):
        for number in range(1 + LATER_PROMPTS):
            torch.cuda.reset_peak_memory_stats()
            seconds.append(timed(encode, number)[0])
            peaks.append(torch.cuda.max_memory_reserved() / GIB)
            if number == 0:
                alone = in_comfyui.peak_main_memory()
            in_comfyui.sample("klein-4b", 1)
    return {
        "The first prompt, s": seconds[0],
        "A new prompt, s": statistics.median(seconds[1:]),
        "GPU peak, GiB": max(peaks),
        "Main memory, GiB": alone,
        "With the image model": in_comfyui.peak_main_memory(),
    }


def main(root: str, folder: str) -> None:
    from benchmarks.record import record

    path = Path(folder, "32b-nvfp4.safetensors").absolute()
    rows = []
    children = started(root, str(path.parent), {OURS: OURS, WITHOUT_TRITON: WITHOUT_TRITON})
    copy = in_comfyui.copy_seconds(layer_bytes(path))
    for loader, child in children.items():
        with small_card(CARD), child:
            row = {"Loader": loader} | child.submit(run, str(path)).result()
        rows.append(row | {"Its copy, s": copy, "Times the copy": row["A new prompt, s"] / copy})
    record(rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
