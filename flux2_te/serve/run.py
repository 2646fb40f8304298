"""Opens the port, loads the model behind it, and serves until it is told to stop."""

import ipaddress
import signal
import socket

import uvicorn

from flux2_te.config.options import Options
from flux2_te.errors import Flux2TEError
from flux2_te.runtime.start import start_job
from flux2_te.serve.app import make_app
from flux2_te.serve.batcher import Batcher
from flux2_te.spec import resolve

_MOST_CONNECTIONS = 1024


def _listen(host: str, port: int, may_be_public: bool) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (may_be_public or ipaddress.ip_address(address[0]).is_loopback):
            raise Flux2TEError(
                f"--host {host} is open to other machines: set FLUX2_TE_API_KEY, or pass --no-key"
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise Flux2TEError(f"cannot listen on --host {host} --port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # its connections inherit this
    return listener


def run_service(
    options: Options, host: str, port: int, api_key: str | None, no_key: bool, idle: float | None
) -> None:
    with _listen(host, port, bool(api_key) or no_key) as listener:
        spec = resolve(options, local=True)

        def stop(*_: object) -> None:
            server.should_exit = True

        batcher = Batcher(spec, start_job, stop, idle)
        settings = uvicorn.Config(
            make_app(spec, batcher, api_key),
            access_log=False,
            log_level="warning",
            limit_concurrency=_MOST_CONNECTIONS,
            lifespan="off",
            ws="none",
        )
        server = uvicorn.Server(settings)
        signal.signal(signal.SIGTERM, stop)  # uvicorn raises it again once it has finished
        name, port = listener.getsockname()[:2]
        print(f"http://{f'[{name}]' if ':' in name else name}:{port}", flush=True)
        with batcher:
            server.run([listener])
    if batcher.failure:
        from flux2_te.runtime.loop import explaining_gpu_errors

        with explaining_gpu_errors("lower --batch-size or --max-memory"):
            raise batcher.failure
