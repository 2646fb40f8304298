"""Prompts to another program's cache, encoding only what is missing or stale."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from flux2_te.config.options import check_choice
from flux2_te.errors import Flux2TEError, log
from flux2_te.exports.ai_toolkit import AI_TOOLKIT
from flux2_te.exports.comfyui import COMFYUI
from flux2_te.exports.musubi import MUSUBI
from flux2_te.exports.simpletuner import SIMPLETUNER
from flux2_te.exports.tool import Tool
from flux2_te.jobs.run import FILE_OVERHEAD, running
from flux2_te.jobs.survey import Job, Survey
from flux2_te.jobs.writer import Destination, Task, settings_of
from flux2_te.outputs.atomic import naming_errors, remove_partials
from flux2_te.outputs.contents import Contents
from flux2_te.outputs.directory import file_names
from flux2_te.outputs.journal import Journal, write_noted
from flux2_te.prompts.prompt import Collector, Prompt
from flux2_te.spec import Spec, resolve

TOOLS = {tool.name: tool for tool in (MUSUBI, AI_TOOLKIT, SIMPLETUNER, COMFYUI)}
_COPIES = 16  # files from one encoding of a text; more would keep one writer thread busy alone


@dataclass(frozen=True)
class Export:
    tool: Tool
    root: Path
    arch: str | None
    overwrite: bool
    prune: bool


def _architecture(spec: Spec, export: Export) -> str:
    published, name = spec.config.published, spec.checkpoint.name
    if published and export.arch not in (None, published):
        raise Flux2TEError(f"--arch {export.arch}: {name} has the shape of {published}")
    if export.tool.needs_arch and not (published or export.arch):
        raise Flux2TEError(f"{name} has the shape of no FLUX.2 encoder; name one with --arch")
    return published or export.arch or ""


def _by_name(placed: Sequence[tuple[str, Prompt]]) -> dict[str, Prompt]:
    found, first = Collector(), dict[str, Prompt]()
    for name, prompt in placed:
        other = first.setdefault(name if sys.platform == "linux" else name.casefold(), prompt)
        if other is not prompt:
            found.problem(f"{other.where} and {prompt.where} would both be stored as {name}")
        elif len(os.fsencode(name.rpartition("/")[2])) > 255 or "\0" in name:
            found.problem(f"{prompt.where}: {name[:40]!r} is too long or cannot be a file's name")
    found.raise_problems("the input")
    return dict(placed)


def _store(
    tool: Tool, arch: str, root: Path, task: Task, contents: Contents, data: memoryview
) -> None:
    parts = tool.serialize(contents, data, arch)
    for name in task.names:
        write_noted(root, tool.name, name, task.key, parts)


def encode_export(job: Job, export: Export) -> None:
    tool, root, dtype = export.tool, export.root, job.options.dtype or "bf16"
    check_choice(f"--dtype for {tool.name}", dtype, tool.dtypes)
    spec = resolve(replace(job.options, dtype=dtype))
    arch = _architecture(spec, export)
    prompts = _by_name(tool.place(list(job.prompts), arch))
    with running(job, spec, root) as (spec, executor):
        journal = Journal(root, tool.name)
        settings = settings_of(spec, journal.weights)
        texts = [prompt.text for prompt in prompts.values()]
        keys = dict(zip(prompts, file_names(settings, texts, ""), strict=True))
        todo = [name for name in prompts if journal.ours.get(name) != keys[name]]
        theirs = [
            name for name in todo if name not in journal.ours and os.path.lexists(root / name)
        ]
        if theirs and not export.overwrite:
            raise Flux2TEError(
                f"files that flux2-te did not write are in the way ({len(theirs):,}), such as "
                f"{root / theirs[0]}; --overwrite replaces them"
            )

        distinct = list(dict.fromkeys(texts))
        tokens = dict(zip(distinct, spec.tokenize.count(distinct), strict=True))
        stale = journal.ours.keys() & todo
        one = Contents(spec)
        needed = len(todo) * (one.prompt_bytes + FILE_OVERHEAD + 8 * one.shape[1])
        needed -= sum((root / name).stat().st_size for name in stale)
        listed = replace(job, prompts=list(prompts.values()))
        if not Survey(
            listed, [tokens[t] for t in texts], len(todo), max(needed, 0), root
        ).approve():
            return

        sharing: dict[str, list[str]] = {}
        for name in todo:
            sharing.setdefault(prompts[name].text, []).append(name)
        tasks = [
            Task(text, tokens[text], names[first : first + _COPIES], keys[names[0]])
            for text, names in sharing.items()
            for first in range(0, len(names), _COPIES)
        ]
        unlisted = journal.ours.keys() - prompts.keys()
        folders = {(root / name).parent for name in todo} - {root}  # that one is ready

        def begin() -> None:
            # Stale files go first, so that the tool cannot find one after an interrupted job.
            for name in stale | (unlisted if export.prune else set()):
                journal.delete(name)
            journal.save()
            for folder in folders:
                with naming_errors(folder):
                    folder.mkdir(parents=True, exist_ok=True)
                    remove_partials(folder)

        if tasks:
            to = Destination(root, partial(_store, tool, arch), settings, journal.weights)
            executor.encode(spec, to, tasks, begin)
            journal.gather()
        else:
            begin()
    log.info(
        f"{len(prompts):,} files: {len(todo):,} written, {len(prompts) - len(todo):,} already there"
    )
    if unlisted:
        what = f"{len(unlisted):,} files of earlier jobs"
        log.info(f"deleted {what}" if export.prune else f"{what} are unused; --prune deletes them")
