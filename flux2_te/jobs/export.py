"""Prompts to another program's cache, encoding only what is missing or stale."""

import logging
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from flux2_te.checkpoint.identity import WeightFiles
from flux2_te.errors import Flux2TEError
from flux2_te.jobs.folder import FILE_OVERHEAD, settings_of
from flux2_te.jobs.progress import progress
from flux2_te.jobs.survey import Job, Survey, count_tokens
from flux2_te.options import check_choice
from flux2_te.outputs.atomic import naming_errors, remove_partials
from flux2_te.outputs.contents import Contents
from flux2_te.outputs.directory import file_names, locked
from flux2_te.outputs.journal import Journal
from flux2_te.prompts.prompt import Collector, Prompt
from flux2_te.spec import Spec, resolve
from flux2_te.startup import load_for_job, settle_precision
from flux2_te.tools.ai_toolkit import AI_TOOLKIT
from flux2_te.tools.comfyui import COMFYUI
from flux2_te.tools.musubi import MUSUBI
from flux2_te.tools.simpletuner import SIMPLETUNER
from flux2_te.tools.tool import Tool

log = logging.getLogger("flux2_te")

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


def encode_export(job: Job, export: Export) -> None:
    tool, root, dtype = export.tool, export.root, job.options.dtype or "bf16"
    check_choice(f"--dtype for {tool.name}", dtype, tool.dtypes)
    spec = resolve(job.options)
    arch = _architecture(spec, export)
    prompts = _by_name(tool.place(list(job.prompts), arch))
    options = replace(job.options, dtype=dtype, precision=settle_precision(spec, job.options))
    with nullcontext() if job.dry_run else locked(root):
        journal, weights = Journal(root, tool.name), WeightFiles(spec.tensors)
        settings = settings_of(spec, weights.identify(journal.weights), options.precision, dtype)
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
        tokens = dict(zip(distinct, count_tokens(spec, distinct), strict=True))
        blank = Contents(spec, options.precision, dtype, [""], [0])
        stale = journal.ours.keys() & todo
        needed = len(todo) * (blank.prompt_bytes + FILE_OVERHEAD + 8 * spec.max_length)
        needed -= sum((root / name).stat().st_size for name in stale)
        listed = replace(job, prompts=list(prompts.values()))
        if not Survey(
            listed, [tokens[t] for t in texts], len(todo), max(needed, 0), root
        ).approve():
            return

        sharing: dict[str, list[str]] = {}
        for name in todo:
            sharing.setdefault(prompts[name].text, []).append(name)
        groups = [
            (text, names[first : first + _COPIES])
            for text, names in sharing.items()
            for first in range(0, len(names), _COPIES)
        ]

        def write(number: int, data: memoryview) -> None:
            text, names = groups[number]
            parts = tool.serialize(
                replace(blank, prompts=[text], token_counts=[tokens[text]]), data, arch
            )
            weights.check_unchanged()
            for name in names:
                journal.write(name, keys[name], parts)

        engine = load_for_job(spec, options, len(groups)) if todo else None
        unlisted = journal.ours.keys() - prompts.keys()
        # Stale files go first, so that the tool cannot find one after an interrupted job.
        for name in stale | (unlisted if export.prune else set()):
            journal.delete(name)
        journal.save()
        if engine:
            from flux2_te.jobs.pipeline import encode_each

            for folder in {(root / name).parent for name in todo}:
                with naming_errors(folder):
                    folder.mkdir(parents=True, exist_ok=True)
                    remove_partials(folder)
            with progress(len(groups)) as advance:
                encode_each(engine, [text for text, _ in groups], write, advance)
    log.info(
        f"{len(prompts):,} files: {len(todo):,} written, {len(prompts) - len(todo):,} already there"
    )
    if unlisted:
        what = f"{len(unlisted):,} files of earlier jobs"
        log.info(f"deleted {what}" if export.prune else f"{what} are unused; --prune deletes them")
