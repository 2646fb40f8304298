"""A trunk that transformers builds, with weights that each format's own library reads."""

import re
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flux2_te.checkpoint.adapter import Merged
from flux2_te.checkpoint.config_json import has_nested_rope
from flux2_te.checkpoint.containers.folder import FolderCheckpoint
from flux2_te.checkpoint.containers.gguf_file import COPIED, GgufFile
from flux2_te.checkpoint.containers.mflux_folder import MfluxFolder
from flux2_te.checkpoint.containers.safetensors_file import SafetensorsFile, with_siblings
from flux2_te.checkpoint.hub import ADAPTER_CONFIG
from flux2_te.checkpoint.quant.sdnq import Sdnq
from flux2_te.checkpoint.sources import read_json_object
from flux2_te.checkpoint.tensors import FileTensor
from flux2_te.errors import Flux2TEError, need_extra
from flux2_te.spec import Spec
from flux2_te.verify.their_decoders import (
    EMBEDDING,
    Read,
    prefix_of,
    safetensors_reader,
    sdnq_reader,
)


class NoReference(Flux2TEError):
    def __str__(self) -> str:
        return f"nothing was verified, since there is no independent reference: {self.args[0]}"


def _their_config(folder: Path, last_tap: int) -> Any:
    from transformers import AutoConfig

    if has_nested_rope(read_json_object(folder / "config.json")):
        raise NoReference("transformers has only one rope theta for this kind of model")
    config = AutoConfig.from_pretrained(folder)
    text = config.get_text_config()
    text.num_hidden_layers = min(text.num_hidden_layers, last_tap or 1)
    if getattr(text, "layer_types", None):
        text.layer_types = text.layer_types[: text.num_hidden_layers]
    return config


def _from_pretrained(spec: Spec, folder: Path) -> tuple[Any, Read]:
    from transformers import AutoModel, AutoModelForCausalLM

    config = _their_config(folder, max(spec.taps))
    kind = AutoModel
    if (folder / ADAPTER_CONFIG).exists():
        need_extra("verifying an adapter", "verify", "peft")
        from safetensors import safe_open

        with safe_open(folder / "adapter_model.safetensors", "pt") as file:  # of which model?
            causal = any(".model.model.layers." in name for name in file.keys())  # noqa: SIM118
        kind = AutoModelForCausalLM if causal else kind
    model, report = kind.from_pretrained(
        folder,
        config=config,
        dtype=spec.tensors[EMBEDDING].kind,
        attn_implementation="sdpa",
        use_safetensors=True,
        output_loading_info=True,
    )
    trunk = getattr(model.base_model, "language_model", model.base_model)
    missing = (re.sub(r"^(model\.)?(language_model\.)?", "", n) for n in report["missing_keys"])
    for name in (name for name in missing if name in spec.tensors):
        raise NoReference(f"transformers does not find {name}")
    weights = trunk.state_dict()
    if any(isinstance(stored, Merged) for stored in spec.tensors.values()):
        weights |= _factors_as_stored(folder, weights)
    return trunk, weights.__getitem__


def _factors_as_stored(folder: Path, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Reads a LoRA's factors again, since transformers rounds them to the model's type."""
    from safetensors.torch import load_file

    stored = load_file(folder / "adapter_model.safetensors")
    found = {
        n[n.find("layers.") :].replace(".weight", ".default.weight"): t
        for n, t in stored.items()
        if "vision" not in n
    }
    return {name: tensor for name, tensor in found.items() if name in weights}


def _config_from_shapes(read: Read, depth: int, sees: bool) -> Any:
    """Builds a lone file's config from its shapes, and from what its family publishes."""
    from transformers import MistralConfig, Qwen3Config

    try:
        head = len(read("layers.0.self_attn.q_norm.weight"))
        kind = Qwen3Config
        eps = 1e-6
        theta = 5e6 if sees else 1e6
    except KeyError:
        kind = MistralConfig
        head = 128
        eps = 1e-5
        theta = 1e9
    try:
        biased = read("layers.0.self_attn.o_proj.bias") is not None
    except KeyError:
        biased = False
    return kind(
        hidden_size=len(read("layers.0.input_layernorm.weight")),
        intermediate_size=len(read("layers.0.mlp.up_proj.weight")),
        num_hidden_layers=depth,
        num_attention_heads=len(read("layers.0.self_attn.q_proj.weight")) // head,
        num_key_value_heads=len(read("layers.0.self_attn.v_proj.weight")) // head,
        head_dim=head,
        rms_norm_eps=eps,
        rope_parameters={"rope_type": "default", "rope_theta": theta},
        attention_bias=biased,
        sliding_window=None,
    )


def _has_vision_tower(path: Path) -> bool:
    from safetensors import safe_open

    for shard in with_siblings(path):
        with safe_open(shard, "pt") as file:
            if any("visual." in name for name in file.keys()):  # noqa: SIM118
                return True
    return False


def _from_gguf(path: Path, depth: int) -> tuple[Any, Read, dict[str, Any]]:
    import gguf
    from transformers import MistralConfig, Qwen3Config
    from transformers.modeling_gguf_pytorch_utils import LlamaTensorProcessor

    readers = [gguf.GGUFReader(shard) for shard in with_siblings(path)]
    fields = {name: field.contents() for name, field in readers[0].fields.items()}
    arch = fields["general.architecture"]
    tensors = {t.name: t for r in readers for t in r.tensors}
    if arch in COPIED:
        decoded = {n: partial(gguf.dequantize, t.data, t.tensor_type) for n, t in tensors.items()}
        prefix = prefix_of(decoded)

        def by_name(name: str) -> Tensor:
            return torch.from_numpy(decoded[prefix + name]().copy())

        tekken = decoded.get("tekken_model")
        if tekken:
            fields["tekken_model"] = tekken().astype("uint8").tobytes()
        sees = any("visual." in name for name in tensors)
        return _config_from_shapes(by_name, depth, sees), by_name, fields
    hidden = fields[f"{arch}.embedding_length"]
    heads = fields[f"{arch}.attention.head_count"]
    config = (Qwen3Config if arch.startswith("qwen3") else MistralConfig)(
        hidden_size=hidden,
        intermediate_size=fields[f"{arch}.feed_forward_length"],
        num_hidden_layers=depth,
        num_attention_heads=heads,
        num_key_value_heads=fields.get(f"{arch}.attention.head_count_kv", heads),
        head_dim=fields.get(f"{arch}.attention.key_length", hidden // heads),
        rms_norm_eps=fields[f"{arch}.attention.layer_norm_rms_epsilon"],
        rope_parameters={"rope_type": "default", "rope_theta": fields[f"{arch}.rope.freq_base"]},
        sliding_window=None,
    )
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, depth)
    llama = LlamaTensorProcessor(config.to_dict())

    def read(name: str) -> Tensor:
        stored = tensors[names.get_name(f"model.{name}", (".weight",)) or name]
        values = gguf.dequantize(stored.data, stored.tensor_type)
        if not arch.startswith("qwen3"):  # it puts Q's and K's rows back in order
            values = llama.process(values, stored.name).weights
        return torch.from_numpy(values.copy())

    return config, read, fields


def their_trunk(spec: Spec, stack: ExitStack) -> tuple[Any, Read, str, dict[str, Any]]:
    """Returns the trunk, its parameters' reader, that reader's name, and a GGUF file's fields."""
    from transformers import AutoModel

    checkpoint = spec.checkpoint
    depth = max(spec.taps) or 1
    fields = dict[str, Any]()
    bases = [s.base if isinstance(s, Merged) else s for s in spec.tensors.values()]
    is_plain = all(isinstance(stored, FileTensor) for stored in bases)
    if is_plain and type(checkpoint) is FolderCheckpoint:
        return *_from_pretrained(spec, checkpoint.folder), "transformers", fields
    if any(isinstance(stored, Merged) for stored in spec.tensors.values()):
        raise NoReference("transformers applies an adapter only to a folder of plain weights")
    if isinstance(checkpoint, GgufFile):
        config, read, fields = _from_gguf(Path(checkpoint.name), depth)
        reader = "gguf"
    elif isinstance(checkpoint, FolderCheckpoint | SafetensorsFile):
        paths = sorted({path for stored in bases for path in stored.files()})
        read = safetensors_reader(paths, stack)
        reader = "safetensors and the format's own library"
        if checkpoint.folder and any(isinstance(stored, Sdnq) for stored in bases):
            read = sdnq_reader(checkpoint.folder)
        if isinstance(checkpoint, MfluxFolder):
            angles = safetensors_reader(sorted(checkpoint.folder.glob("*.safetensors")), stack)
            config = _config_from_shapes(
                read, depth, bool(angles("rotary_emb.inv_freq")[-1] < 1e-6)
            )
        elif checkpoint.folder:
            config = _their_config(checkpoint.folder, depth).get_text_config()
            vars(config).pop("quantization_config", None)
        else:
            config = _config_from_shapes(read, depth, _has_vision_tower(Path(checkpoint.name)))
    else:  # built in, so there is no file to read
        every = checkpoint.tensors(depth)

        def read(name: str) -> Tensor:
            return every[name].read()

        reader = "flux2-te"
        config = _config_from_shapes(read, depth, checkpoint.name == "tiny-vl")
    with torch.device("meta"):
        trunk = AutoModel.from_config(config, attn_implementation="sdpa")
    trunk.rotary_emb = type(trunk.rotary_emb)(config)
    return trunk, read, reader, fields
