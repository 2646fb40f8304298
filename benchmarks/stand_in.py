"""diffusers' own prompt function on a GPU, with each encoder: stand_in.py MODEL PROMPTS.

The encoders take turns. Each prompt is new, and the card is idle before it.

The time is the median of 30 calls. `TextEncoder` loads its layers and compiles its kernels for the
first prompt.
"""

import statistics
import sys
import time

import torch
from diffusers import Flux2KleinPipeline
from transformers import AutoTokenizer, Qwen3ForCausalLM

from benchmarks.record import record
from flux2_te import TextEncoder
from flux2_te.prompts.read import read_prompts
from flux2_te.verify.accuracy import row_errors

folder, file = sys.argv[1:]
prompts = list(dict.fromkeys(prompt.text for prompt in read_prompts(file)))[:31]
tokenizer = AutoTokenizer.from_pretrained(folder)
encoders = {
    label: kind.from_pretrained(folder, dtype=torch.bfloat16).cuda()
    for label, kind in (("transformers' model", Qwen3ForCausalLM), ("`TextEncoder`", TextEncoder))
}
times = {label: [] for label in encoders}
with torch.no_grad():
    for prompt in prompts:
        results = []
        for label, encoder in encoders.items():
            time.sleep(0.1)
            began = time.perf_counter()
            results.append(Flux2KleinPipeline._get_qwen3_prompt_embeds(encoder, tokenizer, prompt))
            torch.cuda.synchronize()
            times[label].append(time.perf_counter() - began)
        assert row_errors(*results).mean() < 0.1, "the two encoders did not do the same job"
medians = {label: statistics.median(each[1:]) for label, each in times.items()}
record(
    [
        {
            "Encoder": label,
            "First prompt, s": times[label][0],
            "A later prompt, ms": median * 1e3,
            "Relative to the first row": median / medians["transformers' model"],
        }
        for label, median in medians.items()
    ]
)
