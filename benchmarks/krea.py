"""Krea 2's official workflow up to its conditioning (Linux): krea.py COMFYUI WORKFLOW FOLDER.

FOLDER holds the random encoder under the workflow's name for it, and klein-4b-image.safetensors,
which takes the image model's place on the card between prompts. The rest is as in comfyui.py.

The card has 16 GB. Our first prompt includes loading and compiling, and our later time is the
median of three. Load CLIP is timed on one prompt, after a short one that loads it.
"""

import json
import statistics
import sys
import time
from pathlib import Path

from benchmarks.comfyui import OURS, THEIRS, small_card, started
from benchmarks.in_comfyui import held, load_clip, node, sample

CARD = 16
# The limit of tokens for each prompt, where it is not the workflow's. Load CLIP takes a minute for
# a whole prompt, so its first one, which loads it, is cut short and not reported.
LIMITS = {OURS: (None, None, None, None), THEIRS: (8, None)}
SETTINGS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed")


def defaults_of(workflow: Path) -> dict[str, list]:
    """Returns each node's values, by its title or else its type."""
    (graph,) = json.loads(workflow.read_bytes())["definitions"]["subgraphs"]
    return {each.get("title", each["type"]): each["widgets_values"] for each in graph["nodes"]}


def condition(
    loader: str, defaults: dict[str, list], number: int, limit: int | None
) -> tuple[float, int]:
    """Returns the seconds from a prompt to its conditioning, and that one's count of rows."""
    began, (file, kind, _) = time.perf_counter(), defaults["CLIPLoader"]
    if "clip" not in held:
        load_clip(loader == OURS, file, kind)
    (system,), (user,) = (defaults[f"Text String ({who} Prompt)"] for who in ("System", "User"))
    _, most, mode, *values, presence, thinking, has_template = defaults["TextGenerate"]
    sampling = dict(
        zip(SETTINGS, values, strict=True), sampling_mode=mode, presence_penalty=presence
    )
    how = {"sampling_mode": sampling, "thinking": thinking, "use_default_template": has_template}
    prompt, most = f"{system}{number}. {user}", limit or most
    text = node("TextGenerate", clip=held["clip"], prompt=prompt, max_length=most, **how)
    rows = node("CLIPTextEncode", clip=held["clip"], text=text)[0][0]
    seconds = time.perf_counter() - began
    print(f"{loader} took {seconds:.2f} s, for {rows.shape[1]} rows", flush=True)
    sample("klein-4b", 1)
    return seconds, rows.shape[1]


if __name__ == "__main__":
    from benchmarks.record import record

    root, workflow, folder = sys.argv[1:]
    defaults, rows = defaults_of(Path(workflow)), []
    children = started(root, str(Path(folder).absolute()), {loader: loader for loader in LIMITS})
    for loader, child in children.items():
        with small_card(CARD), child:
            (first, _), *later = (
                child.submit(condition, loader, defaults, *each).result()
                for each in enumerate(LIMITS[loader])
            )
        seconds, lengths = map(statistics.median, zip(*later, strict=True))
        first = None if LIMITS[loader][0] else first
        rows.append({"Loader": loader, "The first prompt, s": first, "A later one, s": seconds})
        rows[-1]["Rows of its conditioning"] = lengths
    theirs = rows[1]["A later one, s"]
    record([row | {"Times as fast": theirs / row["A later one, s"]} for row in rows])
