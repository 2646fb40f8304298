"""What a benchmark's child process does inside the real ComfyUI, with dynamic VRAM (Linux)."""

import logging
import os
import resource
import sys
import time

GIB = 2**30
FOR_THE_SYSTEM = 0.8  # GiB of a card
held = {}  # what the process keeps between its calls


class NoWarnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        is_expected = any(word in message for word in ("unfinished", "not installed", "anew"))
        assert record.levelno < logging.WARNING or is_expected, f"the node fell back: {message}"


def start_comfyui(root: str, folder: str, has_triton: bool = True) -> None:
    """Does what ComfyUI's main.py does before it serves."""
    os.dup2(2, 1)  # stdout is for the result
    sys.path.insert(0, root)
    if not has_triton:
        sys.modules["triton"] = None
    import comfy_aimdo.control

    comfy_aimdo.control.init()
    import comfy.memory_management
    import comfy.model_patcher
    import folder_paths
    import nodes
    import torch
    from comfy_extras.nodes_textgen import TextGenerate

    assert comfy_aimdo.control.init_devices([(0, 0)]), "dynamic VRAM did not start"
    comfy_aimdo.control.set_log_warning()
    comfy.model_patcher.CoreModelPatcher = comfy.model_patcher.ModelPatcherDynamic
    comfy.memory_management.aimdo_enabled = True
    from flux2_te.comfyui import NODE_CLASS_MAPPINGS

    nodes.NODE_CLASS_MAPPINGS.update(NODE_CLASS_MAPPINGS, TextGenerate=TextGenerate)
    for kind in ("text_encoders", "diffusion_models"):
        folder_paths.add_model_folder_path(kind, folder)
    logging.getLogger("flux2_te").addHandler(NoWarnings())
    # On Hopper torch would pick cuDNN's attention, which plans anew for each length of prompt.
    torch.backends.cuda.enable_cudnn_sdp(False)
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


def load_clip(is_ours: bool, file: str, kind: str, **settings: str) -> None:
    if is_ours:
        held["clip"] = node("Flux2TELoader", clip_name=file, recipe=kind, **settings)
    else:
        held["clip"] = node("CLIPLoader", clip_name=file, type=kind)


def encode(text: str):
    """Returns some of the conditioning."""
    return node("CLIPTextEncode", clip=held["clip"], text=text)[0][0][0, ::8].numpy()


def encode_with_image(text: str, image):
    """Does what an edit model's node does. Returns some of the conditioning."""
    import nodes

    class Edit:
        FUNCTION = "encode"

        def encode(self, clip):
            return (clip.encode_from_tokens_scheduled(clip.tokenize(text, images=[image])),)

    nodes.NODE_CLASS_MAPPINGS["Edit"] = Edit
    return node("Edit", clip=held["clip"])[0][0][0, ::8].numpy()


def generate(text: str, tokens: int) -> str:
    """Runs Generate Text with its own defaults."""
    sampling = {"sampling_mode": "on", "temperature": 0.7, "top_k": 64, "top_p": 0.95}
    sampling |= {"min_p": 0.05, "repetition_penalty": 1.05, "seed": 0}
    how = {"max_length": tokens, "sampling_mode": sampling}
    return node("TextGenerate", clip=held["clip"], prompt=text, **how)


def sample(shape: str, steps: int = 4) -> None:
    """Makes a latent of 1024 x 1024 with a random klein, which fills the card."""
    import torch

    if "model" not in held:
        name = f"{shape}-image.safetensors"
        held["model"] = node("UNETLoader", unet_name=name, weight_dtype="default")
    text = [[torch.randn(1, 512, 7680 if shape == "klein-4b" else 12288), {}]]
    how = {"seed": 0, "steps": steps, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple"}
    latent = {"samples": torch.zeros(1, 128, 64, 64)}
    node("KSampler", model=held["model"], latent_image=latent, positive=text, negative=text, **how)


def copy_seconds(size: int) -> float:
    """Returns how long that many bytes take from pinned memory to the card."""
    import torch

    host = torch.ones(2**26, dtype=torch.uint8).pin_memory()
    card = host.cuda()
    began = time.perf_counter()
    for _ in range(32):
        card.copy_(host, non_blocking=True)
    torch.cuda.synchronize()
    return (time.perf_counter() - began) * size / (32 * len(host))


def peak_main_memory() -> float:
    """Returns the process's largest resident size, in GiB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / GIB


def timed(work, *arguments) -> tuple[float, object]:
    began = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - began, result
