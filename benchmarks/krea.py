"""Krea 2's official workflow up to its conditioning (Linux): krea.py COMFYUI WORKFLOW FOLDER.

FOLDER holds the random encoder under the workflow's name for it, and klein-4b-image.safetensors,
which takes the image model's place on the card between prompts. The rest is as in comfyui.py.
"""

import json
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.comfyui import FOR_THE_SYSTEM, GIB, LOADERS, held, node, start_comfyui

CARD = 16
# The limit of tokens for each prompt, where it is not the workflow's. Load CLIP takes a minute for
# a whole prompt, so its first one, which loads it, is cut short and not reported.
LIMITS = {"flux2-te": (None, None, None, None), "Load CLIP": (8, None)}
SETTINGS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed")


def defaults_of(workflow: Path) -> dict[str, list]:
    """Returns each node's values, by its title or else its type."""
    (graph,) = json.loads(workflow.read_bytes())["definitions"]["subgraphs"]
    return {each.get("title", each["type"]): each["widgets_values"] for each in graph["nodes"]}


def condition(
    loader: str, defaults: dict[str, list], number: int, limit: int | None
) -> tuple[float, int]:
    """Returns the seconds from a prompt to its conditioning, and that one's count of rows."""
    import logging

    import nodes
    import torch
    from comfy_extras.nodes_textgen import TextGenerate

    logging.getLogger("flux2_te").addFilter(lambda record: "unfinished" not in record.getMessage())
    # On Hopper torch would pick cuDNN's attention, which plans anew for every token of Load CLIP.
    torch.backends.cuda.enable_cudnn_sdp(False)
    nodes.NODE_CLASS_MAPPINGS["TextGenerate"] = TextGenerate
    began, (file, kind, _) = time.perf_counter(), defaults["CLIPLoader"]
    if "clip" not in held and loader == "Load CLIP":
        held["clip"] = node("CLIPLoader", clip_name=file, type=kind)
    elif "clip" not in held:
        held["clip"] = node("Flux2TELoader", clip_name=file, recipe=kind)
    (system,), (user,) = (defaults[f"Text String ({who} Prompt)"] for who in ("System", "User"))
    _, most, mode, *values, presence, thinking, has_template = defaults["TextGenerate"]
    sampling = dict(
        zip(SETTINGS, values, strict=True), sampling_mode=mode, presence_penalty=presence
    )
    how = {"sampling_mode": sampling, "thinking": thinking, "use_default_template": has_template}
    prompt, most = f"{system}{number}. {user}", limit or most
    text = node("TextGenerate", clip=held["clip"], prompt=prompt, max_length=most, **how)
    rows = node("CLIPTextEncode", clip=held["clip"], text=text)[0][0]
    seconds = time.perf_counter() - began
    print(f"{loader} took {seconds:.2f} s, for {rows.shape[1]} rows", flush=True)
    if "model" not in held:
        name = "klein-4b-image.safetensors"
        held["model"] = node("UNETLoader", unet_name=name, weight_dtype="default")
    blank = [[torch.zeros(1, 512, 7680), {}]]
    how = {"seed": 0, "steps": 1, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple"}
    latent = {"samples": torch.zeros(1, 128, 64, 64)}
    node(
        "KSampler", model=held["model"], latent_image=latent, positive=blank, negative=blank, **how
    )
    return seconds, rows.shape[1]


if __name__ == "__main__":
    import torch

    from benchmarks.record import record

    root, workflow, folder = sys.argv[1:]
    defaults, rows = defaults_of(Path(workflow)), []
    children = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in LOADERS]
    for started in [c.submit(start_comfyui, root, str(Path(folder).absolute())) for c in children]:
        started.result()
    for loader, child in zip(LOADERS, children, strict=True):
        size = torch.cuda.mem_get_info()[0] - (CARD - FOR_THE_SYSTEM) * GIB
        rest = torch.empty(int(size), dtype=torch.uint8, device="cuda")
        (first, _), *later = (
            child.submit(condition, loader, defaults, *each).result()
            for each in enumerate(LIMITS[loader])
        )
        seconds, lengths = map(statistics.median, zip(*later, strict=True))
        first = None if LIMITS[loader][0] else first
        rows.append({"Loader": loader, "The first prompt, s": first, "A later one, s": seconds})
        rows[-1]["Rows of its conditioning"] = lengths
        child.shutdown()
        del rest
        torch.cuda.empty_cache()
    theirs = rows[1]["A later one, s"]
    record([row | {"Times as fast": theirs / row["A later one, s"]} for row in rows])
