"""The models whose rows vary, as `flux2-te bench` times them: recipes.py TOKENIZER PROMPT_FILE."""

import sys

from benchmarks.record import record
from flux2_te.bench.prompts import MATMULS, measure_prompts
from flux2_te.checkpoint.containers.synthetic import SHAPES, RandomCheckpoint
from flux2_te.config.options import Options
from flux2_te.config.recipes import RECIPES
from flux2_te.engine.release import release_memory
from flux2_te.prompts.read import read_prompts
from flux2_te.spec import resolve
from flux2_te.text.local import LocalEmbedder

OURS, BATCH = "flux2-te bf16", 16
tokenizer, file = sys.argv[1:]
texts = [prompt.text for prompt in read_prompts(file)]


def measure(recipe: str) -> dict[str, object]:
    release_memory()
    options = Options(tokenizer=tokenizer, recipe=recipe, precision="bf16", batch_size=BATCH)
    checkpoint = RandomCheckpoint(recipe, SHAPES[RECIPES[recipe].trunk])
    counts = [len(tokens.ids) for tokens in resolve(options, checkpoint).tokenize(texts)]
    embedder = LocalEmbedder.loaded(resolve(options, checkpoint))  # its tokenizer has met no prompt
    rows = measure_prompts([embedder], texts, counts, [1, BATCH], with_peers=True)
    ms = {(row.name, row.prompts): row.seconds_per_prompt * 1e3 for row in rows}
    return {
        "Recipe": f"`{recipe}`",
        "One prompt, ms": ms[OURS, 1],
        "Its slowest call": next(r.slowest_call_seconds for r in rows if r.name == OURS) * 1e3,
        "diffusers": ms["diffusers", 1],
        "In a job, ms a prompt": ms[OURS, BATCH],
        "The job's bare matmuls": ms[MATMULS, BATCH],
        "The job in diffusers": ms["diffusers", BATCH],
    }


record([measure(recipe) for recipe in ("z-image", "flux3", "krea-2", "qwen-image-2.1")])
