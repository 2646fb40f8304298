"""Prompts to a dataset folder, encoding only what is not there yet."""

import logging
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from flux2_te.checkpoint.identity import WeightFiles
from flux2_te.errors import Flux2TEError, size_text
from flux2_te.jobs.progress import progress
from flux2_te.jobs.survey import Job, Survey, count_tokens
from flux2_te.outputs.atomic import PendingFile, naming_errors
from flux2_te.outputs.contents import FORMAT_VERSION, Contents
from flux2_te.outputs.directory import Directory, file_names, locked
from flux2_te.outputs.formats import FORMATS, Format
from flux2_te.spec import Spec, resolve
from flux2_te.startup import load_for_job, settle_precision

log = logging.getLogger("flux2_te")

FILE_OVERHEAD = 8192  # the metadata, and a file system's rounding


def settings_of(spec: Spec, weights_sha256: str, precision: str, dtype: str) -> dict[str, Any]:
    """All that decides a file's values but its text. A change here renames every user's files."""
    config = asdict(spec.config)
    recipe = spec.recipe
    return {
        "format_version": FORMAT_VERSION,
        "weights_sha256": weights_sha256,
        "config": {key: config[key] for key in ("heads", "kv_heads", "head_size", "eps", "theta")},
        "tokenizer_sha256": spec.tokenizer_sha256,
        "recipe": [recipe.name, recipe.before, recipe.after, recipe.pad_token],
        "layers": list(spec.taps),
        "max_length": spec.max_length,
        "precision": precision,
        "dtype": dtype,
    }


def encode_folder(job: Job, root: Path, prune: bool) -> None:
    kind = FORMATS[job.format or "safetensors"]
    dtype = kind.choose_dtype(job.options.dtype)
    spec = resolve(job.options)
    options = replace(job.options, dtype=dtype, precision=settle_precision(spec, job.options))
    with nullcontext() if job.dry_run else locked(root):
        folder, weights = Directory(root), WeightFiles(spec.tensors)
        record, tokens = folder.record, folder.known_tokens()
        record.settings = settings_of(
            spec, weights.identify(record.weights), options.precision, dtype
        )

        names = file_names(record.settings, (prompt.text for prompt in job.prompts), kind.suffix)
        texts = {name: prompt.text for name, prompt in zip(names, job.prompts, strict=True)}
        stored = folder.stored_names()
        intact = folder.intact(set(tokens), stored)
        new = [name for name in texts if name not in tokens]
        tokens.update(zip(new, count_tokens(spec, [texts[name] for name in new]), strict=True))
        blank = Contents(spec, options.precision, dtype, [""], [0])
        todo = _unfinished(
            folder,
            (name for name in texts if name not in intact),
            stored,
            kind,
            kind.data_bytes(blank),
        )

        needed = len(todo) * (kind.data_bytes(blank) + FILE_OVERHEAD)
        needed += sum(len(texts[name].encode()) for name in todo)
        needed += sum(len(prompt.text.encode()) + 200 for prompt in job.prompts)  # the manifest
        if not Survey(job, [tokens[name] for name in names], len(todo), needed, root).approve():
            return

        def write(number: int, data: memoryview) -> None:
            name = todo[number]
            contents = replace(blank, prompts=[texts[name]], token_counts=[tokens[name]])
            weights.check_unchanged()  # the embeddings stay mapped, and streamed layers too
            with naming_errors(root / name), PendingFile(root / name) as pending:
                pending.file.writelines([*kind.preamble(contents), data])

        if todo:
            engine = load_for_job(spec, options, len(todo))
            from flux2_te.jobs.pipeline import encode_each

            record.complete = False
            folder.save_record()
            folder.claim(todo)
            with progress(len(todo)) as advance:
                encode_each(engine, [texts[name] for name in todo], write, advance)
        folder.finish(
            {
                "id": prompt.id,
                "prompt": prompt.text,
                "file": name,
                "tokens": tokens[name],
                "truncated": tokens[name] > spec.max_length,
            }
            for name, prompt in zip(names, job.prompts, strict=True)
        )
        log.info(
            f"{len(names):,} prompts: {len(todo):,} encoded, {len(texts) - len(todo):,} "
            f"already there, {len(names) - len(texts):,} duplicates"
        )
        _tidy([root / name for name in folder.claimed(stored.difference(texts))], prune)


def _unfinished(
    folder: Directory, names: Iterable[str], stored: set[str], kind: Format, data_bytes: int
) -> list[str]:
    """Those that are missing, or were cut short by something else, such as a copy."""
    sizes = {n: kind.data_size(f"{folder.root}/{n}") if n in stored else 0 for n in names}
    todo = [name for name, size in sizes.items() if size != data_bytes]
    ours = folder.claimed(stored.intersection(todo))
    for name in stored.intersection(todo):
        if name not in ours or (size := sizes[name]) is None or size > data_bytes:
            raise Flux2TEError(
                f"{folder.root / name} is not a file that flux2-te wrote. "
                "It will not be overwritten: move it away"
            )
    return todo


def _tidy(unlisted: list[Path], prune: bool) -> None:
    ours = [path for path in unlisted if FORMATS[path.suffix[1:]].data_size(str(path)) is not None]
    if not ours:
        return
    what = f"{len(ours):,} files of earlier jobs ({size_text(sum(p.stat().st_size for p in ours))})"
    for path in ours if prune else ():
        with naming_errors(path):
            path.unlink()
    log.info(
        f"deleted {what}" if prune else f"{what} are not in the manifest; --prune deletes them"
    )
