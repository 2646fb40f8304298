"""Which column of a table holds the prompts, and which the ids."""

import re
import reprlib
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from flux2_te.errors import Flux2TEError, shortened
from flux2_te.prompts.prompt import Collector

PROMPT_NAMES = ("prompt", "caption", "text")
ID_NAMES = ("id", "file_name")
_LIKE_IDS = re.compile(r"(file|image|img)([ _-]?(name|path|id|file))?|key|path", re.IGNORECASE)


def folded(name: str) -> str:
    """Returns a column's name in lower case, with underscores for its spaces and hyphens."""
    return name.strip().casefold().replace(" ", "_").replace("-", "_")


def matches(names: Sequence[str], wanted: Sequence[str]) -> list[int]:
    wanted = list(map(folded, wanted))
    return [i for i, name in enumerate(names) if folded(name) in wanted]


def names_ids(names: Sequence[str]) -> bool:
    return any(_LIKE_IDS.fullmatch(n.strip()) or matches([n], ID_NAMES) for n in names)


def names_prompts_surely(names: Sequence[str]) -> bool:
    """Whether a header surely names the prompts. `text` alone is as likely a tag or a class."""
    return bool(
        matches(names, ("prompt", "caption")) or (matches(names, ["text"]) and names_ids(names))
    )


def column_number(given: str | None) -> int | None:
    """Reads a column's number from "2" or "#2". The second is for a first row that holds a 2."""
    found = re.fullmatch(r"#?([0-9]{1,6})", given or "")
    return int(found[1]) if found else None


def listed(names: Sequence[str]) -> str:
    return shortened([repr(name[:40]) for name in names[:31]], 30) or "none"


@dataclass(frozen=True)
class Columns:
    prompt: str | None = None
    id: str | None = None  # "" numbers the rows even where there is an id column

    def prompt_candidates(self, names: Sequence[str]) -> list[int]:
        return self._candidates(names, self.prompt, PROMPT_NAMES)

    @staticmethod
    def _candidates(names: Sequence[str], given: str | None, usual: Sequence[str]) -> list[int]:
        exact = [i for i, name in enumerate(names) if name == given]
        return exact or matches(names, usual if given is None else [given])

    def choose(
        self, names: Sequence[str], file: str, found: Collector, advice: str = ""
    ) -> tuple[int, int | None]:
        """The places of the prompt and of the id. `advice` follows the error for no prompt."""

        def one(places: list[int], what: str, flag: str) -> int:
            if len(places) != 1:
                raise Flux2TEError(
                    f"{file}: {'several columns could be' if places else 'no column is'} {what}. "
                    f"The columns found are {listed(names)}; name one with {flag}"
                    + (advice if flag == "--column" and not places else "")
                )
            return places[0]

        wanted = "the prompt" if self.prompt is None else repr(self.prompt)
        prompt = one(self.prompt_candidates(names), wanted, "--column")
        id = None
        if self.id:
            id = one(self._candidates(names, self.id, ()), repr(self.id), "--id-column")
        elif self.id is None:
            places = next(filter(None, (matches(names, [name]) for name in ID_NAMES)), None)
            id = one(places, "the id", "--id-column") if places else None
        ids = "" if id is None else f", with ids from {names[id]!r}"
        if id is None and self.id is None:
            for name in filter(_LIKE_IDS.fullmatch, reversed(names)):
                ids = f" (--id-column {shlex.quote(name)} would take the ids from there)"
        found.chose(f"the column {names[prompt]!r}{ids}")
        return prompt, id


def add_with_id(found: Collector, text: object, id: object, where: str) -> None:
    if type(id) is int or (isinstance(id, str) and id):
        found.add(text, where, str(id))
    else:
        found.problem(f"{where}: an id must be text or a whole number, not {reprlib.repr(id)}")
