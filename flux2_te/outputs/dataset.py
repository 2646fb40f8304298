"""Reads the folders that `flux2-te encode -o DIR/` writes."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from flux2_te.checkpoint.containers.safetensors_header import read_shard_and_metadata
from flux2_te.config.recipes import RECIPES, Recipe
from flux2_te.errors import Flux2TEError
from flux2_te.outputs import directory
from flux2_te.outputs.checksums import checksum
from flux2_te.outputs.directory import MANIFEST, Listed
from flux2_te.outputs.ledger import Ledger

if TYPE_CHECKING:
    from torch import Tensor


def _read_npy(path: Path) -> tuple[Tensor, str]:
    """The embedding, and the checksum of the whole file."""
    import torch

    with path.open("rb") as file:
        array = np.load(file)
        header_size = file.tell() - array.nbytes
        rest = file.read()
        file.seek(0)
        found = checksum([file.read(header_size), array.reshape(-1).data.cast("B"), rest])
    return torch.from_numpy(array)[0], found


def _read_safetensors(path: Path, prompt: str) -> tuple[Tensor, str]:
    """The embedding, and the checksum of the file, which is mapped so that it is read only once."""
    import torch

    tensors, metadata = read_shard_and_metadata(path)
    if json.loads(metadata["prompts"]) != [prompt]:
        raise ValueError("it holds another prompt")
    stored = tensors["prompt_embeds"]
    stored.check("prompt_embeds", stored.shape, may_be_zeros=True)
    whole = torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8)
    values = whole[stored.start : stored.start + stored.size].view(getattr(torch, stored.kind))
    return values.view(stored.shape)[0], checksum([whole.numpy().data])


class EmbeddingFolder(Sequence[Any]):
    """A dataset folder's embeddings. It holds no open file, so DataLoader workers can share it."""

    def __init__(
        self, root: Path, recipe: Recipe, rows: list[Listed], sums: dict[str, tuple[str, ...]]
    ) -> None:
        self._root = root
        self._recipe = recipe
        self._rows = rows
        self._sums = sums
        self._positions = {row.id: position for position, row in enumerate(rows)}

    def __len__(self) -> int:
        return len(self._rows)

    def __contains__(self, id: object) -> bool:
        return id in self._positions

    def __getitem__(self, key: int | str | slice) -> Any:
        """Returns a dict of `id`, `prompt`, `prompt_embeds` and `attention_mask`, or a slice."""
        import torch

        if isinstance(key, slice):
            return EmbeddingFolder(self._root, self._recipe, self._rows[key], self._sums)
        if isinstance(key, str):
            key = self._positions[key]
        id, prompt, name, tokens = self._rows[key]
        embeds = self._read(id, prompt, name)
        mask = torch.from_numpy(self._recipe.mask([tokens], len(embeds) + self._recipe.dropped)[0])
        return {"id": id, "prompt": prompt, "prompt_embeds": embeds, "attention_mask": mask}

    def _read(self, id: str, prompt: str, name: str) -> Tensor:
        path = self._root / name
        known = self._sums[name]
        try:
            if path.suffix == ".npy":
                embeds, found = _read_npy(path)
            else:
                embeds, found = _read_safetensors(path, prompt)
            if known and found not in known:
                raise ValueError("it does not match its checksum")
            if not known and not embeds[-1].any():  # no real row is all zeros
                raise ValueError("it ends in zeros")
        except (OSError, ValueError, EOFError, KeyError, RuntimeError, Flux2TEError) as error:
            raise Flux2TEError(
                f"cannot read {path}, the embedding of {id!r} ({error}); "
                "run its job again with --check"
            ) from None
        return embeds


def load(folder: str | os.PathLike[str]) -> EmbeddingFolder:
    """The embeddings in `folder`, in input order. A folder whose job is unfinished is refused."""
    root = Path(folder).absolute()
    record = directory.read_record(root)
    if record is None:
        raise Flux2TEError(f"{root} is not a folder of embeddings: it has no {directory.RECORD}")
    if not record.complete:
        raise Flux2TEError(f"the job that writes {root} has not finished; wait, or run it again")
    try:
        recipe = RECIPES[record.settings["recipe"][0]]
        _, rows = directory.read_manifest(root / MANIFEST, record.manifest_sha256)
        if rows is None:
            raise Flux2TEError(
                f"{root / MANIFEST} is not the one that its job wrote: it is cut short or edited. "
                "Delete it, and run the job again"
            )
        stray = [row.file for row in rows if not directory.FILE_NAME.fullmatch(row.file)]
        if stray:
            raise ValueError(f"{stray[0]} is not a name that flux2-te gives")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Flux2TEError(f"cannot read {root / MANIFEST}: {error!r}") from None
    ledger = Ledger(root)
    sums = {row.file: ledger.checksums(row.file) for row in rows}
    return EmbeddingFolder(root, recipe, rows, sums)
