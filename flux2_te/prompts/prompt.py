"""A prompt, and where it came from."""

from typing import NamedTuple


class Prompt(NamedTuple):
    text: str
    where: str  # for messages: "captions.txt, line 3"
