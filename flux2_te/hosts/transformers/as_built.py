"""Checks that a model which a program has had for a while is still what its config describes."""

import copy
from typing import Any

import torch
from torch import nn

from flux2_te.hosts.transformers.decoded import without_weights
from flux2_te.hosts.transformers.model_state import changed_setting
from flux2_te.hosts.transformers.request import Request
from flux2_te.hosts.transformers.trace import text_model_path
from flux2_te.hosts.trunk.prompt import Unsupported


def _parts(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the modules that our layers and our head stand for, by their paths."""
    path = text_model_path(model)
    parts = dict(model.get_submodule(path).named_modules(prefix=path))
    del parts[path]
    if hasattr(model, "lm_head"):
        parts["lm_head"] = model.lm_head
    return parts


def check_as_built(model: Any) -> Any:
    """Returns a new model of its config, with no weights, or raises `Unsupported`."""
    request = Request(getattr(model, "_their_class", type(model)), "", {}, None)
    built = without_weights(request, copy.deepcopy(model.config), model.dtype)
    own_parts = _parts(model)
    built_parts = _parts(built)
    for path in own_parts | built_parts:
        part = own_parts.get(path)
        if part is None or type(part) is not type(built_parts.get(path)):
            raise Unsupported(f"its {path} has been added, replaced or removed")
        if "config" in vars(part):  # whose copy has another name and dtype
            built_parts[path].config = part.config
        setting = changed_setting(part, built_parts[path])
        if setting:
            raise Unsupported(f"its {path}.{setting} has been changed")
    if len({parameter.dtype for parameter in model.parameters()}) > 1:
        raise Unsupported("its weights have several dtypes")
    return built


def restore_rotary(model: Any, built: Any) -> None:
    """Undoes the rounding of the rotary's frequencies by a cast of the whole model."""
    path = f"{text_model_path(model)}.rotary_emb".lstrip(".")
    rotary = model.get_submodule(path)
    for name, exact in built.get_submodule(path).named_buffers(remove_duplicate=False):
        buffer = rotary.get_buffer(name)
        if torch.equal(buffer, exact.to(buffer)):
            setattr(rotary, name, exact.to(buffer.device))
