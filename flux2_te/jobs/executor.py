"""Who encodes a job's prompts: this process, unless a subclass hands them to others."""

from collections.abc import Callable
from functools import partial

from flux2_te.jobs.progress import Advance, progress
from flux2_te.jobs.writer import Destination, Task, Writer
from flux2_te.spec import Spec
from flux2_te.text.local import settle_precision


class Executor:
    """Encodes in this process. Ray's driver replaces the first two methods."""

    def precision(self, spec: Spec) -> str:
        """Returns what `auto` means on the machine that will encode."""
        return settle_precision(spec)

    def ready(self, spec: Spec, to: Destination, tasks: list[Task]) -> Callable[[Advance], None]:
        """Does what can fail before the folder changes, and gives the function that encodes."""
        return partial(Writer(spec, to, len(tasks)).write, tasks)

    def encode(self, spec: Spec, to: Destination, tasks: list[Task], begin: Callable) -> None:
        """Encodes the tasks. `begin` is called once loading has succeeded, to change the folder."""
        encode = self.ready(spec, to, tasks)
        begin()
        with progress(len(tasks)) as advance:
            encode(advance)
