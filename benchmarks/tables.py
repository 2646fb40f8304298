"""Rewrites the docs' tables and chart from `results/`: python -m benchmarks.tables.

A table stands between `<!-- table: NAME -->` and `<!-- end -->`. NAME is a file in `results/`, or
one of the tables below that are put together from such files. The pages leave out the columns in
`LEFT_OUT` and the ratios in brackets, which the files still hold.
"""

import json
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

ROOT = Path(__file__).parents[1]
PAGES = (ROOT / "README.md", ROOT / "docs/performance.md")
PEAK = "GPU peak, GiB"
OURS, MATMULS = "flux2-te bf16", "bare matmuls"
RATIO = re.compile(r" \(\d+\.\d+\)$")  # after a figure, as in "1.78 (0.48)"

Rows = list[dict[str, Any]]


def result(name: str) -> dict[str, Any]:
    return json.loads((ROOT / f"benchmarks/results/{name}.json").read_bytes())


def timings(name: str) -> dict[tuple[str, int], dict[str, Any]]:
    return {(row["name"], row["prompts"]): row for row in result(name)["whole_prompts"]}


def ms(row: dict[str, Any]) -> float:
    return row["seconds_per_prompt"] * 1e3


def klein() -> Rows:
    times = timings("klein")
    return [
        {
            "klein-4b": name,
            "One prompt, ms": ms(times[name, 1]),
            "In a job, ms a prompt": ms(times[name, 16]),
        }
        for name in ("diffusers", "compiled", MATMULS, OURS, "flux2-te fp8", "flux2-te int8")
    ]


def library() -> Rows:
    columns = {"Ours": "seconds", "Eager torch": "torch_seconds", "Compiled": "compiled_seconds"}
    return [
        {"Call, in microseconds": row["name"]}
        | {title: row[key] and row[key] * 1e6 for title, key in columns.items()}
        for row in result("klein")["library"]["bf16"]
        if "BHSD" not in row["name"]  # the order of the axes hardly changes the time
    ]


def headline() -> Rows:
    theirs, ours, _ = result("dataset")["rows"]
    _, own, streamed, _ = result("ai_toolkit")["rows"]  # its page quantises the encoder by default
    in_diffusers = [row["A later prompt, ms"] for row in result("stand_in")["rows"]]
    load_clip, node, _ = (row["A new prompt, s"] for row in result("comfyui")["rows"][-3:])
    caching = f"Caching {ours['Prompts']:,} captions, start to end"
    cases = [
        (
            "ai_toolkit",
            "GPU peak of a LoRA's training in ai-toolkit, with `--gpu-memory none`",
            own[PEAK],
            streamed[PEAK],
            "GiB",
        ),
        (
            "comfyui",
            "One new prompt in ComfyUI, with 12 GB",
            load_clip,
            float(node.split()[0]),
            "s",
        ),
        ("stand_in", "One new prompt in a diffusers pipeline", *in_diffusers, "ms"),
        ("dataset", caching, theirs["Seconds"], ours["Seconds"], "s"),
    ]
    return [
        {"klein-4b": what, "Without flux2-te": f"{a:.3g} {unit}", "With it": f"{b:.3g} {unit}"}
        | {"Measured on": result(name)["device"].split()[1]}
        for name, what, a, b, unit in cases
    ]


def int8() -> Rows:
    """Leaves the times in bf16 and FP8 to `klein`, and gives ratios to this run's."""
    _, bf16, _, *rows = result("int8")["rows"]
    return [
        {"klein-4b": row["klein-4b"]}
        | {
            f"{case}, times our bf16": row[f"{case}, ms"] / bf16[f"{case}, ms"]
            for case in ("One prompt", "A job")
        }
        for row in rows
    ]


JOINED = {make.__name__: make for make in (klein, int8, library, headline)}
LEFT_OUT = {
    "recipes": ("The job's bare matmuls",),
    "decoding": ("Times the reading", "Peak under a cap of 6.5 GiB"),
    "krea": ("Rows of its conditioning", "Times as fast"),
    "start": ("Relative to the first row",),
    "memory": ("With the embedding table",),
    "packed": ("Times the copy",),
    "ai_toolkit": ("First step, s",),
    "ai_toolkit_page": ("With mapped files, GiB", "In the second epoch, ms"),
    "ai_toolkit_edit": ("Model", "With mapped files, GiB"),
    "stand_in": ("Relative to the first row",),
    "fallback": ("A plain call and such a one, ms", "Their GPU peak, GiB"),
    "comfyui": (
        "The slowest of those, s",
        "To its latent, s",
        "Main memory, GiB",
        "The first 32 tokens, s",
    ),
    "comfyui_large_card": (
        "The slowest of those, s",
        "The first 32 tokens, s",
        "32 tokens again, s",
    ),
    "largest": ("The first prompt, s", "With the image model", "Its copy, s", "Times the copy"),
    "dataset": ("Prompts a second",),
    "workers": ("After the last, s",),
}


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 or value == 0 else f"{value:#.3g}"
    if isinstance(value, int):
        return f"{value:,}"
    return RATIO.sub("", str(value or ""))


def table(name: str) -> str:
    rows = JOINED[name]() if name in JOINED else result(name)["rows"]
    rows = [{key: row[key] for key in row if key not in LEFT_OUT.get(name, ())} for row in rows]
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(map(cell, row.values()) for row in rows)]
    text = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    if name == "headline":  # a column names the machines
        return text
    source = "klein" if name == "library" else name
    return f"{text}\nMeasured by `{source}` on {result(source)['device']}.\n"


def with_tables(page: str) -> str:
    marked = r"(?s)(<!-- table: (\S+) -->\n).*?(<!-- end -->)"
    return re.sub(marked, lambda found: found[1] + table(found[2]) + found[3], page)


def draw_chart() -> None:
    from flux2_te.bench.prompts import PromptRow
    from flux2_te.bench.report import draw_report

    report: Any = SimpleNamespace(**result("klein"))
    report.whole_prompts = [PromptRow(**row) for row in report.whole_prompts]
    with (ROOT / "docs/performance.png").open("wb") as file:
        draw_report(report, file, "png", "Drawn from benchmarks/results/klein.json")


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(with_tables(path.read_text("utf-8")), "utf-8")
    draw_chart()
