"""A shorter way through Qwen's tokenizer for plain ASCII text, with the same ids.

`tokenizers` tracks offsets through every stage, which costs a tenth of a prompt's time on an H100.
On printable ASCII, NFC changes nothing and the split pattern needs no Unicode classes, so `re` can
cut the words, and the tokenizer's own model encodes each. Any other text or tokenizer is declined.
"""

import json
import re
from functools import lru_cache
from typing import Any

from tokenizers import Tokenizer, models

QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_WORD = re.compile(
    QWEN_SPLIT.replace(r"\p{L}\p{N}", "A-Za-z0-9")
    .replace(r"\p{L}", "[A-Za-z]")
    .replace(r"\p{N}", "[0-9]"),
    re.ASCII,
)
_PLAIN = re.compile(r"[ -~\n]*")
_BYTE_LEVEL = str.maketrans(" \n", "ĠĊ")  # other printable ASCII stands for itself
_KEPT_WORDS, _LONGEST_KEPT = 2**15, 24  # under 40 MB together, whatever the text is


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
        model = tokenizer.model
        self._word = lambda word: [t.id for t in model.tokenize(word.translate(_BYTE_LEVEL))]
        self._kept_word = lru_cache(_KEPT_WORDS)(self._word)
        self._added = {t.content: i for i, t in tokenizer.get_added_tokens_decoder().items()}
        longest_first = sorted(self._added, key=len, reverse=True)
        self._marker = re.compile(f"({'|'.join(map(re.escape, longest_first))})")
        self._applies = bool(self._added) and _is_qwens(tokenizer)

    def encode(self, text: str) -> list[int] | None:
        """The ids, or None where this way does not apply."""
        if not (self._applies and _PLAIN.fullmatch(text)):
            return None
        ids, kept = [], self._kept_word
        for number, part in enumerate(self._marker.split(text)):
            if number % 2:
                ids.append(self._added[part])
                continue
            for word in _WORD.findall(part):
                ids += kept(word) if len(word) <= _LONGEST_KEPT else self._word(word)
        return ids
