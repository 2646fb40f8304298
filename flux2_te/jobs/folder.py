"""Prompts to a dataset folder, encoding only what is not there yet."""

from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from flux2_te.errors import Flux2TEError, log, size_text
from flux2_te.jobs.run import FILE_OVERHEAD, running
from flux2_te.jobs.survey import Job, Survey
from flux2_te.jobs.writer import Destination, Task, settings_of
from flux2_te.outputs.atomic import PendingFile, delete, naming_errors
from flux2_te.outputs.checksums import Findings, checksum
from flux2_te.outputs.contents import Contents
from flux2_te.outputs.directory import Directory, checksums_in, file_names
from flux2_te.outputs.formats import FORMATS, Format
from flux2_te.spec import resolve


def _store(kind: Format, root: Path, task: Task, contents: Contents, data: memoryview) -> None:
    path = root / task.names[0]
    parts: list[bytes | memoryview] = [*kind.preamble(contents), data]
    with naming_errors(path), PendingFile(path) as pending:
        pending.file.writelines(parts)
        checksums_in(root).add([path.name, checksum(parts)])


def encode_folder(job: Job, root: Path) -> None:
    kind = FORMATS[job.format or "safetensors"]
    options = replace(job.options, dtype=kind.choose_dtype(job.options.dtype))
    with running(job, resolve(options), root) as (spec, executor):
        folder = Directory(root)
        record, tokens = folder.record, folder.known_tokens()
        record.settings = settings_of(spec, record.weights)
        size_for = cache(lambda count: kind.data_bytes(Contents(spec, [""], [count])))

        names = file_names(record.settings, (prompt.text for prompt in job.prompts), kind.suffix)
        texts = {name: prompt.text for name, prompt in zip(names, job.prompts, strict=True)}
        stored = folder.stored_names()
        intact = folder.intact(set(tokens), stored)
        new = [name for name in texts if name not in tokens]
        tokens.update(zip(new, spec.tokenize.count([texts[name] for name in new]), strict=True))
        damaged = _damaged(folder, stored.intersection(texts)) if job.check else set()
        unsure = {n: size_for(tokens[n]) for n in texts if n not in intact and n not in damaged}
        wrong = damaged.union(_unfinished(folder, unsure, stored, kind))
        todo = [name for name in texts if name in wrong]
        unlisted = [root / name for name in sorted(folder.claimed(stored.difference(texts)))]
        unlisted = [p for p in unlisted if FORMATS[p.suffix[1:]].data_size(str(p)) is not None]

        needed = sum(size_for(tokens[name]) + FILE_OVERHEAD for name in todo)
        needed += sum(len(texts[name].encode()) for name in todo)
        needed += sum(len(prompt.text.encode()) + 200 for prompt in job.prompts)  # the manifest
        counts = [tokens[name] for name in names]
        survey = Survey(job, spec.tokenize.limit, counts, len(todo), {root: needed}, unlisted)
        if not survey.approve():
            return
        (disk,) = survey.disks

        def begin() -> None:
            record.complete = False
            folder.save_record()
            if disk.needed > disk.free:  # otherwise they stay until the job has succeeded
                _delete(unlisted)
            _delete([root / name for name in damaged])  # before their checksums go
            folder.claim(todo)
            kept = stored - wrong
            checksums_in(root).save(row for row in checksums_in(root).read()[1] if row[0] in kept)

        if todo:
            tasks = [Task(texts[name], tokens[name], (name,)) for name in todo]
            destination = Destination(root, partial(_store, kind), record.settings, record.weights)
            executor.encode(spec, destination, tasks, begin)
            checksums_in(root).gather()
        folder.finish(
            {
                "id": prompt.id,
                "prompt": prompt.text,
                "file": name,
                "tokens": tokens[name],
                "truncated": tokens[name] > spec.tokenize.limit,
            }
            for name, prompt in zip(names, job.prompts, strict=True)
        )
        log.info(
            f"{len(names):,} prompts: {len(todo):,} encoded, {len(texts) - len(todo):,} "
            f"already there, {len(names) - len(texts):,} duplicates"
        )
        what = f"{len(unlisted):,} files of earlier jobs ({size_text(disk.prunable)})"
        if unlisted and job.prune:
            _delete(unlisted)
            log.info(f"deleted {what}")
        elif unlisted:
            log.info(f"{what} are not in the manifest; --prune deletes them")


def _damaged(folder: Directory, names: set[str]) -> set[str]:
    sums = {name: set[str]() for name in sorted(folder.claimed(names))}
    for name, *known in checksums_in(folder.root).read()[1]:
        sums.get(name, set()).update(known)
    findings = Findings()
    bad = findings.check({folder.root / name: known for name, known in sums.items()})
    findings.report()
    return {path.name for path in bad}


def _unfinished(
    folder: Directory, whole: dict[str, int], stored: set[str], kind: Format
) -> list[str]:
    """Those that are missing, or were cut short by something else, such as a copy."""
    sizes = {n: kind.data_size(f"{folder.root}/{n}") if n in stored else 0 for n in whole}
    todo = [name for name, size in sizes.items() if size != whole[name]]
    ours = folder.claimed(stored.intersection(todo))
    for name in stored.intersection(todo):
        if name not in ours or (size := sizes[name]) is None or size > whole[name]:
            raise Flux2TEError(
                f"{folder.root / name} is not a file that flux2-te wrote. "
                "It will not be overwritten: move it away"
                + ", or pass --check if it is one of ours that was damaged"
                * (name in ours)
            )
    return todo


def _delete(paths: list[Path]) -> None:
    for path in paths:
        delete(path)
