"""The outline of a job that writes a folder, whoever's layout it has and whoever encodes."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from flux2_te.errors import Flux2TEError
from flux2_te.jobs.progress import Advance, progress
from flux2_te.jobs.survey import Job
from flux2_te.jobs.writer import Destination, Task, Writer
from flux2_te.outputs.directory import locked
from flux2_te.runtime.start import settle_precision
from flux2_te.spec import Spec

FILE_OVERHEAD = 8192  # the metadata, and a file system's rounding


class Executor:
    """Encodes in this process. Ray's driver replaces the first two methods."""

    def precision(self, spec: Spec) -> str:
        """What `auto` means where the encoding will be done."""
        return settle_precision(spec)

    def ready(self, spec: Spec, to: Destination, tasks: list[Task]) -> Callable[[Advance], None]:
        """Does what can fail before the folder changes, and gives the function that encodes."""
        return partial(Writer(spec, to, len(tasks)).write, tasks)

    def encode(self, spec: Spec, to: Destination, tasks: list[Task], begin: Callable) -> None:
        """`begin` makes the first change to the folder."""
        encode = self.ready(spec, to, tasks)
        begin()
        with progress(len(tasks)) as advance:
            encode(advance)


@contextmanager
def running(job: Job, spec: Spec, *roots: Path) -> Iterator[tuple[Spec, Executor]]:
    """Settles the precision and holds the folders. Workers have stopped before they are let go."""
    executor = Executor()
    with ExitStack() as folder, ExitStack() as workers:
        if job.workers and spec.service:
            raise Flux2TEError("Ray's workers each load the model: pass its path, not a service")
        if job.workers:
            from flux2_te.jobs.ray.driver import Driver

            executor = Driver(job.workers, workers)
        spec = spec.using(precision=executor.precision(spec))
        for root in () if job.dry_run else roots:
            folder.enter_context(locked(root))
        yield spec, executor
