"""The model that a program asks for, with the user's own weight file in place of its download."""

from typing import Any

import torch
import transformers

from flux2_te.checkpoint.base import Checkpoint
from flux2_te.checkpoint.config_json import parse_config, text_section
from flux2_te.checkpoint.opening import open_without_warnings
from flux2_te.config.shapes import Config
from flux2_te.errors import Flux2TEError, naming_read_errors, warn
from flux2_te.hosts.transformers import decoded
from flux2_te.hosts.transformers.request import QUANTIZING, Request
from flux2_te.hosts.transformers.settings import Settings
from flux2_te.hosts.trunk.prompt import Unsupported


def _description(config: Config) -> str:
    """Says all that two models must share. Either may be pruned."""
    heads = f"{config.heads} and {config.kv_heads} heads of {config.head_size}"
    widths = f"{config.hidden} wide with an MLP of {config.mlp_width}"
    return (
        f"a {config.family} of {config.whole_depth} layers, {widths}, {heads} "
        f"and {config.vocabulary} tokens"
    )


def misfit(checkpoint: Checkpoint, config: Any, name: str) -> str | None:
    """Says how the weights differ from transformers' config of that name, if they do."""
    wanted = parse_config(config.to_dict(), name, may_scale_rope=True)
    found = checkpoint.config
    if _description(found) != _description(wanted):
        return f"{checkpoint.name} is {_description(found)}, and {name} is {_description(wanted)}"
    has_own_config = "hidden_size" in text_section(checkpoint.settings("config.json"))
    for setting in ("theta", "eps", "activation") if has_own_config else ():
        own = getattr(found, setting)
        other = getattr(wanted, setting)
        if own != other:
            return f"the config of {checkpoint.name} has the {setting} {own}, and {name} {other}"
    return None


def load_with_weights(request: Request, checkpoint: Checkpoint, settings: Settings) -> Any:
    """Only the config is read from where the request points, so no weights are downloaded."""
    request = request.with_saved_theta()
    config, other_arguments = request.config()
    fault = misfit(checkpoint, config, request.name)
    if fault:
        raise Flux2TEError(fault)
    if checkpoint.notice:
        warn(checkpoint.notice)
    try:
        decoded.refuse_other_arguments(other_arguments)
        with torch.inference_mode(False), naming_read_errors():
            model = decoded.from_other_weights(request, config, checkpoint, settings)
    except Unsupported as reason:
        raise Flux2TEError(
            f"{checkpoint.name} cannot stand in for {request.name}, since {reason}"
        ) from None
    if request.given(*QUANTIZING, "max_memory"):
        model._stand_in.skip("transformers' quantiser or offloading")
    return model


def load_for_program(request: Request, weights: str, settings: Settings) -> Any:
    model = load_with_weights(request, open_without_warnings(weights), settings)
    file = request.find("generation_config.json") if model.can_generate() else None
    if file is not None:
        model.generation_config = transformers.GenerationConfig.from_pretrained(file.parent)
    return model
