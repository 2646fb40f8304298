"""From the arguments of `from_pretrained` to a stand-in, or else to transformers' own model."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.utils import cached_file

from flux2_te.checkpoint.base import Checkpoint
from flux2_te.checkpoint.config_json import parse_config
from flux2_te.checkpoint.containers.folder import FolderCheckpoint
from flux2_te.checkpoint.containers.mflux_folder import mflux_index
from flux2_te.checkpoint.containers.synthetic import BUILT_IN
from flux2_te.checkpoint.sources import Folder
from flux2_te.checkpoint.tensor_names import FINAL_NORM
from flux2_te.checkpoint.tensors import Stored
from flux2_te.checkpoint.whole_model import whole_model
from flux2_te.config.options import check_stand_in_settings, user_path
from flux2_te.config.recipes import PRESETS
from flux2_te.errors import Flux2TEError, log, naming_read_errors, warn
from flux2_te.hosts.transformers.replacing import real_loading
from flux2_te.hosts.transformers.single_file import (
    config_for,
    filled_model,
    stop_ids,
    text_model_class,
)
from flux2_te.hosts.transformers.stand_in import Source, StandIn
from flux2_te.hosts.transformers.text_encoder import TextEncoder, shell_of
from flux2_te.hosts.transformers.trace import Tracer, text_model_path
from flux2_te.hosts.trunk.pieces import Unsupported
from flux2_te.hosts.trunk.trunk import Trunk
from flux2_te.spec import open_checkpoint

_FOR_THE_HUB = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")
# These say how to load the model or to save memory, and not what it computes.
_HARMLESS = {
    *_FOR_THE_HUB,
    *("config", "dtype", "torch_dtype", "device_map", "attn_implementation", "name_or_path"),
    *("quantization_config", "load_in_4bit", "load_in_8bit", "max_memory", "offload_folder"),
    *("offload_state_dict", "low_cpu_mem_usage", "use_safetensors", "weights_only"),
    *("trust_remote_code", "disable_mmap", "_from_auto", "_from_pipeline", "_commit_hash"),
}
_SHRINKING = ("quantization_config", "load_in_4bit", "load_in_8bit")
_WHOLE_MODELS = {
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_vl": "Qwen3VLForConditionalGeneration",
    "qwen3_vl_text": "Qwen3VLTextModel",
    "mistral": "MistralForCausalLM",
    "mistral3": "Mistral3ForConditionalGeneration",
    "llama": "LlamaForCausalLM",
}


@dataclass(frozen=True)
class Request:
    """A call of `from_pretrained`."""

    model_class: Any  # None for TextEncoder's own, which follows the config
    name: str
    arguments: Mapping[str, Any]

    def given(self, *names: str) -> dict[str, Any]:
        return {name: self.arguments[name] for name in names if self.arguments.get(name)}

    def load_theirs(self, **changes: Any) -> Any:
        with real_loading():
            return self.model_class.from_pretrained(self.name, **{**self.arguments, **changes})


class _TheirFiles:
    """A model's files, found and downloaded as transformers would with the same arguments."""

    def __init__(self, request: Request) -> None:
        self.name, self._arguments = request.name, request.given(*_FOR_THE_HUB)

    def find(self, *names: str) -> Path | None:
        for name in (name for name in names if "/" not in name):  # `subfolder` settles the folder
            quiet = {f"_raise_exceptions_for_{x}": False for x in ("missing_entries", "gated_repo")}
            quiet["_raise_exceptions_for_connection_errors"] = False
            if path := cached_file(self.name, name, **self._arguments, **quiet):
                return Path(path)
        return None

    def find_unusual(self, name: str) -> Path | None:
        return self.find(name)


class _FlatFolder(FolderCheckpoint):
    """The files of one folder, even if that is called text_encoder."""

    def __init__(self, source: _TheirFiles) -> None:
        super().__init__(source)
        self._folder = ""


def _their_config(request: Request) -> tuple[Any, Request]:
    """Returns the config with the request's changes, and the request with the other arguments."""
    config, rest = request.arguments.get("config"), dict(request.arguments)
    if isinstance(config, transformers.PretrainedConfig):
        return copy.deepcopy(config), request
    reader = request.model_class.config_class if request.model_class else transformers.AutoConfig
    changes = {name: rest.pop(name) for name in rest.keys() - _HARMLESS}
    config, unused = reader.from_pretrained(
        config or request.name, return_unused_kwargs=True, **request.given(*_FOR_THE_HUB), **changes
    )
    return config, replace(request, arguments=rest | {k: unused[k] for k in changes if k in unused})


def _class_for(config: Any) -> Any:
    for name in (*(config.architectures or ()), _WHOLE_MODELS.get(config.model_type, "")):
        if hasattr(transformers, name):
            return getattr(transformers, name)
    return transformers.AutoModel


def _dtype(request: Request, config: Any, tensors: Mapping[str, Stored]) -> torch.dtype:
    usual = torch.get_default_dtype() if transformers.__version__.startswith("4.") else "auto"
    dtype = request.arguments.get("dtype") or request.arguments.get("torch_dtype") or usual
    if dtype == "auto":
        dtype = config.dtype or tensors["layers.0.input_layernorm.weight"].kind
    dtype = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not isinstance(dtype, torch.dtype):
        raise Unsupported("its dtype is not one of torch's")
    return dtype


def _device(device_map: Any) -> torch.device:
    if isinstance(device_map, dict):
        if len(set(device_map.values())) != 1 or "disk" in device_map.values():
            raise Unsupported("its device_map has several devices")
        return torch.device(next(iter(device_map.values())))
    if device_map in ("auto", "balanced", "balanced_low_0", "sequential"):
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return torch.device("cpu" if device_map is None else device_map)


def _check(request: Request, config: Any, checkpoint: Checkpoint) -> None:
    arguments = dict(request.arguments)
    arguments |= arguments.pop("adapter_kwargs", None) or {}  # an Auto class repeats some there
    for name, value in arguments.items():
        if name not in _HARMLESS and value not in (None, False, {}):
            raise Unsupported(f"from_pretrained was given {name}")
    if (attention := request.arguments.get("attn_implementation")) not in (None, "sdpa", "eager"):
        raise Unsupported(f"{attention} treats padding in its own way")
    whole = replace(checkpoint.config, depth=0, windows=())
    if replace(parse_config(config.to_dict(), request.name), depth=0, windows=()) != whole:
        raise Unsupported("its config is not the one in its files")
    if transformers.__version__.startswith("4."):  # which does not read `rope_parameters`
        theta = getattr(config.get_text_config(), "rope_theta", None)
        if theta != whole.theta:
            raise Unsupported(
                f"transformers 4 takes the rope theta to be {theta}, where the config says "
                f"{whole.theta}. That gives wrong embeddings, so upgrade transformers"
            )


def _stand_in(
    request: Request, config: Any, checkpoint: Checkpoint, precision: str, gpu_memory: str | int
) -> TextEncoder:
    _check(request, config, checkpoint)
    tensors = checkpoint.tensors(checkpoint.config.depth)
    dtype = _dtype(request, config, tensors)
    if attention := request.arguments.get("attn_implementation"):
        config._attn_implementation = attention
    config.name_or_path, config.dtype = request.name, dtype
    with torch.device("meta"):
        skeleton = request.model_class(config)
    gain = tensors[FINAL_NORM].read().clone() if FINAL_NORM in tensors else None
    if isinstance(checkpoint, _FlatFolder):
        if gain is None or config.get_text_config().num_hidden_layers != checkpoint.config.depth:
            raise Unsupported("its files lack some of its weights")
        load_theirs = partial(request.load_theirs, config=config)
    else:
        load_theirs = partial(filled_model, request.model_class, config, checkpoint, tensors)
    path = text_model_path(skeleton)
    norm = copy.deepcopy(skeleton.get_submodule(path).norm)
    values = torch.ones(checkpoint.config.hidden) if gain is None else gain
    norm.weight = nn.Parameter(values.to(_device(request.arguments.get("device_map")), dtype))
    trunk, whole = Trunk(checkpoint, tensors), partial(whole_model, checkpoint)
    source = Source(request.name, checkpoint.config, trunk, gain, load_theirs, whole)
    if hasattr(skeleton, "generate") and (saved := checkpoint.settings("generation_config.json")):
        skeleton.generation_config = transformers.GenerationConfig.from_dict(saved)
    stand_in = StandIn(source, Tracer(skeleton), norm, precision, gpu_memory)
    stand_in.is_shrunk = bool(request.given(*_SHRINKING) or hasattr(config, "quantization_config"))

    child, name, parts = norm, "norm", path.split(".") if path else []
    for count in reversed(range(len(parts) + 1)):
        inner = ".".join(parts[:count])
        shell = shell_of(skeleton.get_submodule(inner), inner, stand_in)
        shell._modules[name] = child
        child, name = shell, parts[count - 1] if count else ""
    return child.eval()


def _from_one_file(request: Request, precision: str, gpu_memory: str | int) -> TextEncoder:
    checkpoint = open_checkpoint(request.name)
    if checkpoint.notice:
        warn(checkpoint.notice, stacklevel=4)
    request = replace(request, model_class=text_model_class(checkpoint.config))
    try:
        encoder = _stand_in(
            request, config_for(checkpoint.config), checkpoint, precision, gpu_memory
        )
    except Unsupported as reason:
        raise Flux2TEError(f"{request.name} cannot be loaded, since {reason}") from None
    vars(encoder).update(model=encoder, language_model=encoder)  # as whole models name it
    vars(encoder).update(generation_config=transformers.GenerationConfig())
    encoder._stand_in.source.stops = partial(stop_ids, checkpoint)
    return encoder


def _in_pipeline(request: Request) -> Request:
    """Points a request for a preset or for a pipeline's folder at the text encoder in that."""
    is_preset = request.name in PRESETS and not Path(request.name).exists()
    is_folder = (user_path(request.name) / "text_encoder/config.json").is_file()
    if "subfolder" in request.arguments or not (is_preset or is_folder):
        return request
    name = PRESETS[request.name] if is_preset else str(user_path(request.name))
    return Request(None, name, {**request.arguments, "subfolder": "text_encoder"})


def load(request: Request, precision: str, gpu_memory: str | int) -> Any:
    """Returns a stand-in, or transformers' own model if that alone can serve the request."""
    check_stand_in_settings(precision, gpu_memory, "gpu_memory")
    if request.model_class is None:
        path = user_path(request.name)
        with naming_read_errors():
            # mflux's folders have no config either, so transformers cannot read them.
            if request.name in BUILT_IN or path.is_file() or mflux_index(Folder(path)):
                return _from_one_file(request, precision, gpu_memory)
        request = _in_pipeline(request)
    config, rest = _their_config(request)
    model_class = request.model_class or _class_for(config)
    try:
        checkpoint = _FlatFolder(_TheirFiles(request))
        rest = replace(rest, model_class=model_class)
        return _stand_in(rest, config, checkpoint, precision, gpu_memory)
    except (Unsupported, Flux2TEError, OSError) as reason:
        log.warning("transformers' own model is loaded for %s: %s", request.name, reason)
    return replace(request, model_class=model_class).load_theirs()
