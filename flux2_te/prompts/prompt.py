"""Prompts, and what is met while reading them: problems, doubts and choices."""

import reprlib
from typing import NamedTuple

from flux2_te.errors import Flux2TEError, log, warn
from flux2_te.prompts.allowance import Allowance
from flux2_te.tokenizer.tokens import check_prompt

MAX_PROMPT_BYTES = 2**20
ARGUMENT = "the prompt"  # where one from the command line is
_PROBLEMS_SHOWN = 50


class Prompt(NamedTuple):
    id: str
    text: str
    where: str  # for messages: "captions.txt, line 3"
    source: str = ""  # the absolute path of its input; stdin and a PROMPT have none


def from_source(prompts: list[Prompt], source: str) -> list[Prompt]:
    return [Prompt(prompt.id, prompt.text, prompt.where, source) for prompt in prompts]


class Collector:
    """Gathers prompts and problems, so that one run shows all that is wrong with an input."""

    def __init__(self) -> None:
        self.id_prefix = ""  # for the ids that an input gives
        self._prompts: dict[str, Prompt] = {}
        self._shown: list[str] = []
        self._problems = 0
        self._doubts: dict[str, tuple[str, int]] = {}
        self._choices: dict[str, None] = {}
        self.begin_file("", None)

    def begin_file(self, name: str, stored_bytes: int | None) -> None:
        """Starts a file. `stored_bytes` is given for a kind that can hold more than its size."""
        self.allowance = Allowance(stored_bytes or 0)
        self._file = name
        self._rows = self._characters = 0
        self._limited = stored_bytes is not None

    def _count_row(self, characters: int) -> None:
        if self._limited:
            self._rows += 1
            self._characters += characters
            self.allowance.check(self._file, self._rows, self._characters)

    def problem(self, message: str) -> None:
        self._problems += 1
        if self._problems <= _PROBLEMS_SHOWN:
            self._shown.append(message)

    def doubt(self, where: str, what: str) -> None:
        """Notes a warning. Each kind is given once, with its first place and a count."""
        first, count = self._doubts.get(what, (where, 0))
        self._doubts[what] = first, count + 1

    def chose(self, what: str) -> None:
        self._choices[what] = None

    def add(self, text: object, where: str, id: str | None = None, is_made: bool = False) -> None:
        """Checks a prompt and adds it. Without an id, it gets its position.

        `is_made` says that a trainer's rule made the text, so that an empty one is no surprise.
        """
        self._count_row(len(id or "") + (len(text) if isinstance(text, str) else 0))
        if not isinstance(text, str):
            found = "null" if text is None else f"{type(text).__name__} ({reprlib.repr(text)})"
            return self.problem(f"{where}: the prompt is {found}, not text")
        try:
            check_prompt(text, where)
        except Flux2TEError as error:
            return self.problem(str(error))
        if len(text.encode()) > MAX_PROMPT_BYTES:
            return self.problem(f"{where}: a prompt may have at most {MAX_PROMPT_BYTES:,} bytes")
        if not text and not is_made:
            self.doubt(where, "this is empty, and is read as the empty prompt")
        id = str(len(self._prompts)) if id is None else self.id_prefix + id
        if id in self._prompts:
            return self.problem(
                f"{where}: the id {id[:80]!r} is also at {self._prompts[id].where}. "
                "Choose another column with --id-column, or number the rows with --id-column ''"
            )
        self._prompts[id] = Prompt(id, text, where)

    def raise_problems(self, name: str) -> None:
        if self._problems == 1:
            raise Flux2TEError(self._shown[0])
        if self._problems:
            lines = [f"{name} has {self._problems:,} problems:", *self._shown]
            more = self._problems - len(self._shown)
            if more:
                lines.append(f"and {more:,} more")
            raise Flux2TEError("\n  ".join(lines))

    def finish(self, name: str, wanted: str = "prompts") -> list[Prompt]:
        for what, (where, count) in self._doubts.items():
            warn(f"{where} and {count - 1:,} more: {what}" if count > 1 else f"{where}: {what}")
        self.raise_problems(name)
        if not self._prompts:
            raise Flux2TEError(f"{name} holds no {wanted}")
        if self._choices:
            log.info("%s: read %s", name, "; ".join(self._choices))
        return list(self._prompts.values())
