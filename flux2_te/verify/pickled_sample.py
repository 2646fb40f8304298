"""A few files of SimpleTuner's cache, which say nothing about themselves.

Their captions are read again from the inputs that the ledger names. Their settings are those
that give the ledger's hash.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from flux2_te.config.options import PRECISIONS, Options
from flux2_te.config.recipe_choice import padded_on
from flux2_te.config.recipes import RECIPES
from flux2_te.errors import Flux2TEError
from flux2_te.jobs.writer import settings_of
from flux2_te.outputs.checksums import is_whole_archive
from flux2_te.outputs.directory import file_names
from flux2_te.outputs.ledger_formats import Note
from flux2_te.outputs.tool_caches import CachePart
from flux2_te.prompts.prompt import Collector, Prompt
from flux2_te.prompts.read import read_prompts
from flux2_te.prompts.sidecars import files_in, other_endings
from flux2_te.spec import Spec, recipe_name, resolve
from flux2_te.tools.known import read_trainer_config
from flux2_te.tools.simpletuner import SIMPLETUNER, cache
from flux2_te.verify.sample import Sample, a_few, usual_model


def _sidecars(folder: Path, ending: str) -> list[Prompt]:
    with suppress(Flux2TEError):  # not every file beside an image is a caption
        return cache.read_images(folder, ending)
    return []


def _load(path: Path) -> dict[str, Any]:
    import torch

    if not is_whole_archive(path):
        raise Flux2TEError(f"{path} is damaged; run its job again with --check")
    return torch.load(path, weights_only=True)


def _captions_in(source: str, root: Path, options: Options) -> list[Prompt]:
    """Reads an input as a job does with no further flags. One that is gone has no captions."""
    with suppress(Flux2TEError):
        if Path(source).is_dir():
            endings = set(other_endings(files_in(Path(source), Collector()), ""))
            return [p for ending in sorted(endings) for p in _sidecars(Path(source), ending)]
        _, setup = read_trainer_config(Path(source), str(root), lambda: recipe_name(options))
        return [prompt for prompts in setup.caches.values() for prompt in prompts]
    with suppress(Flux2TEError):
        return read_prompts(source)
    return []


def _likely_specs(spec: Spec, length: int) -> Iterator[Spec]:
    recipes = [spec.recipe]
    if spec.recipe.family == "mistral":
        theirs = padded_on(spec.recipe.pad_side, RECIPES[SIMPLETUNER.dev_recipe])
        recipes.append(replace(theirs, taps=spec.taps))
    for recipe in recipes:
        variant = spec.variant(length, recipe)
        for precision in PRECISIONS:
            for dtype in SIMPLETUNER.dtypes:
                yield variant.using(precision=precision, dtype=dtype)


def _captions_by_name(notes: Sequence[Note], root: Path, options: Options) -> dict[str, str]:
    sources = sorted({source for note in notes for source in note.inputs})
    prompts = [cache.DROPOUT, *(p for each in sources for p in _captions_in(each, root, options))]
    placed = (pair for model in cache.MODELS.values() for pair in cache.place(prompts, model))
    return {name: prompt.text for name, prompt in placed}


def from_pickles(root: Path, part: CachePart, options: Options) -> Sample:
    options = replace(options, model=options.model or usual_model(root))
    captions = _captions_by_name(list(part.notes.values()), root, options)
    names = sorted(part.notes.keys() & captions.keys(), key=lambda name: len(captions[name]))
    if not any(captions[name] for name in names):  # the empty one's file is always known
        raise Flux2TEError(
            f"nothing was verified, since the files in {root} do not hold their captions, and "
            "those were not found in its inputs, which have moved or need flags to be read"
        )
    longest = _load(root / names[-1])
    length = longest[cache.FLUX2.tensor].shape[1]
    for spec in _likely_specs(resolve(options, local=True), length):
        keys = file_names(settings_of(spec, part.weights), map(captions.__getitem__, names), "")
        made = [name for name, key in zip(names, keys, strict=True) if part.notes[name].key == key]
        if made:
            break
    else:
        raise Flux2TEError(
            f"{root} was made with other weights or settings. Pass the --model, --recipe and "
            "--layers that its job had"
        )
    prompts = [captions[name] for name in a_few(made)]
    embeds = []
    for name in a_few(made):
        model = next(model for model in cache.MODELS.values() if cache.is_for(Path(name), model))
        stored = _load(root / name)
        rows = stored[model.tensor][0].flatten(1)
        embeds.append(rows[stored[model.mask][0]] if spec.recipe.varies else rows)
    what = f"{len(prompts)} of the {len(part.notes):,} files in {root}"
    return Sample(spec, prompts, embeds, spec.options.precision, what)
