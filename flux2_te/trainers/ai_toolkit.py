"""ai-toolkit's job file: the `datasets` of each of `config.process`."""

import os
import re
from dataclasses import replace
from pathlib import Path

from flux2_te.errors import Flux2TEError, warn
from flux2_te.exports.ai_toolkit import AI_TOOLKIT, ARCHITECTURES, Rules, read_images
from flux2_te.prompts.prompt import Prompt
from flux2_te.trainers.section import Section
from flux2_te.trainers.setup import UNKNOWABLE, Setup


def with_variables(text: str) -> str:
    """The trainer puts each ${NAME} into the file's text, before it is parsed."""

    def value(found: re.Match[str]) -> str:
        if found[1] not in os.environ:
            raise Flux2TEError(
                f"the config uses the environment variable {found[1]}, which is not set"
            )
        return os.environ[found[1]]

    return re.sub(r"\$\{([^}]+)\}", value, text)


def _arch(process: Section) -> str:
    model, ours = process.table("model"), {theirs: ours for ours, theirs in ARCHITECTURES.items()}
    if (arch := model.need("arch", str).partition(":")[0]) not in ours:
        raise model.error(
            f"arch {arch!r} is none of FLUX.2's, nor another that is read: {', '.join(ours)}"
        )
    return ours[arch]


def _rules(process: Section, dataset: Section) -> Rules:
    dataset.refuse("shuffle_tokens", UNKNOWABLE)
    if dataset.get("random_triggers_max", float, 1) > 0:
        dataset.refuse("random_triggers", UNKNOWABLE)
    train, ending = process.table("train"), dataset.get("caption_ext", str, ".txt")
    if not any(part.get("cache_text_embeddings", bool) for part in (train, dataset)):
        warn(str(dataset.error("the trainer reads no cache until cache_text_embeddings is true")))
    ending = dataset.get("caption_type", str) or "." * (ending[:1] not in ("", ".")) + ending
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
    if not (folder := dataset.path(key)).is_dir():
        raise dataset.error(f"{key} must be a folder of images; a list of them is not supported")
    return folder


def read_ai_toolkit(document: Section) -> Setup:
    name = document.table("config").need("name", str)
    config = replace(document, fill=lambda text: text.replace("[name]", name)).table("config")
    setup, folders = Setup(AI_TOOLKIT), list[tuple[Path, list[Prompt]]]()
    for process in config.tables("process"):
        for dataset in process.tables("datasets"):
            if setup.arch not in (None, arch := _arch(process)):
                raise process.error(f"it trains {arch} and another {setup.arch}; give each a file")
            folder, rules = _folder(dataset), _rules(process, dataset)
            folders.append((folder, read_images(folder, rules)))
            setup.arch = arch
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
