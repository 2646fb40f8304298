"""ComfyUI's `generate` on our decoder, with its own rules for sampling, and its progress bar."""

from collections.abc import Callable, Mapping
from typing import Any

import comfy.utils
import torch

from flux2_te.config.sampling import Sampling
from flux2_te.engine.decoder import Watch
from flux2_te.hosts.trunk.prompt import Prompt, Unsupported

Generate = Callable[[Prompt, Sampling, Watch], list[int]]
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty")
# Of the language model's `generate`. Any other argument must be None, False or empty.
UNDERSTOOD = {*_SAMPLING, "embeds", "do_sample", "max_length", "seed", "stop_tokens"}


def _top_p_keeps_crossing(model: Any) -> bool:
    """Releases differ, so this one is asked to draw from odds of 6 to 4, with a top-p of 0.7."""
    logits = torch.tensor([0.6, 0.4], device="cpu").log().repeat(64, 1)
    drawn = model.sample_token(
        logits,
        temperature=1.0,
        top_k=0,
        top_p=0.7,
        min_p=0.0,
        repetition_penalty=1.0,
        token_history=[],
        generator=torch.Generator().manual_seed(0),
    )
    return bool(drawn.any())


def generate(
    prompt: Prompt, arguments: Mapping[str, Any], model: Any, on_ours: Generate
) -> list[int]:
    """Returns the new tokens. Without sampling, ComfyUI applies no penalty either."""
    positions = arguments.get("position_ids")
    if positions is not None and positions[:, -1].min() != positions[:, -1].max():
        raise Unsupported("text is generated straight after an image")
    chosen = {}
    if arguments["do_sample"] and arguments["temperature"]:
        given = {name: arguments.get(name) for name in (*_SAMPLING, "seed")}
        chosen = {name: value for name, value in given.items() if value is not None}
        chosen["top_p_keeps_crossing"] = _top_p_keeps_crossing(model)
    stops = arguments["stop_tokens"]
    if stops is None:
        stops = model.model.config.stop_tokens
    sampling = Sampling(arguments["max_length"], stops=tuple(stops), as_comfyui=True, **chosen)
    bar = comfy.utils.ProgressBar(sampling.max_new_tokens)
    return on_ours(prompt, sampling, lambda *_: bar.update(1))  # which raises once the user cancels
