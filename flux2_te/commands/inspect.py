"""`flux2-te inspect`."""

import json
import math
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import typer

from flux2_te.checkpoint.containers.folder import NoConfig
from flux2_te.commands.describe import describe_embeddings, describe_model, describe_service
from flux2_te.commands.describe_store import describe_store
from flux2_te.commands.flags import switch, with_model_flags
from flux2_te.config.options import Options, is_url, user_path
from flux2_te.errors import Flux2TEError, printable, size_text
from flux2_te.outputs.stored import open_embeddings
from flux2_te.outputs.tool_caches import in_a_cache
from flux2_te.prompts.kinds import IMAGES
from flux2_te.tools.known import TOOLS

_BARS = "▁▂▃▄▅▆▇█"
_PLAIN_BARS = "12345678"
_COLUMNS = 64
_BAR_WIDTH = 40
_TEXT_ENDINGS = (".txt", ".csv", ".tsv", ".jsonl", ".parquet", ".tar")
_LABELS = {  # for the keys of --json that do not read as they are
    "published_shape": "Same shape as",
    "config": "Architecture",
    "layers": "Hidden states",
    "max_length": "Most rows",
    "layers_needed": "Layers in use",
    "matrices": "Weight matrices",
    "stored_bytes_needed": "Read from disk",
    "loaded_bytes_needed": "Layers, once loaded",
    "stored_bytes": "Size",
    "prompt_count": "Prompts",
    "cut": "Cut prompts",
    "missing": "Prompts with no file",
    "changed_since": "Changed by others",
    "dtype": "Stored as",
    "backend": "Ops",
    "graphs": "CUDA graphs",
    "tokenizer_sha256": "Tokenizer's hash",
}


def _picture(norms: list[float | None]) -> str:
    """The largest norm in each stretch of rows, on a log scale. "_" is zero, "!" not finite."""
    usual = [norm for norm in norms if norm] or [1.0]
    heights = _BARS if sys.stdout.encoding.lower().startswith("utf") else _PLAIN_BARS
    least = min(usual)
    most = max(usual)
    step = -(-len(norms) // _COLUMNS)
    bars = ""
    for first in range(0, len(norms), step):
        some = [norm for norm in norms[first : first + step] if norm is not None]
        if len(some) < len(norms[first : first + step]):
            bars += "!"
        elif not max(some):
            bars += "_"
        else:
            height = math.log(max(some) / least) / (math.log(most / least) or 1)
            bars += heights[round(height * (len(heights) - 1))]
    return f"{bars} {least:.3g} to {most:.3g}"


def _value(key: str, value: Any) -> str:
    if key == "config":
        return (
            f"{value['family']}, {value['depth']} layers of width {value['hidden']:,}, "
            f"{value['heads']} heads, {value['vocabulary']:,} tokens, rope theta {value['theta']:g}"
        )
    if "bytes" in key:
        return size_text(value)
    if isinstance(value, dict):
        return ", ".join(f"{count:,} in {kind}" for kind, count in value.items())
    if isinstance(value, list):
        return ", ".join(map(str, value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,}" if isinstance(value, int) else str(value)


def _rows(about: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yields the table's labels and values."""
    for key, value in about.items():
        if key == "row_norms":
            yield "Row norms", "of the first prompt, from row 0, on a log scale"
            yield from ((f"  {tap['name']}", _picture(tap["norms"])) for tap in value)
        elif key == "plan":
            yield "On this machine", ""
            for name, about_it in value.items():
                choice = _value(name, about_it["choice"])
                yield f"  {_label(name)}", f"{choice} ({about_it['why']})"
        elif key == "tokens":
            yield "Lengths", "in tokens, with the template"
            most = max(each["prompts"] for each in value)
            for each in value:
                bar = "#" * math.ceil(_BAR_WIDTH * each["prompts"] / most)
                yield f"  {each['least']} to {each['most']}", f"{bar} {each['prompts']:,}".strip()
        elif key == "row_counts":
            yield "Rows of a prompt", f"{min(value)} to {max(value)}"
        elif key == "prompts":
            yield from (("Prompt", repr(prompt)) for prompt in value[:5])
            if value[5:]:
                yield "", f"and {len(value) - 5:,} more"
        elif key == "caches":
            yield from (row for cache in value for row in _rows(cache))
        elif value is not None:
            yield _label(key), _value(key, value)


def _label(key: str) -> str:
    return _LABELS.get(key, key.replace("_", " ").capitalize())


def _table(about: dict[str, Any]) -> str:
    rows = list(_rows(about))
    width = max(len(label) for label, _ in rows) + 2
    return "\n".join(f"{label:<{width}}{value}".rstrip() for label, value in rows)


def _not_for_inspect(path: Path, held: str) -> Flux2TEError:
    given = f'"{path}"' if " " in str(path) else path
    return Flux2TEError(
        f"{path} holds {held}, and neither a model nor embeddings that flux2-te wrote. To see its "
        f"prompts and their lengths, run: flux2-te encode --file {given} --dry-run"
    )


def _describe_weights(options: Options) -> dict[str, Any]:
    path = user_path(options.model_name)
    if path.is_file() and in_a_cache(path, TOOLS):
        raise Flux2TEError(f"{path} says nothing about itself. Inspect its folder instead")
    if path.is_file() and path.suffix.lower() in _TEXT_ENDINGS:
        raise _not_for_inspect(path, "prompts")
    try:
        return describe_model(options)
    except NoConfig as error:
        if not path.is_dir():
            raise
        weights = [*path.glob("*.gguf"), *path.glob("*.safetensors")]
        if weights:
            advice = f"To inspect one file there, name it, as in {weights[0]}"
            raise Flux2TEError(
                f"{error}, and no embeddings that flux2-te wrote. {advice}"
            ) from None
        endings = (file.suffix.lower() for file in path.rglob("*"))
        if any(ending in IMAGES or ending in _TEXT_ENDINGS for ending in endings):
            raise _not_for_inspect(path, "images or captions") from None
        raise Flux2TEError(f"{error}, and no embeddings that flux2-te wrote") from None


@with_model_flags("model", "tokenizer", "dtype")
def inspect(
    options: Options,
    path: str = typer.Argument(
        ...,
        metavar="PATH",
        help="Whatever --model takes, a file of embeddings, a dataset folder or a cache.",
    ),
    as_json: bool = switch("--json", "Print JSON."),
) -> None:
    """Describe a model and how it would run here, or embeddings that a job wrote."""
    stored = None if is_url(path) else open_embeddings(user_path(path))
    store = None if is_url(path) else describe_store(user_path(path))
    if (stored or store or is_url(path)) and options != Options():
        raise Flux2TEError(f"the model flags apply to weights, and {path} is described as it is")
    if is_url(path):
        about = describe_service(path)
    elif store:
        about = store
    elif stored:
        about = describe_embeddings(stored)
    else:
        about = _describe_weights(replace(options, model=path))
    print(json.dumps(about, indent=1) if as_json else printable(_table(about)))
