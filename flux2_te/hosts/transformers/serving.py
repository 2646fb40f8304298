"""Turns a model that transformers has built into a `TextEncoder`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from flux2_te.checkpoint.config_json import parse_config
from flux2_te.checkpoint.host_tensor import HostTensor
from flux2_te.checkpoint.tensor_names import FINAL_NORM, needed_shapes
from flux2_te.checkpoint.tensors import Stored
from flux2_te.config.shapes import Config
from flux2_te.hosts.transformers import patches
from flux2_te.hosts.transformers.entry_points import watch_entry_points
from flux2_te.hosts.transformers.model_state import check_attention
from flux2_te.hosts.transformers.request import Request
from flux2_te.hosts.transformers.served_model import ServedModel, adopt
from flux2_te.hosts.transformers.settings import Settings
from flux2_te.hosts.transformers.source import Source
from flux2_te.hosts.transformers.stand_in import StandIn
from flux2_te.hosts.transformers.trace import paths_down_to, text_model_path
from flux2_te.hosts.transformers.twin import twin_of
from flux2_te.hosts.transformers.weights.mapped_tensor import new_tensor
from flux2_te.hosts.transformers.weights.weight import Weight
from flux2_te.hosts.trunk.prompt import Unsupported

_CPU = torch.device("cpu")


def _check_parts(text: Any, config: Config) -> None:
    shapes = {name: tuple(parameter.shape) for name, parameter in text.named_parameters()}
    if shapes != needed_shapes(config, len(text.layers)) | {FINAL_NORM: (config.hidden,)}:
        raise Unsupported("it has other weights than its config describes, such as an adapter's")
    for name, module in text.named_modules():
        if not patches.is_own_class(type(module), type(text).__module__):
            raise Unsupported(f"its {name} is a {type(module).__name__}")
        if getattr(module, "variance_epsilon", config.eps) != config.eps:
            raise Unsupported(f"its {name} has another epsilon than its config")
    check_attention(text)


def _with_its_rotary(config: Config, text: Any) -> Config:
    """Returns the config with the model's own frequencies, if its config scales them."""
    rotary = text.rotary_emb
    frequencies = rotary.inv_freq.float()
    if config.named_thetas or getattr(rotary, "attention_scaling", 1) != 1:
        raise Unsupported("its rotary differs between layers, or scales attention")
    if getattr(rotary, "rope_type", "default") not in ("default", "mrope"):
        return replace(config, frequencies=tuple(frequencies.tolist()))
    exponents = torch.arange(0, config.head_size, 2, device=_CPU) / config.head_size
    if not torch.allclose(frequencies, config.theta**-exponents, 1e-4, 0):
        raise Unsupported("its rotary frequencies are not those of its config")
    return config


def _check_plain(model: nn.Module) -> None:
    for parameter in model.parameters():
        is_plain = type(parameter) is nn.Parameter and parameter.is_floating_point()
        if not is_plain or parameter.device != _CPU:
            raise Unsupported("transformers did not load plain weights into main memory")


def _map_parameters(model: nn.Module, weights: Mapping[Tensor, Weight]) -> None:
    """Puts a mapped tensor in the place of each parameter. Tied ones stay one object."""
    mapped: dict[Tensor, Any] = {}
    for parameter, weight in weights.items():
        tensor = new_tensor(weight).requires_grad_(parameter.requires_grad)
        vars(tensor).update(vars(parameter), _is_param=True)
        mapped[parameter] = tensor
    for module in model.modules():
        for name, each in module._parameters.items():
            if each is not None:
                module._parameters[name] = mapped[each]


def serve(
    model: Any,
    source: Source,
    stored: Mapping[str, Stored],
    dtype: torch.dtype,
    settings: Settings,
    served_class: type[ServedModel],
) -> None:
    """Makes the model a `TextEncoder` whose parameters show `stored`, which has their names.

    It completes `source`. If it raises `Unsupported`, the model is as it was.
    """
    path = text_model_path(model)
    text = model.get_submodule(path)
    _check_parts(text, source.config)
    source.config = _with_its_rotary(source.config, text)
    by_parameter = {parameter: stored[name] for name, parameter in model.named_parameters()}
    names = {parameter: name for name, parameter in text.named_parameters()}
    buffers = dict(text.rotary_emb.named_buffers(remove_duplicate=False))
    source.stored |= {name: by_parameter[parameter] for parameter, name in names.items()}
    source.stored |= {f"rotary_emb.{name}": HostTensor(each) for name, each in buffers.items()}
    if hasattr(model, "lm_head"):
        source.stored_head = by_parameter[model.lm_head.weight]
    stand_in = StandIn(source, twin_of(model), settings)

    weights = {
        parameter: Weight(values, _CPU, dtype, stand_in.memory, names.get(parameter, ""))
        for parameter, values in by_parameter.items()
    }
    _map_parameters(model, weights)
    for name, buffer in buffers.items():
        in_text = f"rotary_emb.{name}"
        weight = Weight(source.stored[in_text], _CPU, buffer.dtype, stand_in.memory, in_text)
        text.rotary_emb._buffers[name] = new_tensor(weight)
    for each in paths_down_to(path):
        adopt(model.get_submodule(each), each, stand_in, served_class)
    watch_entry_points()


def serve_loaded(
    model: Any,
    request: Request,
    check_files: Callable[[], None],
    dtype: torch.dtype,
    settings: Settings,
) -> None:
    """Serves a model from the tensors that transformers has loaded into it."""
    config = parse_config(model.config.to_dict(), "its config", may_scale_rope=True)
    _check_plain(model)
    stored = {
        each: HostTensor(parameter.data.contiguous(), check_files)
        for each, parameter in model.named_parameters()
    }
    source = Source(request.name, config, model.config.to_dict(), check_files)
    serve(model, source, stored, dtype, settings, request.served_class)
