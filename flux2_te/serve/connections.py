"""Bounds on what clients can hold: idle connections, and replies that they do not read."""

import asyncio
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

from flux2_te.serve.sending import Bypassed
from flux2_te.serve.uvicorn_private import HttpProtocol

MOST_HELD_BYTES = 2**29
PATIENCE_SECONDS = 30.0  # for a connection that sends no request, or takes no byte
SHORT_PATIENCE_SECONDS = 2.0  # for the second, while others wait for its room or the service ends
LONGEST_REPLY_SECONDS = 300.0
_LOOK_SECONDS = 0.25


@dataclass
class _Connection:
    transport: Any
    moved: float = field(default_factory=time.monotonic)  # when it last made progress
    unsent: int = 0
    requests: int = 0
    replying_since: float | None = None


class Connections:
    """Closes stalled connections. All but `wait_for_room` runs on the event loop."""

    def __init__(self) -> None:
        self.ending = False
        self._open: dict[object, _Connection] = {}  # by the client's address
        self._held: dict[object, dict[int, int]] = {}  # for each reply, the sizes of its batches
        self._room = threading.Event()
        self._room.set()

    def wait_for_room(self) -> None:
        self._room.wait()

    def _count(self) -> None:
        batches = {key: size for sizes in self._held.values() for key, size in sizes.items()}
        (self._room.set if sum(batches.values()) < MOST_HELD_BYTES else self._room.clear)()

    @contextmanager
    def holding(self, results: Sequence[memoryview]) -> Iterator[None]:
        """Counts a reply's memory. Each result is a view of its batch, and keeps all of that."""
        batches = (getattr(result.obj, "base", result) for result in results)
        self._held[reply := object()] = {id(batch): batch.nbytes for batch in batches}
        self._count()
        try:
            yield
        finally:
            del self._held[reply]
            self._count()

    def _look(self, connection: _Connection) -> None:
        now = time.monotonic()
        unsent = connection.transport.get_write_buffer_size()
        if unsent != connection.unsent or (connection.requests and not unsent):
            connection.moved = now
            connection.unsent = unsent
        pressed = unsent and (self.ending or not self._room.is_set())
        patience = SHORT_PATIENCE_SECONDS if pressed else PATIENCE_SECONDS
        began = connection.replying_since or now
        if now - connection.moved > patience or now - began > LONGEST_REPLY_SECONDS:
            connection.transport.abort()

    def protocol(self) -> type[asyncio.Protocol]:
        outer = self

        class Watched(HttpProtocol):  # type: ignore[valid-type, misc]
            def connection_made(self, transport: Any) -> None:
                super().connection_made(transport := Bypassed(transport))
                self._peer = (transport.get_extra_info("peername") or ())[:2]
                outer._open[self._peer] = self._watched = _Connection(transport)
                self._look_later()

            def _look_later(self) -> None:
                self._looking = asyncio.get_running_loop().call_later(_LOOK_SECONDS, self._look)

            def _look(self) -> None:
                self._look_later()
                outer._look(self._watched)

            def connection_lost(self, error: Exception | None) -> None:
                self._looking.cancel()
                outer._open.pop(self._peer, None)
                super().connection_lost(error)

        return Watched

    def around(self, app: ASGIApp) -> ASGIApp:
        async def watched(scope: Scope, receive: Receive, send: Send) -> None:
            connection = self._open.get(tuple(scope.get("client") or ())) or _Connection(None)

            async def noting(message: Any) -> None:
                await send(message)
                connection.moved = time.monotonic()
                connection.replying_since = connection.replying_since or connection.moved

            async def in_pieces(message: Any) -> None:
                if not (message.get("more_body") and connection.transport):
                    return await noting(message)
                async for piece in connection.transport.pieces(message["body"]):
                    await noting({**message, "body": piece})

            connection.requests += 1
            try:
                await app(scope, receive, in_pieces)
            finally:
                connection.requests -= 1
                connection.replying_since = None

        return watched
