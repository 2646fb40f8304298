"""A shorter way through Qwen's tokenizer for plain ASCII text, with the same ids.

`tokenizers` tracks offsets through every stage, which costs a tenth of a prompt's time on an H100.
On printable ASCII, NFC changes nothing and the split pattern needs no Unicode classes, so `re` can
cut the words, and the tokenizer's own model encodes each. Any other text or tokenizer is declined.
"""

import json
import re
from typing import Any

from tokenizers import Tokenizer, models

QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_ASCII_SPLIT = QWEN_SPLIT.replace(r"\p{L}\p{N}", "A-Za-z0-9").replace(r"\p{N}", "[0-9]")
# The commonest case goes first, which is quicker and matches the same.
_WORD = re.compile(rf" ?\p{{L}}+|{_ASCII_SPLIT}".replace(r"\p{L}", "[A-Za-z]"), re.ASCII)
_PLAIN = re.compile(r"[ -~\n]*")
_BYTE_LEVEL = str.maketrans(" \n", "ĠĊ")  # other printable ASCII stands for itself
_KEPT_WORDS, _LONGEST_KEPT = 2**16, 16  # under 60 MB together, whatever the text is


def _settings(stage: Any) -> dict[str, Any]:
    return {} if stage is None else json.loads(stage.__getstate__())


def _is_qwens(tokenizer: Tokenizer) -> bool:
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


class AsciiWords:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._model, self._words = tokenizer.model, dict[str, list[int]]()
        self._added = {t.content: i for i, t in tokenizer.get_added_tokens_decoder().items()}
        longest_first = sorted(self._added, key=len, reverse=True)
        self._marker = re.compile(f"({'|'.join(map(re.escape, longest_first))})")
        self._applies = bool(self._added) and _is_qwens(tokenizer)

    def encode(self, text: str) -> list[int] | None:
        """The ids, or None where this way does not apply."""
        if not (self._applies and _PLAIN.fullmatch(text)):
            return None
        ids, kept = [], self._words.get
        for number, part in enumerate(self._marker.split(text)):
            if number % 2:
                ids.append(self._added[part])
                continue
            for word in _WORD.findall(part):
                ids += kept(word) or self._new_word(word)
        return ids

    def _new_word(self, word: str) -> list[int]:
        ids = [token.id for token in self._model.tokenize(word.translate(_BYTE_LEVEL))]
        if len(self._words) >= _KEPT_WORDS:
            self._words.clear()
        if len(word) <= _LONGEST_KEPT:
            self._words[word] = ids
        return ids
