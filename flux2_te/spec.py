"""What is to be computed: the model, its tokenizer, the recipe and the taps, checked together.

Everything that can be refused without torch is refused here, cheapest first, so that a wrong flag
costs no download.
"""

import hashlib
import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from flux2_te.checkpoint.files import FileCheckpoint
from flux2_te.checkpoint.gguf_file import GgufFile
from flux2_te.checkpoint.single import SingleFile
from flux2_te.checkpoint.sources import PRESETS, open_source
from flux2_te.checkpoint.synthetic import SHAPES, RandomCheckpoint
from flux2_te.checkpoint.tensors import Stored
from flux2_te.checkpoint.vocabulary import read_tokenizer
from flux2_te.config.options import Options, user_path
from flux2_te.config.recipes import Recipe, choose_recipe
from flux2_te.config.shapes import Config
from flux2_te.errors import Flux2TEError, Flux2TEWarning, naming_read_errors
from flux2_te.tokenizer.tokens import PromptTokenizer


class Checkpoint(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def config(self) -> Config: ...

    @property
    def notice(self) -> str | None:
        """What users must be told of every result from these weights."""

    def tokenizer(self, recipe: Recipe) -> tuple[bytes, str]:
        """The model's own tokenizer.json, and a name for it."""

    def tensors(self, last_tap: int) -> dict[str, Stored]: ...


@dataclass(frozen=True)
class Spec:
    checkpoint: Checkpoint
    recipe: Recipe
    taps: tuple[int, ...]
    max_length: int
    tokenize: PromptTokenizer
    tokenizer_sha256: str
    tensors: dict[str, Stored]

    @property
    def config(self) -> Config:
        return self.checkpoint.config

    @property
    def width(self) -> int:
        return len(self.taps) * self.config.hidden

    @cached_property
    def fingerprint(self) -> str:
        """Tells models apart by their sizes and a sample of every tensor that is read."""
        config = self.config
        sizes = (config.heads, config.kv_heads, config.head_size, config.eps, config.theta)
        digest = hashlib.sha256(repr(sizes).encode())
        if config.variations:
            digest.update(repr(config.variations).encode())
        for name, tensor in sorted(self.tensors.items()):
            digest.update(repr((name, tensor.shape)).encode() + tensor.sample())
        return digest.hexdigest()


def open_checkpoint(model: str) -> Checkpoint:
    if model == "tiny":
        return RandomCheckpoint(model, SHAPES[model])
    path = user_path(model).absolute()  # not resolved: the hub's cache links names to blobs
    if model in PRESETS or not path.is_file():
        return FileCheckpoint(open_source(model))
    if path.suffix.lower() in (".bin", ".pt", ".pth", ".ckpt", ".pkl"):
        raise Flux2TEError(f"{path} is a pickle, which is never loaded; use .safetensors or .gguf")
    return GgufFile(path) if path.suffix.lower() == ".gguf" else SingleFile(path)


def resolve(options: Options, checkpoint: Checkpoint | None = None) -> Spec:
    with naming_read_errors():
        spec = _resolve(options, checkpoint or open_checkpoint(options.model_name))
    if spec.checkpoint.notice:
        warnings.warn(spec.checkpoint.notice, Flux2TEWarning, stacklevel=3)
    if spec.taps != spec.recipe.taps:
        warnings.warn(
            f"layers {join_taps(spec.taps)} are not the {join_taps(spec.recipe.taps)} that FLUX.2 "
            f"[{spec.recipe.name}] was trained on",
            Flux2TEWarning,
            stacklevel=3,
        )
    return spec


def join_taps(taps: tuple[int, ...]) -> str:
    return ",".join(map(str, taps))


def choose_taps(options: Options, checkpoint: Checkpoint) -> tuple[Recipe, tuple[int, ...]]:
    config, length = checkpoint.config, options.max_length
    recipe = choose_recipe(options.recipe, config.family)
    taps = options.layers or recipe.taps
    for tap in taps:
        if not 0 <= tap <= config.depth:
            raise Flux2TEError(
                f"--layers {join_taps(taps)}: {tap} is out of range; {checkpoint.name} has "
                f"{config.depth} layers, so taps run from 0 to {config.depth}"
            )
    for layer, window in config.windows:
        if layer < max(taps) and window < length:
            raise Flux2TEError(
                f"{checkpoint.name}: a sliding window is not implemented, and its sliding_window "
                f"of {window} is shorter than --max-length {length}"
            )
    return recipe, taps


def _resolve(options: Options, checkpoint: Checkpoint) -> Spec:
    config, length = checkpoint.config, options.max_length
    recipe, taps = choose_taps(options, checkpoint)
    if options.tokenizer is None:
        definition, origin = checkpoint.tokenizer(recipe)
    else:
        definition, origin = read_tokenizer(user_path(options.tokenizer))
    tokenize = PromptTokenizer(definition, origin, recipe, config, length)
    digest = hashlib.sha256(definition).hexdigest()
    return Spec(checkpoint, recipe, taps, length, tokenize, digest, checkpoint.tensors(max(taps)))
