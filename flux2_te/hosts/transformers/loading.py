"""From the arguments of `from_pretrained` to a `TextEncoder`, or to transformers' own model."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from flux2_te.checkpoint.config_json import parse_config
from flux2_te.checkpoint.containers.folder import list_tensors
from flux2_te.checkpoint.containers.mflux_folder import mflux_index
from flux2_te.checkpoint.containers.synthetic import BUILT_IN
from flux2_te.checkpoint.opening import open_checkpoint
from flux2_te.checkpoint.sources import Folder
from flux2_te.checkpoint.tensors import FLOATS, stamp_of
from flux2_te.config.options import user_path
from flux2_te.config.recipes import PRESETS
from flux2_te.errors import Flux2TEError, log, naming_read_errors, warn
from flux2_te.hosts.transformers import decoded
from flux2_te.hosts.transformers.request import DTYPE, PLACING, QUANTIZING, Request
from flux2_te.hosts.transformers.serving import serve_loaded
from flux2_te.hosts.transformers.settings import Settings
from flux2_te.hosts.transformers.weights.mapped_tensor import DEVICE_TYPES
from flux2_te.hosts.trunk.prompt import Unsupported

_WHOLE_MODELS = {
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_vl": "Qwen3VLForConditionalGeneration",
    "qwen3_vl_text": "Qwen3VLTextModel",
    "qwen2_5_vl": "Qwen2_5_VLForConditionalGeneration",
    "qwen2_5_vl_text": "Qwen2_5_VLTextModel",
    "ministral3": "Ministral3ForCausalLM",
    "mistral": "MistralForCausalLM",
    "mistral3": "Mistral3ForConditionalGeneration",
    "llama": "LlamaForCausalLM",
}
# With the first three the weights would fill main memory, where transformers' model frees it
# when it moves to a card. With the others it gives more than a plain model.
_LEFT_TO_TRANSFORMERS = (
    *("gguf_file", "state_dict", "disable_mmap"),
    *("output_loading_info", "tp_plan", "device_mesh", "distributed_config"),
    *("use_kernels", "kernel_config"),
)


def _class_for(config: Any) -> Any:
    for name in (*(config.architectures or ()), _WHOLE_MODELS.get(config.model_type, "")):
        if hasattr(transformers, name):
            return getattr(transformers, name)
    return transformers.AutoModel


def _stored_dtype(request: Request, config: Any) -> torch.dtype | None:
    """Returns the one dtype of all the weights that transformers will load, where that is known."""
    reads_others = request.given("variant") or request.arguments.get("use_safetensors") is False
    if reads_others or getattr(config, "transformers_weights", None):
        return None
    try:
        _, names, open_tensor = list_tensors(request)
        tensors = {tensor.dtype: tensor for tensor in map(open_tensor, names)}
    except Flux2TEError:  # transformers may read these files, or else gives its own error
        return None
    if len(tensors) != 1 or not tensors.keys() <= set(FLOATS):
        return None
    return getattr(torch, tensors.popitem()[1].kind)


def files_check(folder: str | Path | None, config: Any) -> Callable[[], None]:
    """Returns a check that no file that transformers may have mapped is rewritten in place."""
    patterns = ["model*.safetensors", "pytorch_model*.bin"]
    patterns += filter(None, [getattr(config, "transformers_weights", None)])
    files = [file for pattern in patterns for file in Path(folder).glob(pattern)] if folder else []
    return partial(decoded.check_files, {file: stamp_of(file.stat()) for file in files})


def _from_plain_folder(request: Request, config: Any, settings: Settings) -> Any:
    """Has transformers load the weights as they are stored, which leaves them mapped."""
    device = request.device(config)
    if device.type not in DEVICE_TYPES:
        raise Unsupported(f"it is to be on {device}")
    as_stored = request.without(*PLACING, *QUANTIZING)
    stored_dtype = _stored_dtype(request, config)
    if stored_dtype is not None:
        as_stored = as_stored.without(*DTYPE, dtype=stored_dtype)
    with torch.device("cpu"), torch.inference_mode(False):
        model = as_stored.load_theirs()
    dtype = model.dtype if stored_dtype is None else request.dtype(config, stored_dtype)
    config_file = request.find("config.json")
    check_files = files_check(config_file and config_file.parent, config)
    serve_loaded(model, request, check_files, dtype, settings)
    decoded.set_config_dtype(model, dtype)
    return model.to(device)


def _load_quantized(request: Request, check_files: Callable[[], None]) -> Any:
    check_files()
    return request.load_theirs()


def _from_folder(request: Request, config: Any, settings: Settings) -> Any:
    for name in request.given(*_LEFT_TO_TRANSFORMERS):
        raise Unsupported(f"from_pretrained was given {name}")
    parse_config(config.to_dict(), "its config", may_scale_rope=True)  # to refuse the rest
    is_stored_quantized = bool(getattr(config, "quantization_config", None))
    if is_stored_quantized:
        with torch.inference_mode(False):
            model = decoded.from_quantized_folder(request, settings)
    else:
        model = _from_plain_folder(request, config, settings)
    stand_in = model._stand_in
    if request.given("max_memory"):  # within which transformers would have offloaded the rest
        stand_in.skip("transformers' offloading")
        stand_in.memory.put_off.is_offloaded = True
    if is_stored_quantized or request.given(*QUANTIZING):
        for part in model.get_submodule(stand_in.text_path).modules():
            if isinstance(part, torch.nn.Linear):
                part.weight.requires_grad_(False)  # as a quantised weight is
        stand_in.skip("transformers' quantiser")
        load_quantized = partial(_load_quantized, request, stand_in.source.check_files)
        stand_in.memory.put_off.load_quantized = load_quantized
    return model


def _from_one_file(request: Request, settings: Settings) -> Any:
    checkpoint = open_checkpoint(request.name)
    if checkpoint.notice:
        warn(checkpoint.notice, stacklevel=4)
    try:
        with torch.inference_mode(False):
            model = decoded.from_one_file(request, checkpoint, settings)
    except Unsupported as reason:
        raise Flux2TEError(f"{request.name} cannot be loaded, since {reason}") from None
    if request.given(*QUANTIZING):
        model._stand_in.skip("transformers' quantiser")
    return model


def _in_pipeline(request: Request) -> Request:
    """Points a request for a preset or for a pipeline's folder at the text encoder in that."""
    is_preset = request.name in PRESETS and not Path(request.name).exists()
    is_folder = (user_path(request.name) / "text_encoder/config.json").is_file()
    if "subfolder" in request.arguments or not (is_preset or is_folder):
        return request
    name = PRESETS[request.name] if is_preset else str(user_path(request.name))
    return Request(
        None, name, {**request.arguments, "subfolder": "text_encoder"}, request.served_class
    )


def load(request: Request, settings: Settings) -> Any:
    """Returns a `TextEncoder`, or transformers' own model if that alone can serve the request."""
    settings.check()
    if request.model_class is None:
        path = user_path(request.name)
        with naming_read_errors():
            # mflux's folders have no config either, so transformers cannot read them.
            if request.name in BUILT_IN or path.is_file() or mflux_index(Folder(path)):
                return _from_one_file(request, settings)
        request = _in_pipeline(request)
    request = request.with_saved_theta()
    config, _ = request.config()
    request = replace(request, model_class=request.model_class or _class_for(config))
    try:
        return _from_folder(request, config, settings)
    except (Unsupported, Flux2TEError) as reason:
        log.warning("transformers' own model is loaded for %s: %s", request.name, reason)
    return request.load_theirs()
