"""A shorter way through Qwen's tokenizer for plain ASCII text, with the same ids.

`tokenizers` tracks offsets through every stage, which costs a tenth of a prompt's time on an H100.
On printable ASCII, NFC changes nothing and the split pattern needs no Unicode classes, so `re` can
cut the words, and the tokenizer's own model encodes each. Any other text or tokenizer is declined.
"""

import json
import re
from collections.abc import Callable
from functools import reduce
from operator import iadd
from typing import Any

from tokenizers import Tokenizer, models

QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_ASCII_SPLIT = QWEN_SPLIT.replace(r"\p{L}\p{N}", "A-Za-z0-9").replace(r"\p{N}", "[0-9]")
# The commonest case goes first, which is quicker and matches the same.
_WORD = re.compile(rf" ?\p{{L}}+|{_ASCII_SPLIT}".replace(r"\p{L}", "[A-Za-z]"), re.ASCII)
_PLAIN = bytes([10, *range(32, 127)])
_BYTE_LEVEL = str.maketrans(" \n", "ĠĊ")  # other printable ASCII stands for itself
_KEPT_WORDS, _LONGEST_KEPT = 2**15, 16  # under 90 MB in all, whatever the text is


def added_tokens(tokenizer: Any) -> dict[int, Any]:
    known = getattr(tokenizer, "added_tokens", None)  # tokenizers 1.0
    return tokenizer.get_added_tokens_decoder() if known is None else known


def _settings(stage: Any) -> dict[str, Any]:
    return {} if stage is None else json.loads(stage.__getstate__())


def _is_qwens(tokenizer: Tokenizer) -> bool:
    if not hasattr(tokenizer, "model"):  # tokenizers 1.0 hides its stages, and tracks no offsets
        return False
    match _settings(tokenizer.pre_tokenizer).get("pretokenizers"):
        case [
            {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        ]:
            added = tokenizer.get_added_tokens_decoder().values()
            return (
                pattern == {"Regex": QWEN_SPLIT}
                and _settings(tokenizer.normalizer) in ({}, {"type": "NFC"})
                and isinstance(tokenizer.model, models.BPE)
                and not any(t.lstrip or t.rstrip or t.single_word or t.normalized for t in added)
            )
    return False


class _Kept(dict[str, list[int]]):
    """Texts' ids. A lookup that hits runs no Python."""

    def __init__(self, find: Callable[[str], list[int]]) -> None:
        self._find = find

    def __missing__(self, text: str) -> list[int]:
        ids = self._find(text)
        if len(self) >= _KEPT_WORDS:
            self.clear()
        if len(text) <= _LONGEST_KEPT:
            self[text] = ids
        return ids


class AsciiWords:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._added = {t.content: i for i, t in added_tokens(tokenizer).items()}
        longest_first = sorted(self._added, key=len, reverse=True)
        self._marker = re.compile(f"({'|'.join(map(re.escape, longest_first))})")
        self._applies = bool(self._added) and _is_qwens(tokenizer)
        if not self._applies:
            return
        tokenize = tokenizer.model.tokenize
        self._words = words = _Kept(lambda w: [t.id for t in tokenize(w.translate(_BYTE_LEVEL))])

        def split(text: str) -> list[int]:
            return reduce(iadd, map(words.__getitem__, _WORD.findall(text)), [])

        self._starts, self._after_space = _Kept(split), _Kept(lambda text: split(f" {text}"))

    def encode(self, text: str) -> list[int] | None:
        """The ids, or None where this way does not apply."""
        if not (self._applies and text.isascii()) or text.encode().translate(None, _PLAIN):
            return None
        # No word reaches back over a lone space, and cutting there is far quicker than the pattern.
        lone_spaces = not ("  " in text or " \n" in text or "\n " in text)
        ids, parts = [], iter(self._marker.split(text))
        for part in parts:
            if part:
                start, *rest = part.split(" ") if lone_spaces else (part,)
                ids += self._starts[start]
                reduce(iadd, map(self._after_space.__getitem__, rest), ids)
            if marker := next(parts, None):
                ids.append(self._added[marker])
        return ids
