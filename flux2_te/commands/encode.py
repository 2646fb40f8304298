"""`flux2-te encode`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from flux2_te.commands import flags
from flux2_te.config.options import check_choice
from flux2_te.config.recipes import MAX_LENGTH
from flux2_te.config.shapes import PUBLISHED
from flux2_te.errors import Flux2TEError, need_extra, printable
from flux2_te.exports.ai_toolkit import AI_TOOLKIT
from flux2_te.jobs.export import TOOLS, Export, encode_export
from flux2_te.jobs.folder import encode_folder
from flux2_te.jobs.stacked import encode_stacked
from flux2_te.jobs.survey import Job, Workers
from flux2_te.outputs.formats import FORMATS
from flux2_te.prompts.prompt import Prompt
from flux2_te.prompts.read import read_prompts
from flux2_te.tokenizer.tokens import check_prompt


def _workers(count: int | None, address: str | None, device: str) -> Workers | None:
    if count is None and address is None:
        return None
    flag = "--workers" if address is None else "--ray-address"
    if count is not None and count < 1:
        raise Flux2TEError(f"--workers must be 1 or more, not {count}")
    if device not in ("auto", "cpu", "cuda"):
        raise Flux2TEError(
            f"{flag} takes --device auto, cpu or cuda, not {device}; "
            "choose cards with CUDA_VISIBLE_DEVICES"
        )
    need_extra(flag, "ray", "ray", "pyarrow", "pandas", "psutil")
    return Workers(count, address)


def encode(
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="One prompt, taken as it is.")
    ] = None,
    file: Annotated[
        str | None,
        typer.Option(
            metavar="PATH",
            help="Prompts: a text file with one a line, - for stdin, a .csv, .tsv, .jsonl, .json "
            "or .parquet table, or a folder of .txt captions.",
        ),
    ] = None,
    output: Annotated[
        str | None,
        typer.Option(
            "--output",
            "-o",
            metavar="PATH",
            help="A .safetensors or .npy file, or DIR/ for a file a prompt and a manifest. "
            "By default a new name in the working folder.",
        ),
    ] = None,
    format: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help=f"{' or '.join(FORMATS)}, or a tool's own: {', '.join(TOOLS)}.",
        ),
    ] = None,
    arch: Annotated[
        str | None,
        typer.Option(
            metavar="|".join(PUBLISHED),
            help="For a trainer's names, where the model's shape does not say.",
        ),
    ] = None,
    trigger: Annotated[
        str | None, typer.Option(metavar="WORD", help="ai-toolkit's trigger word.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace cache files that the tool itself wrote.")
    ] = False,
    column: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A table's prompts. By default prompt, caption or text."),
    ] = None,
    id_column: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="A table's ids. By default id or file_name; '' for none."
        ),
    ] = None,
    encoding: Annotated[
        str, typer.Option(metavar="NAME", help="Of input files that have no BOM.")
    ] = "utf-8",
    on_long: Annotated[
        str, typer.Option(metavar="warn|error", help="What to do about prompts that get cut.")
    ] = "warn",
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print counts, lengths and disk use; write nothing.")
    ] = False,
    prune: Annotated[
        bool,
        typer.Option("--prune", help="Delete the embeddings in DIR/ that the job does not list."),
    ] = False,
    workers: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="Spread a DIR/ job over N Ray workers: one a GPU, or CPU workers where there is "
            "none. Without --ray-address, on a private Ray.",
        ),
    ] = None,
    ray_address: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT|auto",
            help="Use a running Ray cluster, by default all of its GPUs. DIR/ must be shared.",
        ),
    ] = None,
    model: flags.Model = None,
    tokenizer: flags.Tokenizer = None,
    recipe: flags.Recipe = None,
    layers: flags.Layers = None,
    max_length: flags.MaxLength = MAX_LENGTH,
    batch_size: flags.BatchSize = None,
    device: flags.Device = "auto",
    backend: flags.Backend = "auto",
    precision: flags.Precision = "auto",
    dtype: flags.Dtype = None,
    max_memory: flags.MaxMemory = None,
) -> None:
    """Encode prompts, write their embeddings, and print the path."""
    options = flags.options_from(locals())
    check_choice("--on-long", on_long, ("warn", "error"))
    if format is not None:
        check_choice("--format", format, [*FORMATS, *TOOLS])
    if arch is not None:
        check_choice("--arch", arch, PUBLISHED)
    tool, images = TOOLS.get(format or ""), bool(file and os.path.isdir(file))  # noqa: PTH112
    if tool is AI_TOOLKIT and not images:
        raise Flux2TEError("--format ai-toolkit needs --file with the folder of images")
    if tool is AI_TOOLKIT and output is None:
        output = file
    folder = output and (output.endswith(("/", os.sep)) or os.path.isdir(output))  # noqa: PTH112
    for flag, given, needs, met in (
        ("--prune", prune, "a folder: -o DIR/", folder),
        ("--workers", workers is not None, "a folder: -o DIR/", folder),
        ("--ray-address", ray_address is not None, "a folder: -o DIR/", folder),
        ("--trigger", trigger is not None, "--format ai-toolkit", tool is AI_TOOLKIT),
        ("--arch", arch, "a tool's --format", tool),
        ("--overwrite", overwrite, "a tool's --format", tool),
    ):
        if given and not met:
            raise Flux2TEError(f"{flag} needs {needs}")
    spread = _workers(workers, ray_address, device)

    if prompt is not None and file is None:
        check_prompt(prompt, "the prompt")
        prompts = [Prompt("0", prompt, "the prompt")]
    elif file is None or prompt is not None:
        raise Flux2TEError("give either one PROMPT or --file")
    elif tool and tool.read_folder and images:
        prompts = tool.read_folder(file, trigger)
    else:
        prompts = read_prompts(file, column, id_column, encoding)
    job = Job(prompts, options, format, on_long, dry_run, spread)
    path = None if output is None else Path(output)
    if path and folder and tool:
        encode_export(job, Export(tool, path, arch, overwrite, prune))
    elif path and folder:
        encode_folder(job, path, prune)
    else:
        path = encode_stacked(job, path, prompts[0].text if file is None else Path(file).stem)
    if not dry_run:
        print(printable(str(path)))
