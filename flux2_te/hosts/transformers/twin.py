"""Copies of a model on the meta device, which keep what it was like when it was loaded."""

import copy
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn

from flux2_te.hosts.transformers.trace import text_model_path
from flux2_te.hosts.transformers.weights.mapped_tensor import new_tensor
from flux2_te.hosts.transformers.weights.weight import Weight
from flux2_te.hosts.trunk.pieces import Prompt

_lock = threading.Lock()  # a twin's parameters are swapped while it runs


def twin_of(model: nn.Module) -> Any:
    """Returns a copy with no weights. It shares the model's configs, to follow their changes."""
    memo: dict[int, Any] = {}
    for parameter in model.parameters():
        empty = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
        memo[id(parameter)] = nn.Parameter(empty, requires_grad=False)
    for module in model.modules():
        config = vars(module).get("config")
        if isinstance(config, transformers.PretrainedConfig):
            memo[id(config)] = config
    return copy.deepcopy(model, memo).eval()


def kv_cache(
    twin: nn.Module, weights: Mapping[str, Weight], prompts: Sequence[Prompt], device: torch.device
) -> transformers.Cache:
    """Returns an earlier call's KV cache, from transformers' layers and that call's weights."""
    text = twin.get_submodule(text_model_path(twin))
    tensors = {name: new_tensor(weight) for name, weight in weights.items()}
    ids, mask, positions = (
        torch.from_numpy(np.stack(part)).to(device) for part in zip(*prompts, strict=True)
    )
    norm_weight = torch.ones(
        text.get_parameter("norm.weight").shape, device=device
    )  # no key depends on it
    arguments = {"attention_mask": mask, "position_ids": positions, "use_cache": True}
    arguments |= {"output_hidden_states": False, "return_dict": True}
    with _lock, torch.no_grad():
        output = torch.func.functional_call(
            text, {**tensors, "norm.weight": norm_weight}, (ids,), arguments, tie_weights=False
        )
    return next(value for value in output.values() if isinstance(value, transformers.Cache))
