"""`attach`, which makes a `TextEncoder` of each text encoder that a diffusers pipeline has."""

import os
from typing import Any, TypeVar

import torch

from flux2_te.checkpoint.base import Checkpoint
from flux2_te.checkpoint.opening import open_without_warnings
from flux2_te.errors import Flux2TEError, log
from flux2_te.hosts.transformers.as_built import check_as_built, restore_rotary
from flux2_te.hosts.transformers.loading import files_check
from flux2_te.hosts.transformers.own_weights import load_with_weights, misfit
from flux2_te.hosts.transformers.replacing import is_replaced
from flux2_te.hosts.transformers.request import Request
from flux2_te.hosts.transformers.serving import serve_loaded
from flux2_te.hosts.transformers.settings import Settings
from flux2_te.hosts.transformers.stand_in import OFFLOADERS_HOOKS
from flux2_te.hosts.transformers.text_encoder import TextEncoder
from flux2_te.hosts.trunk.prompt import Unsupported

Pipe = TypeVar("Pipe")


def _text_encoders(pipe: Any) -> dict[str, Any]:
    components = getattr(pipe, "components", {})
    found = {name: part for name, part in components.items() if is_replaced(type(part))}
    if not found:
        raise Flux2TEError(
            "attach needs a diffusers pipeline that has loaded a Qwen3, Qwen3-VL, Qwen2.5-VL or "
            f"Mistral text encoder, and this {type(pipe).__name__} has none"
        )
    for name, part in found.items():
        if any(hook in vars(module) for module in part.modules() for hook in OFFLOADERS_HOOKS):
            raise Flux2TEError(f"the pipeline's {name} is offloaded. Call attach before that")
    return found


def _as_built(name: str, model: Any) -> Any:
    try:
        return check_as_built(model)
    except Unsupported as reason:
        raise Flux2TEError(
            f"the pipeline's {name} cannot be served, since {reason}. Call attach before that"
        ) from None


def _convert(name: str, model: Any, settings: Settings) -> None:
    """Serves the model from the weights that it has, with whatever was done to them."""
    if isinstance(model, TextEncoder):
        log.warning("the pipeline's %s already runs on flux2-te, and keeps its settings", name)
        return
    restore_rotary(model, _as_built(name, model))
    device = model.device
    request = Request(type(model), model.name_or_path or name, {}, TextEncoder)
    check_files = files_check(model.name_or_path, model.config)
    try:
        with torch.inference_mode(False):
            serve_loaded(model.to("cpu"), request, check_files, model.dtype, settings)
    except Unsupported as reason:
        raise Flux2TEError(f"the pipeline's {name} cannot be served, since {reason}") from None
    finally:
        model.to(device)


def attach_weights(pipe: Any, checkpoint: Checkpoint, settings: Settings) -> None:
    """Replaces each text encoder that has the checkpoint's shape."""
    encoders = _text_encoders(pipe)
    faults = {
        name: misfit(checkpoint, model.config, f"the pipeline's {name}")
        for name, model in encoders.items()
    }
    if all(faults.values()):
        raise Flux2TEError(next(iter(faults.values())))
    for name, theirs in encoders.items():
        if faults[name]:
            continue
        _as_built(name, theirs)  # or a LoRA would be lost with it
        arguments = {"config": theirs.config, "dtype": theirs.dtype, "device_map": theirs.device}
        model_class = getattr(theirs, "_their_class", type(theirs))
        request = Request(model_class, checkpoint.name, arguments, TextEncoder)
        ours = load_with_weights(request, checkpoint, settings)
        ours.requires_grad_(any(parameter.requires_grad for parameter in theirs.parameters()))
        if ours.can_generate():
            ours.generation_config = theirs.generation_config
        setattr(pipe, name, ours)


def attach(
    pipe: Pipe,
    model: str | os.PathLike[str] | None = None,
    *,
    precision: str = "auto",
    gpu_memory: str | int = "auto",
    cache_memory: str | int = "auto",
) -> Pipe:
    """Runs a diffusers pipeline's text encoder on our layers, and returns the pipeline.

    `model` names weights of the same shape to use in place of the pipeline's own. The other
    arguments are those of `TextEncoder.from_pretrained`.
    """
    settings = Settings(precision, gpu_memory, cache_memory)
    settings.check()
    if model is not None:
        attach_weights(pipe, open_without_warnings(os.fspath(model)), settings)
        return pipe
    for name, encoder in _text_encoders(pipe).items():
        _convert(name, encoder, settings)
    return pipe
