"""What one process does in a job that writes a folder: load the model, encode and store.

The plain job and every Ray worker run this same code.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from flux2_te.checkpoint.identity import WeightFiles
from flux2_te.outputs.contents import FORMAT_VERSION, Contents
from flux2_te.spec import Spec
from flux2_te.text.loading import load_embedder


class Task(NamedTuple):
    """One text to encode, and the files under the job's folder that it goes into."""

    text: str
    tokens: int
    names: Sequence[str]
    key: str = ""  # a hash of the text and the settings, where the names are not one
    inputs: Sequence[Sequence[str]] = ()  # that need each name, for a ledger


# Writes a task's files under a folder, given the embedding's bytes. It must pickle.
Store = Callable[[Path, Task, Contents, memoryview], None]


def settings_of(spec: Spec, digests: dict[str, str]) -> dict[str, Any]:
    """All that decides a file's values but its text. A change here renames every user's files.

    `digests` is the folder's note of the weights' digest, and is brought up to date.
    """
    config = spec.config
    recipe = spec.recipe
    options = spec.options
    sizes = ("heads", "kv_heads", "head_size", "eps", "theta")
    return {
        "format_version": FORMAT_VERSION,
        "weights_sha256": spec.weights_sha256(digests),
        "config": {key: getattr(config, key) for key in sizes} | config.variations,
        "tokenizer_sha256": spec.tokenize.sha256,
        "recipe": [recipe.name, recipe.before, recipe.after, recipe.pad_token],
        "layers": list(spec.taps),
        "max_length": spec.length,
        "precision": options.precision,
        "dtype": options.dtype,
    }


@dataclass(frozen=True)
class Destination:
    """Where a job's files go and how they are written, in a form that another process can take."""

    root: Path
    store: Store
    settings: dict[str, Any]
    digests: dict[str, str]  # weight files' stamps -> their digest, so that none is read twice


class Writer:
    def __init__(self, spec: Spec, destination: Destination, count: int) -> None:
        """Loads the model for at most `count` tasks."""
        self._spec = spec
        self._destination = destination
        self._weights = WeightFiles(spec.tensors)
        self._embedder = load_embedder(spec, count, owns_process=True)

    def write(
        self, tasks: Sequence[Task], advance: Callable[[int], object] = lambda count: None
    ) -> None:
        def write_one(number: int, data: memoryview) -> None:
            task = tasks[number]
            to = self._destination
            self._weights.check_unchanged()  # the embeddings stay mapped, and streamed layers too
            to.store(to.root, task, Contents(self._spec, [task.text], [task.tokens]), data)

        self._embedder.stream([task.text for task in tasks], write_one, advance)
