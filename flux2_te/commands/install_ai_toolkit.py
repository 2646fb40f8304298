"""`flux2-te install-ai-toolkit`."""

from dataclasses import asdict
from pathlib import Path

import typer

from flux2_te.commands.run import CACHE_MEMORY, GPU_MEMORY, MODEL, PRECISION, weight_file
from flux2_te.config.options import user_path
from flux2_te.errors import Flux2TEError, printable
from flux2_te.hosts.transformers.settings import Settings
from flux2_te.outputs.atomic import naming_errors

_FIRST_LINE = "# Written by flux2-te install-ai-toolkit. Delete this folder to remove it.\n"
# ai-toolkit imports every extension for every job, so a missing package must not stop it.
_EXTENSION = """\
from importlib.util import find_spec

if find_spec("flux2_te") is None:
    print("flux2-te: it is not installed in ai-toolkit's Python, so nothing is replaced")
else:
    from flux2_te.hosts.transformers.replacing import activate

    activate(
        precision={precision!r},
        gpu_memory={gpu_memory!r},
        cache_memory={cache_memory!r},
        model={model!a},
    )
"""


def install_ai_toolkit(
    folder: str = typer.Argument(..., metavar="FOLDER", help="ai-toolkit's, which has run.py."),
    model: str | None = MODEL,
    precision: str = PRECISION,
    gpu_memory: str = GPU_MEMORY,
    cache_memory: str = CACHE_MEMORY,
) -> None:
    """Add an extension with which ai-toolkit's jobs use our encoder, as under `flux2-te run`.

    Run this with ai-toolkit's own Python. Run it again to change the flags.
    """
    settings = Settings(precision, gpu_memory, cache_memory)
    settings.check(as_flags=True)
    extension = _EXTENSION.format(model=weight_file(model), **asdict(settings))
    root = user_path(folder)
    if not all(Path.exists(root / name) for name in ("run.py", "toolkit", "extensions")):
        raise Flux2TEError(
            f"{folder} is not ai-toolkit's folder, which has run.py, toolkit and extensions"
        )
    file = root / "extensions/flux2_te_encoder/__init__.py"
    with naming_errors(file):
        if file.exists() and not file.read_bytes().startswith(_FIRST_LINE.strip().encode()):
            raise Flux2TEError(f"{file} was not written by flux2-te, and is not replaced")
        file.parent.mkdir(exist_ok=True)
        file.write_text(_FIRST_LINE + extension, encoding="utf-8")
    print(printable(str(file.parent)))
