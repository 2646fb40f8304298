"""Copies of a model on the meta device, which keep what it was like when it was loaded."""

import copy
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from flux2_te.errors import Flux2TEError
from flux2_te.hosts.transformers.trace import Trace, text_model_path
from flux2_te.hosts.transformers.weights.mapped_tensor import new_tensor
from flux2_te.hosts.transformers.weights.weight import Weight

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


def _text_arguments(trace: Trace, device: torch.device) -> dict[str, Any]:
    if trace.text_arguments is not None:
        return dict(trace.text_arguments)
    ids, mask, positions, inputs = zip(*trace.prompts, strict=True)
    if inputs[0] is not None:
        raise Flux2TEError("to get the KV cache of a call with such positions, pass use_cache=True")
    given = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
    return {name: torch.from_numpy(np.stack(lines)).to(device) for name, lines in given.items()}


def kv_cache(
    twin: nn.Module, weights: Mapping[str, Weight], trace: Trace, device: torch.device
) -> transformers.Cache:
    """Returns an earlier call's KV cache, from transformers' layers and that call's weights."""
    text = twin.get_submodule(text_model_path(twin))
    tensors: dict[str, Tensor] = {name: new_tensor(weight) for name, weight in weights.items()}
    # No key depends on the final norm.
    tensors["norm.weight"] = torch.ones(text.get_parameter("norm.weight").shape, device=device)
    arguments = _text_arguments(trace, device)
    arguments |= {"use_cache": True, "output_hidden_states": False, "return_dict": True}
    with _lock, torch.no_grad():
        output = torch.func.functional_call(text, tensors, (), arguments, tie_weights=False)
    return next(value for value in output.values() if isinstance(value, transformers.Cache))
