"""`flux2-te encode`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from flux2_te.commands import flags
from flux2_te.errors import Flux2TEError, printable
from flux2_te.jobs.folder import encode_folder
from flux2_te.jobs.stacked import encode_stacked
from flux2_te.jobs.survey import Job
from flux2_te.options import check_choice
from flux2_te.outputs.formats import FORMATS
from flux2_te.prompts.prompt import Prompt
from flux2_te.prompts.read import read_prompts
from flux2_te.recipes import MAX_LENGTH
from flux2_te.tokenizer import check_prompt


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
        typer.Option(metavar="|".join(FORMATS), help="The kind of file, where -o does not say."),
    ] = None,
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
        check_choice("--format", format, FORMATS)
    folder = output and (output.endswith(("/", os.sep)) or os.path.isdir(output))  # noqa: PTH112
    if prune and not folder:
        raise Flux2TEError("--prune needs a folder: -o DIR/")
    if prompt is not None and file is None:
        check_prompt(prompt, "the prompt")
        prompts, name_after = [Prompt("0", prompt, "the prompt")], prompt
    elif file is not None and prompt is None:
        prompts, name_after = read_prompts(file, column, id_column, encoding), Path(file).stem
    else:
        raise Flux2TEError("give either one PROMPT or --file")
    job, path = (
        Job(prompts, options, format, on_long, dry_run),
        None if output is None else Path(output),
    )
    if path and folder:
        encode_folder(job, path, prune)
    else:
        path = encode_stacked(job, path, name_after)
    if not dry_run:
        print(printable(str(path)))
