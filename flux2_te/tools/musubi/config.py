"""musubi-tuner's dataset config: `[general]`, and a cache directory for each of `[[datasets]]`."""

import re
from pathlib import Path

import webencodings

from flux2_te.prompts.prompt import Collector, Prompt, from_source
from flux2_te.prompts.records import json_lines
from flux2_te.prompts.text import read_lines
from flux2_te.tools.musubi.cache import read_images
from flux2_te.tools.section import UNKNOWN, Section
from flux2_te.tools.setup import ConfigFile, Setup

_NO_MODEL = "musubi's dataset config names no model. Pass one, as in --model klein-4b"
_VIDEOS = ("video_directory", "video_jsonl_file")


def _read_json_lines(path: Path) -> list[Prompt]:
    """Reads an image_jsonl_file. musubi does not strip these captions."""
    found = Collector()
    name = str(path)
    with path.open("rb") as file:
        lines = read_lines(file, name, webencodings.UTF8, found)
        for where, row, _ in json_lines(lines, name, found):
            image = isinstance(row, dict) and row.get("image_path", row.get("image_path_0"))
            if isinstance(image, str) and "caption" in row:
                found.add(row["caption"], where, image)
            else:
                found.problem(f"{where}: musubi needs an image_path and a caption")
    found.chose("the field 'caption'")
    return found.finish(name)


def read_config(file: ConfigFile) -> Setup | None:
    if not file.has("datasets"):
        return None
    config = Section(file.document, file.path)
    setup = Setup(file.path, no_model=_NO_MODEL)
    general = config.table("general")
    usual = general.get("caption_extension", str)
    for dataset in config.tables("datasets"):
        key = next((key for key in _VIDEOS if dataset.values.get(key)), None)
        if key:
            raise dataset.error(f"{key} names videos, which FLUX.2 is not trained on")
        for section in (general, dataset):
            unknown = section.unknown("caption_extension", only_of_text=True)
            if unknown:
                raise section.error(f"{unknown} {UNKNOWN}. Cache with musubi's own script")
        if "image_directory" not in dataset.values and "image_jsonl_file" in dataset.values:
            source = dataset.path("image_jsonl_file")
            cache = dataset.need("cache_directory", str)
            prompts = _read_json_lines(source)
        else:
            source = dataset.path("image_directory")
            ending = dataset.get("caption_extension", str, usual)
            if not re.fullmatch(r"\.[^./\\]+", ending or ""):
                raise dataset.error(
                    f"musubi needs a caption_extension such as '.txt', not {ending!r}"
                )
            cache = dataset.get("cache_directory", str, source)
            prompts = read_images(source, ending)
            setup.endings.add(ending)
        count = len(setup.caches)
        setup.add(Path(cache), from_source(prompts, str(source.resolve())))
        setup.sources.add(source)
        if len(setup.caches) == count:
            raise dataset.error(
                f"musubi needs a cache_directory for each dataset, and {cache} has two"
            )
    return setup
