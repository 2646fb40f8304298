"""The node beside Load CLIP on a GPU (Linux): comfyui.py COMFYUI PROMPTS FOLDER CASE...

Run it with ComfyUI's Python. FOLDER holds CASE.safetensors and the image models. Each loader gets
a new process, and this one takes the rest of the card's memory.

It leaves a card's size less 0.8 GiB free. ComfyUI has dynamic VRAM and comfy-kitchen's CUDA
kernels, and the files are in main memory. The node has its defaults unless a row names a setting.
cuDNN's attention is turned off, since torch would choose it on Hopper, where it slows Load CLIP
further. Qwen3-VL is loaded as Boogu's encoder, which reads all 36 layers. After each prompt, a
random klein in bf16 samples 1024 x 1024 in 4 steps. That is klein 9B, or 4B for Qwen3-4B.

The first prompt includes loading the encoder. A new prompt's time is the median of the next four.
Generate Text then writes 32 tokens twice, with a step of sampling between. Most of our time for so
few goes to putting the model on the card and to capturing a CUDA graph. Main memory is the
process's peak, with the image model. Brackets give the ratio to the file's first row.
"""

import multiprocessing
import os
import statistics
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks import in_comfyui
from benchmarks.in_comfyui import FOR_THE_SYSTEM, GIB, start_comfyui, timed

LATER_PROMPTS = 4
TOKENS = 32
THEIRS, OURS, WITHOUT_TRITON = "Load CLIP", "flux2-te", "without Triton"
COMPILING = "once, while Triton compiles"  # it fills an empty cache, which ours then finds
RESIDENT = "with `gpu_memory` all"


class Case(NamedTuple):
    title: str
    clip_type: str = "boogu"  # which reads every layer
    image_model: str = "klein-9b"
    card: int = 16
    writes: bool = False
    comfyui_reads_it: bool = True
    variant: str = WITHOUT_TRITON  # the node's second row


CASES = {
    "8b-int8": Case("Qwen3-VL-8B, `int8_convrot`", writes=True),
    "8b-int8@12": Case("The same, on 12 GB", card=12, writes=True),
    "8b-nvfp4_awq": Case("Qwen3-VL-8B, `nvfp4_awq`", writes=True),
    "8b-w4a8": Case("Qwen3-VL-8B, W4A8", comfyui_reads_it=False),
    "4b-bf16@32": Case("Qwen3-4B, bf16, on 32 GB", "flux2", "klein-4b", 32, variant=RESIDENT),
    "4b-bf16": Case("Qwen3-4B, bf16, on 12 GB", "flux2", "klein-4b", 12),
}


class Run(NamedTuple):
    first: float
    later: list[float]
    latents: list[float]  # to the end of sampling
    writing: list[float | None]
    main_memory: float | None
    rows: object


def file_of(name: str) -> str:
    return f"{name.partition('@')[0]}.safetensors"


@contextmanager
def small_card(size: int) -> Iterator[None]:
    import torch

    rest = torch.cuda.mem_get_info()[0] - (size - FOR_THE_SYSTEM) * GIB
    taken = torch.empty(int(rest), dtype=torch.uint8, device="cuda")
    yield
    del taken
    torch.cuda.empty_cache()


def run(name: str, loader: str, prompts: list[str], cache: str) -> Run:
    """Does what a user would, in the child process."""
    case, texts = CASES[name], iter(prompts)
    file = file_of(name)
    os.environ["TRITON_CACHE_DIR"] = f"{cache}/{file}"
    settings = {"gpu_memory": "all"} if loader == RESIDENT else {}
    load = partial(in_comfyui.load_clip, loader != THEIRS, file, case.clip_type, **settings)
    loading, _ = timed(load)
    first, rows = timed(in_comfyui.encode, next(texts))
    if loader == COMPILING:
        first_text = timed(in_comfyui.generate, next(texts), TOKENS)[0] if case.writes else None
        return Run(loading + first, [], [], [first_text, None], None, rows)
    in_comfyui.sample(case.image_model)
    later, latents, writing = [], [], []
    for _ in range(LATER_PROMPTS):
        later.append(timed(in_comfyui.encode, next(texts))[0])
        latents.append(later[-1] + timed(in_comfyui.sample, case.image_model)[0])
    if case.writes:
        writing.append(timed(in_comfyui.generate, next(texts), TOKENS)[0])
        in_comfyui.sample(case.image_model, 1)
        writing.append(timed(in_comfyui.generate, next(texts), TOKENS)[0])
    result = Run(loading + first, later, latents, writing, in_comfyui.peak_main_memory(), rows)
    print(name, loader, f"{loading=}", result._replace(rows=None), flush=True)
    return result


def layer_bytes(path: Path) -> int:
    from flux2_te.checkpoint.opening import open_checkpoint

    checkpoint = open_checkpoint(str(path))
    tensors = checkpoint.tensors(checkpoint.config.depth)
    return sum(stored.size for name, stored in tensors.items() if name.startswith("layers."))


def figures(one: Run) -> dict[str, float | None]:
    first_text, later_text = one.writing or (None, None)
    return {
        "The first prompt, s": one.first,
        "A new prompt, s": statistics.median(one.later or [None]),
        "The slowest of those, s": max(one.later, default=None),
        "To its latent, s": statistics.median(one.latents or [None]),
        "Main memory, GiB": one.main_memory,
        "The first 32 tokens, s": first_text,
        "32 tokens again, s": later_text,
    }


def rows_of(name: str, runs: dict[str, Run], copy: float | None) -> list[dict[str, object]]:
    """Returns the baseline's figures, and then ours with their ratios to those."""
    if THEIRS in runs:
        against, base = THEIRS, figures(runs[THEIRS])
    else:
        against = "Copying its bytes"
        base = dict.fromkeys(figures(runs[OURS]))
        base |= {"A new prompt, s": copy, "The slowest of those, s": copy}
    rows = [{"File": CASES[name].title, "Loader": against} | base]
    for loader in filter(runs.get, (OURS, CASES[name].variant, COMPILING)):
        row = {"File": None, "Loader": loader}
        for key, value in figures(runs[loader]).items():
            row[key] = f"{value:#.3g} ({value / base[key]:.2f})" if value and base[key] else value
        rows.append(row)
    return rows


def check_values(name: str, runs: dict[str, Run]) -> None:
    import numpy as np

    if WITHOUT_TRITON in runs:
        assert np.array_equal(runs[OURS].rows, runs[WITHOUT_TRITON].rows), f"{name}: Triton matters"
    if THEIRS in runs and "awq" not in name:  # ComfyUI 0.29 leaves out pre_quant_scale
        theirs = runs[THEIRS].rows
        for loader in (OURS, CASES[name].variant):
            error = np.linalg.norm(runs[loader].rows - theirs) / np.linalg.norm(theirs)
            assert error < 0.1, f"{name}, {loader}: the loaders differ by {error}"


def loaders_of(name: str) -> list[str]:
    loaders = [] if "bf16" in name or "@" in name else [COMPILING]
    loaders += [THEIRS] if CASES[name].comfyui_reads_it else []
    return [*loaders, OURS, CASES[name].variant]


def started(root: str, folder: str, loaders: dict[object, str]) -> dict:
    """Returns a process for each, with ComfyUI running in it."""
    context = multiprocessing.get_context("spawn")
    children = {key: ProcessPoolExecutor(1, context) for key in loaders}
    starts = [
        child.submit(start_comfyui, root, folder, loaders[key] != WITHOUT_TRITON)
        for key, child in children.items()
    ]
    for start in starts:
        start.result()
    return children


def main(root: str, file: str, folder: str, *names: str) -> None:
    from benchmarks.record import record
    from flux2_te.prompts.read import read_prompts

    prompts = list(dict.fromkeys(prompt.text for prompt in read_prompts(file)))[:16]
    loaders = {(name, loader): loader for name in names for loader in loaders_of(name)}
    children = started(root, str(Path(folder).absolute()), loaders)
    copies = {
        name: in_comfyui.copy_seconds(layer_bytes(Path(folder, file_of(name))))
        for name in names
        if not CASES[name].comfyui_reads_it
    }
    runs = {name: {} for name in names}
    with TemporaryDirectory() as cache:
        for (name, loader), child in children.items():
            with small_card(CASES[name].card), child:
                runs[name][loader] = child.submit(run, name, loader, prompts, cache).result()
    record([row for name in names for row in rows_of(name, runs[name], copies.get(name))])
    for name in names:
        check_values(name, runs[name])


if __name__ == "__main__":
    main(*sys.argv[1:])
