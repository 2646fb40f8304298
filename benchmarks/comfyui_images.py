"""Prompts with an image in ComfyUI on a GPU (Linux): comfyui_images.py COMFYUI PROMPTS FOLDER.

The method is that of `comfyui.py`, for Qwen3-VL-8B as `int8_convrot` on 16 GB. Each prompt has new
text and a new image of 1024 x 1024, which makes 1,024 rows. A time is the median of six prompts.
"""

import statistics
import sys
from pathlib import Path

from benchmarks import in_comfyui
from benchmarks.comfyui import CASES, OURS, THEIRS, WITHOUT_TRITON, file_of, small_card, started
from benchmarks.in_comfyui import timed

CASE = "8b-int8"
LATER_PROMPTS = 6


def run(loader: str, prompts: list[str]) -> tuple[dict[str, object], object]:
    import torch

    case = CASES[CASE]
    generator = torch.Generator().manual_seed(0)
    loading, _ = timed(in_comfyui.load_clip, loader != THEIRS, file_of(CASE), case.clip_type)
    encoding = []
    latents = []
    for text in prompts[: 1 + LATER_PROMPTS]:
        image = torch.rand(1, 1024, 1024, 3, generator=generator)
        seconds, rows = timed(in_comfyui.encode_with_image, text, image)
        encoding.append(seconds)
        latents.append(seconds + timed(in_comfyui.sample, case.image_model)[0])
    print(loader, encoding, latents, flush=True)
    row = {
        "Loader": loader,
        "The first prompt, s": loading + encoding[0],
        "A new prompt, s": statistics.median(encoding[1:]),
        "To its latent, s": statistics.median(latents[1:]),
        "Main memory, GiB": in_comfyui.peak_main_memory(),
    }
    return row, rows


def main(root: str, file: str, folder: str) -> None:
    import numpy as np

    from benchmarks.record import record
    from flux2_te.prompts.read import read_prompts

    prompts = list(dict.fromkeys(prompt.text for prompt in read_prompts(file)))
    loaders = {loader: loader for loader in (THEIRS, OURS, WITHOUT_TRITON)}
    results = {}
    for loader, child in started(root, str(Path(folder).absolute()), loaders).items():
        with small_card(CASES[CASE].card), child:
            results[loader] = child.submit(run, loader, prompts).result()
    theirs = results[THEIRS][1]
    for row, values in results.values():
        error = float(np.linalg.norm(values - theirs) / np.linalg.norm(theirs))
        row["Difference from Load CLIP, %"] = 100 * error
    record([row for row, _ in results.values()])


if __name__ == "__main__":
    main(*sys.argv[1:])
