"""Which existing files `-o FILE` may replace."""

from pathlib import Path

from flux2_te.checkpoint.shard import read_shard
from flux2_te.config.recipes import MAX_LENGTH
from flux2_te.config.shapes import PUBLISHED
from flux2_te.errors import Flux2TEError
from flux2_te.outputs.formats import FORMATS
from flux2_te.outputs.stored import EMBEDDING_NAMES, open_embeddings
from flux2_te.spec import Spec


def _is_embedding(path: Path, spec: Spec) -> bool:
    if path.suffix.lower() == ".safetensors":
        if FORMATS["safetensors"].data_size(str(path)) is not None:  # ours, even if it is cut
            return True
        if not read_shard(path).keys() <= {*EMBEDDING_NAMES, "attention_mask", "text_ids"}:
            return False
    if (stored := open_embeddings(path)) is None:
        return False
    _, rows, width = stored.shape  # all that a .npy says of itself
    return (
        stored.tensor is not None
        or (rows, width) in [(MAX_LENGTH, 3 * config.hidden) for config in PUBLISHED.values()]
        or (width == spec.width and rows >= spec.tokenize.count([""])[0] - spec.recipe.dropped)
        or (rows == spec.length and width % spec.config.hidden == 0)
    )


def refuse_replacing_others(path: Path, spec: Spec) -> None:
    try:
        if not (path.is_file() and path.stat().st_size) or _is_embedding(path, spec):
            return
    except (OSError, Flux2TEError):
        pass  # such as a model whose download has not ended
    raise Flux2TEError(
        f"-o {path} exists and is no embedding, so it is not replaced. "
        "Choose another name, or pass --overwrite"
    )
