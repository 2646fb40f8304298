"""`flux2-te inspect`."""

import json
import math
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import typer

from flux2_te.commands.describe import describe_embeddings, describe_model, describe_service
from flux2_te.commands.flags import switch, with_model_flags
from flux2_te.config.options import Options, is_url, user_path
from flux2_te.errors import Flux2TEError, printable, size_text
from flux2_te.outputs.stored import open_embeddings

_BARS, _PLAIN_BARS = "▁▂▃▄▅▆▇█", "12345678"
_COLUMNS = 64


def _picture(norms: list[float | None]) -> str:
    """The largest norm in each stretch of rows, on a log scale. "_" is zero, "!" not finite."""
    usual = [norm for norm in norms if norm] or [1.0]
    heights = _BARS if sys.stdout.encoding.lower().startswith("utf") else _PLAIN_BARS
    least, most = min(usual), max(usual)
    step, bars = -(-len(norms) // _COLUMNS), ""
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


def _lines(about: dict[str, Any]) -> Iterator[str]:
    for key, value in about.items():
        label = key.replace("_", " ")
        if key == "row_norms":
            yield "row norms of the first prompt, from row 0, on a log scale:"
            yield from (f"  {tap['name']:<8}{_picture(tap['norms'])}" for tap in value)
        elif key == "plan":
            yield "here it would run with:"
            yield from (f"  {name}: {v['choice']} ({v['why']})" for name, v in value.items())
        elif key == "row_counts":
            yield f"rows of each prompt: {min(value)} to {max(value)}"
        elif key == "prompts":
            yield from (f"prompt: {prompt!r}" for prompt in value[:5])
            if value[5:]:
                yield f"and {len(value) - 5:,} more prompts"
        elif isinstance(value, dict):
            yield f"{label}: {', '.join(f'{name} {each}' for name, each in value.items())}"
        elif value is not None:
            yield f"{label}: {size_text(value) if key.endswith('bytes_needed') else value}"


@with_model_flags("model", "tokenizer", "dtype")
def inspect(
    options: Options,
    path: str = typer.Argument(
        ..., metavar="PATH", help="Whatever --model takes, or a file of embeddings."
    ),
    as_json: bool = switch("--json", "Print JSON."),
) -> None:
    """Describe a model and how it would run here, or a file of embeddings."""
    stored = None if is_url(path) else open_embeddings(user_path(path))
    if (stored or is_url(path)) and options != Options():
        raise Flux2TEError(f"the model flags apply to weights, and {path} is described as it is")
    if is_url(path):
        about = describe_service(path)
    elif stored:
        about = describe_embeddings(stored)
    else:
        about = describe_model(replace(options, model=path))
    print(json.dumps(about, indent=1) if as_json else printable("\n".join(_lines(about))))
