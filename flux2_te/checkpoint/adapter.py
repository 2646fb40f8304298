"""A PEFT adapter in the encoder's folder. A plain LoRA is merged, and any other is refused."""

from __future__ import annotations

import hashlib
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flux2_te.checkpoint.containers.safetensors_header import read_shard
from flux2_te.checkpoint.tensors import FileTensor, Stamp, Stored, Table
from flux2_te.errors import Flux2TEError, log

if TYPE_CHECKING:
    from torch import Tensor

ADAPTER_WEIGHTS = "adapter_model.safetensors"
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")  # others change the base too
_VARIANTS = re.compile(
    r"use_(?!rslora$).*|.*_config|alora_.*|fan_in_fan_out|lora_bias|layer_replication"
    r"|modules_to_save|target_parameters|trainable_token_indices"
)
_FACTOR = re.compile(
    r"(?:base_model\.model\.)?(.*?(layers\.\d+\.\w+\.\w+_proj))\.lora_([AB])\.weight"
)
_UNUSED = re.compile(r"(^|\.)(lm_head|vision_tower|multi_modal_projector)\.")


@dataclass(frozen=True)
class Merged:
    """A matrix with its LoRA: base + scale * up @ down, in fp32."""

    base: Stored
    down: FileTensor
    up: FileTensor
    scale: float

    @property
    def kind(self) -> str:
        return f"{self.base.kind} with a LoRA"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    @property
    def size(self) -> int:
        return self.base.size + self.down.size + self.up.size

    def read(self) -> Tensor:
        up = self.up.read().float()
        down = self.down.read().float()
        return self.base.read().float().addmm(up, down, alpha=self.scale)

    def read_into(self, target: Tensor) -> None:
        target.copy_(self.read().to(target.dtype))

    def table(self) -> Table:
        return Table.of(self.read())

    def sample(self) -> bytes:
        samples = self.base.sample() + self.down.sample() + self.up.sample()
        return samples + repr(self.scale).encode()

    def digest(self) -> str:
        parts = self.base.digest(), self.down.digest(), self.up.digest(), self.scale
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def files(self) -> dict[Path, Stamp]:
        return self.base.files() | self.down.files()


def _refusal(path: Path, what: str) -> Flux2TEError:
    return Flux2TEError(
        f"{path}: the adapter {what}, and only a plain LoRA is merged. "
        "Merge it with peft's merge_and_unload, or take it out of the folder"
    )


def _check_plain(path: Path, settings: dict[str, Any]) -> None:
    kind = settings.get("peft_type")
    if kind != "LORA":
        raise _refusal(path, f"is {kind}")
    unusual = [key for key, value in settings.items() if value and _VARIANTS.fullmatch(key)]
    if settings.get("bias", "none") != "none":
        unusual.append("bias")
    if settings.get("init_lora_weights") not in _PLAIN_STARTS:
        unusual.append("init_lora_weights")
    unusual = [key for key in unusual if key not in ("eva_config", "runtime_config")]
    if unusual:
        raise _refusal(path, f"has {unusual[0]} set to {settings[unusual[0]]!r}")


def _scale(path: Path, settings: dict[str, Any], module: str, rank: int) -> float:
    try:
        patterns = (settings.get("alpha_pattern") or {}).items()
        own = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
        alpha = float(next(own, settings.get("lora_alpha", 8)))
    except (AttributeError, TypeError, ValueError, re.error) as error:
        raise Flux2TEError(f"{path}: its alphas cannot be read ({error})") from None
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def with_adapter(
    tensors: dict[str, Stored], path: Path, settings: dict[str, Any], weights: Path | None
) -> dict[str, Stored]:
    """Returns the tensors with a LoRA merged in. `settings` are from the config at `path`."""
    _check_plain(path, settings)
    if weights is None:
        raise _refusal(path, f"has no {ADAPTER_WEIGHTS} (a pickle is never loaded)")
    pairs: dict[tuple[str, str], dict[str, FileTensor]] = {}
    for name, tensor in read_shard(weights).items():
        if _UNUSED.search(name):
            continue
        found = _FACTOR.fullmatch(name)
        if not found:
            raise _refusal(weights, f"holds {name}")
        pairs.setdefault((found[1], f"{found[2]}.weight"), {})[found[3]] = tensor
    merged = dict(tensors)
    layers = {name.split(".")[1] for name in tensors if "_proj" in name}
    for (module, name), pair in pairs.items():
        if name.split(".")[1] not in layers:
            continue
        if name not in tensors or len(pair) < 2:
            raise _refusal(weights, f"has no whole pair for a matrix of this model at {module}")
        rows, columns = tensors[name].shape
        rank = (*pair["A"].shape, 0)[0]
        pair["A"].check(f"{module}.lora_A", (rank or 1, columns))
        pair["B"].check(f"{module}.lora_B", (rows, rank), may_be_zeros=True)  # until it is trained
        scale = _scale(path, settings, module, rank)
        merged[name] = Merged(tensors[name], pair["A"], pair["B"], scale)
    log.info("the LoRA in %s is merged into the weights", path.parent)
    return merged
