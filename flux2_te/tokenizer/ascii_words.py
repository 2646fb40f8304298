"""A shorter way through Qwen's tokenizer for text that is nearly all ASCII, with the same ids.

`tokenizers` tracks offsets through every stage, which costs a tenth of a prompt's time on an H100.
On printable ASCII, NFC changes nothing and the split pattern needs no Unicode classes, so `re` can
cut the words, and the tokenizer's own model encodes each. A few other words go the long way. Any
other text or tokenizer is declined.
"""

import json
import re
from array import array
from struct import Struct
from typing import Any

from tokenizers import Tokenizer, models

QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_ASCII_SPLIT = QWEN_SPLIT.replace(r"\p{L}\p{N}", "A-Za-z0-9").replace(r"\p{N}", "[0-9]")
# The commonest case goes first, which is quicker and matches the same.
_WORD = re.compile(rf" ?\p{{L}}+|{_ASCII_SPLIT}".replace(r"\p{L}", "[A-Za-z]"), re.ASCII)
# An added token like this would be cut, or taken for a word.
_WOULD_BE_MISSED = re.compile(r"[ \0]|^[A-Za-z]*[,.]?$")
_PLAIN = bytes([10, *range(32, 127)])
_KEPT_WORDS, _LONGEST_KEPT = 2**16, 64  # under 40 MB in all, whatever the text is
_MOST_OTHER_BYTES = 24  # as in a few curly quotes or accents
_packed = Struct("i").pack
# klein's tokenizer.json. Its merges reach every token, so a word that is one can be looked up.
KLEINS = "aeb13307a71acd8fe81861d94ad54ab689df773318809eed3cbe794b4492dae4"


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
                and not any(_WOULD_BE_MISSED.search(t.content) for t in added)
            )
    return False


class _InWhiteSpace(Exception):
    """A cut fell where one word of spaces and line breaks may reach over it."""


class _Kept(dict[str, bytes]):
    """Pieces' ids as int32s, which lie closer in memory than lists. A hit runs no Python.

    A key stands for itself after a space, or else it is "\\0" and then the exact text.
    """

    def __init__(self, tokenizer: Tokenizer, added: dict[str, bytes], whole_words: bool) -> None:
        self._added, self._encode, self._merge = added, tokenizer.encode, tokenizer.model.tokenize
        self._whole = tokenizer.model.token_to_id if whole_words else dict[str, int]().get
        longest_first = sorted(added, key=len, reverse=True)
        self.marker = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    def _word(self, word: str) -> bytes:
        word = word.replace(" ", "Ġ").replace("\n", "Ċ")  # other printable ASCII stands for itself
        if (whole := self._whole(word)) is not None:
            return _packed(whole)
        return b"".join([_packed(token.id) for token in self._merge(word)])

    def _ids(self, text: str) -> bytes:
        if not text.isascii():
            return b"".join(map(_packed, self._encode(text, add_special_tokens=False).ids))
        if len(parts := self.marker.split(text)) > 1:
            return b"".join([self._added.get(part) or self["\0" + part] for part in parts])
        if len(words := _WORD.findall(text)) == 1:
            return self._word(text)
        return b"".join(
            [self[w[1:] if w[0] == " " and w[1:].isalpha() else "\0" + w] for w in words]
        )

    def __missing__(self, key: str) -> bytes:
        if key.isascii() and key.isalpha():  # the first two cases are most misses
            ids = self._word(" " + key)
        elif key.isascii() and key[-1:] in ",." and key[:-1].isalpha():
            ids = self[key[:-1]] + self["\0" + key[-1]]
        elif not key or key[0] == "\n":
            raise _InWhiteSpace
        else:
            ids = self._ids(key[1:] if key[0] == "\0" else " " + key)
        if len(self) >= _KEPT_WORDS:
            self.clear()
        if len(key) <= _LONGEST_KEPT:
            self[key] = ids
        return ids


class AsciiWords:
    def __init__(self, tokenizer: Tokenizer, sha256: str = "") -> None:
        added = {t.content: _packed(i) for i, t in added_tokens(tokenizer).items()}
        self._applies = bool(added) and _is_qwens(tokenizer)
        if self._applies:
            self._kept = _Kept(tokenizer, added, sha256 == KLEINS)

    def encode(self, text: str) -> "array[int] | None":
        """The ids, or None where this way does not apply."""
        others = text.encode().translate(None, _PLAIN) if self._applies else b"\0"
        if others and (len(others) > _MOST_OTHER_BYTES or not others.decode().isprintable()):
            return None  # which leaves no white space but spaces and line breaks
        # No word reaches back over a lone space, and cutting there is far quicker than the pattern.
        keys = ("\0" + text).split(" ")
        if end := self._kept.marker.search(last := keys[-1]):  # the template's, which comes again
            keys[-1:] = last[: end.start()], "\0" + last[end.start() :]
        try:
            return array("i", b"".join(map(self._kept.__getitem__, keys)))
        except _InWhiteSpace:
            return array("i", self._kept["\0" + text])
