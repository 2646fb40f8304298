"""Large bodies go to their sockets from threads: one thread cannot copy what a card computes."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

_PIECE_BYTES = 2**20  # the most that the event loop is given at once, and may have to buffer
_TURN_SECONDS = 0.05  # that a slow client can keep a thread
_senders = ThreadPoolExecutor(8)


def _push(link: socket.socket, data: memoryview) -> int:
    """Sends for one turn, and returns the bytes sent. The event loop meets any error again."""
    sent = 0
    end = time.monotonic() + _TURN_SECONDS
    with link, suppress(OSError):
        while sent < len(data) and (left := end - time.monotonic()) > 0:
            link.settimeout(left)
            sent += link.send(data[sent:])
    return sent


class Bypassed:
    """A transport for uvicorn, which counts a body's bytes and so must be given them all."""

    def __init__(self, transport: Any) -> None:
        self._transport = transport
        self._already_sent = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes | memoryview) -> None:
        if not self._already_sent:
            self._transport.write(data)

    async def pieces(self, body: bytes | memoryview) -> AsyncIterator[memoryview]:
        """Yields a body's pieces, each of which must be written before the next is asked for."""
        transport = self._transport
        rest = memoryview(body)
        while rest:
            idle = not (transport.get_write_buffer_size() or transport.is_closing())
            if idle and len(rest) > _PIECE_BYTES:
                with suppress(OSError):  # no descriptor is left
                    link = transport.get_extra_info("socket").dup()
                    sent = await asyncio.wrap_future(_senders.submit(_push, link, rest))
                    self._already_sent = True
                    yield rest[:sent]
                    self._already_sent = False
                    rest = rest[sent:]
            if rest:
                yield rest[:_PIECE_BYTES]
                rest = rest[_PIECE_BYTES:]
