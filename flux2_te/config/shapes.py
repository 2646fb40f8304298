"""A trunk's sizes and ways, and those of the published encoders."""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Family:
    """How one kind of trunk differs from Llama's. For text, a VL model's rotary axes are equal."""

    is_qwen: bool = False  # which decides its tokenizer, and the order of Q's rows in GGUF
    qk_norm: bool = False
    qkv_bias: bool = False  # whatever the config says
    widest_tied: int = 0  # published models up to this width use their table as the output head
    has_recipes: bool = True  # otherwise it runs only inside a host


FAMILIES = {
    "qwen3": Family(is_qwen=True, qk_norm=True, widest_tied=2560),
    "qwen3_vl": Family(is_qwen=True, qk_norm=True, widest_tied=2560),
    "qwen2_5_vl": Family(is_qwen=True, qkv_bias=True, widest_tied=2048, has_recipes=False),
    "llama": Family(),
    "mistral": Family(),
    "ministral3": Family(widest_tied=3072, has_recipes=False),
}


def rotation_group(width: int) -> int:
    """Returns how many of a matrix's columns INT8 rotates together. 1 is no rotation."""
    return next(group for group in (256, 64, 16, 4, 1) if width % group == 0)


@dataclass(frozen=True)
class Config:
    family: str
    hidden: int
    mlp_width: int
    depth: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    eps: float
    theta: float
    attention_bias: bool = False
    mlp_bias: bool = False
    windows: tuple[tuple[int, int], ...] = ()  # (layer, sliding window), where there is one
    activation: str = "silu"
    named_thetas: tuple[tuple[str, float], ...] = ()  # of layer types that differ from `theta`
    layer_types: tuple[str, ...] = ()  # given with those
    frequencies: tuple[float, ...] = ()  # of a scaled rotary, as a host has worked them out

    @property
    def variations(self) -> dict[str, Any]:
        """The ways in which it differs from FLUX.2's encoders. Stored hashes include them."""
        named = dict(self.named_thetas)
        found = {
            "activation": self.activation != "silu" and self.activation,
            "layer_thetas": [named.get(kind, self.theta) for kind in self.layer_types],
        }
        return {key: value for key, value in found.items() if value}

    @property
    def qk_norm(self) -> bool:
        return FAMILIES[self.family].qk_norm

    @property
    def qkv_bias(self) -> bool:
        return self.attention_bias or FAMILIES[self.family].qkv_bias

    @property
    def is_qwen(self) -> bool:
        return FAMILIES[self.family].is_qwen

    @property
    def q_width(self) -> int:
        return self.heads * self.head_size

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_size

    def _among(self, known: dict[str, "Config"]) -> str | None:
        ours = (self.family, self.hidden, self.mlp_width)
        same = (name for name, c in known.items() if (c.family, c.hidden, c.mlp_width) == ours)
        return next(same, None)

    @property
    def published(self) -> str | None:
        """The FLUX.2 model whose encoder has this family and these widths."""
        return self._among(PUBLISHED)

    @property
    def trunk(self) -> str | None:
        """The known encoder, of any image model, that has this family and these widths."""
        return self._among(TRUNKS)

    @property
    def whole_depth(self) -> int:
        """The count of layers that the model had before any pruning."""
        return max(self.depth, TRUNKS.get(self.trunk or "", self).depth)

    @property
    def layer_parameters(self) -> int:
        """How many elements one layer's matrices hold."""
        return self.hidden * (2 * self.q_width + 2 * self.kv_width + 3 * self.mlp_width)


_QWEN3_4B = Config("qwen3", 2560, 9728, 36, 32, 8, 128, vocabulary=151936, eps=1e-6, theta=1e6)
PUBLISHED = {
    "klein-4b": _QWEN3_4B,
    "klein-9b": replace(_QWEN3_4B, hidden=4096, mlp_width=12288),
    "dev": Config("mistral", 5120, 32768, 40, 32, 8, 128, vocabulary=131072, eps=1e-5, theta=1e9),
}
TRUNKS = PUBLISHED | {
    "qwen3-vl-4b": replace(PUBLISHED["klein-4b"], family="qwen3_vl", theta=5e6),
    "qwen3-vl-8b": replace(PUBLISHED["klein-9b"], family="qwen3_vl", theta=5e6),
    "qwen2.5-vl-3b": Config("qwen2_5_vl", 2048, 11008, 36, 16, 2, 128, 151936, eps=1e-6, theta=1e6),
    "qwen2.5-vl-7b": Config("qwen2_5_vl", 3584, 18944, 28, 28, 4, 128, 152064, eps=1e-6, theta=1e6),
    "ministral-3-3b": Config("ministral3", 3072, 9216, 26, 32, 8, 128, 131072, eps=1e-5, theta=1e6),
}
