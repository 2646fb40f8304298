"""What one process does in a job that writes a folder: load the model, encode and store.

The plain job and every Ray worker run this same code.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from flux2_te.checkpoint.identity import WeightFiles
from flux2_te.config.options import Options
from flux2_te.outputs.contents import FORMAT_VERSION, Contents
from flux2_te.runtime.startup import load_for_job
from flux2_te.spec import Spec


class Task(NamedTuple):
    """One text to encode, and the files under the job's folder that it goes into."""

    text: str
    tokens: int
    names: Sequence[str]
    key: str = ""  # a hash of the text and the settings, where the names are not one


# Writes a task's files under a folder, given the embedding's bytes. It must pickle.
Store = Callable[[Path, Task, Contents, memoryview], None]


def settings_of(spec: Spec, weights_sha256: str, options: Options) -> dict[str, Any]:
    """All that decides a file's values but its text. A change here renames every user's files."""
    config, recipe = spec.config, spec.recipe
    sizes = ("heads", "kv_heads", "head_size", "eps", "theta")
    return {
        "format_version": FORMAT_VERSION,
        "weights_sha256": weights_sha256,
        "config": {key: getattr(config, key) for key in sizes} | config.variations,
        "tokenizer_sha256": spec.tokenizer_sha256,
        "recipe": [recipe.name, recipe.before, recipe.after, recipe.pad_token],
        "layers": list(spec.taps),
        "max_length": spec.max_length,
        "precision": options.precision,
        "dtype": options.dtype,
    }


@dataclass(frozen=True)
class Order:
    """All that another process needs to write the same files."""

    options: Options  # with the precision and the dtype settled
    root: Path
    settings: dict[str, Any]
    digests: dict[str, str]  # weight files' stamps -> their digest, so that none is read twice

    def blank(self, spec: Spec) -> Contents:
        return Contents(spec, self.settings["precision"], self.settings["dtype"], [""], [0])


class Writer:
    def __init__(self, spec: Spec, order: Order, store: Store, count: int) -> None:
        """`count` is how many tasks there will be at most."""
        self._root, self._blank, self._store = order.root, order.blank(spec), store
        self._weights = WeightFiles(spec.tensors)
        engine = load_for_job(spec, order.options, count)
        from flux2_te.runtime.pipeline import Pipeline

        self._pipeline = Pipeline(engine)

    def write(self, tasks: Sequence[Task], advance: Callable[[int], object] = int) -> None:
        def write_one(number: int, data: memoryview) -> None:
            task = tasks[number]
            contents = replace(self._blank, prompts=[task.text], token_counts=[task.tokens])
            self._weights.check_unchanged()  # the embeddings stay mapped, and streamed layers too
            self._store(self._root, task, contents, data)

        self._pipeline.encode([task.text for task in tasks], write_one, advance)
