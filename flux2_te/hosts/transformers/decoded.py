"""transformers' model around weights that only our readers can keep in their files.

Those are single files and quantised folders. Each parameter is decoded when it is read.
"""

import mmap
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from flux2_te.checkpoint.base import Checkpoint
from flux2_te.checkpoint.config_json import parse_config
from flux2_te.checkpoint.containers.folder import FolderCheckpoint
from flux2_te.checkpoint.host_tensor import HostTensor
from flux2_te.checkpoint.tensors import FileTensor, Stamp, Stored, check_mapped_file, map_together
from flux2_te.checkpoint.whole_model import whole_model
from flux2_te.errors import Flux2TEError
from flux2_te.hosts.transformers.request import HARMLESS, Request
from flux2_te.hosts.transformers.serving import serve
from flux2_te.hosts.transformers.settings import Settings
from flux2_te.hosts.transformers.single_file import config_for, stop_ids, text_model_class
from flux2_te.hosts.transformers.source import Source
from flux2_te.hosts.transformers.trace import text_model_path
from flux2_te.hosts.trunk.prompt import Unsupported


class _Pruned:
    """A `Stored` for a weight that the file has lost. The model has it, to keep its numbering."""

    kind = "bfloat16"
    size = 0

    def __init__(self, file: str, name: str, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self._message = f"{file} is pruned: it has no {name}"

    def _refuse(self, *_: object) -> NoReturn:
        raise Flux2TEError(self._message)

    table = read = read_into = sample = digest = _refuse

    def files(self) -> dict[Path, Stamp]:
        return {}


class FlatFolder(FolderCheckpoint):
    """The files of one folder, even if that is called text_encoder."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._folder = ""


def check_files(stamps: Mapping[Path, Stamp]) -> None:
    for path, stamp in stamps.items():
        check_mapped_file(path, stamp)


def _file_check(tensors: Mapping[str, Stored]) -> Callable[[], None]:
    files = (item for tensor in tensors.values() for item in tensor.files().items())
    return partial(check_files, dict(files))


def _mapped_where_plain(tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """Maps the tensors that need no decoding, as transformers would have."""
    plain = {
        name: tensor
        for name, tensor in tensors.items()
        if isinstance(tensor, FileTensor)
        and tensor.start % getattr(torch, tensor.kind).itemsize == 0
    }
    mapped = map_together(list(plain.values()), mmap.ACCESS_COPY)
    check = _file_check(tensors)
    return {**tensors, **{n: HostTensor(v, check) for n, v in zip(plain, mapped, strict=True)}}


def _with_stand_ins_for_pruned(
    model: nn.Module, tensors: Mapping[str, Stored], file: str
) -> dict[str, Stored]:
    found = _mapped_where_plain(tensors)
    return {
        name: found.get(name) or _Pruned(file, name, tuple(parameter.shape))
        for name, parameter in model.named_parameters()
    }


def _on_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
    return None if parameter.is_meta else nn.Parameter(parameter.data.to("meta"))


def without_weights(request: Request, config: Any, dtype: torch.dtype) -> Any:
    """Builds the model with its buffers, and with its parameters on the meta device."""
    if request.given("attn_implementation"):
        config._attn_implementation = request.arguments["attn_implementation"]
    config.name_or_path = request.name
    with register_module_parameter_registration_hook(_on_meta), torch.device("cpu"):
        model = request.model_class(config)
    set_config_dtype(model, dtype)
    return model.eval()


def set_config_dtype(model: nn.Module, dtype: torch.dtype) -> None:
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel):
            module.config.dtype = dtype


def refuse_other_arguments(arguments: Mapping[str, Any]) -> None:
    others = dict(arguments)
    others |= others.pop("adapter_kwargs", None) or {}  # an Auto class repeats some there
    for name, value in others.items():
        is_usual = name in HARMLESS or (name, value) == ("use_safetensors", True)
        if not is_usual and value not in (None, False, {}):
            raise Unsupported(f"from_pretrained was given {name}")


def from_one_file(request: Request, checkpoint: Checkpoint, settings: Settings) -> Any:
    """Returns transformers' text model, since such a file may lack a head or a vision tower."""
    refuse_other_arguments(request.arguments)
    request = replace(request, model_class=text_model_class(checkpoint.config))
    config = config_for(checkpoint.config)
    dtype = request.dtype(config, torch.bfloat16)
    model = without_weights(request, config, dtype)
    tensors = checkpoint.tensors(checkpoint.config.depth)
    stored = _with_stand_ins_for_pruned(model, tensors, request.name)
    source = Source(request.name, checkpoint.config, {}, _file_check(tensors))
    source.whole_file = partial(whole_model, checkpoint)
    source.stops = partial(stop_ids, checkpoint)
    serve(model, source, stored, dtype, settings, request.served_class)
    model.generation_config = transformers.GenerationConfig()
    return model.to(request.device(config))


def _stored_parameters(model: Any, checkpoint: Checkpoint) -> dict[str, Stored]:
    """Returns those of the model's parameters that the checkpoint has."""
    prefix = f"{text_model_path(model)}.".lstrip(".")
    in_trunk = checkpoint.tensors(checkpoint.config.depth)
    stored = {}
    for name, parameter in model.named_parameters():
        if name.startswith(prefix):
            found = in_trunk.get(name.removeprefix(prefix))
        else:
            found = checkpoint.outside_trunk(name.removeprefix("model."), tuple(parameter.shape))
        if found is not None:
            stored[name] = found
    return stored


def from_other_weights(
    request: Request, config: Any, checkpoint: Checkpoint, settings: Settings
) -> Any:
    """Returns the model of the request's class and config, around the checkpoint's weights."""
    trunk = parse_config(config.to_dict(), "its config", may_scale_rope=True)
    device = request.device(config)
    dtype = request.dtype(config, torch.bfloat16)
    vars(config).pop("quantization_config", None)  # which describes other files than these
    model = without_weights(request, config, dtype)
    tensors = _stored_parameters(model, checkpoint)
    source = Source(checkpoint.name, trunk, config.to_dict(), _file_check(tensors))
    stored = _with_stand_ins_for_pruned(model, tensors, checkpoint.name)
    serve(model, source, stored, dtype, settings, request.served_class)
    return model.to(device)


def from_quantized_folder(request: Request, settings: Settings) -> Any:
    config, other_arguments = request.config()
    refuse_other_arguments(other_arguments)
    checkpoint = FlatFolder(request)
    trunk = parse_config(config.to_dict(), "its config")
    is_the_same = replace(trunk, depth=0, windows=()) == replace(
        checkpoint.config, depth=0, windows=()
    )
    if not is_the_same:
        raise Unsupported("its config is not the one in its files")
    device = request.device(config)
    dtype = request.dtype(config, torch.bfloat16)
    del config.quantization_config  # the parameters show decoded values, and are saved as those
    model = without_weights(request, config, dtype)
    checkpoint.head()  # which refuses an adapter that changes it
    stored = _stored_parameters(model, checkpoint)
    for name, _ in model.named_parameters():
        if name not in stored:
            raise Unsupported(f"its files lack {name}")
    source = Source(request.name, trunk, config.to_dict(), _file_check(stored))
    serve(model, source, stored, dtype, settings, request.served_class)
    saved = checkpoint.settings("generation_config.json")
    if saved and model.can_generate():
        model.generation_config = transformers.GenerationConfig.from_dict(saved)
    return model.to(device)
