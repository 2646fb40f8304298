"""HTTP to one service. It follows no redirect and uses no proxy, so the key goes nowhere else."""

import http.client
import json
import socket
import sys
import time
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from flux2_te.client.protocol import api_key
from flux2_te.client.watch import watching
from flux2_te.errors import Flux2TEError, log

PATIENCE_SECONDS = 300  # for a service that is loading or busy
ANSWER_SECONDS = 20.0  # for a connection, for /health, and for the next byte of a reply
_LONGEST_JSON = 2**20
_ADVICE = {
    401: "set FLUX2_TE_API_KEY to its key",
    404: "it is not flux2-te's",
    412: "run the command again, or load the encoder again, to use the new one",
}


def _shut(link: socket.socket) -> None:
    """Shuts a socket, which wakes the thread that waits on it."""
    with suppress(OSError):
        link.shutdown(socket.SHUT_RDWR)
        if sys.platform == "win32":  # where only closing it wakes a reader
            socket.close(link.detach())


class Connection:
    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            self._host = parts.hostname or ""
            self._port = parts.port
            if not self._host or parts.username is not None or parts.query or parts.fragment:
                raise ValueError
        except ValueError:  # the URL is not shown, since it may hold a secret
            raise Flux2TEError(
                "a service's URL is http://HOST:PORT, and its key goes in FLUX2_TE_API_KEY"
            ) from None
        self._secure = parts.scheme == "https"
        self._root = parts.path.rstrip("/").removesuffix("/predict")
        self.url = f"{parts.scheme}://{parts.netloc}{self._root}"
        self._sockets = weakref.WeakSet[socket.socket]()
        self._aborted = False

    def abort(self) -> None:
        """Ends what other threads are waiting for, and all that they would ask."""
        self._aborted = True
        for each in list(self._sockets):
            _shut(each)

    def _connection(self) -> http.client.HTTPConnection:
        kind = http.client.HTTPSConnection if self._secure else http.client.HTTPConnection
        return kind(self._host, self._port, timeout=ANSWER_SECONDS)

    def _finished_batches(self) -> object:
        """Asks how many batches the service has finished. None means that it did not say."""
        try:
            with closing(self._connection()) as link:
                link.request("GET", f"{self._root}/health")
                return json_reply(link.getresponse()).get("batches")
        except TimeoutError:
            raise
        except (OSError, http.client.HTTPException, ValueError, AttributeError):
            return None

    @contextmanager
    def _open(self, route: str, body: bytes | None, headers: dict[str, Any]) -> Iterator[Any]:
        with closing(self._connection()) as link:
            link.connect()
            sock = link.sock
            self._sockets.add(sock)
            if self._aborted:
                raise ConnectionAbortedError
            with watching(self.url, self._finished_batches, partial(_shut, sock)):
                link.request("POST" if body else "GET", self._root + route, body, headers)
                sock.settimeout(None)
                reply = link.getresponse()
            with reply:
                if not reply.isclosed():
                    sock.settimeout(ANSWER_SECONDS)
                yield reply

    @contextmanager
    def ask(self, route: str, body: object = None, **headers: Any) -> Iterator[Any]:
        """Gives a reply with status 200. What goes wrong while reading it is explained too."""
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        key = api_key()
        if key:
            if not key.isprintable():
                raise Flux2TEError("FLUX2_TE_API_KEY holds a line break or a control character")
            headers["Authorization"] = f"Bearer {key}".encode()
        data = None if body is None else json.dumps(body, ensure_ascii=False).encode()
        deadline = time.monotonic() + PATIENCE_SECONDS
        pause = 0.0
        try:
            while True:
                with self._open(route, data, headers) as reply:
                    if reply.status == 200:
                        yield reply
                        return
                    cause = _cause(reply)
                if reply.status != 503 or time.monotonic() + pause > deadline:
                    waited = f"gave up after {PATIENCE_SECONDS} s" if reply.status == 503 else ""
                    advice = _ADVICE.get(reply.status, waited)
                    what = f"the service at {self.url} answered {reply.status}: {cause}"
                    raise Flux2TEError("; ".join(filter(None, (what, advice))))
                if not pause:
                    log.info("%s: %s; waiting up to %d s", self.url, cause, PATIENCE_SECONDS)
                pause = min(2 * pause + 0.05, 1)
                time.sleep(pause)
        except (OSError, http.client.HTTPException, UnicodeError) as error:
            raise Flux2TEError(
                f"no whole answer came from {self.url} ({error}); is `flux2-te serve` running?"
            ) from None
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise Flux2TEError(f"{self.url} does not answer as flux2-te does ({error})") from None


def json_reply(reply: Any, size: int = _LONGEST_JSON) -> Any:
    return json.loads(reply.read(size))


def _cause(reply: Any) -> str:
    try:
        return str(json_reply(reply)["detail"])[:300]
    except (ValueError, LookupError, TypeError):
        return str(reply.reason)
