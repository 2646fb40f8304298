"""A few stored embeddings, from a file, a dataset folder or a cache, with their settings."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from flux2_te.checkpoint.containers.synthetic import SHAPES
from flux2_te.checkpoint.hub import is_hub_id
from flux2_te.config.options import Options, join_taps
from flux2_te.errors import Flux2TEError, warn
from flux2_te.outputs import directory
from flux2_te.outputs.checksums import is_damaged
from flux2_te.outputs.stored import StoredEmbeddings, open_embeddings
from flux2_te.spec import Spec, resolve

if TYPE_CHECKING:
    from torch import Tensor

Item = TypeVar("Item")
_SETTINGS = ("model", "model_fingerprint", "recipe", "layers", "max_length", "precision")


@dataclass(frozen=True)
class Sample:
    spec: Spec
    prompts: list[str]
    embeds: Sequence[Tensor]  # each prompt's rows
    precision: str
    what: str  # says which they are
    is_damaged: bool = False


def a_few(items: Sequence[Item]) -> list[Item]:
    """Returns up to four items, evenly from the first to the last."""
    return [items[place] for place in sorted({n * (len(items) - 1) // 3 for n in range(4)})]


def usual_model(path: Path, fault: str = "does not say which model made it") -> str:
    usual = os.environ.get("FLUX2_TE_MODEL")
    if usual:
        return usual
    raise Flux2TEError(f"{path} {fault}; pass its path with --model")


def _stated_length(about: dict[str, str]) -> int:
    return int(length) if (length := about.get("max_length", "")).isdecimal() else 0


def _model_of(stored: StoredEmbeddings) -> str:
    """Returns the model that made a file. Local weights are noted only by their last name."""
    name = stored.metadata.get("model")
    if name is None:
        return usual_model(stored.path)
    if is_hub_id(name) or name in SHAPES or os.path.exists(name):  # noqa: PTH110 (it never raises)
        return name
    return usual_model(stored.path, f"was made with {name}")


def _spec_of(stored: StoredEmbeddings, options: Options) -> Spec:
    """Resolves the file's settings. Its layers and padding must be the model's own."""
    about = stored.metadata
    varies = "row_counts" in about or stored.tensor is None  # of which a .npy says nothing
    length = _stated_length(about) if varies else stored.shape[1]
    for name, given, stated in (
        ("--max-length", options.max_length, length),
        ("--precision", options.precision, about["precision"]),
    ):
        if given not in (None, "auto", stated):
            raise Flux2TEError(f"{name} {given}: {stored.path} was made with {stated}")
    model = _model_of(stored) if options.model is None else options.model
    recipe = options.recipe or about["recipe"]
    spec = resolve(replace(options, model=model, recipe=recipe, max_length=length), local=True)
    if spec.recipe.name == f"{about['recipe']}-right":
        raise Flux2TEError(
            f"{stored.path} is padded on the left, not on the right. "
            "If that is meant, pass --pad-side left"
        )
    if about["layers"] != join_taps(spec.taps):
        raise Flux2TEError(
            f"{stored.path} holds layers {about['layers']}, not {join_taps(spec.taps)}. "
            f"If that is meant, pass --layers {about['layers']}"
        )
    if stored.shape[2] != spec.width:
        raise Flux2TEError(
            f"{stored.path} is {stored.shape[2]} wide, and this model gives {spec.width}"
        )
    if about.get("model_fingerprint", spec.fingerprint) != spec.fingerprint:
        message = f"{stored.path} was made with other weights than those of {spec.checkpoint.name}"
        warn(message)
    return spec


def _sample(files: Sequence[StoredEmbeddings], options: Options, whole: str) -> Sample:
    """Takes a few prompts of each file. `whole` names all that they stand for."""
    spec = _spec_of(files[0], options)
    prompts: list[str] = []
    embeds: list[Tensor] = []
    for stored in files:
        mask = spec.mask(spec.tokenize.count(stored.prompts)).astype("<i8")
        if stored.mask and stored.mask.raw() != mask.tobytes():
            raise Flux2TEError(
                f"{stored.path}: its attention_mask is not that of its prompts' tokens"
            )
        places = a_few(range(len(stored.prompts)))
        prompts += [stored.prompts[place] for place in places]
        embeds.extend(stored.rows(places))
    precision = replace(options, precision=files[0].metadata["precision"]).precision  # checks it
    what = f"{len(prompts)} of the {whole}"
    return Sample(spec, prompts, embeds, precision, what, any(map(is_damaged, files)))


def _open(path: Path) -> StoredEmbeddings:
    stored = open_embeddings(path)
    if not (stored and stored.prompts):
        raise Flux2TEError(
            f"{path} is not a .safetensors file from flux2-te, which has its prompts. "
            "For a file in a dataset folder or a cache, give that folder"
        )
    return stored


def from_file(path: Path, options: Options) -> Sample:
    stored = _open(path)
    return _sample([stored], options, f"{len(stored.prompts):,} prompts in {path}")


def from_folder(root: Path, record: directory.Record, options: Options) -> Sample:
    """Takes the shortest and the longest prompt of a dataset folder, and two between."""
    if not record.complete:
        raise Flux2TEError(f"the job that writes {root} has not finished; wait, or run it again")
    rows = {row.file: row for row in directory.Directory(root).manifest()}
    if not rows:
        raise Flux2TEError(f"{root} has no {directory.MANIFEST}; run its job again")
    settings = record.settings
    files = []
    for row in a_few(sorted(rows.values(), key=lambda row: row.tokens)):
        stored = open_embeddings(root / row.file)
        if stored is None:
            raise Flux2TEError(f"{root / row.file} holds no embedding; run its job with --check")
        from_record = {
            "recipe": settings["recipe"][0],
            "layers": join_taps(settings["layers"]),
            "max_length": str(settings["max_length"]),
            "precision": settings["precision"],
        }
        # The manifest's prompt is the one that a trainer will take this file for.
        files.append(replace(stored, prompts=[row.prompt], metadata=stored.metadata or from_record))
    return _sample(files, options, f"{len(rows):,} files in {root}")


def from_cache(root: Path, paths: Sequence[Path], options: Options) -> Sample:
    """Takes a few files of a cache. Jobs may share one, so all have the newest one's settings."""
    files = list(map(_open, a_few(sorted(paths, key=os.path.getmtime, reverse=True))))
    settings = [[stored.metadata.get(key) for key in _SETTINGS] for stored in files]
    alike = [stored for stored, own in zip(files, settings, strict=True) if own == settings[0]]
    return _sample(alike, options, f"{len(paths):,} files in {root}")
