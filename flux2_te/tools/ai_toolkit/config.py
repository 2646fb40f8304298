"""ai-toolkit's job file: the `datasets` of each of `config.process`."""

import os
import re
from dataclasses import replace
from pathlib import Path

from flux2_te.config.options import LONGEST_LENGTH
from flux2_te.errors import Flux2TEError, warn
from flux2_te.prompts.prompt import Prompt
from flux2_te.tools.ai_toolkit import keys
from flux2_te.tools.ai_toolkit.cache import MODELS, Rules, read_images
from flux2_te.tools.section import Section
from flux2_te.tools.setup import ConfigFile, Model, Setup
from flux2_te.tools.tool import MISTRAL_3_1

_MAX_NAME = 255  # it names a folder
_KREA_END_TOKENS = 5  # the template's end, which follows the cut
_USUAL_ENCODERS = {
    "klein-4b": "Qwen/Qwen3-4B",
    "klein-9b": "Qwen/Qwen3-8B",
    "dev": MISTRAL_3_1,
    "krea-2": "Qwen/Qwen3-VL-4B-Instruct",
}
_UNKNOWABLE = "makes the captions differ from run to run, so they cannot be cached ahead"


def _arch(process: Section) -> str:
    model = process.table("model")
    ours = {theirs.name: ours for ours, theirs in MODELS.items()}
    arch = model.need("arch", str).partition(":")[0]
    if arch not in ours:
        raise model.error(
            f"arch {arch!r} is none of FLUX.2's, nor another that is read: {', '.join(ours)}"
        )
    return ours[arch]


def _z_image_encoder(model: Section) -> str | None:
    """Returns where Z-Image's encoder is: in a whole pipeline's folder, or else in its extras."""
    name = model.get("name_or_path", str)
    if name and os.path.isdir(f"{name}/text_encoder"):  # noqa: PTH112 (it never raises)
        return name
    base = model.get("extras_name_or_path", str, name)
    return None if base is None or base.endswith(".safetensors") else base


def _model(process: Section) -> Model:
    arch = _arch(process)
    model = process.table("model")
    more = model.table("model_kwargs")
    usual = _USUAL_ENCODERS.get(arch)
    model.refuse_unknown(keys.MODEL)
    more.refuse_unknown(keys.MODEL_KWARGS)
    if arch == "z-image":
        return Model(arch, _z_image_encoder(model))
    if arch != "krea-2":
        return Model(arch, usual=usual)
    more.refuse("edit", "puts images into the prompt, so only the trainer can encode it")
    length = more.get("max_text_length", float, 512)
    if not 1 <= length <= LONGEST_LENGTH - _KREA_END_TOKENS:
        raise more.error(f"max_text_length must be from 1 to {LONGEST_LENGTH - _KREA_END_TOKENS}")
    rows = int(length) + _KREA_END_TOKENS
    return Model(arch, more.get("text_encoder_path", str), length=rows, usual=usual)


def _name(config: Section) -> str:
    name = config.values.get("name")
    name = str(name) if type(name) in (int, float) else config.need("name", str)
    if len(name) > _MAX_NAME:
        raise config.error(f"name may have at most {_MAX_NAME} characters")
    return name


def _rules(process: Section, dataset: Section) -> Rules:
    dataset.refuse("shuffle_tokens", _UNKNOWABLE)
    if dataset.get("random_triggers_max", float, 1) > 0:
        dataset.refuse("random_triggers", _UNKNOWABLE)
    train = process.table("train")
    ending = dataset.get("caption_ext", str, ".txt")
    train.refuse("train_text_encoder", "changes the encoder at every step")
    process.refuse_unknown(keys.PROCESS, only_of_text=True)
    train.refuse_unknown(keys.TRAIN, only_of_text=True)
    dataset.refuse_unknown(keys.DATASET)
    if not any(part.get("cache_text_embeddings", bool) for part in (train, dataset)):
        warn(str(dataset.error("the trainer reads no cache until cache_text_embeddings is true")))
    if ending and not ending.startswith("."):
        ending = f".{ending}"
    ending = dataset.get("caption_type", str) or ending
    if re.search(r"[/\\\0]", ending):
        raise dataset.error(f"caption_ext {ending!r} is no ending")
    preserving = (p for p in (train, dataset) if p.get("diff_output_preservation", bool))
    return Rules(
        ending,
        trigger=dataset.get("trigger_word", str, process.get("trigger_word", str)),
        default=dataset.get("default_caption", str),
        regularises=dataset.get("is_reg", bool, False),
        dropout=dataset.get("caption_dropout_rate", float, 0) > 0,
        preserved=next(
            (p.get("diff_output_preservation_class", str, "") for p in preserving), None
        ),
        follows_links=False,
    )


def _folder(dataset: Section) -> Path:
    key = "folder_path" if dataset.get("dataset_path", str) is None else "dataset_path"
    folder = dataset.path(key)
    if not folder.is_dir():
        raise dataset.error(f"{key} must be a folder of images; a list of them is not supported")
    return folder


def read_config(file: ConfigFile) -> Setup | None:
    if file.has("datasets", "model"):
        raise Flux2TEError(f"{file.path} is one process of ai-toolkit's; pass the whole job file")
    if not file.has("config"):
        return None
    document = Section(file.document, file.path)
    name = _name(document.table("config"))
    config = replace(document, fill=lambda text: text.replace("[name]", name)).table("config")
    setup = Setup(file.path)
    folders = list[tuple[Path, list[Prompt]]]()
    for process in config.tables("process"):
        for dataset in process.tables("datasets"):
            if setup.model not in (Model(), model := _model(process)):
                raise process.error("it trains another model than an earlier one; give each a file")
            folder = _folder(dataset)
            rules = _rules(process, dataset)
            folders.append((folder, read_images(folder, rules)))
            setup.model = model
            setup.sources.add(folder)
            setup.endings.add(rules.ending)
            setup.triggers.add(rules.trigger or "")
    # A folder inside another shares its files, so the outer one's journal notes them all.
    outermost = sorted(setup.sources, key=lambda path: len(path.resolve().parts))
    for folder, prompts in folders:
        root = next(path for path in outermost if folder.resolve().is_relative_to(path.resolve()))
        inside = folder.resolve().relative_to(root.resolve())
        setup.add(root, [prompt._replace(id=(inside / prompt.id).as_posix()) for prompt in prompts])
    return setup
