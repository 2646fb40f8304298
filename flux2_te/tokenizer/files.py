"""Reads a tokenizer.json, or builds one from a tekken file or from Qwen's older three files."""

import base64
import json
from pathlib import Path

from flux2_te.errors import Flux2TEError, refuse_lfs_pointer
from flux2_te.tokenizer.definition import MOVED_BYTES, QWEN_SPLIT, byte_level_bpe

TOKENIZER_FILES = ("tokenizer/tokenizer.json", "tokenizer.json")

_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
TEKKEN_SPLIT = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Older tekken files list no special tokens, and mean these.
_TEKKEN_SPECIALS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
    "[/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] "
    "[SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)


def read_tokenizer(path: Path) -> tuple[bytes, str]:
    """The bytes and the name of a tokenizer.json, given it, a tekken file, or a folder."""
    names = (*TOKENIZER_FILES, "tekken.json", "vocab.json")
    found = next(filter(Path.is_file, (path, *(path / name for name in names))), None)
    if found is None:
        raise Flux2TEError(f"--tokenizer {path}: there is no tokenizer.json there")
    if found.name == "vocab.json":
        return _from_merges(found.parent), str(found)
    data = found.read_bytes()
    refuse_lfs_pointer(found, data)
    return from_tekken(data, str(found)) if found.name.startswith("tekken") else data, str(found)


def is_tekken(origin: str) -> bool:
    """Whether a Mistral's tokenizer of that name was built here, with tekken's split pattern."""
    return origin.startswith("inside ") or Path(origin).name.startswith("tekken")


def _from_merges(folder: Path) -> bytes:
    """Builds Qwen's tokenizer.json from vocab.json, merges.txt and tokenizer_config.json."""
    try:
        settings = json.loads((folder / "tokenizer_config.json").read_bytes())
        if not settings["tokenizer_class"].startswith("Qwen2Tokenizer"):
            raise ValueError(f"it is a {settings['tokenizer_class']}, and only Qwen's is read")
        added = {t["content"]: int(id) for id, t in settings["added_tokens_decoder"].items()}
        ids = json.loads((folder / "vocab.json").read_bytes())
        lines = (folder / "merges.txt").read_text("utf-8-sig").split("\n")
        pairs = (line.split() for line in lines if not line.startswith("#version"))
        merges = [(first, second) for first, second in filter(None, pairs)]
        made = {*map("".join, merges), *added}
        lost = sum(len(token) > 1 and token not in made for token in ids)
        if lost:
            raise ValueError(f"merges.txt makes none of {lost:,} tokens, so it may be cut short")
        return byte_level_bpe(ids | added, merges, list(added), QWEN_SPLIT)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise Flux2TEError(f"{folder}: its vocab.json cannot be used ({error})") from None


def from_tekken(data: bytes, origin: str) -> bytes:
    """Builds a tokenizer.json from tekken's file. Two tokens merge at the rank of their join."""
    try:
        tekken = json.loads(data)
        settings = tekken["config"]
        reserved = settings["default_num_special_tokens"]
        listed = tekken.get("special_tokens") or []
        names = {token["rank"]: token["token_str"] for token in listed}
        names = names or dict(enumerate(_TEKKEN_SPECIALS.split()))
        specials = [names.get(rank, f"<SPECIAL_{rank}>") for rank in range(reserved)]
        ids = {}
        for token in tekken["vocab"][: settings["default_vocab_size"] - reserved]:
            word = base64.b64decode(token["token_bytes"]).decode("latin-1")
            ids[word.translate(MOVED_BYTES)] = token["rank"] + reserved
        merges = sorted(
            (id, ids[word[:cut]], ids[word[cut:]], word[:cut], word[cut:])
            for word, id in ids.items()
            for cut in range(1, len(word))
            if word[:cut] in ids and word[cut:] in ids
        )
        ids |= {name: id for id, name in enumerate(specials)}
        return byte_level_bpe(ids, [merge[3:] for merge in merges], specials, settings["pattern"])
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise Flux2TEError(f"{origin}: the tekken tokenizer is damaged ({error!r})") from None


def to_tekken(definition: bytes) -> bytes:
    """Returns the tekken file of Mistral's tokenizer.json."""
    whole = json.loads(definition)
    specials = {token["id"]: token["content"] for token in whole["added_tokens"]}
    words = sorted((id, word) for word, id in whole["model"]["vocab"].items() if id not in specials)
    if sorted(specials) + [id for id, _ in words] != list(range(len(specials) + len(words))):
        raise Flux2TEError("the tokenizer is not Mistral's: its special tokens do not come first")
    back = {shown: byte for byte, shown in MOVED_BYTES.items()}
    tokens = (base64.b64encode(word.translate(back).encode("latin-1")) for _, word in words)
    settings = {"pattern": TEKKEN_SPLIT, "default_num_special_tokens": len(specials)}
    tekken = {
        "config": settings | {"default_vocab_size": len(specials) + len(words)},
        "vocab": [{"rank": n, "token_bytes": token.decode()} for n, token in enumerate(tokens)],
        "special_tokens": [{"rank": id, "token_str": specials[id]} for id in sorted(specials)],
    }
    return json.dumps(tekken).encode()
