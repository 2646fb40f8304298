"""`flux2-te serve`."""

import os
from typing import Annotated

import typer

from flux2_te.commands import flags
from flux2_te.config.recipes import MAX_LENGTH
from flux2_te.errors import need_extra


def serve(
    host: Annotated[
        str, typer.Option("--host", metavar="HOST", help="Where to listen.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="0 picks a free one.")
    ] = 8000,
    no_key: Annotated[
        bool,
        typer.Option("--no-key", help="Allow a host other than loopback without FLUX2_TE_API_KEY."),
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
    """Keep the encoder warm behind POST /predict, and print its address."""
    options = flags.options_from(locals())
    need_extra("serve", "serve", "fastapi", "uvicorn")
    from flux2_te.serve.run import run_service

    run_service(options, host, port, os.environ.get("FLUX2_TE_API_KEY") or None, no_key)
