"""What runs in Ray's processes. Expected errors travel back as text, since Ray buries its own."""

import logging
import pickle
import queue
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from logging.handlers import QueueHandler
from pathlib import Path
from typing import Any

from flux2_te.config.options import Options
from flux2_te.errors import Flux2TEError, Flux2TEWarning, log
from flux2_te.jobs.writer import Destination, Writer, settings_of
from flux2_te.outputs.atomic import partial_path
from flux2_te.planning.hardware import Machine
from flux2_te.spec import Spec, resolve
from flux2_te.version import VERSION

MOST_STARTS = 3  # of one worker in a row, with no chunk finished

_SUBJECTS = {"weights_sha256": "weights", "tokenizer_sha256": "tokenizer"}


@dataclass(frozen=True)
class Report:
    """All that travels back for a chunk."""

    done: int
    seconds: float
    notes: list[tuple[int, str]]  # what the worker has logged, with the levels
    error: str


def node_cards(at_least_one: bool = False) -> list[Machine]:
    from flux2_te.planning.machine import idle_cards

    found = idle_cards()
    if not found and at_least_one:
        raise Flux2TEError("Ray counts GPUs there, and torch sees none; --device cpu uses its CPUs")
    return found


def node_cpu() -> Machine:
    from flux2_te.planning import cpu

    return Machine(cpu_has_bf16=cpu.has_bf16(), cpu_int8=cpu.int8_matmul())


def check(options: Options, to: Destination, marker: Path) -> Spec:
    """Refuses unless this machine would write the driver's files into the driver's folder.

    `marker` is a file that the driver has just made there.
    """
    if not marker.exists():
        raise Flux2TEError(
            f"it does not see the job's folder at {to.root}. "
            "The folder must be on a shared file system, at the same path on every node"
        )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Flux2TEWarning)  # the driver has given them
        spec = resolve(options)
    known = dict(to.digests)
    theirs = to.settings
    here = settings_of(spec, known)
    to.digests.update(known)
    other = [_SUBJECTS.get(key, key) for key in here if here[key] != theirs[key]]
    if other:
        raise Flux2TEError(
            f"{spec.checkpoint.name} is not the same there as on the driver's machine "
            f"(different {' and '.join(other)})"
        )
    return spec


def check_node(options: Options, to: Destination, marker: Path) -> dict[str, str]:
    """Checks a node, and returns the weights' digests, which spare its workers a second read."""
    check(options, to, marker)
    partial_path(to.root).touch()  # this node may write there
    return to.digests


def run_pickled(version: str, call: bytes) -> tuple[Any, str | None]:
    """A call's result, or its error. Another release might not even unpickle the call."""
    if version != VERSION:
        return None, f"it has flux2-te {VERSION}, and the driver has {version}"
    function: Callable[[], Any] = pickle.loads(call)
    try:
        return function(), None
    except (Flux2TEError, OSError) as error:
        return None, str(error)


class Worker:
    """Ray Data's callable. It takes one row that holds a chunk of tasks, and gives one row."""

    def __init__(
        self, options: Options, to: Destination, marker: Path, count: int, threads: int | None
    ) -> None:
        import ray

        self._node = ray.util.get_node_ip_address()
        self._error = ""
        self._records: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
        log.addHandler(QueueHandler(self._records))
        log.setLevel(logging.INFO)
        actor = ray.get_runtime_context().get_actor_id()
        self._starts = marker.with_stem(f"{marker.stem}-{actor}")
        try:
            spec = check(options, to, marker)  # again: its node may have joined since
            self._count_start()
            if threads:
                import torch

                torch.set_num_threads(threads)
            self._writer = Writer(spec, to, count)
        except (Flux2TEError, OSError) as error:
            self._error = str(error)

    def _count_start(self) -> None:
        """Raises if this worker keeps dying, since Ray would restart it for ever."""
        again = self._starts.exists()
        with self._starts.open("ab") as tally:
            tally.write(b".")
            if tally.tell() > MOST_STARTS:
                raise Flux2TEError(
                    f"it died {MOST_STARTS} times in a row, as when main memory runs out. "
                    "Try fewer workers or a lower --batch-size"
                )
        if again:
            log.warning("a worker on %s died, and was started again", self._node)

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[Any]]:
        tasks = pickle.loads(batch["tasks"][0])
        began = time.monotonic()
        try:
            if not self._error:
                self._writer.write(tasks)
                self._starts.write_bytes(b"")
        except (Flux2TEError, OSError) as error:
            self._error = self._error or str(error)
        notes = []
        with suppress(queue.Empty):
            while record := self._records.get_nowait():
                notes.append((record.levelno, record.getMessage()))
        error_text = self._error and f"the worker on {self._node}: {self._error}"
        report = Report(len(tasks), time.monotonic() - began, notes, error_text)
        return {"report": [pickle.dumps(report)]}
