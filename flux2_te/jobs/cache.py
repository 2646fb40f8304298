"""One folder of another program's cache: what it holds, and what a job must change there."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from flux2_te.errors import Flux2TEError
from flux2_te.exports.tool import Tool
from flux2_te.outputs.atomic import naming_errors, remove_partials
from flux2_te.outputs.checksums import Findings, opens
from flux2_te.outputs.directory import file_names
from flux2_te.outputs.journal import Journal
from flux2_te.outputs.names import name_problem
from flux2_te.prompts.prompt import Collector, Prompt


def by_name(placed: Sequence[tuple[str, Prompt]]) -> dict[str, Prompt]:
    found, first = Collector(), dict[str, Prompt]()
    for name, prompt in placed:
        other = first.setdefault(name if sys.platform == "linux" else name.casefold(), prompt)
        if other is not prompt:
            found.problem(f"{other.where} and {prompt.where} would both be stored as {name}")
        elif problem := name_problem(name.rpartition("/")[2]):
            found.problem(f"{prompt.where}: {name[:40]!r} {problem}")
    found.raise_problems("the input")
    return dict(placed)


class Cache:
    def __init__(self, tool: Tool, root: Path, prompts: dict[str, Prompt]) -> None:
        self.root, self.prompts, self._tool = root, prompts, tool
        self.journal = Journal(root, tool.name)
        self._follow_changes_of_case()
        if tool.beside_images:
            self._take_from_other_journals()
        self.unlisted = sorted(self.journal.ours.keys() - prompts.keys())
        self.keys: dict[str, str] = {}
        self.todo: list[str] = []
        self.stale: set[str] = set()
        self._sources: dict[str, str] = {}

    def _follow_changes_of_case(self) -> None:
        """Where `A` and `a` are one file, pruning the old name would delete the new one."""
        wanted = {name.casefold(): name for name in self.prompts}
        for notes in (self.journal.ours, self.journal.changed):
            for old in notes.keys() - self.prompts.keys():
                new = wanted.get(old.casefold())
                with suppress(OSError):
                    if new and (self.root / old).samefile(self.root / new):
                        notes.setdefault(new, notes.pop(old)._replace(name=new))

    def _take_from_other_journals(self) -> None:
        """A job on a folder inside this one, or around it, may have written the same files."""
        root, ours = self.root.resolve(), self.journal.ours
        wanted = {root / name: name for name in self.prompts if name not in ours}
        folders = {above for folder in {path.parent for path in wanted} for above in folder.parents}
        for folder in folders - {root}:
            for note in Journal(folder, self._tool.name).ours.values():
                if name := wanted.get(folder / note.name):
                    ours[name] = note._replace(name=name)

    def holds_any(self, settings: dict[str, Any]) -> bool:
        keys = file_names(settings, (prompt.text for prompt in self.prompts.values()), "")
        return not {note.key for note in self.journal.ours.values()}.isdisjoint(keys)

    def source(self, name: str) -> str:
        """From the cache's folder, so that the two can move together."""
        source = self.prompts[name].source if self._tool.names_by_id else ""
        if source not in self._sources:
            near = Path(source).anchor == self.root.resolve().anchor
            way = Path(os.path.relpath(source, self.root.resolve())).as_posix() if near else ""
            self._sources[source] = f"./{way}" if near else source
        return self._sources[source]

    def _place_of(self, source: str) -> str:
        return str((self.root.resolve() / source).resolve()) if source.startswith("./") else source

    def settle(self, settings: dict[str, Any], overwrite: bool, findings: Findings | None) -> None:
        """Works out what to write. With `findings`, the files that seem done are read."""
        ours, texts = self.journal.ours, (prompt.text for prompt in self.prompts.values())
        self.keys = dict(zip(self.prompts, file_names(settings, texts, ""), strict=True))
        done = {name for name in self.prompts if name in ours and ours[name].key == self.keys[name]}
        damaged = self._damaged(done, findings) if findings else set()
        self.todo = [name for name in self.prompts if name not in done or name in damaged]
        self.stale = damaged | (ours.keys() & self.todo)
        sources = {note.source for note in ours.values()}
        gone = {source for source in sources if not os.path.lexists(self._place_of(source))}
        moved = {ours[name].source: self.source(name) for name in done if ours[name].source in gone}
        for name in self.prompts.keys() & ours.keys():  # an input that was renamed, or not noted
            if moved.get(ours[name].source) == self.source(name):
                ours[name] = ours[name]._replace(source=self.source(name))
        if not overwrite:
            self._refuse_others([name for name in self.todo if name not in damaged])

    def _damaged(self, done: set[str], findings: Findings) -> set[str]:
        """A changed file that is whole and of another size is the tool's own."""
        notes = [self.journal.ours[name] for name in sorted(done)]
        for note in (n for n in self.journal.changed.values() if n.name in self.prompts):
            same_size = (self.root / note.name).stat().st_size == note.size
            if (same_size and note.checksum) or not opens(self.root / note.name):
                notes.append(note)
        bad = findings.check({self.root / n.name: [n.checksum] * bool(n.checksum) for n in notes})
        return {note.name for note in notes if self.root / note.name in bad}

    def _refuse_others(self, names: list[str]) -> None:
        ours = self.journal.ours
        if theirs := [n for n in names if n not in ours and os.path.lexists(self.root / n)]:
            check = ", and --check those that are damaged" * (theirs[0] in self.journal.changed)
            raise Flux2TEError(
                f"files that flux2-te did not write are in the way ({len(theirs):,}), such as "
                f"{self.root / theirs[0]}; --overwrite replaces them{check}"
            )
        if taken := [n for n in names if n in ours and ours[n].source not in ("", self.source(n))]:
            raise Flux2TEError(
                f"files that were made from {self._place_of(ours[taken[0]].source)} would be "
                f"replaced from {self.prompts[taken[0]].source} ({len(taken):,}), such as "
                f"{self.root / taken[0]}. Give each input its own -o, or pass --overwrite"
            )

    def size(self, names: Sequence[str] | set[str]) -> int:
        return sum((self.root / name).stat().st_size for name in names)

    def begin(self, prune: bool) -> None:
        # Stale files go first, so that the tool cannot find one after an interrupted job.
        for name in self.stale.union(self.unlisted if prune else ()):
            self.journal.delete(name)
        self.journal.save()
        for folder in {(self.root / name).parent for name in self.todo} - {self.root}:
            with naming_errors(folder):
                folder.mkdir(parents=True, exist_ok=True)
                remove_partials(folder)
