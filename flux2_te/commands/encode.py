"""`flux2-te encode`."""

import os
from dataclasses import replace
from pathlib import Path

import typer

from flux2_te.commands.flags import flag, switch, with_model_flags
from flux2_te.commands.inputs import Inputs
from flux2_te.config.options import Options, check_choice, is_url
from flux2_te.errors import Flux2TEError, need_extra, printable
from flux2_te.jobs.export import encode_export
from flux2_te.jobs.folder import encode_folder
from flux2_te.jobs.preflight import Job, Workers
from flux2_te.jobs.stacked import encode_stacked
from flux2_te.outputs.formats import FORMATS
from flux2_te.prompts.reading import Reading
from flux2_te.tools.known import ARCHITECTURES, TOOLS


def _workers(count: int | None, address: str | None, device: str) -> Workers | None:
    if count is None and address is None:
        return None
    name = "--workers" if address is None else "--ray-address"
    if count is not None and count < 1:
        raise Flux2TEError(f"--workers must be 1 or more, not {count}")
    if device not in ("auto", "cpu", "cuda"):
        raise Flux2TEError(
            f"{name} takes --device auto, cpu or cuda, not {device}; "
            "choose cards with CUDA_VISIBLE_DEVICES"
        )
    need_extra(name, "ray", "ray", "pyarrow", "pandas")
    return Workers(count, address)


@with_model_flags()
def encode(
    options: Options,
    prompt: str | None = typer.Argument(None, metavar="PROMPT", help="One prompt, taken as it is."),
    file: list[str] | None = flag(
        "PATH",
        "Prompts: a text file with one a line, - for stdin, a .csv, .tsv, .jsonl, .json "
        "or .parquet table, a .tar shard, or a folder of captions or shards. May be repeated.",
    ),
    trainer_config: Path | None = flag(
        "FILE",
        "Fill the caches that this musubi-tuner, ai-toolkit or SimpleTuner config asks for.",
    ),
    output: str | None = flag(
        "PATH",
        "A .safetensors or .npy file, or DIR/ for a file a prompt and a manifest. "
        "By default a new name in the working folder.",
        "--output",
        "-o",
    ),
    format: str | None = flag(
        "NAME", f"{' or '.join(FORMATS)}, or a tool's own: {', '.join(TOOLS)}."
    ),
    arch: str | None = flag(
        "NAME", f"For a trainer's names, where the model does not say: {', '.join(ARCHITECTURES)}."
    ),
    trigger: str | None = flag("WORD", "ai-toolkit's trigger word."),
    overwrite: bool = switch(
        "--overwrite", "Replace, or with --prune delete, what this input did not write."
    ),
    check: bool = switch("--check", "Read the files in DIR/, and encode the damaged ones again."),
    input_format: str | None = flag(
        "NAME",
        "How to read --file, where its name does not say. lines: a prompt on each. whole: the "
        "file is one prompt. csv, tsv (whose quotes are text), jsonl, json, json-ids (an object "
        "of ids and prompts), parquet or tar. For a folder: captions, metadata, tar or parquet.",
    ),
    caption_ext: str | None = flag(
        "ENDING", "Of caption files in folders and shards. By default txt."
    ),
    column: str | None = flag(
        "NAME|N",
        "A table's prompts, by number if it has no header. By default prompt, caption or text.",
    ),
    id_column: str | None = flag(
        "NAME|N", "A table's ids. By default id or file_name; '' for none."
    ),
    header_line: int | None = flag("N", "The line that holds a table's header, from 1."),
    delimiter: str | None = flag("CHAR", "What separates a table's cells: , ; | or tab."),
    encoding: str | None = flag("NAME", "Of input files that have no BOM. By default utf-8."),
    on_long: str = flag("warn|error", "What to do about prompts that get cut.", default="warn"),
    dry_run: bool = switch("--dry-run", "Print counts, lengths and disk use; write nothing."),
    prune: bool = switch("--prune", "Delete this input's files in DIR/ that it no longer needs."),
    workers: int | None = flag(
        "N",
        "Spread a DIR/ job over N Ray workers: one a GPU, or CPU workers where there is "
        "none. Without --ray-address, on a private Ray.",
    ),
    ray_address: str | None = flag(
        "HOST:PORT|auto",
        "Use a running Ray cluster, by default all of its GPUs. DIR/ must be shared.",
    ),
) -> None:
    """Encode prompts, write their embeddings, and print the path."""
    check_choice("--on-long", on_long, ("warn", "error"))
    if format is not None:
        check_choice("--format", format, [*FORMATS, *TOOLS])
    if arch is not None:
        check_choice("--arch", arch, ARCHITECTURES)
    reading = Reading(
        input_format, column, id_column, header_line, delimiter, encoding, caption_ext
    )
    inputs = Inputs(prompt, file or [], reading, trigger)
    tool = TOOLS.get(format or "")
    beside_images = bool(tool and tool.beside_images)
    if beside_images and not inputs.are_folders and not trainer_config:
        raise Flux2TEError(f"--format {format} needs --file with the folder of images")
    folder = beside_images
    if output:
        folder = output.endswith(("/", os.sep)) or os.path.isdir(output)  # noqa: PTH112
    for name, given, needs, met in (
        ("--prune", prune, "a folder: -o DIR/", folder),
        ("--check", check, "a folder: -o DIR/", folder),
        ("--workers", workers is not None, "a folder: -o DIR/", folder),
        ("--ray-address", ray_address is not None, "a folder: -o DIR/", folder),
        ("--trigger", trigger is not None, "--format ai-toolkit", tool and tool.takes_trigger),
        ("--arch", arch, "a tool's --format and a folder", tool and folder),
        ("--overwrite", overwrite, "-o", output or folder),
    ):
        if given and not (met or trainer_config):
            raise Flux2TEError(f"{name} needs {needs}")
    if is_url(options.model_name) and options.device not in ("auto", "cpu"):
        raise Flux2TEError("--device: the service has its own, and this command only writes files")
    spread = _workers(workers, ray_address, options.device)
    job = Job([], options, format, on_long, dry_run, spread, overwrite, prune, check)

    written: list[Path | None]
    if trainer_config:
        job, export = inputs.from_trainer_config(trainer_config, job, output, arch)
        encode_export(job, export)
        written = list(export.caches)
    elif tool and folder:
        export = inputs.export(tool, output, arch)
        encode_export(job, export)
        written = list(export.caches)
    elif output and folder:
        encode_folder(replace(job, prompts=inputs.read(tool)), Path(output))
        written = [Path(output)]
    else:
        job = replace(job, prompts=inputs.read(tool))
        path = None if output is None else Path(output)
        name_after = Path(file[0]).stem if file else str(prompt)
        written = [encode_stacked(job, path, name_after)]
    for each in () if dry_run else written:
        print(printable(str(each)))
