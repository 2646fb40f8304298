"""`flux2-te encode`."""

import os
from pathlib import Path

import typer

from flux2_te.commands.flags import flag, switch, with_model_flags
from flux2_te.config.options import Options, check_choice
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
    name = "--workers" if address is None else "--ray-address"
    if count is not None and count < 1:
        raise Flux2TEError(f"--workers must be 1 or more, not {count}")
    if device not in ("auto", "cpu", "cuda"):
        raise Flux2TEError(
            f"{name} takes --device auto, cpu or cuda, not {device}; "
            "choose cards with CUDA_VISIBLE_DEVICES"
        )
    need_extra(name, "ray", "ray", "pyarrow", "pandas", "psutil")
    return Workers(count, address)


@with_model_flags()
def encode(
    options: Options,
    prompt: str | None = typer.Argument(None, metavar="PROMPT", help="One prompt, taken as it is."),
    file: str | None = flag(
        "PATH",
        "Prompts: a text file with one a line, - for stdin, a .csv, .tsv, .jsonl, .json "
        "or .parquet table, or a folder of .txt captions.",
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
        "|".join(PUBLISHED), "For a trainer's names, where the model's shape does not say."
    ),
    trigger: str | None = flag("WORD", "ai-toolkit's trigger word."),
    overwrite: bool = switch("--overwrite", "Replace cache files that the tool itself wrote."),
    column: str | None = flag("NAME", "A table's prompts. By default prompt, caption or text."),
    id_column: str | None = flag("NAME", "A table's ids. By default id or file_name; '' for none."),
    encoding: str = flag("NAME", "Of input files that have no BOM.", default="utf-8"),
    on_long: str = flag("warn|error", "What to do about prompts that get cut.", default="warn"),
    dry_run: bool = switch("--dry-run", "Print counts, lengths and disk use; write nothing."),
    prune: bool = switch("--prune", "Delete the embeddings in DIR/ that the job does not list."),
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
        check_choice("--arch", arch, PUBLISHED)
    tool, images = TOOLS.get(format or ""), bool(file and os.path.isdir(file))  # noqa: PTH112
    if tool is AI_TOOLKIT and not images:
        raise Flux2TEError("--format ai-toolkit needs --file with the folder of images")
    if tool is AI_TOOLKIT and output is None:
        output = file
    folder = output and (output.endswith(("/", os.sep)) or os.path.isdir(output))  # noqa: PTH112
    for name, given, needs, met in (
        ("--prune", prune, "a folder: -o DIR/", folder),
        ("--workers", workers is not None, "a folder: -o DIR/", folder),
        ("--ray-address", ray_address is not None, "a folder: -o DIR/", folder),
        ("--trigger", trigger is not None, "--format ai-toolkit", tool is AI_TOOLKIT),
        ("--arch", arch, "a tool's --format", tool),
        ("--overwrite", overwrite, "a tool's --format", tool),
    ):
        if given and not met:
            raise Flux2TEError(f"{name} needs {needs}")
    spread = _workers(workers, ray_address, options.device)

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
