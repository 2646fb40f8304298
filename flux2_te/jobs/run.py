"""The outline of a job that writes a folder, whoever's layout it has and whoever encodes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from flux2_te.errors import Flux2TEError
from flux2_te.jobs.executor import Executor
from flux2_te.jobs.preflight import Job
from flux2_te.outputs.directory import locked
from flux2_te.spec import ServedSpec, Spec

FILE_OVERHEAD = 8192  # the metadata, and a file system's rounding


@contextmanager
def running(job: Job, spec: Spec, *roots: Path) -> Iterator[tuple[Spec, Executor]]:
    """Settles the precision and holds the folders. Workers have stopped before they are let go."""
    executor = Executor()
    with ExitStack() as folder, ExitStack() as workers:
        if job.workers and isinstance(spec, ServedSpec):
            raise Flux2TEError("Ray's workers each load the model: pass its path, not a service")
        if job.workers:
            from flux2_te.jobs.ray.driver import Driver

            executor = Driver(job.workers, workers)
        spec = spec.using(precision=executor.precision(spec))
        for root in () if job.dry_run else roots:
            folder.enter_context(locked(root))
        yield spec, executor
