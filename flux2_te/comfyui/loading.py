"""Has ComfyUI build its own CLIP without reading the weights, and gives that our trunk."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import comfy.sd
import torch
from torch import Tensor

from flux2_te.checkpoint.base import Checkpoint
from flux2_te.checkpoint.opening import open_without_warnings
from flux2_te.checkpoint.tensor_names import needed_shapes
from flux2_te.checkpoint.tensors import Stored
from flux2_te.client.service import Service
from flux2_te.comfyui import host
from flux2_te.comfyui.clip import building_lazily, with_reports
from flux2_te.comfyui.sources import FileSource, ServedSource
from flux2_te.comfyui.stand_in import StandIn, reason_of
from flux2_te.comfyui.their_trunk import find_trunk
from flux2_te.comfyui.tower import towers_of
from flux2_te.config.recipes import DEV
from flux2_te.config.run_settings import RunSettings
from flux2_te.config.shapes import Config
from flux2_te.errors import Flux2TEError, log, naming_read_errors
from flux2_te.hosts.trunk.prompt import Unsupported
from flux2_te.tokenizer.files import to_tekken


@dataclass(frozen=True)
class NodeInputs:
    """The node's inputs, besides the weights."""

    clip_type: str
    device: str
    settings: RunSettings

    def arguments(self, **model_options: object) -> dict[str, Any]:
        """Returns those that Load CLIP passes to ComfyUI's loaders."""
        if self.device == "cpu":
            model_options |= dict.fromkeys(("load_device", "offload_device"), torch.device("cpu"))
        kinds = comfy.sd.CLIPType
        return {
            "embedding_directory": host.embedding_folders(),
            "clip_type": getattr(kinds, self.clip_type.upper(), kinds.STABLE_DIFFUSION),
            "model_options": model_options,
        }


def _mapped(path: str, inputs: NodeInputs) -> Any:
    """Returns ComfyUI's CLIP, with its weights left in the file."""
    with building_lazily():
        clip = comfy.sd.load_clip([path], **inputs.arguments(initial_device=torch.device("cpu")))
    reloading = getattr(clip.patcher, "cached_patcher_init", None)  # for Select CLIP Device
    if reloading:
        load, *arguments = reloading

        def load_lazily(*values: Any, **named: Any) -> Any:
            with building_lazily():
                return load(*values, **named)

        clip.patcher.cached_patcher_init = (load_lazily, *arguments)
    return clip


def _described(config: Config, tokenizer: Callable[[], bytes], inputs: NodeInputs) -> Any:
    """Returns ComfyUI's CLIP with no weights, from the names and shapes that it goes by."""
    shapes = {f"model.{name}": s for name, s in needed_shapes(config, config.depth).items()}
    if inputs.clip_type == "minimax":  # H3's file has its tower under another name
        shapes["visual.deepstack_merger_list.0.norm.weight"] = (1,)
    elif config.family == "qwen3_vl":
        shapes["model.visual.deepstack_merger_list.0.norm.weight"] = (1,)
        shapes["model.visual.merger.linear_fc2.weight"] = (config.hidden, 1)
    blank = partial(torch.empty, dtype=torch.bfloat16, device="meta")
    tensors: dict[str, Tensor] = {name: blank(shape) for name, shape in shapes.items()}
    if not config.is_qwen:  # Mistral's tokenizer does not come with ComfyUI
        tekken = bytearray(to_tekken(tokenizer()))
        tensors["tekken_model"] = torch.frombuffer(tekken, dtype=torch.uint8)
    arguments = inputs.arguments(initial_device=torch.device("meta"))
    with building_lazily():
        return comfy.sd.load_text_encoder_state_dicts([tensors], **arguments)


def _with_our_trunk(
    clip: Any, checkpoint: Checkpoint, tensors: Mapping[str, Stored], inputs: NodeInputs
) -> Any:
    """Gives ComfyUI's CLIP our trunk. `clip` is None where ComfyUI cannot read the file."""
    if clip is None or not clip.has_weights:  # such as an all-in-one file
        clip = _described(checkpoint.config, lambda: checkpoint.tokenizer(DEV)[0], inputs)
    trunk = find_trunk(clip.cond_stage_model, checkpoint.config)
    towers = towers_of(clip.cond_stage_model, checkpoint)
    source = FileSource(checkpoint, tensors, trunk.config, inputs.settings, towers)
    clip.stand_in = StandIn(source, trunk)
    return clip


def _without_comfyuis_weights(
    checkpoint: Checkpoint, tensors: Mapping[str, Stored], inputs: NodeInputs
) -> Any:
    try:
        return _with_our_trunk(None, checkpoint, tensors, inputs)
    except (Flux2TEError, MemoryError):
        raise
    except Exception as error:  # anything else may be a change in ComfyUI
        raise Flux2TEError(
            f"flux2-te cannot serve {checkpoint.name} as {inputs.clip_type}, since "
            f"{reason_of(error)}. Use a .safetensors file that ComfyUI's own encoder can read"
        ) from error


def _comfyuis_own(path: str, inputs: NodeInputs, reason: str) -> Any:
    clip = comfy.sd.load_clip([path], **inputs.arguments())
    log.warning("flux2-te: ComfyUI's own encoder is used for %s, since %s", path, reason)
    return with_reports(clip, reason)


def _is_gguf(path: str) -> bool:
    return path.lower().endswith(".gguf")


def from_file(path: str, inputs: NodeInputs, is_chosen: bool) -> Any:
    """Returns the CLIP of a file. `is_chosen` says that the user named its type."""
    try:
        checkpoint = open_without_warnings(path)
    except Flux2TEError as error:
        if _is_gguf(path):
            raise
        return _comfyuis_own(path, inputs, str(error))
    if checkpoint.config.family == "qwen3_vl" and not is_chosen:
        raise Flux2TEError(f"{path} is Qwen3-VL, which several models use: choose a recipe")
    return from_checkpoint(path, checkpoint, inputs)


def from_checkpoint(path: str, checkpoint: Checkpoint, inputs: NodeInputs) -> Any:
    try:
        with naming_read_errors():
            tensors = checkpoint.tensors(checkpoint.config.depth)
    except Flux2TEError as error:
        if _is_gguf(path):
            raise
        return _comfyuis_own(path, inputs, str(error))
    if _is_gguf(path):
        return _without_comfyuis_weights(checkpoint, tensors, inputs)
    try:
        return _with_our_trunk(_mapped(path, inputs), checkpoint, tensors, inputs)
    except (Flux2TEError, MemoryError):
        raise
    except Exception as error:  # anything else may be a change in ComfyUI
        reason = reason_of(error)
    try:
        return _comfyuis_own(path, inputs, reason)
    except (KeyError, RuntimeError):  # this ComfyUI does not know its format, or its shapes
        return _without_comfyuis_weights(checkpoint, tensors, inputs)


def from_service(service: Service, inputs: NodeInputs) -> Any:
    clip = _described(service.config, service.tokenizer, inputs)
    try:
        trunk = find_trunk(clip.cond_stage_model, service.config)
    except Unsupported as reason:
        raise Flux2TEError(f"{service.url} cannot serve {inputs.clip_type}: {reason}") from None
    source = ServedSource(service, clip.tokenizer, trunk.config, inputs.settings)
    clip.stand_in = StandIn(source, trunk)
    return clip
