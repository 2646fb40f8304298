"""`flux2-te bench`."""

import json
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path

from flux2_te.checkpoint.containers.synthetic import SHAPES
from flux2_te.commands.flags import flag, switch, with_model_flags
from flux2_te.config.options import PRECISIONS, Options, check_choice
from flux2_te.errors import Flux2TEError, need_extra
from flux2_te.outputs.replacing import open_report
from flux2_te.prompts.read import read_prompts

_REPORT_VERSION = 1
_REPORT_MARKS = (b'{\n "format_version": ', b'\n "median_tokens": ')
_CHART = "A chart from flux2-te bench"  # in its metadata


@with_model_flags("model", "layers", "precision", "dtype")
def bench(
    options: Options,
    shape: str | None = flag(
        "NAME",
        f"Random weights of this shape: {', '.join(SHAPES)}. "
        "By default the recipe's on a GPU, and a tiny one elsewhere.",
    ),
    model: str | None = flag("NAME|PATH", "Real weights, in place of --shape."),
    file: str | None = flag("PATH", "Prompts to time, in place of made-up ones."),
    peers: bool = switch("--peers", "Also time diffusers and torch.compile."),
    json_path: Path | None = flag("PATH", "Save everything as JSON.", "--json"),
    plot: Path | None = flag("PATH", "Draw whole prompts as a .png or .svg."),
    overwrite: bool = switch("--overwrite", "Let --json and --plot replace any file."),
    precision: str = flag(
        "|".join(PRECISIONS), "The arithmetic; bf16,int8 times both in one run.", default="auto"
    ),
) -> None:
    """Name the best precision here, and check and time each kernel. Needs no weights."""
    options = replace(options, model=model)
    precisions = list(dict.fromkeys(precision.split(",")))
    for each in precisions:
        check_choice("--precision", each, PRECISIONS)
    if shape is not None:
        check_choice("--shape", shape, SHAPES)
        if model is not None:
            raise Flux2TEError("give either --shape or --model")
    if peers:
        need_extra("--peers", "bench", "transformers", "diffusers")
    if plot:
        check_choice("--plot's ending", plot.suffix.lower(), (".png", ".svg"))
        need_extra("--plot", "bench", "matplotlib")
    if overwrite and not (json_path or plot):
        raise Flux2TEError("--overwrite needs --json or --plot")
    if json_path and plot and json_path.resolve() == plot.resolve():
        raise Flux2TEError(f"--json and --plot both name {plot}")
    texts = [prompt.text for prompt in read_prompts(file)] if file else None
    with ExitStack() as stack:
        saved = drawn = None
        if json_path:
            saved = stack.enter_context(open_report("--json", json_path, _REPORT_MARKS, overwrite))
        if plot:
            drawn = stack.enter_context(open_report("--plot", plot, [_CHART.encode()], overwrite))

        from flux2_te.bench.report import draw_report, print_report
        from flux2_te.bench.run import run_benchmark

        report = run_benchmark(options, shape, precisions, texts, peers)
        print_report(report)
        if saved:
            record = {"format_version": _REPORT_VERSION, **asdict(report)}
            saved.file.write(json.dumps(record, indent=1).encode())
        if drawn:
            draw_report(report, drawn.file, drawn.path.suffix.lower()[1:], _CHART)
    wrong = {row.name for rows in report.kernels.values() for row in rows if not row.seconds}
    wrong |= {row.name for rows in report.library.values() for row in rows if not row.seconds}
    if wrong:
        raise Flux2TEError(
            f"wrong results on this device, so not timed: {'; '.join(sorted(wrong))}"
        )
