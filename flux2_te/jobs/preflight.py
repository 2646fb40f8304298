"""What a job would do, worked out before any weights load."""

import os
import shutil
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from flux2_te.cached_property import cached_property
from flux2_te.config.options import Options
from flux2_te.errors import Flux2TEError, log, printable, size_text, warn
from flux2_te.prompts.prompt import ARGUMENT, Prompt
from flux2_te.tokenizer.tokens import Cut, PromptTokenizer

_CUTS_SHOWN = 20
_CHARACTERS_QUOTED = 200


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
    overwrite: bool = False
    prune: bool = False
    check: bool = False


@dataclass(frozen=True)
class Disk:
    folder: Path
    needed: int
    free: int
    prunable: int


def _quote(prompt: Prompt) -> str:
    more = "..." if len(prompt.text) > _CHARACTERS_QUOTED else ""
    return f"{prompt.text[:_CHARACTERS_QUOTED]!r}{more} ({prompt.where})"


def _nearest(folder: Path) -> Path:
    whole = folder.absolute()
    nearest = next(filter(Path.exists, (whole, *whole.parents)), None)
    if nearest is None:
        raise Flux2TEError(f"cannot write to {folder}: there is no drive {whole.anchor}")
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise Flux2TEError(f"cannot write to {folder}: {nearest} is no writable folder")
    return nearest


@dataclass(frozen=True)
class Preflight:
    job: Job
    tokenizer: PromptTokenizer
    token_counts: Sequence[int]
    to_encode: int
    needs: Mapping[Path, int]  # bytes, for each folder
    unlisted: Sequence[Path] = ()  # ours, from earlier jobs, which --prune deletes
    obsolete: Sequence[Path] = ()  # which the job deletes with or without --prune

    def _cuts(self, most: int) -> tuple[list[str], int]:
        """Describes up to `most` cut prompts, and counts them all."""
        pairs = zip(self.job.prompts, self.token_counts, strict=True)
        limit = self.tokenizer.limit
        cuts = [Cut(prompt.text, prompt.where, count) for prompt, count in pairs if count > limit]
        return list(self.tokenizer.describe_cuts(cuts[:most])), len(cuts)

    @cached_property
    def disks(self) -> list[Disk]:
        folders = dict[int, Path]()
        needed = Counter[int]()
        prunable = Counter[int]()
        for folder, size in self.needs.items():
            device = _nearest(folder).stat().st_dev
            folders.setdefault(device, folder)
            needed[device] += size
        for status in map(Path.lstat, self.unlisted):
            if status.st_nlink == 1:  # deleting one of several links frees nothing
                prunable[status.st_dev] += status.st_size
        return [
            Disk(folder, needed[device], shutil.disk_usage(_nearest(folder)).free, prunable[device])
            for device, folder in folders.items()
        ]

    def describe(self) -> list[str]:
        prompts = self.job.prompts
        counts = self.token_counts
        cuts, _ = self._cuts(len(prompts))
        deleted = [*self.obsolete, *(self.unlisted if self.job.prune else ())]
        lines = [
            f"prompts: {len(prompts):,}",
            *(f"  {_quote(prompt)}" for prompt in prompts[:3]),
            f"duplicates: {len(prompts) - len({prompt.text for prompt in prompts}):,}",
            f"to encode: {self.to_encode:,}",
            f"tokens: {min(counts)} to {max(counts)}, median {statistics.median(counts):g}",
            f"cut: {len(cuts):,}",
            *(f"  {cut}" for cut in cuts),
        ]
        if deleted:
            lines += [f"to delete: {len(deleted):,}", *(f"  {path}" for path in deleted)]
        if self.unlisted and not self.job.prune:
            lines.append(f"--prune would delete: {len(self.unlisted):,}")
        for disk in self.disks:
            lines.append(f"disk: {size_text(disk.needed)} needed, {size_text(disk.free)} free")
        return lines

    def approve(self) -> bool:
        """Whether to go on. A dry run prints the preflight, and fails where the real run would."""
        if self.job.dry_run:
            print("\n".join(map(printable, self.describe())))
        elif self.job.prompts[0].where != ARGUMENT:
            log.info("the first prompt: %s", _quote(self.job.prompts[0]))
        cuts, count = self._cuts(_CUTS_SHOWN)
        more = count - len(cuts)
        if more:
            cuts.append(f"{more:,} more prompts are cut; --dry-run lists them all")
        if cuts and self.job.on_long == "error":
            raise Flux2TEError("\n  ".join(["--on-long error: some prompts are too long:", *cuts]))
        for cut in [] if self.job.dry_run else cuts:
            warn(cut)
        for disk in self.disks:
            if disk.needed > disk.free + (disk.prunable if self.job.prune else 0):
                freed = f"; --prune frees {size_text(disk.prunable)}" if disk.prunable else ""
                raise Flux2TEError(
                    f"the output needs {size_text(disk.needed)}, "
                    f"and the disk of {disk.folder} has {size_text(disk.free)} free{freed}"
                )
        return not self.job.dry_run
