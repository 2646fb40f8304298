"""Turns the arguments of ComfyUI's trunk into our prompts."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from flux2_te.config.options import LONGEST_LENGTH
from flux2_te.hosts.trunk.prompt import Prompt, Unsupported
from flux2_te.model.rotary import Rotary
from flux2_te.model.row_inputs import DeepStack, RowInputs, spread_additions

IMAGE_ARGUMENTS = {"position_ids", "deepstack_embeds", "visual_pos_masks", "embeds_info"}


class Tokens(NamedTuple):
    ids: Tensor  # [prompts, rows], on the host
    are_embedded: bool  # the call's embeddings are real ones, and most ids are NO_TOKEN


def _keys(ids: Tensor, mask: Tensor | None, are_embedded: bool) -> np.ndarray:
    """Returns [prompts, rows], True for the rows that are keys."""
    values = np.ones(ids.shape) if mask is None else mask.cpu().float().numpy()
    keys = values == 1
    if values.shape != ids.shape or values[~keys].any():
        raise Unsupported("the attention mask is unusual")
    for line, own in zip(ids.numpy(), keys, strict=True):
        # ComfyUI lets a row with no key attend to the pads. For prompt weights it encodes a line of
        # pads alone, whose rows are all equal, as they are with no mask.
        if not own.any() and not np.ptp(line) and not are_embedded:
            own[:] = True
        if not own[0]:
            raise Unsupported("the prompt is padded on the left")
    return keys


def _rotary(module: Any, positions: Tensor, shape: torch.Size) -> Rotary:
    """Returns [prompts, rows, half a head] from ComfyUI's own code."""
    cos, sin, *_ = module.compute_freqs_cis(positions, torch.device("cpu"))
    half = module.config.head_dim // 2
    cos, sin = (table[..., :half].reshape(-1, shape[1], half).float() for table in (cos, sin))
    return Rotary(cos.expand(*shape, half).contiguous(), sin.expand(*shape, half).contiguous())


def prompts_of(module: Any, tokens: Tokens, arguments: Mapping[str, Any]) -> list[Prompt]:
    """`arguments` are those of the trunk's forward, or of `generate`."""
    shape = tokens.ids.shape
    if not 0 < shape[1] <= LONGEST_LENGTH:
        raise Unsupported(f"the prompt has {shape[1]:,} tokens")
    keys = _keys(tokens.ids, arguments.get("attention_mask"), tokens.are_embedded)

    positions = np.arange(shape[1])
    rotary = None
    if arguments.get("position_ids") is not None:
        given = arguments["position_ids"].cpu()
        first_axis = given[0].long()
        is_one_axis = given.shape[1:] == shape[1:] and bool((given == first_axis).all())
        if is_one_axis:
            positions = first_axis.numpy()
        else:
            rotary = _rotary(module, given, shape)

    embeddings = arguments["embeds"] if tokens.are_embedded else None
    additions = []
    if arguments.get("deepstack_embeds"):
        if embeddings is None:
            raise Unsupported("DeepStack adds to a prompt with no image")
        places = arguments["visual_pos_masks"]
        additions = spread_additions(arguments["deepstack_embeds"], places, embeddings)

    prompts = []
    for number, ids in enumerate(tokens.ids.numpy()):
        inputs = RowInputs(
            embeddings=None if embeddings is None else embeddings[number],
            rotary=None if rotary is None else Rotary(rotary.cos[number], rotary.sin[number]),
            deepstack=DeepStack(tuple(addition[number] for addition in additions)),
        )
        prompts.append(Prompt(ids, keys[number], positions, inputs if inputs.tensors() else None))
    return prompts
