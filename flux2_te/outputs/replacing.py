"""Which existing files a flag that names one output file may replace.

A job replaces only what the same input wrote, and anything else needs --overwrite.
"""

import hashlib
import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from flux2_te.checkpoint.containers.safetensors_header import read_shard_and_metadata
from flux2_te.config.recipes import MAX_LENGTH
from flux2_te.config.shapes import PUBLISHED
from flux2_te.errors import Flux2TEError
from flux2_te.outputs.atomic import PendingFile, naming_errors, open_output
from flux2_te.outputs.directory import FILE_NAME, RECORD
from flux2_te.outputs.inputs import noted
from flux2_te.outputs.stored import StoredEmbeddings, open_embeddings
from flux2_te.outputs.tool_caches import in_a_cache
from flux2_te.prompts.prompt import Prompt
from flux2_te.spec import Spec

_NOTE_VERSION = 1
_REPORT_HEAD_BYTES = 4096


def _refusal(flag: str, path: Path, why: str) -> Flux2TEError:
    return Flux2TEError(
        f"{flag} {path} {why}, so it is not replaced. Choose another name, or pass --overwrite"
    )


def _is_free(path: Path) -> bool:
    return not (path.is_file() and path.stat().st_size)


def input_hash(prompts: Sequence[Prompt], folder: Path) -> str:
    """The mark of its input that a stack in `folder` holds. Stdin and a PROMPT have none."""
    sources = {prompt.source for prompt in prompts}
    if "" in sources:
        return ""
    places = sorted(noted(source, folder) for source in sources)
    return hashlib.sha256(ascii(places).encode()).hexdigest()[:16]


def _note_beside(path: Path) -> Path:
    """Returns the hidden file that holds a .npy's input hash, for which it has no room itself."""
    return path.with_name(f".flux2-te-{hashlib.sha256(bytes(Path(path.name))).hexdigest()[:16]}")


def _npy_note(path: Path, input: str) -> dict[str, object]:
    """Builds a .npy's note. The size and the first values tie it to this very file."""
    with path.open("rb") as file:
        start = hashlib.sha256(file.read(2**20)).hexdigest()
    size = path.stat().st_size
    return {"format_version": _NOTE_VERSION, "input": input, "size": size, "start": start}


def note_npy_input(path: Path, input: str) -> None:
    note = _note_beside(path)
    with naming_errors(note), open_output(note) as pending:
        pending.file.write(json.dumps(_npy_note(path, input)).encode())


def _is_from(stored: StoredEmbeddings, input: str) -> bool:
    if stored.tensor is not None:
        return stored.metadata.get("input") == input
    with suppress(OSError, ValueError):
        return json.loads(_note_beside(stored.path).read_bytes()) == _npy_note(stored.path, input)
    return False


def _has_an_embeddings_shape(stored: StoredEmbeddings, spec: Spec) -> bool:
    """Whether a .npy could be an embedding. Its shape is all that it says of itself."""
    _, rows, width = stored.shape
    return (
        (rows, width) in [(MAX_LENGTH, 3 * config.hidden) for config in PUBLISHED.values()]
        or (width == spec.width and rows >= spec.tokenize.count([""])[0] - spec.recipe.dropped)
        or (rows == spec.length and width % spec.config.hidden == 0)
    )


def _why_kept(path: Path, spec: Spec, prompts: Sequence[Prompt]) -> str | None:
    """Why this job may not replace the file, or None if it may."""
    stored = open_embeddings(path)
    if stored is None:
        return "exists and is no embedding"
    if stored.tensor is not None:
        names = read_shard_and_metadata(path)[0].keys()
        if not stored.prompts or not names <= {"prompt_embeds", "attention_mask", "conditioning"}:
            return "was not written by `flux2-te encode -o FILE`"
        if set(stored.prompts) <= {prompt.text for prompt in prompts}:
            return None
    input = input_hash(prompts, path.parent)
    if input and _is_from(stored, input):
        return None
    if stored.tensor is None and not _has_an_embeddings_shape(stored, spec):
        return "exists and is no embedding"
    if stored.shape[0] == len(prompts) == 1:
        return None
    held = "one prompt" if stored.shape[0] == 1 else f"{stored.shape[0]:,} prompts"
    return f"holds {held}, and nothing shows that this input wrote it"


def refuse_replacing_others(
    path: Path, spec: Spec, prompts: Sequence[Prompt], tools: Collection[str]
) -> None:
    """Raises unless `-o path` is free, or holds nothing that this job would lose."""
    if _is_free(path):
        return
    in_a_dataset = FILE_NAME.fullmatch(path.name) and (path.parent / RECORD).exists()
    if in_a_dataset or in_a_cache(path, tools):
        raise _refusal("-o", path, "is a part of the cache in its folder")
    try:
        why = _why_kept(path, spec, prompts)
    except (OSError, Flux2TEError):  # such as a model whose download has not ended
        why = "exists and is no embedding that can be read"
    if why:
        raise _refusal("-o", path, why)


def open_report(flag: str, path: Path, marks: Collection[bytes], overwrite: bool) -> PendingFile:
    """Opens a report or a chart. It replaces only one whose start holds all of `marks`."""
    with naming_errors(path):
        if not (overwrite or _is_free(path)):
            with path.open("rb") as file:
                head = file.read(_REPORT_HEAD_BYTES)
            if not all(mark in head for mark in marks):
                raise _refusal(flag, path, f"exists and was not written by this command's {flag}")
    return open_output(path)
