"""What a job would do, worked out before any weights load."""

import os
import shutil
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from flux2_te.config.options import Options
from flux2_te.errors import Flux2TEError, printable, size_text, warn
from flux2_te.prompts.prompt import Prompt
from flux2_te.tokenizer.tokens import describe_cut

_CUTS_SHOWN = 20


@dataclass(frozen=True)
class Workers:
    count: int | None  # None is one for each GPU of the cluster, or else for each node
    address: str | None  # None is a private Ray


@dataclass(frozen=True)
class Job:
    prompts: Sequence[Prompt]
    options: Options
    format: str | None = None
    on_long: str = "warn"
    dry_run: bool = False
    workers: Workers | None = None


@dataclass(frozen=True)
class Survey:
    job: Job
    token_counts: Sequence[int]
    to_encode: int
    needed_bytes: int
    folder: Path

    def _cuts(self) -> list[str]:
        length = self.job.options.max_length
        pairs = zip(self.job.prompts, self.token_counts, strict=True)
        return [
            describe_cut(p.text, p.where, count, length) for p, count in pairs if count > length
        ]

    def _free_bytes(self) -> int:
        folder = self.folder.absolute()
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise Flux2TEError(f"cannot write to {self.folder}: {nearest} is no writable folder")
        return shutil.disk_usage(nearest).free

    def describe(self) -> list[str]:
        prompts, counts, cuts = self.job.prompts, self.token_counts, self._cuts()
        return [
            f"prompts: {len(prompts):,}",
            f"duplicates: {len(prompts) - len({prompt.text for prompt in prompts}):,}",
            f"to encode: {self.to_encode:,}",
            f"tokens: {min(counts)} to {max(counts)}, median {statistics.median(counts):g}",
            f"cut: {len(cuts):,}",
            *(f"  {cut}" for cut in cuts),
            f"disk: {size_text(self.needed_bytes)} needed, {size_text(self._free_bytes())} free",
        ]

    def approve(self) -> bool:
        """Whether to go on. A dry run prints the survey, and fails where the real run would."""
        if self.job.dry_run:
            print("\n".join(map(printable, self.describe())))
        cuts = self._cuts()
        if more := cuts[_CUTS_SHOWN:]:
            cuts[_CUTS_SHOWN:] = [f"{len(more):,} more prompts are cut; --dry-run lists them all"]
        if cuts and self.job.on_long == "error":
            raise Flux2TEError("\n  ".join(["--on-long error: some prompts are too long:", *cuts]))
        for cut in [] if self.job.dry_run else cuts:
            warn(cut)
        if self.needed_bytes > (free := self._free_bytes()):
            raise Flux2TEError(
                f"the output needs {size_text(self.needed_bytes)}, "
                f"and the disk of {self.folder} has {size_text(free)} free"
            )
        return not self.job.dry_run
