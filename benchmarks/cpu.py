"""One prompt on each kind of CPU that this one can be: cpu.py MODEL_FOLDER INT8_FILE PROMPTS.

diffusers' own prompt function runs three new prompts with each encoder, whose file is in the
system's cache. transformers has its quickest dtype, which is bf16 only on a CPU that has it.
`TextEncoder` has its defaults, and INT8 runs from a file in that precision.
"""

import sys
from functools import partial

from benchmarks.cpu_kinds import (
    KINDS,
    WITH_BF16,
    beside_the_first,
    in_child,
    read_ahead,
    time_prompts,
)
from benchmarks.record import record
from flux2_te.prompts.read import read_prompts

THEIRS, OURS, FP32, INT8 = "transformers", "`TextEncoder`", "in fp32", "in INT8"
folder, int8_file, file, *in_this_process = sys.argv[1:]


def measure(who: str, dtype: str) -> None:
    import torch
    from diffusers import Flux2KleinPipeline
    from transformers import AutoTokenizer, Qwen3ForCausalLM

    from flux2_te import TextEncoder

    loaders = {
        THEIRS: partial(Qwen3ForCausalLM.from_pretrained, folder, dtype=dtype),
        OURS: partial(TextEncoder.from_pretrained, folder),
        FP32: partial(TextEncoder.from_pretrained, folder, precision="fp32"),
        INT8: partial(TextEncoder.from_pretrained, int8_file, precision="int8"),
    }
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompts = [prompt.text for prompt in read_prompts(file)[:3]]
    read_ahead(int8_file if who == INT8 else folder)
    embed = Flux2KleinPipeline._get_qwen3_prompt_embeds
    with torch.no_grad():
        time_prompts(lambda: partial(embed, loaders[who](), tokenizer), prompts)


def compare(kind: str) -> list[dict[str, object]]:
    dtype = "bfloat16" if kind == WITH_BF16 else "float32"
    contenders = (THEIRS, OURS, FP32, INT8) if kind == WITH_BF16 else (THEIRS, OURS, INT8)
    figures = {who: in_child("cpu", kind, who, dtype) for who in contenders}
    return beside_the_first(figures, ("CPU", "Encoder"), kind)


if in_this_process:
    measure(*in_this_process)
else:
    record([row for kind in KINDS for row in compare(kind)], gpu=False)
