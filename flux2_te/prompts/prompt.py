"""Prompts, and the problems that are met while reading them."""

from typing import NamedTuple

from flux2_te.errors import Flux2TEError
from flux2_te.tokenizer.tokens import check_prompt

MAX_PROMPT_BYTES = 2**20
_PROBLEMS_SHOWN = 50


class Prompt(NamedTuple):
    id: str
    text: str
    where: str  # for messages: "captions.txt, line 3"


class Collector:
    """Gathers prompts and problems, so that one run shows all that is wrong with an input."""

    def __init__(self) -> None:
        self._prompts: dict[str, Prompt] = {}
        self._shown: list[str] = []
        self._problems = 0

    def problem(self, message: str) -> None:
        self._problems += 1
        if self._problems <= _PROBLEMS_SHOWN:
            self._shown.append(message)

    def add(self, text: object, where: str, id: str | None = None) -> None:
        """Without an id, a prompt gets its position."""
        if not isinstance(text, str):
            found = "null" if text is None else f"{type(text).__name__} ({str(text)[:30]})"
            return self.problem(f"{where}: the prompt is {found}, not text")
        try:
            check_prompt(text, where)
        except Flux2TEError as error:
            return self.problem(str(error))
        if len(text.encode()) > MAX_PROMPT_BYTES:
            return self.problem(f"{where}: a prompt may have at most {MAX_PROMPT_BYTES:,} bytes")
        id = str(len(self._prompts)) if id is None else id
        if id in self._prompts:
            return self.problem(
                f"{where}: the id {id!r} is also at {self._prompts[id].where}. "
                "Choose another column with --id-column, or number the rows with --id-column ''"
            )
        self._prompts[id] = Prompt(id, text, where)

    def raise_problems(self, name: str) -> None:
        if self._problems == 1:
            raise Flux2TEError(self._shown[0])
        if self._problems:
            more = self._problems - len(self._shown)
            lines = [f"{name} has {self._problems:,} problems:", *self._shown]
            raise Flux2TEError("\n  ".join(lines + [f"and {more:,} more"] * bool(more)))

    def finish(self, name: str, wanted: str = "prompts") -> list[Prompt]:
        self.raise_problems(name)
        if not self._prompts:
            raise Flux2TEError(f"{name} holds no {wanted}")
        return list(self._prompts.values())
