"""Learns what a call means from transformers' own code, which runs with no weights.

Its rules for masks, positions and outputs differ between models and releases, so none is copied.
The model's forward runs on a skeleton whose parts only note what they are given, and mark what
they return: the embedding gives 0, each layer adds 1, and the final norm adds a half.
"""

import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from flux2_te.config.options import LONGEST_LENGTH
from flux2_te.hosts.trunk.pieces import Prompt, Unsupported

_UNDERSTOOD = {
    *("input_ids", "attention_mask", "position_ids", "cache_position", "mm_token_type_ids"),
    *("token_type_ids", "use_cache", "return_dict", "logits_to_keep", "output_hidden_states"),
    "tie_last_hidden_states",
}


class State(NamedTuple):
    """Which hidden state an output is."""

    depth: int
    is_normed: bool


def state_marked(value: object) -> State | None:
    """Returns the hidden state that a traced output stands for, or None if it is something else."""
    if not isinstance(value, Tensor) or value.ndim != 3 or (mark := float(value[0, 0, 0])) < 0:
        return None
    return State(int(mark), mark % 1 > 0)


def text_model_path(model: nn.Module) -> str:
    """Returns the name of the module that has the token embedding, the layers and the norm."""
    return next(name for name, part in model.named_modules() if hasattr(part, "embed_tokens"))


def _keys_in(mask: object, shape: torch.Size) -> np.ndarray:
    """Returns [prompts, rows], True for keys, from the mask that attention is given."""
    if mask is None:
        return np.ones(shape, bool)
    if not isinstance(mask, Tensor) or mask.shape[1:] != (1, shape[1], shape[1]):
        raise Unsupported("the attention mask has an unusual shape")
    is_added = mask.dtype != torch.bool
    if is_added and ((mask != 0) & (mask > -1e9)).any():
        raise Unsupported("the attention mask holds biases")
    allowed = (mask == 0 if is_added else mask).numpy()[:, 0]
    keys = allowed[:, -1]
    if not np.array_equal(allowed, np.tri(shape[1], dtype=bool) & keys[:, None]):
        raise Unsupported("attention is not causal over the whole prompt")
    if is_added and not keys[:, 0].all():  # sdpa's own mask gives those rows zeros
        raise Unsupported("with an added mask, rows of left padding attend to the whole prompt")
    return np.broadcast_to(keys, shape)


def _positions_in(positions: Tensor, shape: torch.Size) -> np.ndarray:
    """Returns [prompts, rows] from what the rotary is given, which has three axes in Qwen3-VL."""
    axes = positions.expand(3, *shape)
    if not (axes == axes[0].long()).all():
        raise Unsupported("the positions are an image's, or are not whole numbers")
    return axes[0].long().numpy()


def _right_padded(arguments: Mapping[str, Any]) -> list[Prompt] | None:
    """Returns a call's prompts if its only tensors are ids and a mask that pads on the right."""
    tensors = {name for name, value in arguments.items() if isinstance(value, Tensor)}
    if tensors != {"input_ids", "attention_mask"}:
        return None
    ids, mask = arguments["input_ids"].long().numpy(), arguments["attention_mask"]
    if mask.shape != ids.shape or mask.dtype == torch.bfloat16:
        return None
    positions, keys = np.arange(ids.shape[1]), mask.numpy() != 0
    is_padded_right = np.array_equal(mask.numpy(), positions < keys.sum(1, keepdims=True))
    if not (is_padded_right and keys[:, 0].all()):
        return None
    return [Prompt(line.copy(), own, positions) for line, own in zip(ids, keys, strict=True)]


class Tracer:
    def __init__(self, skeleton: nn.Module) -> None:
        """Takes over a model on the meta device, which can then only be traced."""
        self._skeleton, self._lock = skeleton, threading.Lock()
        # By its settings, the last output of a call that meant what `_right_padded` reads.
        self._usual: dict[str, Any] = {}
        self._masks: dict[int, object] = {}
        self._positions: list[Tensor] = []
        masks, positions = self._masks, self._positions

        def layer(hidden_states: Tensor, *, attention_mask: object, **_: object) -> Tensor:
            masks[id(attention_mask)] = attention_mask
            return hidden_states + 1

        text: Any = skeleton.get_submodule(text_model_path(skeleton))
        text.embed_tokens.forward = lambda ids: torch.zeros(*ids.shape, 1, dtype=torch.float32)
        text.rotary_emb.forward = lambda _, position_ids: positions.append(position_ids)
        text.norm.forward = lambda hidden_states: hidden_states + 0.5
        for each in text.layers:
            each.forward = layer
        head: Any = getattr(skeleton, "lm_head", None)
        if head is not None:
            head.forward = lambda hidden_states: torch.full_like(hidden_states, -1)

    def trace(self, path: str, arguments: Mapping[str, Any]) -> tuple[list[Prompt], Any]:
        """Returns the prompts of a call to the module at `path`, and its output with marks."""
        for name, value in arguments.items():
            if name not in _UNDERSTOOD and value is not None and value is not False:
                raise Unsupported(f"the call has {name}")
        given = {k: v.cpu() if isinstance(v, Tensor) else v for k, v in arguments.items()}
        ids = given.get("input_ids")
        if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.is_floating_point():
            raise Unsupported("the call has no batch of token ids")
        if not ids.numel() or ids.shape[1] > LONGEST_LENGTH:
            raise Unsupported(f"the batch has the shape {list(ids.shape)}")
        # Following the forward takes as long as a GPU needs for the prompt, so it is not repeated.
        usual, settings = _right_padded(given), self._settings(path, given)
        if usual and (output := self._usual.get(settings)) is not None:
            return usual, output
        prompts, output = self._follow(path, given)
        has_pads = usual and any(not prompt.mask[-2:].any() for prompt in usual)
        if usual and has_pads and list(map(Prompt.key, usual)) == list(map(Prompt.key, prompts)):
            self._usual = {settings: output}
        return prompts, output

    def _settings(self, path: str, arguments: Mapping[str, Any]) -> str:
        """Returns all that a call's meaning depends on, besides the values of its tensors."""
        config: Any = self._skeleton.config
        given = {
            k: (v.shape, v.dtype) if isinstance(v, Tensor) else v for k, v in arguments.items()
        }
        fields = (v for part in (config, config.get_text_config()) for v in vars(part).values())
        return repr((path, given, [value for value in fields if isinstance(value, int | str)]))

    def _follow(self, path: str, given: Mapping[str, Any]) -> tuple[list[Prompt], Any]:
        ids = given["input_ids"]
        with self._lock, torch.no_grad(), torch.device("cpu"):
            self._masks.clear()
            self._positions.clear()
            try:
                output = self._skeleton.get_submodule(path)(**given)
                (positions,) = (_positions_in(each, ids.shape) for each in self._positions)
            except Unsupported:
                raise
            except Exception as error:  # the real model may succeed, or give its own error
                raise Unsupported(f"its forward could not be followed ({error})") from None
            keys, *others = (_keys_in(mask, ids.shape) for mask in self._masks.values())
        if any(not np.array_equal(keys, other) for other in others):
            raise Unsupported("its layers have different masks")
        lines = zip(ids.long().numpy(), keys, positions, strict=True)
        return [Prompt(*(np.array(part) for part in line)) for line in lines], output
