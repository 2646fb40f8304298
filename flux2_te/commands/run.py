"""`flux2-te run`."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import typer

from flux2_te.commands.flags import flag
from flux2_te.config.options import PRECISIONS, check_stand_in_settings
from flux2_te.errors import Flux2TEError
from flux2_te.hosts.transformers import replacing, startup

PRECISION = flag(
    "|".join(PRECISIONS),
    "The arithmetic. auto is bf16 on a GPU that has it, unless the program asks for fp32.",
    default="auto",
)
GPU_MEMORY = flag(
    "auto|none|all|SIZE",
    "What stays on the GPU between prompts. The rest is streamed. auto is all, unless the "
    "program quantises or offloads its encoder, and then none.",
    default="auto",
)


def _command(program: str, is_module: bool) -> list[str]:
    """Returns the start of the command line for a script, a module or an installed command."""
    if is_module:
        return [sys.executable, "-m", program]
    if Path(program).is_file() or Path(program, "__main__.py").is_file():
        return [sys.executable, program]
    beside_python = shutil.which(program, path=Path(sys.executable).parent)
    if found := beside_python or shutil.which(program):
        return [found]
    raise Flux2TEError(f"{program} is neither a Python script nor an installed command")


def run(
    program: str = typer.Argument(
        ..., metavar="SCRIPT", help="A Python script, or an installed command such as accelerate."
    ),
    arguments: list[str] = typer.Argument(None, metavar="[ARGS]...", help="Its own arguments."),
    is_module: bool = typer.Option(False, "-m", help="SCRIPT names a module, as for python -m."),
    precision: str = PRECISION,
    gpu_memory: str = GPU_MEMORY,
) -> None:
    """Run a program in which transformers' Qwen3, Qwen3-VL and Mistral encoders are ours.

    Our flags go before SCRIPT. Any Python process that the program starts is covered too.
    """
    check_stand_in_settings(precision, gpu_memory, "--gpu-memory")
    command = [*_command(program, is_module), *(arguments or [])]
    paths = [str(Path(startup.__file__).parent), os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        replacing.PRECISION: precision,
        replacing.GPU_MEMORY: gpu_memory,
        replacing.NOTE: str(Path(tempfile.gettempdir(), f"flux2-te-run-{uuid.uuid4().hex}")),
    }
    if sys.platform != "win32":
        os.execve(command[0], command, environment)
    # Windows cannot put one program in another's place. Its console sends Ctrl-C to both.
    for number in (signal.SIGINT, signal.SIGBREAK):
        signal.signal(number, lambda *_: None)
    raise typer.Exit(subprocess.call(command, env=environment))
