"""`flux2-te serve`."""

import os

import typer

from flux2_te.commands.flags import flag, switch, with_model_flags
from flux2_te.config.options import Options
from flux2_te.errors import need_extra


@with_model_flags()
def serve(
    options: Options,
    host: str = flag("HOST", "Where to listen.", "--host", default="127.0.0.1"),
    port: int = typer.Option(8000, metavar="N", min=0, max=65535, help="0 picks a free one."),
    no_key: bool = switch("--no-key", "Allow a host other than loopback without FLUX2_TE_API_KEY."),
) -> None:
    """Keep the encoder warm behind POST /predict, and print its address."""
    need_extra("serve", "serve", "fastapi", "uvicorn")
    from flux2_te.serve.run import run_service

    run_service(options, host, port, os.environ.get("FLUX2_TE_API_KEY") or None, no_key)
