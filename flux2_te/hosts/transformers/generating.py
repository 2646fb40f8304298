"""transformers' `generate` on our decoder, for the arguments that image pipelines pass."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from flux2_te.config.sampling import Sampling, check_range
from flux2_te.engine.request import NO_TOKEN
from flux2_te.errors import Flux2TEError
from flux2_te.hosts.transformers import processors
from flux2_te.hosts.transformers.images import IMAGE_ARGUMENTS
from flux2_te.hosts.transformers.trace import Trace
from flux2_te.hosts.trunk.prompt import Prompt, Unsupported
from flux2_te.model.sampler import Process

_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}  # transformers' defaults
_UNDERSTOOD = {
    *_SAMPLING,
    *processors.SETTINGS,
    *("inputs", "input_ids", "attention_mask", "do_sample", "repetition_penalty"),
    *("max_new_tokens", "max_length", "bos_token_id", "eos_token_id", "pad_token_id"),
    *("use_cache", "cache_implementation", "transformers_version", "_from_model_config"),
}
_OFF_AT_ONE = ("num_beams", "num_return_sequences", "typical_p", "length_penalty")


def sampling_from(settings: Mapping[str, Any], max_new_tokens: int) -> Sampling:
    """Reads transformers' generation settings. Like it, this draws on torch's global generator."""
    chosen = {name: settings.get(name, default) for name, default in _SAMPLING.items()}
    chosen = {name: value for name, value in chosen.items() if value is not None}
    if settings.get("do_sample"):
        chosen = {"temperature": 1.0, **chosen, "seed": int(torch.randint(2**62, (), device="cpu"))}
    else:
        chosen = {}
    chosen["max_new_tokens"] = max_new_tokens
    chosen["repetition_penalty"] = settings.get("repetition_penalty") or 1.0
    for name, value in chosen.items():
        check_range(name, value, shown=name)
    stops = settings.get("eos_token_id")
    stops = [] if stops is None else torch.as_tensor(stops).flatten().tolist()
    return Sampling(stops=tuple(stops), **chosen)


class Generation(NamedTuple):
    """A call of `generate`."""

    ids: Tensor
    keys: Tensor  # True where they are no padding
    images: dict[str, Any]  # the arguments that describe those, if any
    sampling: Sampling
    pad_id: int
    process: Process | None

    def forward_arguments(self) -> dict[str, Any]:
        """Returns a call of the forward that shows how deep the model is, and any images' rows."""
        if not self.images:
            return {"input_ids": self.ids[:1, :1]}
        return {"input_ids": self.ids, "attention_mask": self.keys.long(), **self.images}

    def prompts(self, trace: Trace) -> list[Prompt]:
        """`trace` is that of `forward_arguments`."""
        if not self.images:
            lines = zip(self.ids, self.keys, strict=True)
            return [Prompt.of_ids(ids[keys].tolist()) for ids, keys in lines]
        if any(prompt.ids[-1] == NO_TOKEN for prompt in trace.prompts):
            raise Unsupported("generate is given a prompt that ends with an image")
        # The repetition penalty counts the images' tokens too. Only a first row's id is looked up.
        prompts = []
        for prompt, ids in zip(trace.prompts, self.ids.cpu().long().numpy(), strict=True):
            is_first = np.arange(len(ids)) == prompt.mask.argmax()
            prompts.append(prompt._replace(ids=np.where(is_first, prompt.ids, ids)))
        return prompts

    def result(self, generated: list[list[int]]) -> Tensor:
        """Returns the given ids, then the new ones, and then padding."""
        longest = max(map(len, generated))
        padded = [new + [self.pad_id] * (longest - len(new)) for new in generated]
        return torch.cat([self.ids, self.ids.new_tensor(padded)], 1)


def _is_on(name: str, value: Any) -> bool:
    if isinstance(value, Tensor):
        return bool(value.any()) or not name.endswith("token_type_ids")
    if value is None:
        return False
    if name.endswith("_token_id"):  # 0 is a token too
        return True
    return value != 1 if name in _OFF_AT_ONE else bool(value)


def read_generation(config: Any, values: tuple[Any, ...], named: Mapping[str, Any]) -> Generation:
    """Reads a call, on top of the model's generation config, or raises `Unsupported`."""
    settings = {name: value for name, value in config.to_diff_dict().items() if value is not None}
    settings |= named
    images = {}
    if any(settings.get(name) is not None for name in IMAGE_ARGUMENTS):
        names = (*IMAGE_ARGUMENTS, "mm_token_type_ids")
        images = {name: settings.pop(name) for name in names if name in settings}
    for name in (n for n, value in settings.items() if n not in _UNDERSTOOD and _is_on(n, value)):
        raise Unsupported(f"generate is given {name}")
    ids = values[0] if values else settings.get("input_ids", settings.get("inputs"))
    if values[1:] or not isinstance(ids, Tensor) or ids.ndim != 2 or not ids.numel():
        raise Unsupported("generate is not given plain token ids")
    count = settings.get("max_new_tokens")
    if count is None and "max_length" not in settings:
        raise Unsupported("generate is given no limit of tokens")
    if count is None:
        count = settings["max_length"] - ids.shape[1]
        if count < 1:
            raise Flux2TEError(f"max_length must be over the {ids.shape[1]} tokens that are given")
    sampling = sampling_from(settings, count)
    pad_id = settings.get("pad_token_id")
    mask = settings.get("attention_mask")
    pad_id = next(iter(sampling.stops), 0) if pad_id is None else pad_id
    if mask is None and pad_id not in sampling.stops and (ids == pad_id).any():
        raise Unsupported("generate is given padding, and no mask")
    keys = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.to(ids.device).bool()
    if not keys[:, -1].all() or (keys[:, :-1] > keys[:, 1:]).any():
        raise Unsupported("generate is given prompts that are not padded on the left")
    if sampling.repetition_penalty != 1 and not keys.all():
        raise Unsupported("generate would penalise the padding's token too")
    process = processors.process_for(settings, ids, sampling, pad_id)
    return Generation(ids, keys, images, sampling, pad_id, process)
