"""Any input to a checked list of prompts. The kind follows from the name's ending."""

import os
import sys
import zlib
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path

from flux2_te.errors import Flux2TEError
from flux2_te.prompts.columns import Columns
from flux2_te.prompts.delimited import read_text
from flux2_te.prompts.folders import read_folder
from flux2_te.prompts.json_file import MAX_JSON_CHARACTERS, read_json
from flux2_te.prompts.kinds import refuse_by_ending
from flux2_te.prompts.prompt import Collector, Prompt
from flux2_te.prompts.records import add_records, json_lines, read_parquet
from flux2_te.prompts.shards import read_shard
from flux2_te.prompts.text import Gunzipped, Reading, caption_ending, find_encoding, read_lines


def read_prompts(
    source: str,
    column: str | None = None,
    id_column: str | None = None,
    encoding: str = "utf-8",
    caption_ext: str | None = None,
) -> list[Prompt]:
    """`source` is a file, a folder, or "-" for stdin. All its problems are raised together."""
    columns, found = Columns(column, id_column), Collector()
    reading = Reading(columns, find_encoding(encoding), caption_ending(caption_ext))
    name = "stdin" if source == "-" else source

    def noting(read: Callable[[], None], name: str) -> None:
        try:
            read()
        except (OSError, UnicodeError, EOFError, zlib.error) as error:
            found.problem(f"cannot read {name}: {getattr(error, 'strerror', None) or error}")
        except Flux2TEError as error:
            found.problem(str(error))

    def read_file(path: Path | str) -> None:
        noting(lambda: _read_file(str(path), reading, found), "stdin" if path == "-" else str(path))

    def read_any() -> None:
        if source not in ("", "-") and Path(source).is_dir():
            return read_folder(Path(source), reading, found, read_file)
        read_file(source)

    noting(read_any, name)
    return found.finish(name)


def read_several(sources: Sequence[str], read: Callable[[str], list[Prompt]]) -> list[Prompt]:
    """With more than one, each id begins with its input's path, so that none comes twice."""
    if len(set(map(os.path.realpath, sources))) < len(sources):
        raise Flux2TEError("--file names one input twice")
    if len(sources) == 1:
        return read(sources[0])
    prompts = [
        prompt._replace(id=f"{Path(source).as_posix()}/{prompt.id}")
        for source in sources
        for prompt in read(source)
    ]
    first: dict[str, Prompt] = {}
    for prompt in (
        prompt for prompt in prompts if first.setdefault(prompt.id, prompt) is not prompt
    ):
        raise Flux2TEError(f"{prompt.where} is reached through two --file flags")
    return prompts


def _read_file(source: str, reading: Reading, found: Collector) -> None:
    path, name, columns = Path(source), "stdin" if source == "-" else source, reading.columns
    zipped = path.suffix.lower() == ".gz"
    ending = (Path(path.stem) if zipped else path).suffix.lower()
    refuse_by_ending(name, ".tgz" if zipped and ending == ".tar" else ending)
    if ending == ".tar":
        return read_shard(path, reading, found)
    if reading.caption_ending:
        raise Flux2TEError(f"--caption-ext needs a folder or a .tar file, not {name}")
    if ending == ".parquet" and not zipped:
        return read_parquet(path, columns, found)
    with nullcontext(sys.stdin.buffer) if source == "-" else path.open("rb") as raw:
        file = Gunzipped(raw, name) if zipped else raw
        if ending == ".json":
            lines = read_lines(file, name, reading.encoding, found, MAX_JSON_CHARACTERS)
            return read_json(lines, name, columns, found)
        lines = read_lines(file, name, reading.encoding, found)
        if ending in (".jsonl", ".ndjson"):
            return add_records(json_lines(lines, name, found), name, columns, found)
        read_text(lines, name, ending, columns, found)
