"""Reads the folders that `flux2-te encode -o DIR/` writes."""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flux2_te.config.recipes import RECIPES, Recipe
from flux2_te.errors import Flux2TEError
from flux2_te.outputs.directory import FILE_NAME, MANIFEST, RECORD, read_record


class EmbeddingFolder(Sequence[Any]):
    """Holds no open file, so a DataLoader's workers can share it."""

    def __init__(self, root: Path, recipe: Recipe, rows: list[tuple[str, str, str, int]]) -> None:
        self._root, self._recipe, self._rows = root, recipe, rows
        self._positions = {row[0]: position for position, row in enumerate(rows)}

    def __len__(self) -> int:
        return len(self._rows)

    def __contains__(self, id: object) -> bool:
        return id in self._positions

    def __getitem__(self, key: int | str | slice) -> Any:
        """By position or by id: `id`, `prompt`, `prompt_embeds` [rows, D], `attention_mask`."""
        import torch
        from safetensors import SafetensorError, safe_open

        if isinstance(key, slice):
            return EmbeddingFolder(self._root, self._recipe, self._rows[key])
        id, prompt, name, tokens = self._rows[self._positions[key] if isinstance(key, str) else key]
        path = self._root / name
        try:
            if path.suffix == ".npy":
                embeds = torch.from_numpy(np.load(path))[0]
            else:
                with safe_open(path, "pt") as file:
                    embeds = file.get_tensor("prompt_embeds")[0]
                    prompts = (file.metadata() or {})["prompts"]
                if json.loads(prompts) != [prompt]:
                    raise ValueError("it holds another prompt, so delete it")
        except (OSError, ValueError, EOFError, KeyError, SafetensorError) as error:
            raise Flux2TEError(
                f"cannot read {path}, the embedding of {id!r} ({error}); run its job again"
            ) from None
        mask = torch.from_numpy(self._recipe.mask([tokens], len(embeds))[0])
        return {"id": id, "prompt": prompt, "prompt_embeds": embeds, "attention_mask": mask}


def load(folder: str | os.PathLike[str]) -> EmbeddingFolder:
    """The embeddings in `folder`, in input order. A folder whose job is unfinished is refused."""
    root = Path(folder).absolute()
    record = read_record(root)
    if record is None:
        raise Flux2TEError(f"{root} is not a folder of embeddings: it has no {RECORD}")
    if not record.complete:
        raise Flux2TEError(f"the job that writes {root} has not finished; wait, or run it again")
    try:
        recipe = RECIPES[record.settings["recipe"][0]]
        with (root / MANIFEST).open("rb") as file:
            digest = hashlib.sha256()
            for line in file:
                digest.update(line)
            if digest.hexdigest() not in record.manifest_sha256:
                raise Flux2TEError(
                    f"{root / MANIFEST} is not the one that its job wrote: it is cut short or "
                    "edited. Delete it, and run the job again"
                )
            file.seek(0)
            rows = [(r["id"], r["prompt"], r["file"], r["tokens"]) for r in map(json.loads, file)]
        if stray := [name for _, _, name, _ in rows if not FILE_NAME.fullmatch(name)]:
            raise ValueError(f"{stray[0]} is not a name that flux2-te gives")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Flux2TEError(f"cannot read {root / MANIFEST}: {error!r}") from None
    return EmbeddingFolder(root, recipe, rows)
