"""`flux2-te serve`."""

import typer

from flux2_te.commands.flags import flag, switch, with_model_flags
from flux2_te.config.options import Options
from flux2_te.errors import Flux2TEError, need_extra


@with_model_flags()
def serve(
    options: Options,
    host: str = flag("HOST", "Where to listen.", "--host", default="127.0.0.1"),
    port: int = typer.Option(8000, metavar="N", min=0, max=65535, help="0 picks a free one."),
    no_key: bool = switch("--no-key", "Allow a host other than loopback without FLUX2_TE_API_KEY."),
    allow_host: list[str] | None = flag(
        "NAME", "Without a key, also answer under this host name. May be repeated."
    ),
    idle_unload: float | None = flag(
        "SECONDS",
        "Give the GPU's memory back after this long with no request. The next one loads it again.",
    ),
) -> None:
    """Keep the encoder warm behind POST /predict, and print its address."""
    if idle_unload is not None and not 0 < idle_unload < 1e6:
        raise Flux2TEError(f"--idle-unload must be above 0 and below a million, not {idle_unload}")
    need_extra("serve", "serve", "fastapi", "uvicorn")
    from flux2_te.serve.run import run_service

    run_service(options, host, port, no_key, allow_host or [], idle_unload)
