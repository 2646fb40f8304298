"""A safetensors file given by its path, as ComfyUI keeps them, or the first of several shards."""

import re
from pathlib import Path

from flux2_te.checkpoint.assemble import TensorSet
from flux2_te.checkpoint.base import Checkpoint
from flux2_te.checkpoint.config_json import parse_config, text_section
from flux2_te.checkpoint.files import adapted, read_json
from flux2_te.checkpoint.layout import EMBEDDING, FINAL_NORM, needed_shapes
from flux2_te.checkpoint.shard import read_shard_and_metadata
from flux2_te.checkpoint.sources import Folder
from flux2_te.checkpoint.tensors import FileTensor, Stored
from flux2_te.checkpoint.vocabulary import from_tekken, lone_files_tokenizer
from flux2_te.config.recipes import Recipe
from flux2_te.config.shapes import PUBLISHED, Config
from flux2_te.errors import Flux2TEError, warn


def with_siblings(path: Path) -> list[Path]:
    """The shards of `name-00001-of-00004.ext` that are there; a later one may not be needed."""
    if not (found := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})(\.\w+)", path.name)):
        return [path]
    stem, count, suffix = found.groups()
    shards = (path.with_name(f"{stem}-{n:05}-of-{count}{suffix}") for n in range(1, int(count) + 1))
    return [shard for shard in shards if shard.exists()]


class SingleFile(Checkpoint):
    def __init__(self, path: Path) -> None:
        self.name, self._path = str(path), path
        self._all: dict[str, FileTensor] = {}
        metadata: dict[str, str] = {}
        for shard in with_siblings(path):
            tensors, more = read_shard_and_metadata(shard)
            self._all |= tensors
            metadata |= more
        self._set = TensorSet(self.name, self._all, self._all.__getitem__, metadata)
        beside = self._config_beside()
        self.config = beside or self._infer_config()
        self.folder = path.parent if beside else None  # where that is the model's own

    def _length(self, name: str) -> int:
        """A tensor's first side, which no quantisation packs."""
        return (*self._set.get(name).shape, 0)[0]

    def _config_beside(self) -> Config | None:
        """Only one of this model's sizes: ComfyUI keeps many models in one folder."""
        path = self._path.with_name("config.json")
        if not path.is_file():
            return None
        raw = read_json(path)
        sizes = [text_section(raw).get(key) for key in ("vocab_size", "hidden_size")]
        ours = [self._length(EMBEDDING), self._length("layers.0.input_layernorm.weight")]
        return parse_config(raw, str(path)) if sizes == ours else None

    def _infer_config(self) -> Config:
        layer = re.compile(re.escape(self._set.prefix) + r"layers\.(\d{1,6})\.")
        depth = 1 + max((int(m[1]) for m in map(layer.match, self._all) if m), default=0)
        qwen = self._set.has("layers.0.self_attn.q_norm.weight")
        family = PUBLISHED["klein-4b" if qwen else "dev"]
        head = self._length("layers.0.self_attn.q_norm.weight") if qwen else family.head_size
        q, k = (self._length(f"layers.0.self_attn.{name}_proj.weight") for name in "qk")
        raw = {
            "model_type": family.family,
            "vocab_size": self._length(EMBEDDING),
            "hidden_size": self._length("layers.0.input_layernorm.weight"),
            "intermediate_size": self._length("layers.0.mlp.gate_proj.weight"),
            "num_hidden_layers": depth,
            "num_attention_heads": q // max(head, 1),
            "num_key_value_heads": k // max(head, 1),
            "head_dim": head,
            "rms_norm_eps": family.eps,
            "rope_theta": family.theta,
            "sliding_window": None,
            "attention_bias": self._set.has("layers.0.self_attn.o_proj.bias"),
        }
        unknown = None
        if not head or q % head or k % head:
            unknown = f"its heads are not {head} wide"
        elif not qwen and (raw["hidden_size"], raw["intermediate_size"]) == (5120, 14336):
            unknown = "it is Mistral NeMo, not Mistral Small"
        elif qwen and any("visual." in name for name in self._all):
            unknown = "it is Qwen3-VL, whose rotary is not Qwen3's"
        if unknown:
            raise Flux2TEError(f"{self.name}: {unknown}. Put the model's config.json beside it")
        config = parse_config(raw, self.name)
        if config.published is None:
            warn(
                f"{self.name} has no config and the shape of no FLUX.2 encoder; taking it for "
                f"{config.family}, with rope theta {config.theta:g} and eps {config.eps:g}"
            )
        return config

    def tokenizer(self, recipe: Recipe) -> tuple[bytes, str]:
        tekken = self._all.get("tekken_model")
        inside = (lambda: from_tekken(tekken.raw(), self.name)) if tekken else None
        return lone_files_tokenizer(self._path, recipe, inside)

    def tensors(self, last_tap: int) -> dict[str, Stored]:
        weights = self._set.weights(needed_shapes(self.config, last_tap, self._set.has(FINAL_NORM)))
        return adapted(weights, Folder(self.folder)) if self.folder else weights
