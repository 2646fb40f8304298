"""Prompts to one file, stacked in order and streamed to the disk."""

import threading
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from flux2_te.engine.start import import_ahead
from flux2_te.errors import Flux2TEError, log
from flux2_te.jobs.preflight import Job, Preflight
from flux2_te.jobs.progress import progress
from flux2_te.outputs.atomic import check_name, naming_errors, open_output, open_unused_name
from flux2_te.outputs.checksums import checksum, of_embeddings
from flux2_te.outputs.contents import Contents
from flux2_te.outputs.formats import CONDITIONING, FORMATS, Format
from flux2_te.outputs.replacing import input_hash, note_npy_input, refuse_replacing_others
from flux2_te.spec import resolve
from flux2_te.text.loading import load_embedder
from flux2_te.tools.known import TOOLS


def _format_of(output: Path | None, job: Job) -> Format:
    name = "npy" if job.format == "npy" else "safetensors"
    if output:
        name = output.suffix.lower().removeprefix(".")
    if name not in FORMATS:
        raise Flux2TEError(
            f"-o {output}: the name must end in .safetensors, .npy, or / for a folder"
        )
    if (job.format, name, len(job.prompts)) == ("comfyui", "safetensors", 1):
        return CONDITIONING
    if job.format not in (None, *FORMATS):
        raise Flux2TEError(f"--format {job.format} writes a file for each prompt: pass -o DIR/")
    if job.format not in (None, name):
        raise Flux2TEError(f"--format {job.format} does not match -o {output}")
    return FORMATS[name]


def encode_stacked(job: Job, output: Path | None, name_after: str) -> Path | None:
    """Write `output`, or a new file named after `name_after`, and return its path."""
    kind = _format_of(output, job)
    dtype = kind.choose_dtype(job.options.dtype)
    options = replace(job.options, dtype=dtype)
    texts = [prompt.text for prompt in job.prompts]
    with ExitStack() as stack:
        if not job.dry_run:  # first, so that a path that cannot be written costs no download
            opened = open_output(output) if output else open_unused_name(name_after, kind.suffix)
            pending = stack.enter_context(opened)
            path = pending.path
            file = pending.file
        elif output:
            check_name(output)
            if output.is_dir() or not output.parent.is_dir():
                raise Flux2TEError(f"cannot write {output}: it is no file in an existing folder")
        ahead = None if job.dry_run else partial(import_ahead, options.run_settings())
        spec = resolve(options, ahead=ahead)
        if output and not job.overwrite:
            refuse_replacing_others(output, spec, job.prompts, TOOLS)
        sums = [""] * len(texts)
        folder = output.parent if output else Path()
        input = input_hash(job.prompts, folder)
        contents = Contents(spec, texts, spec.tokenize.count(texts), of_embeddings(sums), input)
        needed = len(next(kind.preamble(contents))) + kind.data_bytes(contents)
        counts = contents.token_counts
        if not Preflight(job, spec.tokenize, counts, len(texts), {folder: needed}).approve():
            return None

        if kind.suffix == ".npy" and len(set(contents.row_counts)) > 1:
            log.info("a .npy has no row counts: the rows of zeros after each prompt are padding")
        embedder = load_embedder(spec, len(texts), owns_process=True)
        spec = embedder.spec  # with its precision settled
        with naming_errors(path):
            file.writelines(kind.preamble(replace(contents, spec=spec)))
        begin = file.tell()
        turn = threading.Lock()

        def write(number: int, data: memoryview) -> None:
            parts = contents.padded(data)
            sums[number] = checksum(parts)
            with turn, naming_errors(path):
                file.seek(begin + number * contents.prompt_bytes)
                file.writelines(parts)

        with progress(len(texts)) as advance:
            embedder.stream(texts, write, advance)
        contents = replace(contents, spec=spec, checksum=of_embeddings(sums))
        with naming_errors(path):  # the header is as long as before
            file.seek(0)
            file.write(next(kind.preamble(contents)))
    if input and kind.suffix == ".npy":
        note_npy_input(path, input)
    return path
