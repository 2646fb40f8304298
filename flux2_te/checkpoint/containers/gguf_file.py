"""GGUF files of Qwen3 and Mistral."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from flux2_te.checkpoint import tensor_names
from flux2_te.checkpoint.config_json import parse_config
from flux2_te.checkpoint.containers.gguf_header import GgufEntry, read_header
from flux2_te.checkpoint.containers.lone_file import LoneFile, with_siblings
from flux2_te.checkpoint.inferred import infer_config
from flux2_te.checkpoint.quant.base import Decoded, Rows, row_numbers
from flux2_te.checkpoint.tensor_names import (
    EMBEDDING,
    FINAL_NORM,
    HEAD,
    WHICH_FILE,
    Shape,
    needed_shapes,
)
from flux2_te.checkpoint.tensors import Stored
from flux2_te.config.shapes import Config
from flux2_te.errors import Flux2TEError, need_extra
from flux2_te.tokenizer.definition import QWEN_SPLIT, byte_level_bpe
from flux2_te.tokenizer.files import TEKKEN_SPLIT, from_tekken

if TYPE_CHECKING:
    from torch import Tensor

_NAMES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_SETTINGS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "sliding_window": "attention.sliding_window",
    "num_experts": "expert_count",
}
_QWENS = {"qwen3": "qwen3", "qwen3vl": "qwen3_vl", "qwen2vl": "qwen2_5_vl"}
_FLOATS = ("F32", "F16", "BF16")
_HAVE_KERNELS = ("Q8_0", "Q6_K", "Q5_K", "Q4_K", "Q4_0")
TYPES = (  # that `quant/gguf_blocks.py` decodes. It needs torch, and opening a file does not.
    *_HAVE_KERNELS,
    *_FLOATS,
    *("Q5_1", "Q5_0", "Q4_1", "Q3_K", "Q2_K", "TQ2_0", "TQ1_0"),
    *("MXFP4", "NVFP4", "IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS"),
    *("IQ1_M", "IQ1_S"),
)
_ADDED_TYPES = (3, 4)  # control and user-defined tokens
COPIED = ("cow", "pig")  # gguf-org's: a safetensors file's names and rows, and no settings


def _gguf_name(name: str) -> str:
    if name in (EMBEDDING, FINAL_NORM):
        return "token_embd.weight" if name == EMBEDDING else "output_norm.weight"
    path, _, kind = name.rpartition(".")
    _, index, part = path.split(".", 2)
    return f"blk.{index}.{_NAMES[part]}.{kind}"


class GgufTensor(Decoded):
    @property
    def block_type(self) -> str:
        return self.kind.split()[1]

    @property
    def is_quantized(self) -> bool:
        return self.block_type not in _FLOATS

    @property
    def has_kernel(self) -> bool:
        return self.block_type in _HAVE_KERNELS and len(self.shape) == 2

    def _decode(self, parts: Sequence[Tensor], rows: Rows, out: Tensor) -> None:
        from flux2_te.checkpoint.quant.gguf_blocks import decode_blocks

        (blocks,) = parts
        head = self.interleaved_head
        if head:
            numbers = row_numbers(rows, blocks)
            place = numbers % head
            rows = numbers - place + place % (head // 2) * 2 + place // (head // 2)
        decode_blocks(self.block_type, blocks[rows].to(out.device), out)


class GgufFile(LoneFile):
    def __init__(self, path: Path) -> None:
        need_extra(str(path), "gguf", "gguf")
        self._fields: dict[str, Any] = {}
        self._all: dict[str, GgufEntry] = {}
        for shard in with_siblings(path):
            fields, entries = read_header(shard)
            self._fields = fields | self._fields
            self._all = self._all | entries
        super().__init__(path, self._all)
        copied = self._value("general.architecture") in COPIED
        self._prefix = tensor_names.find_prefix(self._all, self.name) if copied else None
        self.config = self._config()

    def _stored_name(self, name: str) -> str:
        if name == HEAD:
            return HEAD if HEAD in self._all else "output.weight"
        return _gguf_name(name) if self._prefix is None else self._prefix + name

    def _value(self, key: str) -> Any:
        value = self._fields.get(key)
        return float(f"{value:.7g}") if isinstance(value, float) else value  # undoes float32

    def _config(self) -> Config:
        if self._prefix is not None:
            return infer_config(
                self.name, self._all, self._prefix, lambda name: (*self._find(name).shape, 0)[0]
            )
        arch = self._value("general.architecture")
        if str(arch).startswith("flux"):
            raise Flux2TEError(f"{self.name} is an image model, not a text encoder. {WHICH_FILE}")
        if arch not in (*_QWENS, "llama", "mistral3"):
            raise Flux2TEError(f"{self.name}: the GGUF architecture {arch!r} is not implemented")
        raw = {ours: self._value(f"{arch}.{key}") for ours, key in _SETTINGS.items()}
        mistral = self._value("tokenizer.ggml.pre") in (None, "default", "tekken")
        raw["model_type"] = _QWENS.get(arch, "mistral" if mistral else "llama")
        raw["vocab_size"] = self._find(EMBEDDING).raw.shape[0]
        scaling = self._value(f"{arch}.rope.scaling.type")
        if scaling not in (None, "none") or "rope_freqs.weight" in self._all:
            raw["rope_scaling"] = {"type": scaling or "rope_freqs"}
        config = parse_config(raw, self.name)
        if self._value(f"{arch}.rope.dimension_count") not in (None, config.head_size):
            raise Flux2TEError(f"{self.name}: rotary on a part of each head is not implemented")
        return config

    def _find(self, name: str) -> GgufEntry:
        stored = self._stored_name(name)
        if stored not in self._all:
            raise Flux2TEError(f"{self.name}: the tensor {stored} is missing")
        return self._all[stored]

    def _tekken(self) -> bytes:
        """Returns the tokenizer inside the file, where each of its bytes is stored as a number."""
        import gguf

        kind, _, raw = self._all["tekken_model"]
        if kind.name in _FLOATS:
            numbers = gguf.dequantize(np.frombuffer(raw.raw(), np.uint8), kind)
            return from_tekken(numbers.astype(np.uint8).tobytes(), self.name)
        raise Flux2TEError(f"{self.name}: its tokenizer is {kind.name}; pass one with --tokenizer")

    def _built_tokenizer(self) -> bytes:
        """Builds a tokenizer.json. The file lacks a split pattern, so the family's is used."""
        try:
            tokens, merges, types = (
                self._value(f"tokenizer.ggml.{key}") for key in ("tokens", "merges", "token_type")
            )
            return byte_level_bpe(
                {token: id for id, token in enumerate(tokens)},
                [tuple(merge.split(" ")) for merge in merges or []],
                [token for token, kind in zip(tokens, types, strict=True) if kind in _ADDED_TYPES],
                QWEN_SPLIT if self.config.is_qwen else TEKKEN_SPLIT,
            )
        except (ValueError, TypeError, AttributeError) as error:
            raise Flux2TEError(
                f"{self.name}: its tokenizer cannot be read ({error}); pass one with --tokenizer"
            ) from None

    def _tokenizer_inside(self) -> tuple[bytes, str] | None:
        if "tekken_model" in self._all:
            return self._tekken(), f"inside {self._path}"
        usable = self._value("tokenizer.ggml.model") == "gpt2" and self.config.family != "llama"
        return (self._built_tokenizer(), f"inside {self._path}") if usable else None

    def tensors(self, last_tap: int) -> dict[str, Stored]:
        shapes = needed_shapes(self.config, last_tap, self._stored_name(FINAL_NORM) in self._all)
        if self._prefix is not None:
            tensor_names.refuse_unread(self._all, self._prefix, shapes, self.name)
        known = set(map(self._stored_name, shapes))
        layers = tuple(f"blk.{n}." for n in range(last_tap))
        for name in self._all:
            if name.startswith(layers) and name not in known:
                raise Flux2TEError(f"{self.name}: the tensor {name} is not implemented")
        return {name: self._weight(name, shape) for name, shape in shapes.items()}

    def others(self, is_wanted: Callable[[str], bool]) -> dict[str, Stored]:
        return {HEAD: head} if is_wanted(HEAD) and (head := self.head()) else {}

    def outside_trunk(self, ending: str, shape: Shape) -> Stored | None:
        """llama.cpp keeps a vision tower in a file of its own, which is not read."""
        return self.head() if ending == HEAD else None

    def head(self) -> Stored | None:
        if self._stored_name(HEAD) not in self._all:
            return None
        return self._weight(HEAD, (self.config.vocabulary, self.config.hidden))

    def settings(self, name: str) -> dict[str, Any]:
        context = self._value(f"{self._value('general.architecture')}.context_length")
        return {"max_position_embeddings": context} if name == "config.json" else {}

    def _weight(self, name: str, shape: Shape) -> Stored:
        kind, found, raw = self._find(name)
        what = f"{raw.path}: the tensor {self._stored_name(name)}"
        if found != shape:
            raise Flux2TEError(
                f"{what} has shape {list(found)}, and the config needs {list(shape)}"
            )
        if kind.name not in TYPES:
            raise Flux2TEError(f"{what} is {kind.name}, which is not implemented")
        if len(shape) == 2:
            raw.refuse_zeros(self._stored_name(name))
        reordered = self._prefix is None and not self.config.is_qwen
        permuted = reordered and name.endswith(("q_proj.weight", "k_proj.weight"))
        if permuted:
            return GgufTensor(f"gguf {kind.name} interleaved", shape, (raw,), self.config.head_size)
        return GgufTensor(f"gguf {kind.name}", shape, (raw,))
