"""From what a model wrote to a prompt: without its reasoning, and with the words to keep."""

import re
from collections.abc import Sequence
from typing import NamedTuple

REASONING_TOKENS = ("<think>", "</think>", "[THINK]", "[/THINK]")
_OPENS = r"<[Tt]hink(?:ing)?>|\[THINK\]"
_CLOSES = r"</[Tt]hink(?:ing)?>|\[/THINK\]"
_THOUGHT = re.compile(rf"(?:{_OPENS}).*?(?:{_CLOSES}|\Z)", re.DOTALL)
_END_OF_THOUGHT = re.compile(_CLOSES)
_IN_A_WORD = r"[^\W\u2e80-\U0010ffff]"  # East Asian scripts put no spaces around a word


class Rewrite(NamedTuple):
    text: str
    is_unfinished: bool = False  # it reached the limit of new tokens
    is_missing: bool = False  # the model gave no answer, so the text is the original


def one_line(text: str) -> str:
    """Joins a rewrite's lines, since a prompt on several would be read back as several."""
    return " ".join(text.split())


def without_reasoning(text: str) -> str:
    """Drops each thought. One may lack its end, if it was cut off, or its start."""
    return _END_OF_THOUGHT.split(_THOUGHT.sub(" ", text))[-1]


def spelling_in(text: str, word: str) -> list[str]:
    """Returns each place's spelling of a word."""
    return re.findall(rf"(?<!{_IN_A_WORD}){re.escape(word)}(?!{_IN_A_WORD})", text, re.IGNORECASE)


def with_words(rewrite: str, original: str, words: Sequence[str]) -> str:
    """Puts in front each word that the original has and the rewrite lacks, spelt as it was."""
    lost = [
        spelling
        for word in words
        for spelling in spelling_in(original, word)[:1]
        if spelling not in spelling_in(rewrite, word)
    ]
    return ", ".join([*dict.fromkeys(lost), rewrite])
