"""ComfyUI's own vision tower, which runs while the rest of its encoder stays off the card.

Its ops copy each weight to the card for that one use, so the tower holds nothing there afterwards.
"""

from typing import Any

import comfy.model_management
import torch
from torch import nn

from flux2_te.checkpoint.base import Checkpoint
from flux2_te.errors import Flux2TEError, naming_read_errors
from flux2_te.hosts.trunk.prompt import Unsupported

_PATCH_FUNCTIONS = ("weight_function", "weight_lowvram_function", "bias_lowvram_function")


def _read_weights(tower: nn.Module, checkpoint: Checkpoint) -> None:
    """Fills the tower of an encoder whose file ComfyUI cannot read itself."""
    tensors = {}
    with naming_read_errors():
        for name, blank in tower.state_dict().items():
            stored = checkpoint.outside_trunk(f"visual.{name}", tuple(blank.shape))
            if stored is None:
                raise Flux2TEError(
                    f"the prompt has an image, and {checkpoint.name} has no vision tower. Use "
                    "the encoder's .safetensors file"
                )
            tensors[name] = stored.read()
    tower.load_state_dict(tensors, assign=True)


def _check_unpatched(tower: nn.Module, patcher: Any) -> None:
    """ComfyUI leaves a clone's LoRA on the shared weights until another clone is loaded."""
    is_patched_in_place = any(".visual." in name for name in patcher.backup)
    functions = (getattr(part, name, None) for part in tower.modules() for name in _PATCH_FUNCTIONS)
    if is_patched_in_place or any(functions):
        raise Unsupported("another node's patches are on its vision tower")


def ready_towers(encoder: nn.Module, patcher: Any, checkpoint: Checkpoint) -> None:
    for path, tower in encoder.named_modules():
        if path.endswith(".visual"):
            if any(weight.is_meta for weight in tower.parameters()):
                _read_weights(tower, checkpoint)
            _check_unpatched(tower, patcher)


def make_room_for_tower(device: torch.device, evictable_bytes: int) -> None:
    """Has ComfyUI unload models, unless the card has what it reserves for any model's work."""
    management = comfy.model_management
    needed = management.minimum_inference_memory()
    if management.get_free_memory(device) + evictable_bytes < needed:
        management.free_memory(needed, device)
