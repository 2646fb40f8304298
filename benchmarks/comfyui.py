"""The node beside Load CLIP on a GPU (Linux): comfyui.py COMFYUI PROMPTS FOLDER SHAPE...

Run it with ComfyUI's Python. FOLDER holds SHAPE/model.safetensors and SHAPE-image.safetensors.
Each loader gets a new process with dynamic VRAM, and this one takes the rest of the card's memory.
"""

import logging
import multiprocessing
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

CARDS, FOR_THE_SYSTEM, GIB = (8, 12, 16, 24), 0.8, 2**30
PROMPTS_A_CARD = 4  # the first lets the weights settle, and is not counted
LOADERS = ("flux2-te", "Load CLIP")
held = {}  # what a child process keeps between its calls


class NoWarnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        assert record.levelno < logging.WARNING, f"the node fell back: {record.getMessage()}"


def start_comfyui(root: str, folder: str) -> None:
    """Does what ComfyUI's main.py does before it serves."""
    os.dup2(2, 1)  # stdout is for the result
    sys.path.insert(0, root)
    import comfy_aimdo.control

    comfy_aimdo.control.init()
    import comfy.memory_management
    import comfy.model_patcher
    import folder_paths
    import nodes
    import torch

    assert comfy_aimdo.control.init_devices([(0, 0)]), "dynamic VRAM did not start"
    comfy_aimdo.control.set_log_warning()
    comfy.model_patcher.CoreModelPatcher = comfy.model_patcher.ModelPatcherDynamic
    comfy.memory_management.aimdo_enabled = True
    from flux2_te.comfyui import NODE_CLASS_MAPPINGS

    nodes.NODE_CLASS_MAPPINGS.update(NODE_CLASS_MAPPINGS)
    for kind in ("text_encoders", "diffusion_models"):
        folder_paths.add_model_folder_path(kind, folder)
    logging.getLogger("flux2_te").addHandler(NoWarnings())
    torch.cuda.synchronize()


def node(name: str, **inputs: object):
    """Runs a node as ComfyUI's executor does, and returns its first output."""
    import comfy.model_management
    import comfy.model_prefetch
    import comfy_aimdo.model_vbar
    import nodes
    import torch

    kind = nodes.NODE_CLASS_MAPPINGS[name]
    with torch.inference_mode():
        output = getattr(kind(), kind.FUNCTION)(**inputs)[0]
    comfy.model_management.reset_cast_buffers()
    comfy.model_prefetch.cleanup_prefetch_queues()
    comfy_aimdo.model_vbar.vbars_reset_watermark_limits()
    return output


def generate(loader: str, shape: str, text: str) -> tuple[float, float, object]:
    """Returns the seconds to the conditioning and to the latent, and some of the conditioning."""
    import torch

    began, file = time.perf_counter(), f"{shape}/model.safetensors"
    if "clip" not in held and loader == "Load CLIP":
        held["clip"] = node("CLIPLoader", clip_name=file, type="flux2")
    elif "clip" not in held:
        held["clip"] = node("Flux2TELoader", clip_name=file, recipe="flux2")
    positive = node("CLIPTextEncode", clip=held["clip"], text=text)
    encoded = time.perf_counter()
    if "model" not in held:
        name = f"{shape}-image.safetensors"
        held["model"] = node("UNETLoader", unet_name=name, weight_dtype="default")
    how = {"seed": 0, "steps": 4, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple"}
    how |= {"positive": positive, "negative": node("ConditioningZeroOut", conditioning=positive)}
    latent = {"samples": torch.zeros(1, 128, 64, 64)}  # 1024 x 1024
    node("KSampler", model=held["model"], latent_image=latent, **how)
    return encoded - began, time.perf_counter() - began, positive[0][0][0, ::8].numpy()


def check_devs_widths() -> None:
    """Raises unless layers as wide as dev's run on a card that the image model has filled."""
    import numpy as np
    import torch

    from flux2_te.checkpoint.containers.synthetic import SHAPES, RandomCheckpoint
    from flux2_te.comfyui.sources import FileSource
    from flux2_te.config.options import LEAST_MEMORY, Options
    from flux2_te.hosts.trunk.pieces import Prompt

    config, rows = replace(SHAPES["dev"], depth=3, vocabulary=512), np.arange(512)
    options = Options(max_memory=LEAST_MEMORY, batch_size=1)
    checkpoint = RandomCheckpoint("dev", config)
    source = FileSource(checkpoint, checkpoint.tensors(3), config, options)
    free = torch.cuda.mem_get_info()[0]
    with source.cleaning_up():
        source.weights(torch.device("cuda")).states([Prompt(rows, rows >= 0, rows)], [3])
    source._trunk._engines._kept.pinning.result()  # which would slow the next prompts
    print(f"dev's widths ran on a card with {free / GIB:.2f} GiB free", flush=True)


def measure(child: ProcessPoolExecutor, loader: str, shape: str, prompts: list[str]) -> dict:
    """Returns each generation's figures, by the card's size. The very first has the key 0."""
    import torch

    def run(text: str) -> tuple[float, float, object]:
        return child.submit(generate, loader, shape, text).result()

    def take(size: float) -> torch.Tensor:
        return torch.empty(int(size), dtype=torch.uint8, device="cuda")

    texts, results = iter(prompts), {}
    rest = take(torch.cuda.mem_get_info()[0] - (CARDS[-1] - FOR_THE_SYSTEM) * GIB)
    steps = [take((larger - card) * GIB) for card, larger in pairwise(CARDS)]
    results[0] = [run(next(texts))]
    for card in CARDS:
        results[card] = [run(next(texts)) for _ in range(PROMPTS_A_CARD)][1:]
        if loader == "flux2-te" and card == 12 and shape == "klein-9b":
            child.submit(check_devs_widths).result()
        del steps[:1]
        torch.cuda.empty_cache()
    del rest
    torch.cuda.empty_cache()
    child.shutdown()
    return results


def rows_of(shape: str, ours: dict, theirs: dict) -> list[dict[str, object]]:
    import numpy as np

    a, b = ours[0][0][2], theirs[0][0][2]
    assert np.linalg.norm(a - b) < 0.1 * np.linalg.norm(b), "the loaders did not do the same job"
    rows = []
    for card in ours:
        row = {"Model": shape, "Card, GB": card or f"{CARDS[0]}, the first prompt"}
        for place, what in enumerate(("conditioning", "latent")):
            a, b = (statistics.median(run[place] for run in each[card]) for each in (ours, theirs))
            row |= {f"To the {what}, s": a, f"Load CLIP's {what}": b, f"Ratio, {what}": a / b}
        rows.append(row)
    return rows


if __name__ == "__main__":
    from benchmarks.record import record
    from flux2_te.prompts.read import read_prompts

    root, file, folder, *shapes = sys.argv[1:]
    prompts = list(dict.fromkeys(prompt.text for prompt in read_prompts(file)))
    context = multiprocessing.get_context("spawn")
    children = {(s, loader): ProcessPoolExecutor(1, context) for s in shapes for loader in LOADERS}
    folder = str(Path(folder).absolute())
    warming = ProcessPoolExecutor(1, context)  # whoever went first would find the caches cold
    everyone = [warming, *children.values()]
    for started in [child.submit(start_comfyui, root, folder) for child in everyone]:
        started.result()
    warming.submit(generate, LOADERS[0], shapes[0], prompts.pop()).result()
    warming.shutdown()
    rows = []
    for shape in shapes:
        results = (measure(children[shape, loader], loader, shape, prompts) for loader in LOADERS)
        rows += rows_of(shape, *results)
        print(rows, file=sys.stderr)
    record(rows)
