"""What a trainer's config settles, and which flags agree with it."""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from os.path import realpath
from pathlib import Path
from typing import Any

from flux2_te.checkpoint.hub import is_hub_id
from flux2_te.config.options import Options, join_taps
from flux2_te.config.recipe_choice import recipes_known_as
from flux2_te.errors import Flux2TEError
from flux2_te.prompts.prompt import Prompt
from flux2_te.prompts.reading import caption_ending


@dataclass(frozen=True)
class ConfigFile:
    """A parsed --trainer-config, and what its reader may need of the flags."""

    path: Path
    document: Any
    output: str | None  # -o
    model: Callable[[], str]  # names the recipe or --arch; it may open the model, so ask if need be

    def has(self, *keys: str) -> bool:
        return isinstance(self.document, dict) and all(key in self.document for key in keys)


@dataclass(frozen=True)
class Model:
    """What a config says of its text encoder. None stands for the usual value."""

    arch: str | None = None
    encoder: str | None = None  # a hub id or a folder
    layers: tuple[int, ...] | None = None
    length: int | None = None  # the most rows
    usual: str | None = None  # the hub id that the trainer loads if its config names no encoder


@dataclass
class Setup:
    """The caches that a config asks for, with their prompts."""

    file: Path  # that lists the datasets
    caches: dict[Path, list[Prompt]] = field(default_factory=dict)
    model: Model = Model()
    no_model: str = ""  # why the default model will not do, if the config names none
    sources: set[Path] = field(default_factory=set)
    endings: set[str] = field(default_factory=set)
    triggers: set[str] = field(default_factory=set)

    def add(self, cache: Path, prompts: Sequence[Prompt]) -> None:
        same = (known for known in self.caches if realpath(known) == realpath(cache))
        self.caches.setdefault(next(same, cache), []).extend(prompts)

    def options(self, given: Options, arch: str | None) -> Options:
        """The model flags, with what the config settles. --model goes before the config."""
        layers = self.model.layers
        if layers:
            if given.layers not in (None, layers):
                raise Flux2TEError(
                    f"--layers contradicts --trainer-config, which has {join_taps(layers)}"
                )
            given = replace(given, layers=layers)
        encoder = self.model.encoder
        arch = self.model.arch or arch
        is_stock = encoder is None or bool(recipes_known_as(encoder))
        if given.model is not None or (is_stock and os.environ.get("FLUX2_TE_MODEL")):
            return given
        if encoder and os.path.exists(encoder):  # noqa: PTH110 (it never raises)
            return replace(given, model=str(Path(encoder).absolute()))
        if encoder and not is_hub_id(encoder):
            raise Flux2TEError(
                f"--trainer-config takes its text encoder from {encoder!r}, which is missing. "
                "Run this in the trainer's working folder, or pass that encoder as --model"
            )
        if self.no_model and not arch and given.recipe in (None, "klein"):
            raise Flux2TEError(self.no_model)
        return replace(given, model=encoder or self.model.usual or arch)

    def check_flags(
        self,
        tool: str,
        format: str | None,
        arch: str | None,
        files: Sequence[str],
        output: str | None,
        caption_ext: str | None,
        trigger: str | None,
    ) -> None:
        """Raises if a flag of `encode` was given that contradicts the config."""
        flags: list[tuple[str, set[object], Collection[object]]] = [
            ("--format", {format}, {tool}),
            ("--arch", {arch}, {self.model.arch or arch}),
            ("--file", set(map(realpath, files)), set(map(realpath, self.sources))),
            ("-o", {realpath(output) if output else None}, set(map(realpath, self.caches))),
            ("--caption-ext", {caption_ending(caption_ext)}, self.endings),
            ("--trigger", {trigger}, self.triggers),
        ]
        for flag, given, settled in flags:
            if given - {None} and given != settled:
                has = " and ".join(sorted(map(repr, settled))) or "none"
                raise Flux2TEError(f"{flag} contradicts --trainer-config, which has {has}")
