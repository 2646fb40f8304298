"""`flux2-te verify`."""

import json
import os
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from flux2_te.checkpoint.containers.synthetic import SHAPES
from flux2_te.checkpoint.hub import is_hub_id
from flux2_te.commands.flags import flag, switch, with_model_flags
from flux2_te.config.options import Options, join_taps
from flux2_te.errors import Flux2TEError, need_extra, printable, warn
from flux2_te.outputs.checksums import is_damaged
from flux2_te.outputs.replacing import open_report
from flux2_te.outputs.stored import StoredEmbeddings, open_embeddings
from flux2_te.runtime.start import settle_precision
from flux2_te.spec import Spec, resolve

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


def _stated_length(about: dict[str, str]) -> int:
    return int(length) if (length := about.get("max_length", "")).isdecimal() else 0


def _model_of(stored: StoredEmbeddings) -> str:
    """Returns the model that made a file. Local weights are noted only by their last name."""
    name = stored.metadata["model"]
    if is_hub_id(name) or name in SHAPES or os.path.exists(name):  # noqa: PTH110 (it never raises)
        return name
    if usual := os.environ.get("FLUX2_TE_MODEL"):
        return usual
    raise Flux2TEError(f"{stored.path} was made with {name}; pass its path with --model")


def _spec_of(stored: StoredEmbeddings, options: Options) -> Spec:
    """Resolves the file's settings. Its layers and padding must be the model's own."""
    about = stored.metadata
    length = _stated_length(about) if "row_counts" in about else stored.shape[1]
    for name, given, stated in (
        ("--max-length", options.max_length, length),
        ("--precision", options.precision, about["precision"]),
    ):
        if given not in (None, "auto", stated):
            raise Flux2TEError(f"{name} {given}: {stored.path} was made with {stated}")
    model = _model_of(stored) if options.model is None else options.model
    recipe = options.recipe or about["recipe"]
    spec = resolve(replace(options, model=model, recipe=recipe, max_length=length), local=True)
    if spec.recipe.name == f"{about['recipe']}-right":
        raise Flux2TEError(
            f"{stored.path} is padded on the left, not on the right. "
            "If that is meant, pass --pad-side left"
        )
    if about["layers"] != join_taps(spec.taps):
        raise Flux2TEError(
            f"{stored.path} holds layers {about['layers']}, not {join_taps(spec.taps)}. "
            f"If that is meant, pass --layers {about['layers']}"
        )
    if stored.shape[2] != spec.width:
        raise Flux2TEError(
            f"{stored.path} is {stored.shape[2]} wide, and this model gives {spec.width}"
        )
    if about.get("model_fingerprint") != spec.fingerprint:
        message = f"{stored.path} was made with other weights than those of {spec.checkpoint.name}"
        warn(message)
    return spec


@with_model_flags("dtype")
def verify(
    options: Options,
    file: Path | None = typer.Argument(
        None, metavar="FILE", help="A stored .safetensors embedding to check."
    ),
    json_path: Path | None = flag("PATH", "Save a report, with the card and versions.", "--json"),
    overwrite: bool = switch("--overwrite", "Let --json replace a file that is no such report."),
) -> None:
    """Compare a few prompts, or a stored file, with transformers in fp32."""
    if overwrite and not json_path:
        raise Flux2TEError("--overwrite needs --json")
    opened = open_report("--json", json_path, _REPORT_MARKS, overwrite) if json_path else None
    with opened or nullcontext():
        report = _check(options, file)
        if opened:
            opened.file.write(json.dumps(report.record(), indent=1).encode() + b"\n")
    if report.failure:
        raise Flux2TEError(report.failure)


def _check(options: Options, file: Path | None) -> "Report":
    """Makes the comparison, and prints its table."""
    stored = open_embeddings(file) if file else None
    if file and not (stored and stored.prompts):
        raise Flux2TEError(
            f"{file} is not a .safetensors file from flux2-te, which has its prompts"
        )
    spec = _spec_of(stored, options) if stored else resolve(options, local=True)

    need_extra("verify", "verify", "transformers")
    from flux2_te.verify.compare import encode_once, judge
    from flux2_te.verify.report import Report

    if stored:
        count = len(stored.prompts)
        some = sorted({n * (count - 1) // 3 for n in range(4)})
        prompts, embeds = [stored.prompts[n] for n in some], stored.rows(some)
        mask = spec.mask(spec.tokenize.count(stored.prompts)).astype("<i8")
        if stored.mask and stored.mask.raw() != mask.tobytes():
            raise Flux2TEError(f"{file}: its attention_mask is not that of its prompts' tokens")
        made_in = replace(options, precision=stored.metadata["precision"]).precision  # checks it
        what = f"{len(some)} of the {count:,} prompts in {file}"
    else:
        prompts, made_in = list(_PROMPTS), settle_precision(spec)
        embeds, what = encode_once(spec, prompts), f"{len(prompts)} prompts"
    damaged = bool(stored and is_damaged(stored))
    report = Report(spec, made_in, judge(spec, prompts, embeds, made_in), damaged)
    print(printable("\n".join([f"checked: {what}, in {made_in}", *report.lines()])))
    return report
