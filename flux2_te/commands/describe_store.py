"""Describes a dataset folder or a trainer's cache, as plain data."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flux2_te.config.recipes import RECIPES
from flux2_te.errors import Flux2TEError, naming_read_errors
from flux2_te.outputs import directory
from flux2_te.outputs.stored import StoredEmbeddings, open_embeddings
from flux2_te.outputs.tool_caches import CachePart, caches_in
from flux2_te.tools.known import TOOLS

_BINS = 8


def count_cut(tokens: Sequence[int], recipe: str, length: int, fewest_rows: int) -> int:
    """Counts the prompts that were cut. `fewest_rows` are those of the shortest one's result."""
    dropped = 0
    if recipe in RECIPES and RECIPES[recipe].drops:  # its first tokens have no rows
        if fewest_rows >= length:
            return len(tokens)
        dropped = min(tokens) - fewest_rows
    return sum(count > length + dropped for count in tokens)


def cut_in(stored: StoredEmbeddings) -> int | None:
    """Counts a file's cut prompts, if it is ours and says how long they were."""
    about = stored.metadata
    if not {"token_counts", "max_length"} <= about.keys():
        return None
    tokens = json.loads(about["token_counts"])
    rows = json.loads(about.get("row_counts", "[0]"))
    return count_cut(tokens, about["recipe"], int(about["max_length"]), min(rows))


def _histogram(tokens: Sequence[int]) -> list[dict[str, int]]:
    least = min(tokens)
    width = -(-(max(tokens) - min(tokens) + 1) // _BINS)
    counts = Counter((count - least) // width for count in tokens)
    return [
        {"least": least + n * width, "most": least + (n + 1) * width - 1, "prompts": counts[n]}
        for n in range(max(counts) + 1)
    ]


def _size(paths: Sequence[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def _folder(root: Path, record: directory.Record) -> dict[str, Any]:
    folder = directory.Directory(root)
    names = folder.stored_names()
    settings = record.settings
    about: dict[str, Any] = {"kind": "dataset folder", "finished": record.complete}
    about |= {"files": len(names), "stored_bytes": _size([root / name for name in names])}
    rows = folder.manifest()
    if not rows:
        return about
    tokens = [row.tokens for row in rows]
    recipe = settings["recipe"][0]
    length = settings["max_length"]
    there = [row for row in rows if row.file in names]
    about |= {"prompt_count": len(rows), "missing": len(rows) - len(there) or None}
    if there and record.complete:
        shortest = min(there, key=lambda row: row.tokens)
        stored = open_embeddings(root / shortest.file)
        assert stored
        about["model"] = stored.metadata.get("model")
        about["cut"] = count_cut([row.tokens for row in there], recipe, length, stored.shape[1])
    about |= {key: settings[key] for key in ("layers", "max_length", "precision", "dtype")}
    return about | {"recipe": recipe, "tokens": _histogram(tokens)}


def _cache(cache: CachePart) -> dict[str, Any]:
    paths = cache.paths
    about: dict[str, Any] = {"kind": f"cache for {cache.tool}", "files": len(paths)}
    about |= {"stored_bytes": _size(paths), "changed_since": cache.changed or None}
    tokens = list[int]()
    cut = 0
    named = {key: set[str]() for key in ("model", "recipe", "precision")}
    for stored in filter(None, map(open_embeddings, paths)):  # a .pt says nothing of itself
        tokens += json.loads(stored.metadata["token_counts"])
        cut += cut_in(stored) or 0
        for key, values in named.items():
            values.add(stored.metadata[key])
    if not tokens:
        return about
    about |= {key: ", ".join(sorted(values)) for key, values in named.items()}
    return about | {"cut": cut, "tokens": _histogram(tokens)}


def describe_store(root: Path) -> dict[str, Any] | None:
    """Returns None for a path that no job of ours has written to."""
    if not root.is_dir():
        return None
    with naming_read_errors():
        try:
            record = directory.read_record(root)
            if record:
                return _folder(root, record)
            caches = list(map(_cache, caches_in(root, TOOLS)))
        except (KeyError, TypeError, ValueError) as error:
            raise Flux2TEError(f"{root} holds a damaged file or record ({error!r})") from None
    if len(caches) > 1:
        return {"kind": "caches", "caches": caches}
    return next(iter(caches), None)
