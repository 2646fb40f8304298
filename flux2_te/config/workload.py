"""The work that an engine is planned for."""

from dataclasses import dataclass

USUAL_ROWS = 512


@dataclass(frozen=True)
class Workload:
    """What memory is planned for. Longer prompts than these still run, in smaller batches."""

    depth: int  # the count of layers
    states: int = 1  # how many hidden states of each row are returned
    rows: int = USUAL_ROWS  # of a usual prompt
    fewest_rows: int = 1  # that a batch computes; kernels for fewer are not compiled ahead
    prompts: int | None = None  # of a job, where that is known, so that a short one prepares less
    context: int = 0  # to generate text: the most tokens of one sequence, given and new
    sequences: int | None = None  # how many of those one call has

    @property
    def generates(self) -> bool:
        return self.context > 0
