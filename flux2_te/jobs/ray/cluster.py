"""Starts a private Ray, or joins a running one. Ray reads its settings when it is imported."""

import logging
import os
import secrets
import signal
import socket
import tempfile
import time
import warnings
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any
from unittest.mock import patch

import psutil

from flux2_te.errors import Flux2TEError

_ANY_RAY = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # it would upload the working folder
    "RAY_BACKEND_LOG_LEVEL": "fatal",  # Ray Data's own use of Ray draws errors on our stderr
}
_PRIVATE_RAY = {
    # Despite its name this is Ray's one switch for loopback. Without it, a node address of
    # 127.0.0.1 is replaced by the machine's own, and the servers listen on every interface.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",  # or any user of the machine could run code as this one
    "RAY_memory_monitor_refresh_ms": "0",  # it would kill workers where a plain job carries on
}
NO_TPUS = {"TPU": 0}  # given a TPU, Ray asks Google's metadata service about it


@contextmanager
def kept_private(token: str) -> Iterator[None]:
    """Ray nodes that start in this block talk to nothing outside this machine.

    With no dashboard and no statistics Ray still starts its API server, which asks three clouds'
    metadata services where it is. No setting stops that, so that process is never started. If a
    later Ray renames what is patched here, the patch fails and nothing starts.
    """
    with (
        patch.dict(os.environ, _ANY_RAY | _PRIVATE_RAY, RAY_AUTH_TOKEN=token),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        patch("ray._private.node.Node.start_api_server"),
    ):
        yield


@contextmanager
def _connected(address: str, **settings: Any) -> Iterator[None]:
    import ray
    from ray.data import DataContext

    ours = signal.getsignal(signal.SIGTERM)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            try:
                ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False, **settings)
            except Exception as error:  # Ray raises many kinds, a bare Exception among them
                doing = "start" if address == "local" else f"join the cluster at {address}"
                raise Flux2TEError(f"Ray could not {doing}: {error}") from None
        signal.signal(signal.SIGTERM, ours)
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        DataContext.get_current().enable_progress_bars = False
        yield
    finally:
        ray.shutdown()


def _end(processes: Collection[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + 30  # one that is stuck in a disk's driver cannot be killed
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)


@contextmanager
def private(workers: int, gpus: int) -> Iterator[None]:
    # Not TMPDIR, which is often too long: Ray's sockets go in here, and their paths have 107 bytes.
    parent = os.environ.get("RAY_TMPDIR", "/tmp" if os.name == "posix" else None)
    descendants = partial(psutil.Process().children, recursive=True)
    others, rays = set(descendants()), set[psutil.Process]()
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="flux2-te-", dir=parent))
        stack.enter_context(kept_private(secrets.token_hex(32)))
        stack.callback(_end, rays)  # workers and agents would outlive the shutdown, as orphans
        stack.enter_context(
            _connected(
                "local",
                num_cpus=workers,  # Ray starts an idle process for each
                num_gpus=gpus,
                resources=dict(NO_TPUS),
                include_dashboard=False,
                _temp_dir=scratch,
            )
        )
        stack.callback(lambda: rays.update(set(descendants()) - others))
        yield


@contextmanager
def joined(address: str) -> Iterator[None]:
    host, _, port = address.rpartition(":")
    if address != "auto":
        if "/" in address or not (host and port.isdecimal() and int(port) < 65536):
            raise Flux2TEError(
                f"--ray-address must be auto or the head node's HOST:PORT, not {address!r}. "
                "Ray Data does not run through ray:// or the dashboard: run this on a node"
            )
        try:  # Ray itself would keep trying for minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        except (OSError, UnicodeError) as error:
            raise Flux2TEError(f"no Ray answers at {address}: {error}") from None
    with patch.dict(os.environ, _ANY_RAY), _connected(address):
        yield
