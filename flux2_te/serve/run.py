"""Opens the port, loads the model behind it, and serves until it is told to stop."""

import ipaddress
import os
import signal
import socket
import threading
from contextlib import ExitStack

import uvicorn
from starlette.types import ASGIApp

from flux2_te.client import protocol
from flux2_te.config.options import Options
from flux2_te.errors import Flux2TEError, log
from flux2_te.serve.access import refusing_web_pages
from flux2_te.serve.app import make_app
from flux2_te.serve.batcher import Batcher
from flux2_te.serve.connections import Connections
from flux2_te.serve.uvicorn_private import Server
from flux2_te.spec import resolve
from flux2_te.text.local import LocalEmbedder

_MOST_CONNECTIONS = 1024
_ENDING_SECONDS = 25


def _give_up(batcher: Batcher) -> None:
    """Ends the process. No thread can be stopped in a batch, and there is nothing to save."""
    log.warning("what was unfinished %d s after the signal to stop is dropped", _ENDING_SECONDS)
    os._exit(int(batcher.failure is not None))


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


def _unkeyed(app: ASGIApp, listener: socket.socket, names: list[str]) -> ASGIApp:
    public = not ipaddress.ip_address(listener.getsockname()[0]).is_loopback
    own = [socket.gethostname(), f"{socket.gethostname()}.local"] if public else []
    return refusing_web_pages(app, [*names, *own], public)


def run_service(
    options: Options, host: str, port: int, no_key: bool, other_names: list[str], idle: float | None
) -> None:
    api_key = protocol.api_key()
    with _listen(host, port, bool(api_key) or no_key) as listener:
        spec = resolve(options, local=True)

        connections = Connections()

        def stop(*_: object) -> None:
            if not connections.ending:
                deadline.start()
            server.should_exit = connections.ending = True

        embedder = LocalEmbedder(spec, owns_process=True)
        batcher = Batcher(embedder, stop, idle, connections.wait_for_room)
        deadline = threading.Timer(_ENDING_SECONDS, _give_up, [batcher])
        deadline.daemon = True
        app: ASGIApp = make_app(spec, batcher, connections, api_key)
        if not api_key:
            app = _unkeyed(app, listener, [host, *other_names])
        settings = uvicorn.Config(
            connections.around(app),
            http=connections.protocol(),
            loop="asyncio",  # uvloop holds writes back, which keeps `Bypassed` from its threads
            access_log=False,
            log_level="warning",
            limit_concurrency=_MOST_CONNECTIONS,
            lifespan="off",
            proxy_headers=False,
            ws="none",
        )
        server = Server(settings, stop)
        signal.signal(signal.SIGTERM, stop)  # uvicorn raises it again once it has finished
        name, port = listener.getsockname()[:2]
        print(f"http://{f'[{name}]' if ':' in name else name}:{port}", flush=True)
        with ExitStack() as stack:
            stack.callback(deadline.cancel)
            stack.enter_context(batcher)
            server.run([listener])
    if batcher.failure:
        from flux2_te.engine.gpu_errors import explaining_gpu_errors

        with explaining_gpu_errors("lower --batch-size or --max-memory"):
            raise batcher.failure
