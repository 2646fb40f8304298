"""The parts of uvicorn that we use and that it does not document.

`tests/test_private_names.py` holds each against the installed uvicorn.
"""

import asyncio
from collections.abc import Callable
from types import FrameType

import uvicorn
from uvicorn.protocols.http.auto import AutoHTTPProtocol

# Only a protocol sees a connection that has sent no request, and can close a stalled one.
HttpProtocol: type[asyncio.Protocol] = AutoHTTPProtocol


class Server(uvicorn.Server):
    """A server that calls `on_signal` when it is told to stop. uvicorn's own hooks run too late."""

    def __init__(self, config: uvicorn.Config, on_signal: Callable[[], None]) -> None:
        super().__init__(config)
        self._on_signal = on_signal

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        self._on_signal()
