"""The model flags, checked as far as that needs neither a model nor a machine."""

import os
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any

from flux2_te.config.recipes import CHOICES, MAX_LENGTH, PRESETS, RECIPES, Recipe
from flux2_te.config.run_settings import DTYPE_BYTES, GpuMemory, RunSettings, parse_size
from flux2_te.errors import Flux2TEError

DEFAULT_MODEL = "klein-4b"
BACKENDS = ("auto", "triton", "torch")
PRECISIONS = ("auto", "bf16", "fp16", "fp32", "fp8", "int8")
LONGEST_LENGTH = 32768  # keeps offsets within one prompt inside 32 bits


def _flag(metavar: str, help: str, typed_as: type = str, default: object = None) -> Any:
    """Declares a field and its flag. `typed_as` is the type that the command line parses."""
    return field(default=default, metadata={"flag": (typed_as, metavar, help)})


@dataclass(frozen=True)
class Options:
    """The model options. Each field is a flag of the commands, and a keyword of `Encoder.load`."""

    model: str | None = _flag(
        "NAME|PATH",
        f"A preset ({', '.join(PRESETS)}), tiny, a hub id, a diffusers or transformers folder, a "
        ".safetensors or .gguf file, or for `encode` the URL of a service. By default "
        f"FLUX2_TE_MODEL, or else {DEFAULT_MODEL}.",
    )
    tokenizer: str | None = _flag(
        "PATH", "A tokenizer.json or its folder, in place of the model's own."
    )
    recipe: str | None = _flag(
        "NAME",
        f"Template, layers and padding: {', '.join(CHOICES)}. By default that of the "
        "weights' image model. Bare Qwen3 weights get klein, and Mistral dev.",
    )
    layers: tuple[int, ...] | None = _flag(
        "N,N,...", "Hidden layers to join, in order. By default the recipe's: 9,18,27 for klein."
    )
    max_length: int | None = _flag(
        "N", "The most rows of a prompt. By default the recipe's: 512 for FLUX.2.", int
    )
    batch_size: int | None = _flag("N", "Prompts in one pass. By default, what pays and fits.", int)
    device: str = _flag("auto|cpu|mps|cuda[:N]", "Where to run.", default="auto")
    backend: str = _flag("|".join(BACKENDS), "Whose kernels to run.", default="auto")
    precision: str = _flag(
        "|".join(PRECISIONS),
        "The arithmetic. auto is bf16 on a device with units for it, fp16 on an RTX 20, "
        "and else fp32. "
        "int8 has nearly bf16's accuracy in half its memory.",
        default="auto",
    )
    dtype: str | None = _flag(
        "bf16|fp16|fp32", "The results' type. By default bf16, or fp32 in a .npy file."
    )
    max_memory: int | None = _flag(
        "SIZE", "GPU memory to use at most, as in 6GiB. What does not fit is streamed."
    )
    pad_side: str | None = _flag(
        "left|right", "Where dev's pad rows go. By default as its tokenizer's config says, or left."
    )

    @classmethod
    def parse(cls, **given: Any) -> "Options":
        """Options from values as users write them, such as paths, or text for a size."""
        readers: dict[str, Callable[[Any], Any]] = {"model": os.fspath, "tokenizer": os.fspath}
        readers |= {"device": str, "layers": parse_layers, "max_memory": parse_size}
        for name in readers.keys() & given.keys():
            given[name] = None if given[name] is None else readers[name](given[name])
        return cls(**given)

    def __post_init__(self) -> None:
        check_choice("--backend", self.backend, BACKENDS)
        check_choice("--precision", self.precision, PRECISIONS)
        if self.dtype is not None:
            check_choice("--dtype", self.dtype, DTYPE_BYTES)
        if self.recipe is not None:
            check_choice("--recipe", self.recipe, RECIPES)
        if self.pad_side is not None:
            check_choice("--pad-side", self.pad_side, ("left", "right"))
        if not re.fullmatch(r"auto|cpu|mps|cuda(:[0-9]+)?", self.device):
            raise Flux2TEError(
                f"--device must be auto, cpu, mps, cuda or cuda:N, not {self.device!r}"
            )
        length = MAX_LENGTH if self.max_length is None else self.max_length
        if not _is_whole(length) or not 1 <= length <= LONGEST_LENGTH:
            raise Flux2TEError(
                f"--max-length must be from 1 to {LONGEST_LENGTH}, not {self.max_length!r}"
            )
        if self.batch_size is not None and not (_is_whole(self.batch_size) and self.batch_size > 0):
            raise Flux2TEError(f"--batch-size must be 1 or more, not {self.batch_size!r}")

    def run_settings(self) -> RunSettings:
        """Returns those of the options that the engine needs."""
        return RunSettings(
            device=self.device,
            backend=self.backend,
            precision=self.precision,
            dtype=self.dtype,
            batch_size=self.batch_size,
            gpu_memory=GpuMemory(limit=self.max_memory),
        )

    def length_for(self, recipe: Recipe) -> int:
        return self.max_length or recipe.length

    @property
    def model_name(self) -> str:
        if self.model is not None:
            return self.model
        return os.environ.get("FLUX2_TE_MODEL") or DEFAULT_MODEL


def _is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def check_choice(flag: str, value: object, allowed: Collection[str]) -> None:
    if value not in allowed:
        raise Flux2TEError(f"{flag} must be one of {', '.join(allowed)}, not {value!r}")


def parse_layers(layers: str | Sequence[int] | None) -> tuple[int, ...] | None:
    """Taps from "9,18,27" or from numbers. Their range is checked against the model later."""
    if layers is None:
        return None
    if isinstance(layers, str):
        if re.fullmatch(r"\s*-?[0-9]{1,9}\s*(,\s*-?[0-9]{1,9}\s*)*", layers):
            return tuple(int(tap) for tap in layers.split(","))
    elif isinstance(layers, Collection) and len(layers) and all(map(_is_whole, layers)):
        return tuple(int(tap) for tap in layers)
    raise Flux2TEError(f"--layers must be whole numbers such as 9,18,27, not {layers!r}")


def join_taps(taps: Sequence[int]) -> str:
    return ",".join(map(str, taps))


def is_url(model: str) -> bool:
    return model.lower().startswith(("http://", "https://"))


def user_path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's own raises for an unknown user)
