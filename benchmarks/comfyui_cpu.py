"""Both loaders with `device` cpu: comfyui_cpu.py COMFYUI PROMPTS FOLDER.

The real ComfyUI encodes three new prompts for klein 4B, from a file in the system's cache.
"""

import sys
from functools import partial

from benchmarks.cpu_kinds import NEWEST, beside_the_first, in_child, read_ahead, time_prompts
from benchmarks.record import record
from flux2_te.prompts.read import read_prompts

THEIRS, OURS = "Load CLIP", "flux2-te"
FILES = {"bf16": "4b-bf16.safetensors", "FP8": "4b-fp8.safetensors"}
root, file, folder, *in_this_process = sys.argv[1:]


def measure(loader: str, name: str) -> None:
    sys.path.insert(0, root)
    import comfy.cli_args

    comfy.cli_args.args.cpu = True
    import folder_paths
    import nodes
    import torch

    from flux2_te.comfyui.loader import Flux2TELoader

    folder_paths.add_model_folder_path("text_encoders", folder)

    def load():
        if loader == OURS:
            (clip,) = Flux2TELoader().load_clip(name, recipe="flux2", device="cpu")
        else:
            (clip,) = nodes.CLIPLoader().load_clip(name, "flux2", device="cpu")
        return partial(nodes.CLIPTextEncode().encode, clip)

    read_ahead(f"{folder}/{name}")
    with torch.inference_mode():
        time_prompts(load, [prompt.text for prompt in read_prompts(file)[:3]])


def compare(kind: str) -> list[dict[str, object]]:
    figures = {who: in_child("comfyui_cpu", NEWEST, who, FILES[kind]) for who in (THEIRS, OURS)}
    return beside_the_first(figures, ("CPU and file", "Loader"), f"{NEWEST}, {kind}")


if in_this_process:
    measure(*in_this_process)
else:
    record([row for kind in FILES for row in compare(kind)], gpu=False)
