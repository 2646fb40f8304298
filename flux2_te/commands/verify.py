"""`flux2-te verify`."""

import json
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from flux2_te.commands.flags import flag, switch, with_model_flags
from flux2_te.config.options import Options
from flux2_te.errors import Flux2TEError, naming_read_errors, need_extra, printable
from flux2_te.outputs.directory import read_record
from flux2_te.outputs.replacing import open_report
from flux2_te.outputs.tool_caches import caches_in
from flux2_te.spec import resolve
from flux2_te.text.local import settle_precision
from flux2_te.tools.known import TOOLS
from flux2_te.tools.simpletuner import SIMPLETUNER
from flux2_te.verify.pickled_sample import from_pickles
from flux2_te.verify.sample import Sample, from_cache, from_file, from_folder

if TYPE_CHECKING:
    from flux2_te.verify.report import Report

_REPORT_MARKS = (b'{\n "format_version": ', b'\n "passed": ', b'\n "model_fingerprint": ')
# Of several lengths, since a pad row's value depends on where the text ends.
_PROMPTS = (
    "",
    "a red fox in the snow",
    'A café window at night, with a neon sign that reads "OPEN 24/7", rain on the glass, 35mm film',
    "An overhead view of a workbench. On the left lie three brass gears and a cracked watch; "
    "on the right, a notebook is open at a drawing of a heron. Morning light falls through a "
    "dusty skylight, and a grey cat sleeps on a coil of rope, half hidden behind a green toolbox.",
)


@with_model_flags("dtype")
def verify(
    options: Options,
    file: Path | None = typer.Argument(
        None, metavar="PATH", help="A .safetensors embedding, a dataset folder or a cache to check."
    ),
    json_path: Path | None = flag("PATH", "Save a report, with the card and versions.", "--json"),
    overwrite: bool = switch("--overwrite", "Let --json replace a file that is no such report."),
) -> None:
    """Compare a few prompts, or some stored embeddings, with transformers in fp32."""
    if overwrite and not json_path:
        raise Flux2TEError("--overwrite needs --json")
    opened = open_report("--json", json_path, _REPORT_MARKS, overwrite) if json_path else None
    with opened or nullcontext():
        report = _check(options, file)
        if opened:
            opened.file.write(json.dumps(report.record(), indent=1).encode() + b"\n")
    if report.failure:
        raise Flux2TEError(report.failure)


def _sample(path: Path, options: Options) -> Sample:
    if not path.is_dir():
        return from_file(path, options)
    record = read_record(path)
    if record:
        return from_folder(path, record, options)
    for cache in caches_in(path, TOOLS):
        if cache.paths and cache.tool == SIMPLETUNER.name:
            return from_pickles(path, cache, options)
        if cache.paths:
            return from_cache(path, cache.paths, options)
    raise Flux2TEError(
        f"{path} holds no embeddings that flux2-te wrote. To check a model, pass it as --model"
    )


def _check(options: Options, path: Path | None) -> "Report":
    """Makes the comparison, and prints its table."""
    with naming_read_errors():
        sample = _sample(path, options) if path else None
    spec = sample.spec if sample else resolve(options, local=True)

    need_extra("verify", "verify", "transformers")
    from torch.nn.utils.rnn import pad_sequence

    from flux2_te.verify.compare import encode_once, judge
    from flux2_te.verify.report import Report

    if sample is None:
        prompts = list(_PROMPTS)
        precision = settle_precision(spec)
        embeds = list(encode_once(spec, prompts))
        sample = Sample(spec, prompts, embeds, precision, f"{len(prompts)} prompts")
    stacked = pad_sequence(list(sample.embeds), batch_first=True)
    judgement = judge(spec, sample.prompts, stacked, sample.precision)
    report = Report(spec, sample.precision, judgement, sample.is_damaged)
    print(printable("\n".join([f"checked: {sample.what}, in {sample.precision}", *report.lines()])))
    return report
