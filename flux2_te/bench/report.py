"""A benchmark's report as tables and as a chart."""

from collections.abc import Iterator
from typing import BinaryIO

from rich import box
from rich.console import Console
from rich.table import Table

from flux2_te.bench.choices import DIFFUSERS, best
from flux2_te.bench.kernels import KernelRow
from flux2_te.bench.prompts import MATMULS, WEIGHT_READ
from flux2_te.bench.run import Report

_KERNEL_COLUMNS = """
Each kernel is checked, and then timed alone.
  prompts      how many are in the batch
  us           microseconds for one call; torch us is the same work in plain torch
  compiled us  the same under torch.compile, with --peers
  rate         the bytes moved or the arithmetic done in a second
  ceiling      that rate as a share of this machine's plain copy or matmul
  error        the relative difference from torch's result"""
_PROMPT_COLUMNS = """Whole prompts are timed from their text to their embeddings.
  x matmuls    the time as a multiple of the model's bare matmuls; near 1 is the limit
  x read       the time as a multiple of one read of the weights
  differs by   the mean relative difference from flux2-te's first result"""


def _table(first: str, *others: str) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in others:
        table.add_column(heading, justify="right")
    return table


def _small(error: float | None) -> str:
    return "-" if error is None else f"{error:.1e}"


def _timings(row: KernelRow, *peers: float | None) -> list[str]:
    times = ["-" if each is None else f"{each * 1e6:,.1f}" for each in (row.seconds, *peers)]
    rate = ["-", "-"]
    if row.rate is not None:
        rate = [f"{row.rate:,.{0 if row.rate >= 10 else 2}f} {row.unit}", f"{row.share:.0%}"]
    return [times[0] if row.seconds else "WRONG", *times[1:], *rate, _small(row.error)]


def print_report(report: Report) -> None:
    console = Console(markup=False, highlight=False, emoji=False, width=200)  # no row wraps
    for line in advice_lines(report):
        console.print(line, soft_wrap=True)
    console.print(f"\nDetails for {report.model} on {report.device}, {report.backend} backend")
    console.print(f"prompts: {report.prompts}, median {report.median_tokens:g} tokens")
    console.print(_KERNEL_COLUMNS)
    for precision, rows in report.kernels.items():
        limits = report.ceilings[precision]
        console.print(
            f"\n{precision} ceilings: copy {limits.bytes_per_second / 1e9:,.0f} GB/s, "
            f"matmul {limits.flops_per_second / 1e12:,.4g} TFLOP/s"
        )
        table = _table("kernel", "prompts", "us", "torch us", "rate", "ceiling", "error")
        for row in rows:
            timings = _timings(row, row.torch_seconds)
            table.add_row(row.name, str(row.prompts), *timings)
        console.print(table)
    for precision, parts in report.library.items():
        headings = ("us", "torch us", "compiled us", "rate", "ceiling", "error")
        table = _table(f"flux2_te.kernels, {precision}", *headings)
        for part in parts:
            table.add_row(part.name, *_timings(part, part.torch_seconds, part.compiled_seconds))
        console.print(table)
    console.print(_PROMPT_COLUMNS)
    table = _table("whole prompts", "prompts", "ms a prompt", "x matmuls", "x read", "differs by")
    for whole in report.whole_prompts:
        table.add_row(
            whole.name,
            str(whole.prompts),
            f"{whole.seconds_per_prompt * 1e3:,.2f}",
            f"{whole.times_matmuls:.3f}",
            f"{whole.times_weight_read:.2f}",
            _small(whole.difference),
        )
    console.print(table)


def advice_lines(report: Report) -> Iterator[str]:
    """Yields what an owner needs in order to choose a precision, in a form that is fit to post."""
    if report.model.startswith("tiny"):
        yield "This shape is too small to choose a precision by. For that, pass --shape klein-4b."
    elif precision := best(report.choices):
        yield f"Use --precision {precision}: no other is much faster with nearly its accuracy."
    about = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    yield f"One prompt with {report.model} on {report.device} ({about}):"
    theirs = next((c.seconds for c in report.choices if c.name == DIFFUSERS), None)
    for choice in report.choices:
        if choice.seconds is None:
            yield f"  {choice.name} was not timed: {choice.obstacle}"
            continue
        facts = [f"{choice.seconds * 1e3:,.1f} ms"]
        if choice.peak_bytes:
            facts.append(f"{choice.peak_bytes / 2**30:.1f} GiB of GPU memory")
        if choice.is_streamed:
            facts.append("with layers streamed")
        if theirs and choice.name != DIFFUSERS:
            facts.append(f"{theirs / choice.seconds:.1f} times as fast as diffusers")
        yield f"  {choice.name}: {', '.join(facts)}"


def draw_report(report: Report, file: BinaryIO, kind: str, description: str) -> None:
    from matplotlib.figure import Figure

    sizes = sorted({row.prompts for row in report.whole_prompts})
    figure = Figure(figsize=(9, 2.6), dpi=110, layout="constrained")
    title = f"{report.model} on {report.device}: ms a prompt, lower is better"
    figure.suptitle(title, parse_math=False)
    for place, size in enumerate(sizes, 1):
        rows = [row for row in report.whole_prompts if row.prompts == size]
        rows = [row for row in rows if row.name != WEIGHT_READ]
        rows.sort(key=lambda row: row.seconds_per_prompt, reverse=True)
        axes = figure.add_subplot(1, len(sizes), place)
        colours = [
            "#d95f02" if "flux2-te" in row.name else "#444444" if row.name == MATMULS else "#aaaaaa"
            for row in rows
        ]
        times = [row.seconds_per_prompt * 1e3 for row in rows]
        axes.bar_label(axes.barh([row.name for row in rows], times, color=colours), fmt=" %.2f")
        axes.set(title="one prompt" if size == 1 else f"batch of {size}", xticks=[])
        axes.margins(x=0.18)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(file, format=kind, metadata={"Description": description})
