"""Prompts to a dataset folder, encoding only what is not there yet."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from flux2_te.errors import Flux2TEError, log, size_text
from flux2_te.jobs.earlier_precision import keeping, other_settings
from flux2_te.jobs.preflight import Job, Preflight
from flux2_te.jobs.run import FILE_OVERHEAD, running
from flux2_te.jobs.writer import Destination, Task, settings_of
from flux2_te.outputs.atomic import delete
from flux2_te.outputs.checksums import Findings
from flux2_te.outputs.contents import Contents, Parts
from flux2_te.outputs.directory import Directory, Listed, file_names
from flux2_te.outputs.formats import FORMATS, Format
from flux2_te.outputs.inputs import located, noted
from flux2_te.outputs.ledger import Ledger, State, write_noted
from flux2_te.prompts.prompt import ARGUMENT, Prompt
from flux2_te.spec import ServedSpec, Spec, resolve


def _store(kind: Format, root: Path, task: Task, contents: Contents, data: memoryview) -> None:
    parts: Parts = [*kind.preamble(contents), data]
    write_noted(root, tool=None, name=task.names[0], parts=parts)


def encode_folder(job: Job, root: Path) -> None:
    kind = FORMATS[job.format or "safetensors"]
    options = replace(job.options, dtype=kind.choose_dtype(job.options.dtype))
    with running(job, resolve(options), root) as (spec, executor):
        folder = Directory(root)
        ledger = Ledger(root)
        record = folder.record
        listed = folder.manifest()
        if not job.overwrite:
            _refuse_another_inputs_folder(folder, listed, job.prompts)
        record.inputs = _noted_inputs(job.prompts, root)
        settings = settings_of(spec, record.weights)
        earlier_names = file_names(record.settings, [""], "")
        for other in other_settings(job, settings):
            if file_names(other, [""], "") == earlier_names:
                spec = keeping(spec, other)
                break
        else:
            record.settings = settings
        size_for = cache(lambda count: kind.data_bytes(Contents(spec, [""], [count])))

        names = file_names(record.settings, (prompt.text for prompt in job.prompts), kind.suffix)
        texts = {name: prompt.text for name, prompt in zip(names, job.prompts, strict=True)}
        tokens = {row.file: row.tokens for row in listed}
        new = [name for name in texts if name not in tokens]
        tokens.update(zip(new, spec.tokenize.count([texts[name] for name in new]), strict=True))
        stored = folder.stored_names()
        present = [name for name in texts if name in stored]
        damaged = _damaged(job, folder, ledger, present, kind, lambda name: size_for(tokens[name]))
        todo = [name for name in texts if name not in stored or name in damaged]
        if todo:
            _refuse_services_precision(spec, root)
        unlisted = [root / name for name in sorted(folder.claimed(stored.difference(texts)))]
        unlisted = [p for p in unlisted if FORMATS[p.suffix[1:]].data_size(str(p)) is not None]

        needed = sum(size_for(tokens[name]) + FILE_OVERHEAD for name in todo)
        needed += sum(len(texts[name].encode()) for name in todo)
        needed += sum(len(prompt.text.encode()) + 200 for prompt in job.prompts)  # the manifest
        counts = [tokens[name] for name in names]
        preflight = Preflight(job, spec.tokenize, counts, len(todo), {root: needed}, unlisted)
        if not preflight.approve():
            return
        (disk,) = preflight.disks

        def begin() -> None:
            record.complete = False
            folder.save_record()
            if disk.needed > disk.free:  # otherwise they stay until the job has succeeded
                delete(*unlisted)
            delete(*(root / name for name in damaged))  # before their checksums go
            folder.claim(todo)
            _save_notes(ledger, stored - damaged)

        if todo:
            tasks = [Task(texts[name], tokens[name], (name,)) for name in todo]
            destination = Destination(root, partial(_store, kind), record.settings, record.weights)
            executor.encode(spec, destination, tasks, begin)
            ledger.gather()
        else:
            _save_notes(ledger, stored)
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
            delete(*unlisted)
            log.info(f"deleted {what}")
        elif unlisted:
            log.info(f"{what} are not in the manifest; --prune deletes them")


def _refuse_services_precision(spec: Spec, root: Path) -> None:
    """A folder has one precision, and a service cannot change its own."""
    kept = spec.options.precision
    if isinstance(spec, ServedSpec) and spec.service.precision != kept:
        served = spec.service.precision
        raise Flux2TEError(
            f"{root} was made in {kept}, and the service runs in {served}. Start the service with "
            f"--precision {kept}, or pass --precision {served} to encode the whole folder again"
        )


def _save_notes(ledger: Ledger, names: Collection[str]) -> None:
    """Saves the notes of these files, and drops all others."""
    ledger.save(note for name, notes in ledger.notes.items() if name in names for note in notes)


def _noted_inputs(prompts: Sequence[Prompt], root: Path) -> list[str]:
    if prompts[0].where == ARGUMENT:
        return []
    return sorted(source and noted(source, root) for source in {p.source for p in prompts})


def _refuse_another_inputs_folder(
    folder: Directory, listed: list[Listed], prompts: Sequence[Prompt]
) -> None:
    """Raises unless the job has the folder's own inputs, or drops nothing from its manifest."""
    theirs = [located(note, folder.root) for note in folder.record.inputs]
    if theirs and set(theirs) <= {prompt.source for prompt in prompts}:
        return
    if not theirs and len(listed) == 1 and prompts[0].where == ARGUMENT:
        return  # one prompt after another
    texts = {prompt.text for prompt in prompts}
    ids = {prompt.id for prompt in prompts}
    dropped = [
        row
        for position, row in enumerate(listed)
        if row.prompt not in texts or (row.id not in ids and row.id != str(position))
    ]
    named = " and ".join(filter(None, theirs))
    if dropped:
        holds = f"the prompts of {named}" if named else "prompts of an input that is not noted"
        cause = (
            f"holds {holds}, and this job would drop {len(dropped):,} of them from its manifest, "
            f"such as the id {dropped[0].id[:80]!r}"
        )
    elif named and not folder.record.complete:
        cause = f"holds an unfinished job on {named}"
    else:
        return
    raise Flux2TEError(
        f"{folder.root} {cause}. Choose another -o, or give each input a --file to keep them all. "
        "If this input takes the other's place, pass --overwrite: no prompt is encoded twice"
    )


def _damaged(
    job: Job,
    folder: Directory,
    ledger: Ledger,
    names: Collection[str],
    kind: Format,
    data_size: Callable[[str], int],
) -> set[str]:
    """The damaged files. Without --check, only those with a new size or time are read."""
    root = folder.root
    statuses = ((name, folder.status(name)) for name in names)
    examined = ledger.examine(statuses, trust_times=not job.check)
    touched = [file for file in examined if file.state is not State.UNTOUCHED]
    changed = [file.name for file in touched if file.state is State.CHANGED]
    findings = Findings(read=len(touched) - len(changed))
    # A name here is a hash of the settings, so a file with no checksum is right if it is whole.
    bad = findings.check({root / name: ledger.checksums(name) for name in changed})
    damaged = set()
    ours = folder.claimed(file.name for file in touched)
    for file in touched:
        name = file.name
        size = kind.data_size(f"{root}/{name}")
        if root / name not in bad and size == data_size(name):
            ledger.renew(file)
            continue
        like_ours = size is not None and size <= data_size(name)
        like_ours = like_ours or ledger.has_size(name, file.status.st_size)
        if not (job.overwrite or (name in ours and (like_ours or job.check))):
            raise Flux2TEError(
                f"{root / name} is damaged, or is not a file that flux2-te wrote. "
                "Move it away, or pass --overwrite to encode it again"
            )
        damaged.add(name)
    findings.report()
    return damaged
