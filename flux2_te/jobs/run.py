"""The outline of a job that writes a folder, whoever's layout it has and whoever encodes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Protocol

from flux2_te.checkpoint.identity import WeightFiles
from flux2_te.config.options import Options
from flux2_te.jobs.progress import Advance, progress
from flux2_te.jobs.survey import Job
from flux2_te.jobs.writer import Order, Store, Task, Writer, settings_of
from flux2_te.outputs.directory import locked
from flux2_te.runtime.startup import settle_precision
from flux2_te.spec import Spec

FILE_OVERHEAD = 8192  # the metadata, and a file system's rounding


class Crew(Protocol):
    def precision(self, spec: Spec, options: Options) -> str:
        """What `auto` means where the encoding will be done."""

    def ready(
        self, spec: Spec, order: Order, store: Store, tasks: Sequence[Task]
    ) -> Callable[[Advance], None]:
        """Does what can fail before the folder changes, and gives the function that encodes."""


class _ThisProcess:
    precision = staticmethod(settle_precision)

    def ready(
        self, spec: Spec, order: Order, store: Store, tasks: Sequence[Task]
    ) -> Callable[[Advance], None]:
        return partial(Writer(spec, order, store, len(tasks)).write, tasks)


@dataclass(frozen=True)
class Run:
    spec: Spec
    options: Options
    root: Path
    crew: Crew

    def order(self, digests: dict[str, str]) -> Order:
        """`digests` is the folder's note of the weights' digest, and is brought up to date."""
        digest = WeightFiles(self.spec.tensors).identify(digests)
        return Order(self.options, self.root, settings_of(self.spec, digest, self.options), digests)

    def encode(
        self, order: Order, store: Store, tasks: Sequence[Task], begin: Callable[[], None]
    ) -> None:
        """`begin` makes the first change to the folder."""
        encode = self.crew.ready(self.spec, order, store, tasks)
        begin()
        with progress(len(tasks)) as advance:
            encode(advance)


@contextmanager
def running(job: Job, spec: Spec, root: Path, dtype: str) -> Iterator[Run]:
    """Settles the precision and holds the folder. Workers have stopped before it is let go."""
    crew: Crew = _ThisProcess()
    with ExitStack() as folder, ExitStack() as workers:
        if job.workers:
            from flux2_te.jobs.ray.driver import RayCrew

            crew = RayCrew(job.workers, workers)
        options = replace(job.options, dtype=dtype, precision=crew.precision(spec, job.options))
        if not job.dry_run:
            folder.enter_context(locked(root))
        yield Run(spec, options, root, crew)
