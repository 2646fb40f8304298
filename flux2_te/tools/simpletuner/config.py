"""SimpleTuner's list of data backends: each image backend feeds a `text_embeds` backend's cache."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from flux2_te.errors import warn
from flux2_te.prompts.kinds import IMAGES
from flux2_te.prompts.prompt import Collector, Prompt
from flux2_te.prompts.sidecars import files_in
from flux2_te.tools.config_file import parse_config_file
from flux2_te.tools.section import LIVE, Section
from flux2_te.tools.setup import ConfigFile, Model, Setup
from flux2_te.tools.simpletuner.cache import DROPOUT, FLUX2, MODELS, read_images
from flux2_te.tools.simpletuner.main_config import (
    INHERITED,
    NO_CACHE,
    backends_file,
    main_config,
    main_config_beside,
    read_model,
)

_BY_HAND = f"Pass its captions with --file and --format simpletuner. {LIVE}"
# A backend's keys that are named after text, and that we read or that change no cached file.
_KNOWN = """
    caption_strategy instance_prompt prepend_instance_prompt only_instance_prompt caption_shuffle
    caption_dropout_probability caption_column csv_caption_column text_embeds text_embed_cache
    text_cache_ondemand image_embeds conditioning_image_embeds conditioning_image_embed_cache
    cache_dir_conditioning_image_embeds aws_session_token hf_token token
"""
_NO_MODEL = (
    "SimpleTuner gives every FLUX.2 model the same file names, and its data backends name no "
    "model. Pass its main config.json as --trainer-config, or pass --model"
)
_WITHOUT_CAPTIONS = (
    "text_embeds",
    "image_embeds",
    "conditioning_image_embeds",
    "distillation_cache",
)


def _fill(id: object, model: Callable[[], str], text: str) -> str:
    known = {"id": str(id or "")}
    if "{model_family}" in text:
        known["model_family"] = MODELS.get(model(), FLUX2).name
    return re.sub(
        r"\{(env:)?([^{}]+)\}",
        lambda found: os.environ.get(found[2], "") if found[1] else known.get(found[2], found[0]),
        text,
    )


def _need_local(backend: Section) -> None:
    kind = backend.get("type", str, "local")
    if kind != "local":
        raise backend.error(f"type {kind!r} is not supported, only 'local'. {_BY_HAND}")


def _cache(backend: Section | None, config: Section, output: str | None) -> Path:
    """Returns a backend's cache folder, or `output` where the trainer's main config decides it."""
    folder = backend and backend.get("cache_dir", str)
    if backend:
        _need_local(backend)
    if not folder or "{output_dir}" in folder:
        if not output:
            raise (backend or config).error(
                "the text embeds' folder is left to the trainer's main config; name it with -o"
            )
        return Path(output)
    return Path(folder)


def _written_prompts(section: Section, key: str) -> list[Prompt]:
    """The prompt, or the list of prompts, that the config itself holds."""
    given = section.values.get(key)
    found = Collector()
    for text in given if isinstance(given, list) else [section.need(key, str)]:
        found.add(section.fill(str(text)), f"{section.file}, {section.place}")
    found.chose(f"the {key} of {section.place}")
    return found.finish(str(section.file))


def _conditioning_captions(backend: Section) -> list[Prompt]:
    """Returns the captions of the conditioning images that the trainer makes from a backend's."""
    one = isinstance(backend.values.get("conditioning"), dict)
    parts = [backend.table("conditioning")] if one else backend.tables("conditioning")
    with_captions = (part for part in parts if part.values.get("captions"))
    return [prompt for part in with_captions for prompt in _written_prompts(part, "captions")]


def _from_names(folder: Path, lead: str) -> list[Prompt]:
    found = Collector()
    for image in (path for path in files_in(folder, found) if path.suffix.lower() in IMAGES):
        found.add(lead + image.stem.replace("_", " "), str(image))
    found.chose("the images' names")
    return found.finish(str(folder), "images")


def _captions(backend: Section, setup: Setup) -> list[Prompt]:
    strategy = backend.get("caption_strategy", str)
    if strategy is None:
        raise backend.error("caption_strategy is left to the trainer's main config; set it here")
    if strategy not in ("textfile", "filename", "instanceprompt"):
        raise backend.error(f"caption_strategy {strategy!r} is not supported. {_BY_HAND}")
    backend.table("caption_shuffle").refuse(
        "enable", "makes captions that only the trainer's own shuffle knows"
    )
    is_local = backend.get("type", str, "local") == "local"
    if is_local:
        folder = backend.path("instance_data_dir")
        setup.sources.add(folder)
    if strategy == "instanceprompt" or backend.get("only_instance_prompt", bool):
        return _written_prompts(backend, "instance_prompt")  # wherever the images are
    _need_local(backend)
    prepends = backend.get("prepend_instance_prompt", bool)
    lead = backend.need("instance_prompt", str) + " " if prepends else ""
    if strategy == "filename":
        return _from_names(folder, lead)
    setup.endings.add(".txt")
    return read_images(folder, ".txt", lead, backend.get("disable_multiline_split", bool, False))


def _with_main_config(backend: Section, main: Section | None) -> Section:
    """Returns a backend with the settings for captions that it leaves to the main config."""
    if main is None:
        return backend
    values = {key: main.values[key] for key in INHERITED if key in main.values} | backend.values
    if main.get("only_instance_prompt", bool):
        values["only_instance_prompt"] = True
    return replace(backend, values=values)


def _has_captions(backend: Section) -> bool:
    kind = backend.get("dataset_type", str, "image")
    if kind == "conditioning":
        masks = backend.get("conditioning_type", str) == "mask"
        if not masks and "caption_strategy" not in backend.values:
            advice = "with no caption_strategy here, the trainer encodes its captions"
            warn(str(backend.error(advice)))
        return not masks and bool(backend.get("caption_strategy", str))
    if kind not in ("image", "eval", *_WITHOUT_CAPTIONS):
        raise backend.error(f"dataset_type {kind!r} is not supported")
    unset = backend.values.get("caption_strategy", "") is None
    return kind not in _WITHOUT_CAPTIONS and not unset


def read_config(file: ConfigFile) -> Setup | None:
    main = main_config(file.document, file.path)
    if main:
        path = backends_file(main)
        config = Section({"backends": parse_config_file(path)}, path)
    elif isinstance(file.document, list):
        config = Section({"backends": file.document}, file.path)
        main = main_config_beside(file.path)
    else:
        return None
    trained = read_model(main) if main else Model()
    output = file.output

    def model() -> str:
        return trained.arch or file.model()

    backends = [
        replace(backend, fill=partial(_fill, backend.values.get("id"), model))
        for backend in config.tables("backends")
        if not (backend.get("disabled", bool) or backend.get("disable", bool))
    ]
    for backend in backends:
        backend.refuse("text_cache_disable", NO_CACHE)
        backend.refuse_unknown(_KNOWN, only_of_text=True)
    embeds = [backend for backend in backends if backend.get("dataset_type", str) == "text_embeds"]
    by_id = {backend.get("id", str): backend for backend in embeds}
    default = max(embeds, key=lambda backend: backend.get("default", bool, False), default=None)
    setup = Setup(config.file, model=trained, no_model=_NO_MODEL)
    for backend in filter(_has_captions, backends):
        id = backend.get("text_embeds", str, backend.get("text_embed_cache", str))
        if id is not None and id not in by_id:
            raise backend.error(f"no text_embeds backend has the id {id!r}")
        prompts = _captions(_with_main_config(backend, main), setup)
        prompts += _conditioning_captions(backend)
        cache = _cache(default if id is None else by_id[id], config, output)
        setup.add(cache, [prompt for prompt in prompts if prompt.text.strip()])
    if setup.caches:
        setup.add(_cache(default, config, output), [DROPOUT])
    return setup
