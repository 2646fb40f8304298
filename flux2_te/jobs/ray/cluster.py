"""Starts a private Ray, or joins a running one. Ray reads its settings when it is imported."""

import logging
import os
import secrets
import signal
import socket
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from flux2_te.errors import Flux2TEError
from flux2_te.jobs.ray.cleanup import cleaning_up
from flux2_te.jobs.ray.worker import MOST_STARTS
from flux2_te.overriding import overriding, overriding_environment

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
    "RAY_worker_niceness": "0",
    "RAY_enable_metrics_collection": "0",  # nothing would read these two
    "RAY_task_events_report_interval_ms": "0",
}
NO_TPUS = {"TPU": 0}  # given a TPU, Ray asks Google's metadata service about it


def _start_nothing(*args: object, **kwargs: object) -> None:
    pass


@contextmanager
def kept_private(token: str) -> Iterator[None]:
    """Keeps the Ray nodes that start in this block from talking to any other machine.

    With no dashboard and no statistics Ray still starts its API server, which asks three clouds'
    metadata services where it is. No setting stops that, so that process is never started. If a
    later Ray renames what is patched here, the patch fails and nothing starts.
    """
    with overriding_environment(_ANY_RAY | _PRIVATE_RAY | {"RAY_AUTH_TOKEN": token}):
        from ray._private import ray_constants
        from ray._private.node import Node

        with (
            overriding(ray_constants, "ENABLE_RAY_CLUSTER", False),  # if Ray was imported earlier
            overriding(Node, "start_api_server", _start_nothing),
            overriding(Node, "start_log_monitor", _start_nothing),  # we do not show those logs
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
        context = DataContext.get_current()
        context.enable_progress_bars = False
        context.memory_usage_poll_interval_s = None  # it walks a worker's page tables each second
        context.execution_no_progress_timeout_s = -1  # a CPU, or a wait for GPUs, can take longer
        context.max_consecutive_actor_init_deaths = MOST_STARTS
        yield
    finally:
        ray.shutdown()


@contextmanager
def private(workers: int, gpus: int) -> Iterator[None]:
    # Not TMPDIR, which is often too long: Ray's sockets go in here, and their paths have 107 bytes.
    parent = os.environ.get("RAY_TMPDIR", "/tmp" if os.name == "posix" else None)
    scratch = os.path.abspath(tempfile.mkdtemp(prefix="flux2-te-", dir=parent))  # noqa: PTH100
    with (
        cleaning_up(scratch),
        kept_private(secrets.token_hex(32)),
        _connected(
            "local",
            num_cpus=workers,  # Ray starts an idle process for each
            num_gpus=gpus,
            resources=dict(NO_TPUS),
            include_dashboard=False,
            _temp_dir=scratch,
        ),
    ):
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
    with overriding_environment(_ANY_RAY), _connected(address):
        yield
