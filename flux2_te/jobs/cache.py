"""One folder of another program's cache: what it holds, and what a job must change there.

Each of our files belongs to the inputs that need it. Without --overwrite, a job replaces and
deletes only the files that belong to its own inputs alone, and only those of its own model.
"""

import os
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from flux2_te.config.recipes import InTool
from flux2_te.errors import Flux2TEError
from flux2_te.outputs.atomic import delete, naming_errors, remove_partials
from flux2_te.outputs.checksums import Findings, is_whole_archive, opens
from flux2_te.outputs.directory import file_names
from flux2_te.outputs.ledger import Ledger
from flux2_te.outputs.ledger_formats import Note
from flux2_te.outputs.names import name_problem
from flux2_te.outputs.stored import stored_prompts
from flux2_te.outputs.tool_caches import survey
from flux2_te.prompts.prompt import Collector, Prompt
from flux2_te.tools.tool import Tool

_SAMPLE = 1000
_NOT_NOTED = "an input that is not noted"


def by_name(placed: Sequence[tuple[str, Prompt]]) -> dict[str, Prompt]:
    """Returns each file's prompt, or raises if two files would clash or a name cannot be used."""
    found = Collector()
    first_with_name: dict[str, Prompt] = {}
    for name, prompt in placed:
        key = name if sys.platform == "linux" else name.casefold()
        other = first_with_name.setdefault(key, prompt)
        problem = name_problem(name.rpartition("/")[2])
        if other is not prompt:
            found.problem(f"{other.where} and {prompt.where} would both be stored as {name}")
        elif problem:
            found.problem(f"{prompt.where}: {name[:40]!r} {problem}")
    found.raise_problems("the input")
    return dict(placed)


def _is_signed(path: Path) -> bool:
    """Whether a .safetensors file's header says that we wrote it."""
    with path.open("rb") as file:
        return b'"producer": "flux2-te ' in file.read(128)


def _is_damage(path: Path, note: Note) -> bool:
    """Whether a file that no longer matches its note is ours, and not one that the tool wrote."""
    if not note.checksum:
        return False
    if _is_signed(path):
        return True
    if path.stat().st_size != note.size:
        return False
    if path.suffix == ".pt":
        return not is_whole_archive(path)
    return not opens(path)


class Cache:
    def __init__(
        self,
        tool: Tool,
        model: InTool,
        root: Path,
        prompts: dict[str, Prompt],
        inputs: Collection[str],
    ) -> None:
        self.root = root
        self.prompts = prompts  # by the name of their file, from the root
        self._tool = tool
        self._model = model
        self._inputs = frozenset(filter(None, inputs))  # stdin and a PROMPT have no name
        self._exists = cache(os.path.lexists)
        self.ledger = Ledger(root, tool.name)
        self._ours, self._changed = survey(self.ledger)
        self._follow_changes_of_case()
        if tool.beside_images:
            self._take_from_other_ledgers()
        self.keys: dict[str, str] = {}  # for each listed file, a hash of its caption and settings
        self.todo: list[str] = []  # listed files to write
        self.stale: set[str] = set()  # of those, the ones that are there, but outdated or damaged
        self.theirs: set[str] = set()  # listed files that the trainer wrote, which stay
        self.dropped: list[str] = []  # this job's own files, whose captions have left its input
        self.others: list[str] = []  # ours too, but of other inputs or models

    def _follow_changes_of_case(self) -> None:
        """Renames notes where only a name's case changed, or pruning would delete the new file."""
        wanted = {name.casefold(): name for name in self.prompts}
        for notes in (self._ours, self._changed):
            for old in notes.keys() - self.prompts.keys():
                new = wanted.get(old.casefold())
                with suppress(OSError):
                    if new and (self.root / old).samefile(self.root / new):
                        notes.setdefault(new, notes.pop(old)._replace(name=new))

    def _take_from_other_ledgers(self) -> None:
        """Takes notes from jobs on folders inside or around this one, which share its files."""
        root = self.root.resolve()
        ours = self._ours
        unnoted = {root / name: name for name in self.prompts if name not in ours}
        folders: set[Path] = set()
        for parent in {path.parent for path in unnoted}:
            folders.update(parent.parents)
        for folder in folders - {root}:
            for note in survey(Ledger(folder, self._tool.name)).ours.values():
                name = unnoted.get(folder / note.name)
                if name:
                    ours[name] = note._replace(name=name)

    def is_this_models(self, name: str) -> bool:
        return self._tool.is_for(self.root / name, self._model)

    def inputs_of(self, name: str) -> frozenset[str]:
        """The inputs that need a listed file, once this job is done."""
        note = self._ours.get(name)
        if self._tool.names_by_id:
            own = self._inputs & {self.prompts[name].source}
            if note and note.key == self.keys[name]:
                return own | self._rivals(note)
            return own
        # Equal captions share a file. If its inputs were never noted, any number may need it.
        if note and not note.inputs and not self._tool.beside_images:
            return note.inputs
        return self._inputs | self._rivals(note)

    def _rivals(self, note: Note | None) -> frozenset[str]:
        """The other inputs that need a file, and still exist."""
        if note is None:
            return frozenset()
        return frozenset(filter(self._exists, note.inputs - self._inputs))

    def _keys(self, settings: dict[str, Any], names: Collection[str]) -> dict[str, str]:
        texts = (self.prompts[name].text for name in names)
        return dict(zip(names, file_names(settings, texts, ""), strict=True))

    def _matching_keys(self, settings: dict[str, Any], names: Collection[str]) -> dict[str, str]:
        """Returns the keys of those of our files that were made with these settings."""
        keys = self._keys(settings, names)
        return {name: key for name, key in keys.items() if self._ours[name].key == key}

    def sample_made_with(self, settings: dict[str, Any]) -> int:
        """Counts how many of the first listed files were made with these settings."""
        noted = (name for name in self.prompts if name in self._ours)
        return len(self._matching_keys(settings, list(islice(noted, _SAMPLE))))

    def settle(
        self,
        settings: dict[str, Any],
        also_right: list[dict[str, Any]],
        overwrite: bool,
        check: bool,
        findings: Findings,
    ) -> None:
        """Works out what to write and to delete. With `check`, every listed file is read.

        Files that were made with any of the settings `also_right` stay too.
        """
        ours = self._ours
        self.keys = self._keys(settings, self.prompts)
        damaged = self._find_damage(check, findings)
        noted = [name for name in self.prompts if name in ours]
        outdated = [name for name in noted if ours[name].key != self.keys[name]]
        for other in also_right:
            self.keys |= self._matching_keys(other, set(outdated) - damaged)
            outdated = [name for name in outdated if ours[name].key != self.keys[name]]
        self.stale = damaged.union(outdated)
        self.todo = [name for name in self.prompts if name not in ours or name in self.stale]
        if not overwrite:
            self._leave_the_trainers_files()
            self._refuse_other_inputs_files(outdated)
        self._sort_unlisted(overwrite)
        for name in self.prompts.keys() & ours.keys():
            ours[name] = ours[name]._replace(inputs=self.inputs_of(name))

    def _sort_unlisted(self, overwrite: bool) -> None:
        """Puts each of our files that this job does not list into `dropped` or `others`."""
        ours = self._ours
        listed = [ours[name] for name in self.prompts if name in ours]
        # Inputs that have gone, or were never noted, some of whose files this job takes over.
        replaced = {note.inputs for note in listed if not self._rivals(note)}
        for name in sorted(ours.keys() - self.prompts.keys()):
            inputs = ours[name].inputs
            if not self.is_this_models(name):
                self.others.append(name)
            elif inputs and inputs <= self._inputs:
                self.dropped.append(name)
            elif inputs & self._inputs:
                ours[name] = ours[name]._replace(inputs=inputs - self._inputs)
                self.others.append(name)
            elif inputs in replaced and self._tool.keeps_using_files:
                if not overwrite:
                    raise Flux2TEError(
                        f"{self.root / name} is from {min(inputs, default=_NOT_NOTED)}, whose "
                        f"other files this input has too, and {self._tool.name} would train on it. "
                        "If this input took that one's place, pass --overwrite to delete such files"
                    )
                self.dropped.append(name)
            else:
                self.others.append(name)

    def _find_damage(self, check: bool, findings: Findings) -> set[str]:
        """The listed files that are ours and damaged. They then count as ours."""
        ours = self._ours
        changed = self._changed
        suspects = [ours[name] for name in self.prompts if check and name in ours]
        for name in filter(changed.__contains__, self.prompts):
            path = self.root / name
            if _is_damage(path, changed[name]) or (check and not opens(path)):
                suspects.append(changed[name])
        checksums = {
            self.root / note.name: list(filter(None, [note.checksum])) for note in suspects
        }
        bad_paths = findings.check(checksums)
        damaged = {note.name: note for note in suspects if self.root / note.name in bad_paths}
        for name, note in damaged.items():
            ours[name] = note
            changed.pop(name, None)
        return set(damaged)

    def _is_the_trainers(self, name: str) -> bool:
        """Whether a file that we did not note is whole, and is the trainer's for this caption."""
        path = self.root / name
        note = self._changed.get(name)
        if note and not note.checksum and note.size == path.stat().st_size:
            return False  # it may be ours, copied without its modification time
        if not (self._tool.is_own and opens(path)) or _is_signed(path):
            return False
        return self._tool.is_own(path, self.prompts[name].text)

    def _leave_the_trainers_files(self) -> None:
        unnoted = [name for name in self.todo if name not in self._ours]
        present = [name for name in unnoted if os.path.lexists(self.root / name)]
        self.theirs = set(filter(self._is_the_trainers, present))
        self.todo = [name for name in self.todo if name not in self.theirs]
        unknown = [name for name in present if name not in self.theirs]
        if not unknown:
            return
        advice = "--overwrite replaces them"
        if unknown[0] in self._changed:
            advice += ", and --check those that are damaged"
        raise Flux2TEError(
            f"files that may be stale or damaged are in the way ({len(unknown):,}), such as "
            f"{self.root / unknown[0]}, and flux2-te has no note of writing them; {advice}"
        )

    def _has_same_caption(self, name: str) -> bool:
        if not self._tool.names_by_id:
            return True
        return stored_prompts(self.root / name) == [self.prompts[name].text]

    def _refuse_other_inputs_files(self, outdated: list[str]) -> None:
        ours = self._ours

        def may_replace(name: str) -> bool:
            is_own = bool(ours[name].inputs & self._inputs) or self._has_same_caption(name)
            return is_own and not self._rivals(ours[name])

        taken = [name for name in outdated if not may_replace(name)]
        if taken:
            theirs = min(ours[taken[0]].inputs - self._inputs, default=_NOT_NOTED)
            prompt = self.prompts[taken[0]]
            raise Flux2TEError(
                f"files that were made from {theirs} would be replaced from "
                f"{prompt.source or prompt.where} ({len(taken):,}), such as "
                f"{self.root / taken[0]}. Give each input its own cache, or pass --overwrite"
            )

    def size(self, names: Collection[str]) -> int:
        return sum((self.root / name).stat().st_size for name in names)

    def begin(self, unwanted: Collection[str]) -> None:
        """Deletes stale files first, so that the tool cannot find one after an interrupted job."""
        for name in self.stale.union(unwanted):
            delete(self.root / name)
            self._ours.pop(name, None)
            self._changed.pop(name, None)
        self.ledger.save([*self._changed.values(), *self._ours.values()])
        for folder in {(self.root / name).parent for name in self.todo} - {self.root}:
            with naming_errors(folder):
                folder.mkdir(parents=True, exist_ok=True)
                remove_partials(folder)
