"""Takes from a traced call what the model's own code made of its images.

The real vision tower and embedding table run inside the skeleton. What they hand to the text model
is kept for the engine, and the text model is then traced on marks as usual.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from flux2_te.engine.request import NO_TOKEN
from flux2_te.hosts.transformers.weights.mapped_tensor import needs_gradient
from flux2_te.hosts.trunk.prompt import Integers, Unsupported
from flux2_te.model.rotary import Rotary
from flux2_te.model.row_inputs import DeepStack, RowInputs, spread_additions
from flux2_te.overriding import overriding

IMAGE_ARGUMENTS = {
    *("pixel_values", "pixel_values_videos", "image_grid_thw", "video_grid_thw"),
    *("second_per_grid_ts", "image_sizes", "vision_feature_layer"),
}
ADDITION_MARK = 1 / 64  # what each of DeepStack's additions adds to the traced first row
_NOTES = ("rope_deltas",)  # what a VL model keeps of its last prompt


def has_embeddings(arguments: Mapping[str, Any]) -> bool:
    """Whether the layers' input is more than the embeddings of token ids."""
    return any(arguments.get(name) is not None for name in (*IMAGE_ARGUMENTS, "inputs_embeds"))


def _check_outer_module(real: nn.Module, side_parts: list[nn.Module]) -> None:
    for name in vars(real):
        if name.startswith(("get_", "compute_")) and hasattr(type(real), name):
            raise Unsupported(f"the program has replaced its {name}")
    if needs_gradient(*(parameter for part in side_parts for parameter in part.parameters())):
        raise Unsupported("its vision tower needs gradients")


@contextmanager
def with_real_towers(skeleton: nn.Module, real: nn.Module, paths: list[str]) -> Iterator[None]:
    """Lends the skeleton the real parts that lie beside the way down to its text model.

    `paths` are those of that way, from the called module, which is `real`.
    """
    pairs = []
    with ExitStack() as stack:
        for path, next_path in pairwise(paths):
            own = skeleton.get_submodule(path)
            pairs.append((own, real))
            inner = next_path.rpartition(".")[2]
            names = [name for name in own._modules if name not in (inner, "lm_head")]
            parts = {name: real._modules.get(name) for name in names}
            _check_outer_module(real, [part for part in parts.values() if part is not None])
            for name, part in parts.items():
                stack.enter_context(overriding(own, name, part))
            _copy_notes(real, own)
            real = real.get_submodule(inner)
        yield
        for own, its_real in pairs:
            _copy_notes(own, its_real)


def _copy_notes(source: nn.Module, target: nn.Module) -> None:
    for name in _NOTES:
        if name in vars(source):
            setattr(target, name, getattr(source, name))


def on_cpu(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: v.cpu() if isinstance(v, Tensor) else v for name, v in arguments.items()}


def marked(text_arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the text model's arguments on the CPU, with marks in the place of vectors."""
    embeddings = text_arguments["inputs_embeds"]
    if needs_gradient(embeddings):
        raise Unsupported("its input embeddings need gradients")
    given = on_cpu({**text_arguments, "inputs_embeds": None})
    shape = embeddings.shape[:2]
    given["inputs_embeds"] = torch.zeros(*shape, 1, dtype=torch.float32, device="cpu")
    additions = given.get("deepstack_visual_embeds")
    if additions is not None:
        first_row = torch.zeros(shape, dtype=torch.bool, device="cpu")
        first_row[0, 0] = True
        mark = torch.full((1, 1), ADDITION_MARK, dtype=torch.float32, device="cpu")
        given["visual_pos_masks"] = first_row
        given["deepstack_visual_embeds"] = [mark] * len(additions)
    return given


def rotary_of(text: Any, positions: Tensor) -> Rotary:
    """Returns [prompts, rows, half a head] from the model's own rotary code, in fp32.

    Releases mix an image's three axes in different places, so a unit vector is turned by it.
    """
    rotary = text.rotary_emb
    cos, sin = type(rotary).forward(rotary, torch.zeros(1, device="cpu").float(), positions)
    half = cos.shape[-1] // 2
    unit = torch.zeros(cos.shape[-3], 1, *cos.shape[-2:], dtype=torch.float32, device="cpu")
    unit[..., :half] = 1
    code = sys.modules[type(text).__module__]
    if cos.ndim == 4:
        settings = getattr(text.config, "rope_parameters", None) or text.config.rope_scaling
        sections = settings["mrope_section"]
        turned, _ = code.apply_multimodal_rotary_pos_emb(unit, unit, cos, sin, sections)
    else:
        turned, _ = code.apply_rotary_pos_emb(unit, unit, cos, sin)
    return Rotary(turned[:, 0, :, :half].contiguous(), turned[:, 0, :, half:].contiguous())


def row_inputs(text_arguments: Mapping[str, Any], follows_taps: bool) -> list[RowInputs]:
    """Returns each prompt's embeddings and additions. The program may write to its own later."""
    batch = text_arguments["inputs_embeds"].clone()
    additions = []
    if text_arguments.get("deepstack_visual_embeds"):
        is_image = text_arguments["visual_pos_masks"]
        additions = spread_additions(text_arguments["deepstack_visual_embeds"], is_image, batch)
    found = []
    for number, embeddings in enumerate(batch):
        deepstack = DeepStack(tuple(each[number] for each in additions), follows_taps)
        found.append(RowInputs(embeddings, deepstack=deepstack))
    return found


def token_ids(ids: Tensor | None, looked_up: list[Tensor], embeddings: Tensor) -> Integers:
    """Returns [prompts, rows], with NO_TOKEN wherever the embedding is not the table's."""
    if ids is None or len(looked_up) != 1 or looked_up[0].shape != embeddings.shape:
        return np.full(embeddings.shape[:2], NO_TOKEN)
    is_token = (looked_up[0] == embeddings).all(-1)
    return np.where(is_token.cpu().numpy(), ids.cpu().long().numpy(), NO_TOKEN)
