"""What is to be computed: the model, its tokenizer, the recipe and the taps, checked together.

Everything that can be refused without torch is refused here, cheapest first, so that a wrong flag
costs no download.
"""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flux2_te.cached_property import cached_property
from flux2_te.checkpoint.base import Checkpoint, ServedCheckpoint
from flux2_te.checkpoint.containers.folder import FolderCheckpoint
from flux2_te.checkpoint.identity import WeightFiles
from flux2_te.checkpoint.obeyed import (
    check_as_trained,
    check_model_settings,
    check_tokenizer_settings,
)
from flux2_te.checkpoint.opening import open_checkpoint
from flux2_te.checkpoint.tensor_names import FINAL_NORM
from flux2_te.checkpoint.tensors import Stored
from flux2_te.checkpoint.trunk_weights import TrunkWeights
from flux2_te.checkpoint.whole_model import WholeModel, whole_model
from flux2_te.client.protocol import MAX_PROMPTS
from flux2_te.client.service import ServedTokenizer, Service
from flux2_te.config.layouts import Layout
from flux2_te.config.options import Options, is_url, join_taps, parse_layers, user_path
from flux2_te.config.recipe_choice import Clue, check_trunk, choose_recipe, padded_on
from flux2_te.config.recipes import PRESETS, RECIPES, Recipe
from flux2_te.config.shapes import Config
from flux2_te.config.workload import Workload
from flux2_te.errors import Flux2TEError, naming_read_errors, warn
from flux2_te.planning.hardware import Machine
from flux2_te.planning.plan import Plan
from flux2_te.tokenizer.files import is_tekken, read_tokenizer
from flux2_te.tokenizer.tokens import PromptTokenizer


@dataclass
class Spec:
    options: Options
    checkpoint: Checkpoint
    recipe: Recipe  # with the taps that were asked for
    tokenize: PromptTokenizer
    tensors: dict[str, Stored]

    def using(self, **options: Any) -> "Spec":
        """The same model, with other options for how it runs."""
        other = copy(self)  # which keeps the fingerprint, once that has been read
        other.options = replace(self.options, **options)
        return other

    def variant(self, length: int, recipe: Recipe) -> "Spec":
        """The same weights and taps, with another length or template."""
        if (length, recipe) == (self.length, self.recipe):
            return self
        spec = self.using(max_length=length)
        settle_recipe(replace(spec.options, recipe=recipe.name, layers=self.taps), self.checkpoint)
        return replace(spec, recipe=recipe, tokenize=self.tokenize.variant(length, recipe))

    def portable_options(self) -> Options:
        """Options that open the same model in another process, whatever its working folder."""
        tokenizer = self.options.tokenizer and str(user_path(self.options.tokenizer).absolute())
        return replace(
            self.options, model=self.location, tokenizer=tokenizer, recipe=self.recipe.name
        )

    @property
    def location(self) -> str:
        """A hub id, or an absolute path."""
        return self.checkpoint.name

    def identity(self, known: dict[str, str]) -> tuple[str, ...]:
        return self.weights_sha256(known), self.fingerprint, self.tokenize.sha256

    def weights_sha256(self, known: dict[str, str]) -> str:
        """Hashes every weight in use. `known` spares a second read, and is brought up to date."""
        return WeightFiles(self.tensors).identify(known)

    @property
    def weights(self) -> TrunkWeights:
        return TrunkWeights(self.checkpoint.name, self.config, self.tensors)

    @cached_property
    def whole_model(self) -> WholeModel:
        return whole_model(self.checkpoint)

    def workload(self, prompt_count: int | None = None) -> Workload:
        return self.recipe.workload(self.length, prompt_count)

    def plan(self, machine: Machine, prompt_count: int | None = None) -> Plan:
        return self.weights.plan(self.options.run_settings(), machine, self.workload(prompt_count))

    def layout(self, tokens: int) -> Layout:
        return self.recipe.lay_out(tokens, self.tokenize.limit)

    def row_counts(self, token_counts: Sequence[int]) -> list[int]:
        return self.recipe.row_counts(token_counts, self.tokenize.limit)

    def mask(self, token_counts: Sequence[int]) -> NDArray[np.int64]:
        return self.recipe.mask(token_counts, self.tokenize.limit)

    def among_pads(self, rows: int, length: int) -> list[int]:
        """Where a result's rows lie in a program that adds masked ones, up to `length`."""
        return [*range(rows - self._kept_end), *range(length - self._kept_end, length)]

    @cached_property
    def _kept_end(self) -> int:
        """The rows that follow such padding. They are all that the empty prompt has."""
        return self.row_counts(self.tokenize.count([""]))[0] if self.recipe.keeps_after else 0

    @property
    def config(self) -> Config:
        return self.checkpoint.config

    @property
    def length(self) -> int:
        """The most rows of a result."""
        return self.options.length_for(self.recipe)

    @property
    def taps(self) -> tuple[int, ...]:
        return self.recipe.taps

    @property
    def width(self) -> int:
        return len(self.taps) * self.config.hidden

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the model's sizes and of a sample of every tensor that is read."""
        config = self.config
        sizes = (config.heads, config.kv_heads, config.head_size, config.eps, config.theta)
        digest = hashlib.sha256(repr(sizes).encode())
        if config.variations:
            digest.update(repr(config.variations).encode())
        for name, tensor in sorted(self.tensors.items()):
            digest.update(repr((name, tensor.shape)).encode() + tensor.sample())
        return digest.hexdigest()


@dataclass
class ServedSpec(Spec):
    """The spec of a running service, which has the weights. It was checked when that started."""

    service: Service

    def variant(self, length: int, recipe: Recipe) -> Spec:
        if (length, recipe) == (self.length, self.recipe):
            return self
        need = f"--max-length {length}" if recipe == self.recipe else "another template"
        raise Flux2TEError(f"this needs {need}, which the service at {self.service.url} lacks")

    @property
    def location(self) -> str:
        return self.service.url

    def weights_sha256(self, known: dict[str, str]) -> str:
        return self.service.weights_sha256

    @cached_property
    def fingerprint(self) -> str:
        return self.service.fingerprint


def recipe_name(options: Options) -> str:
    """Returns the recipe's name, without opening a tokenizer or reading any weights."""
    if options.recipe:
        return options.recipe
    if is_url(options.model_name):
        return Service(options.model_name).recipe.name
    with naming_read_errors():
        return _own_recipe(options, open_checkpoint(options.model_name)).name


def _own_recipe(options: Options, checkpoint: Checkpoint) -> Recipe:
    clue = checkpoint.clue()
    preset = options.model_name
    if clue is None and preset in PRESETS and isinstance(checkpoint, FolderCheckpoint):
        clue = Clue(PRESETS[preset], f"the model is {preset}")
    return choose_recipe(checkpoint.config.family, clue)


def _served(options: Options) -> Spec:
    service = Service(options.model_name)
    service.refuse_others(options)
    service.prompts_a_request = min(options.batch_size or service.prompts_a_request, MAX_PROMPTS)
    dtype = options.dtype or service.default_dtype
    options = replace(options, precision=service.precision, dtype=dtype)
    checkpoint = ServedCheckpoint(service.name, service.config, service.notice)
    return ServedSpec(options, checkpoint, service.recipe, ServedTokenizer(service), {}, service)


def _local(
    options: Options, checkpoint: Checkpoint, ahead: Callable[[], object] | None, is_asked: bool
) -> Spec:
    recipe = settle_recipe(options, checkpoint)
    if options.tokenizer is None:
        found = checkpoint.tokenizer(recipe)
    else:
        found = read_tokenizer(user_path(options.tokenizer))
    if ahead:
        ahead()
    definition, origin = found
    settings = {}
    if recipe.family == checkpoint.config.family:
        settings = checkpoint.tokenizer_settings(origin, unusual=not recipe.has_two_sides)
    if not is_asked:
        check_as_trained(settings, recipe, origin)
    if options.pad_side is None:
        recipe = _padded_as_configured(recipe, settings.get("padding_side"), origin)
    length = options.length_for(recipe)
    tokenize = PromptTokenizer(definition, origin, recipe, checkpoint.config, length)
    check_tokenizer_settings(settings, tokenize)
    check_model_settings(checkpoint, recipe)
    recipe = replace(recipe, dropped=tokenize.dropped)
    if recipe.family == "mistral" and is_tekken(origin):
        warn(
            f"the tekken tokenizer {origin} stands in for dev's tokenizer.json, and may split "
            "some words otherwise. To be sure of diffusers' ids, pass that file with --tokenizer"
        )
    return Spec(options, checkpoint, recipe, tokenize, needed_tensors(checkpoint, recipe))


def _padded_as_configured(recipe: Recipe, side: str | None, origin: str) -> Recipe:
    """Pads the recipe on the side that the tokenizer's config names, as diffusers does."""
    if recipe.varies or recipe.name.endswith("-right"):
        return recipe
    if side in (None, recipe.pad_side):
        return recipe
    if side == "right":
        return replace(padded_on(side, recipe), taps=recipe.taps)
    raise Flux2TEError(
        f"the config of the tokenizer {origin} has padding_side {side!r}, and {recipe.name} was "
        f"trained with {recipe.pad_side!r}. To pad as in training, pass "
        f"--pad-side {recipe.pad_side}"
    )


def needed_tensors(checkpoint: Checkpoint, recipe: Recipe) -> dict[str, Stored]:
    tensors = checkpoint.tensors(max(recipe.taps))
    return {name: t for name, t in tensors.items() if recipe.final_norm or name != FINAL_NORM}


def resolve(
    options: Options,
    checkpoint: Checkpoint | None = None,
    local: bool = False,
    ahead: Callable[[], object] | None = None,
    implied_recipe: str | None = None,
) -> Spec:
    """Checks the options against the model. With `local`, a service's URL is refused.

    `implied_recipe` is a trainer's. Unlike the user's own, it does not overrule the tokenizer.
    """
    is_asked = options.recipe is not None
    options = replace(options, recipe=options.recipe or implied_recipe)
    with naming_read_errors():
        if is_url(options.model_name) and not (local or checkpoint):
            spec = _served(options)
        else:
            spec = _local(
                options, checkpoint or open_checkpoint(options.model_name), ahead, is_asked
            )
    checkpoint = spec.checkpoint
    recipe = spec.recipe
    if checkpoint.notice:
        warn(checkpoint.notice, stacklevel=3)
    usual = RECIPES[recipe.name].taps_of(checkpoint.config)
    with suppress(Flux2TEError):  # --layers needs no index, so one that is out of reach is no fault
        usual = _usual_taps(RECIPES[recipe.name], checkpoint)
    if recipe.taps != usual:
        model = recipe.title or f"FLUX.2 [{recipe.name}]"
        trained = f"the {join_taps(usual)} that {model} was trained on"
        warn(f"layers {join_taps(recipe.taps)} are not {trained}", stacklevel=3)
    return spec


def _usual_taps(recipe: Recipe, checkpoint: Checkpoint) -> tuple[int, ...]:
    """Returns the recipe's taps, or those that the pipeline's index names, as Krea 2's does."""
    index = checkpoint.pipeline_settings() if recipe.taps_key else None
    own = index.get(recipe.taps_key) if index else None
    return parse_layers(own) or recipe.taps_of(checkpoint.config)


def settle_recipe(options: Options, checkpoint: Checkpoint) -> Recipe:
    config = checkpoint.config
    name = options.recipe
    recipe = _own_recipe(options, checkpoint) if name is None else RECIPES[name]
    check_trunk(recipe, config, checkpoint.name)
    taps = options.layers or _usual_taps(recipe, checkpoint)
    length = options.length_for(recipe)
    recipe = padded_on(options.pad_side, recipe)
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
    return replace(recipe, taps=taps)
