"""The commands, gathered into one program."""

import typer

from flux2_te.commands.bench import bench
from flux2_te.commands.encode import encode
from flux2_te.commands.inspect import inspect
from flux2_te.commands.install_comfyui import install_comfyui
from flux2_te.commands.serve import serve
from flux2_te.commands.verify import verify
from flux2_te.version import VERSION

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (encode, serve, inspect, verify, bench, install_comfyui):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"flux2-te {VERSION}")
        raise typer.Exit


@app.callback()
def _root(
    version: bool = typer.Option(
        False, "--version", callback=_print_version, is_eager=True, help="Print the version."
    ),
) -> None:
    """Turn prompts into FLUX.2 prompt embeddings."""
