"""Writes a tokenizer.json for a byte-level BPE.

Its hash is part of a cache's identity, so the bytes are fixed here, whichever release of
`tokenizers` is installed. They are those that its releases before 1.0 write.
"""

import json
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SHOWN = [*range(33, 127), *range(161, 173), *range(174, 256)]  # bytes that stand for themselves
MOVED_BYTES = dict(zip((b for b in range(256) if b not in _SHOWN), count(256), strict=False))
ALPHABET = [chr(code) for code in (*_SHOWN, *MOVED_BYTES.values())]
_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}


def _words(split: str | None) -> dict[str, Any]:
    stage = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    stage["use_regex"] = False
    cut = {"type": "Split", "pattern": {"Regex": split}, "behavior": "Isolated", "invert": False}
    return {"type": "Sequence", "pretokenizers": [cut, stage]} if split else stage


def _dump(definition: dict[str, Any]) -> bytes:
    return json.dumps(definition, ensure_ascii=False, separators=(",", ":")).encode()


def byte_level_bpe(
    vocabulary: Mapping[str, int],
    merges: Sequence[tuple[str, str]],
    specials: Sequence[str],
    split: str | None,
) -> bytes:
    """Builds a tokenizer.json: Qwen's if `split` is Qwen's, and otherwise one like tekken."""
    for first, second in merges:
        if not (first in vocabulary and second in vocabulary and first + second in vocabulary):
            raise ValueError(f"the merge of {first!r} and {second!r} is out of the vocabulary")
    spare = count(len(vocabulary))
    added = {
        vocabulary[token] if token in vocabulary else next(spare): token
        for token in dict.fromkeys(filter(None, specials))
    }
    model = {
        "type": "BPE",
        **dict.fromkeys(("dropout", "unk_token", "continuing_subword_prefix")),
        "end_of_word_suffix": None,
        "fuse_unk": False,
        "byte_fallback": False,
        "ignore_merges": split not in (None, QWEN_SPLIT),
        "vocab": dict(sorted(vocabulary.items(), key=lambda item: item[1])),
        "merges": list(dict.fromkeys(reversed(merges)))[::-1],  # a repeated one has its last rank
    }
    return _dump(
        {
            "version": "1.0",
            "truncation": None,
            "padding": None,
            "added_tokens": [{"id": id, "content": added[id], **_FLAGS} for id in sorted(added)],
            "normalizer": {"type": "NFC"} if split == QWEN_SPLIT else None,
            "pre_tokenizer": _words(split),
            "post_processor": None,
            "decoder": None,
            "model": model,
        }
    )
