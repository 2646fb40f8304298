"""The rewrites that a job has finished, kept on the disk until its output is whole."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from flux2_te.outputs.atomic import naming_errors
from flux2_te.outputs.paged import Paged
from flux2_te.prompts.prompt import Prompt
from flux2_te.tokenizer.rewrites import Rewrite

JOURNAL_VERSION = 1


class RewriteJournal:
    def __init__(self, folder: Path, job: object, seed: int | None, new_seed: int) -> None:
        """Opens the journal of a job, which is all that decides its text but seed and prompts.

        With no `seed`, that of an earlier run of the job is taken, and failing that `new_seed`.
        """
        key = hashlib.sha256(json.dumps(job).encode()).hexdigest()[:16]
        stem = f".flux2-te-rewrites-{key}-"
        ends = (path.stem.removeprefix(stem) for path in sorted(folder.glob(f"{stem}*.jsonl")))
        earlier_seed = next(map(int, filter(str.isdecimal, ends)), new_seed)
        self.seed = earlier_seed if seed is None else seed
        self._paged = Paged(folder / f"{stem}{self.seed}.jsonl", JOURNAL_VERSION)
        self._rows = {row[0]: row for row in self._paged.read()[1] if len(row) == 5}

    def finished(self, prompts: Sequence[Prompt]) -> dict[int, Rewrite]:
        """Returns the rewrites by their prompts' numbers.

        A prompt may be its own rewrite already, if the job ended as it replaced the originals.
        """
        rewrites = {}
        for number, prompt in enumerate(prompts):
            if prompt.id in self._rows:
                _, original, text, is_unfinished, is_missing = self._rows[prompt.id]
                if prompt.text in (original, text):
                    rewrites[number] = Rewrite(text, is_unfinished, is_missing)
        return rewrites

    def begin(self) -> None:
        """Makes the file, and so proves that its folder can be written."""
        self._paged.save(self._rows.values())

    def add(self, prompt: Prompt, rewrite: Rewrite) -> None:
        row = [prompt.id, prompt.text, *rewrite]
        with naming_errors(self._paged.path):
            self._paged.add(row)
        self._rows[prompt.id] = row

    def __len__(self) -> int:
        return len(self._rows)

    def delete(self) -> None:
        self._paged.delete()
