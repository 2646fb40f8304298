"""Which column of a table holds the prompts, and which the ids."""

from collections.abc import Sequence
from dataclasses import dataclass

from flux2_te.errors import Flux2TEError
from flux2_te.prompts.prompt import Collector

_PROMPT_NAMES = ("prompt", "caption", "text")
_ID_NAMES = ("id", "file_name")


def _matches(names: Sequence[str], wanted: Sequence[str]) -> list[int]:
    folded = [name.strip().casefold() for name in wanted]
    return [i for i, name in enumerate(names) if name.strip().casefold() in folded]


@dataclass(frozen=True)
class Columns:
    prompt: str | None = None
    id: str | None = None  # "" numbers the rows even where there is an id column

    def prompt_candidates(self, names: Sequence[str]) -> list[int]:
        return self._candidates(names, self.prompt, _PROMPT_NAMES)

    @staticmethod
    def _candidates(names: Sequence[str], given: str | None, usual: Sequence[str]) -> list[int]:
        exact = [i for i, name in enumerate(names) if name == given]
        return exact or _matches(names, usual if given is None else [given])

    def choose(self, names: Sequence[str], file: str) -> tuple[int, int | None]:
        listed = ", ".join(repr(name[:40]) for name in names[:30]) or "none"

        def one(found: list[int], what: str, flag: str) -> int:
            if len(found) != 1:
                raise Flux2TEError(
                    f"{file}: {'several columns could be' if found else 'no column is'} {what}. "
                    f"The columns found are {listed}; name one with {flag}"
                )
            return found[0]

        wanted = "the prompt" if self.prompt is None else repr(self.prompt)
        prompt = one(self.prompt_candidates(names), wanted, "--column")
        if self.id:
            return prompt, one(self._candidates(names, self.id, ()), repr(self.id), "--id-column")
        for name in _ID_NAMES if self.id is None else ():
            if found := _matches(names, [name]):
                return prompt, one(found, "the id", "--id-column")
        return prompt, None


def add_with_id(found: Collector, text: object, id: object, where: str) -> None:
    if type(id) is int or (isinstance(id, str) and id):
        found.add(text, where, str(id))
    else:
        found.problem(f"{where}: an id must be text or a whole number, not {str(id)[:30]!r}")
