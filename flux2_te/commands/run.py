"""`flux2-te run`."""

import os
import sys
import tempfile
import uuid
from pathlib import Path

import typer

from flux2_te.commands.flags import flag
from flux2_te.commands.programs import become, find_program, run_as_child
from flux2_te.config.options import PRECISIONS, user_path
from flux2_te.errors import Flux2TEError
from flux2_te.hosts.transformers import replacing, startup
from flux2_te.hosts.transformers.settings import Settings

PRECISION = flag(
    "|".join(PRECISIONS),
    "The arithmetic. auto is bf16 on a device with units for it, unless the program asks for fp32.",
    default="auto",
)
GPU_MEMORY = flag(
    "auto|none|all|SIZE",
    "What stays on the GPU between prompts. The rest is streamed. auto is all, unless the "
    "program quantises or offloads its encoder, and then none.",
    default="auto",
)
CACHE_MEMORY = flag(
    "auto|none|SIZE",
    "Main memory for the results of captions that may come again. auto is 2GiB, and at most an "
    "eighth of what is free. A caption of klein 4B takes 7.5MiB.",
    default="auto",
)
MODEL = flag(
    "FILE",
    "A weight file that you have, in place of the program's download. It must have the same shape.",
)


def weight_file(model: str | None) -> str:
    """Returns the path that any process can open, once the file is known to be a text encoder."""
    if model is None:
        return ""
    from flux2_te.checkpoint.opening import open_without_warnings

    path = user_path(model).absolute()
    if not path.exists():
        raise Flux2TEError(f"--model takes a weight file or its folder, and {model} does not exist")
    open_without_warnings(str(path))
    return str(path)


def run(
    program: str = typer.Argument(
        ...,
        metavar="SCRIPT",
        help="A Python script, a shell script, or an installed command such as accelerate.",
    ),
    arguments: list[str] = typer.Argument(None, metavar="[ARGS]...", help="Its own arguments."),
    is_module: bool = typer.Option(False, "-m", help="SCRIPT names a module, as for python -m."),
    model: str | None = MODEL,
    precision: str = PRECISION,
    gpu_memory: str = GPU_MEMORY,
    cache_memory: str = CACHE_MEMORY,
) -> None:
    """Run a program in which transformers' Qwen and Mistral encoders are ours.

    Our flags go before SCRIPT. Any Python process that the program starts is covered too.
    """
    Settings(precision, gpu_memory, cache_memory).check(as_flags=True)
    found = find_program(program, is_module)
    paths = [str(Path(startup.__file__).parent), os.environ.get("PYTHONPATH")]
    note = Path(tempfile.gettempdir(), f"flux2-te-run-{uuid.uuid4().hex}")
    # A shell script may start any number of Pythons, so none of them can report for the whole.
    is_child = found.is_shell_script or sys.platform == "win32"
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        replacing.MODEL: weight_file(model),
        replacing.PRECISION: precision,
        replacing.GPU_MEMORY: gpu_memory,
        replacing.CACHE_MEMORY: cache_memory,
        replacing.RUN_REPORTS: "1" if is_child else "",
        replacing.NOTE: str(note),
    }
    command = [*found.command, *(arguments or [])]
    if not is_child:
        become(command, environment)
    code = run_as_child(command, environment)
    replacing.report_at_the_end(os.getpid(), note)
    raise typer.Exit(code)
