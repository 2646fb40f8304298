"""Where a job's rewrites go: into JSON lines, or into a caption file each."""

import json
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from flux2_te.errors import Flux2TEError, log, printable, shortened, warn
from flux2_te.outputs.atomic import PendingFile, delete, naming_errors, open_output
from flux2_te.prompts.kinds import holds_no_captions
from flux2_te.prompts.prompt import Prompt
from flux2_te.prompts.reading import Reading
from flux2_te.tokenizer.rewrites import Rewrite


class Destination(Protocol):
    folder: Path  # which gets the job's journal
    name: str  # tells this output from the others of that folder

    def prepare(self, finished: Mapping[int, Rewrite]) -> None:
        """Raises unless the output may be written. An earlier run may have written `finished`."""

    def write(self, rewrites: Sequence[Rewrite]) -> None: ...


def print_for_encode(text: str) -> None:
    """Prints text. A pipe gets UTF-8, which `encode` reads, whatever the system's code page."""
    if sys.stdout.isatty():
        print(printable(text), end="")
    else:
        sys.stdout.buffer.write(text.encode())
    sys.stdout.flush()


class JsonLines(Destination):
    """A .jsonl file, or stdout."""

    def __init__(self, prompts: Sequence[Prompt], path: Path | None, overwrite: bool) -> None:
        if path and path.suffix.lower() != ".jsonl":
            raise Flux2TEError(f"-o {path} must end in .jsonl, or in / for a folder of captions")
        if path and path.is_file() and not overwrite:
            raise Flux2TEError(f"{path} exists. Choose another name, or pass --overwrite")
        self._prompts = prompts
        self._path = path
        here = Path() if os.access(".", os.W_OK) else Path(tempfile.gettempdir())
        self.folder, self.name = (path.parent, path.name) if path else (here, "")

    def prepare(self, finished: Mapping[int, Rewrite]) -> None:
        if self._path:
            open_output(self._path).discard()

    def write(self, rewrites: Sequence[Rewrite]) -> None:
        records = (
            {
                "id": old.id,
                "prompt": new.text,
                "original": old.text,
                "unfinished": new.is_unfinished,
            }
            for old, new in zip(self._prompts, rewrites, strict=True)
        )
        text = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
        if self._path is None:
            return print_for_encode(text)
        with open_output(self._path) as pending, naming_errors(self._path):
            pending.file.write(text.encode())
        print(printable(str(self._path)))


def _check_captions(prompts: Sequence[Prompt], source: Path, reading: Reading) -> None:
    are_files = all(prompt.where.lower().endswith(reading.ending.lower()) for prompt in prompts)
    if (
        not (source.is_dir() and are_files and Path(prompts[0].where).is_file())
        or reading.has_records
    ):
        raise Flux2TEError(
            f"only a folder's plain caption files can be written back, and {source} has none. "
            "Write the rewrites with -o FILE.jsonl"
        )


class CaptionFiles(Destination):
    """A file for each caption, at its place under `folder`, with `ending` for its own.

    A file cannot be marked as unfinished, so it then gets the original caption.
    """

    def __init__(
        self,
        prompts: Sequence[Prompt],
        source: Path,
        reading: Reading,
        folder: Path | None,
        ending: str | None,
        overwrite: bool,
    ) -> None:
        _check_captions(prompts, source, reading)
        if ending and holds_no_captions(Path(f"a{ending}").suffix.lower()):
            raise Flux2TEError(f"--output-ext {ending} is no ending for captions")
        self.folder = folder or source
        self.name = ending or ""
        if source.resolve() in self.folder.resolve().parents:
            raise Flux2TEError(
                f"-o {folder} is inside {source}, so its files would be read as captions too. "
                "Choose a folder outside, or use --output-ext"
            )
        self._prompts = prompts
        self._overwrite = overwrite
        self._paths = [self.folder / Path(prompt.where).relative_to(source) for prompt in prompts]
        if ending:
            stems = (str(path)[: -len(reading.ending)] for path in self._paths)
            self._paths = [Path(stem + ending) for stem in stems]
        if len(set(self._paths)) < len(self._paths):
            raise Flux2TEError(f"two captions in {source} differ only in their endings' case")

    def _contents(self, number: int, rewrite: Rewrite) -> bytes:
        return (self._prompts[number].text if rewrite.is_unfinished else rewrite.text).encode()

    def _check_free(self, finished: Mapping[int, Rewrite]) -> None:
        for number, path in enumerate(self._paths):
            if not path.exists():
                continue
            if path.samefile(self._prompts[number].where):
                raise Flux2TEError(
                    f"{path} is an original. Choose another ending or folder, or pass --overwrite "
                    "to replace the originals"
                )
            expected = self._contents(number, finished[number]) if number in finished else None
            if expected is None or path.read_bytes() != expected:
                raise Flux2TEError(
                    f"{path} exists. Choose another ending or folder, or pass --overwrite"
                )

    def prepare(self, finished: Mapping[int, Rewrite]) -> None:
        with naming_errors(self.folder):
            if not self._overwrite:
                self._check_free(finished)
            self.folder.mkdir(parents=True, exist_ok=True)
        several = [prompt.id for prompt in self._prompts if "\n" in prompt.text]
        if several:
            warn(
                f"files of several lines, each of which is rewritten as one caption "
                f"({len(several):,}): {shortened(several, 20)}"
            )

    def write(self, rewrites: Sequence[Rewrite]) -> None:
        for number, (path, rewrite) in enumerate(zip(self._paths, rewrites, strict=True)):
            partial = path.with_name(".flux2-te-caption.partial")
            delete(partial)  # of a killed run
            with naming_errors(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                with PendingFile(path, partial) as pending:
                    pending.file.write(self._contents(number, rewrite))
        log.info("wrote %s captions, such as %s", f"{len(rewrites):,}", self._paths[0])
        count = sum(rewrite.is_unfinished for rewrite in rewrites)
        if count:
            log.info("%d have the original caption. To finish those, raise --max-new-tokens", count)
        print(printable(str(self.folder)))
