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


class Logits(NamedTuple):
    rows: int  # how many of the last rows they are for


class Trace(NamedTuple):
    prompts: list[Prompt]
    output: Any  # as transformers returned it
    meanings: list[Any]  # of its values, in their order
    depth: int  # how many layers ran


def _meaning(value: Any) -> Any:
    """Returns the `State` or the `Logits` that a traced value stands for, or else the value."""
    if isinstance(value, tuple):
        return [_meaning(item) for item in value]
    if not isinstance(value, Tensor) or value.ndim != 3:
        return value
    mark = float(value[0, 0, 0])
    return Logits(value.shape[1]) if mark < 0 else State(int(mark), mark % 1 > 0)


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
    ids = arguments["input_ids"].long().numpy()
    mask = arguments["attention_mask"]
    if mask.shape != ids.shape or mask.dtype == torch.bfloat16:
        return None
    positions = np.arange(ids.shape[1])
    keys = mask.numpy() != 0
    is_padded_right = np.array_equal(mask.numpy(), positions < keys.sum(1, keepdims=True))
    if not (is_padded_right and keys[:, 0].all()):
        return None
    return [Prompt(line.copy(), own, positions) for line, own in zip(ids, keys, strict=True)]


def check_arguments(arguments: Mapping[str, Any]) -> None:
    """Raises `Unsupported` for a call that is more than text, which need not be traced."""
    for name, value in arguments.items():
        if name not in _UNDERSTOOD and value is not None and value is not False:
            raise Unsupported(f"the call has {name}")
    if arguments.get("use_cache"):
        raise Unsupported("the call asks for a KV cache")
    if isinstance(arguments.get("logits_to_keep"), Tensor):
        raise Unsupported("the call picks the rows of its logits")
    ids = arguments.get("input_ids")
    if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.is_floating_point():
        raise Unsupported("the call has no batch of token ids")
    if not ids.numel() or ids.shape[1] > LONGEST_LENGTH:
        raise Unsupported(f"the batch has the shape {list(ids.shape)}")


class Tracer:
    def __init__(self, skeleton: nn.Module) -> None:
        """Takes over a model on the meta device, which can then only be traced."""
        self._skeleton = skeleton
        self._lock = threading.Lock()
        # By its settings, the last trace of a call that meant what `_right_padded` reads.
        self._usual: dict[str, Trace] = {}
        masks: list[object] = []  # one for each layer that ran
        positions: list[Tensor] = []
        self._masks = masks
        self._positions = positions

        def layer(hidden_states: Tensor, *, attention_mask: object, **named: object) -> Tensor:
            if named.get("is_causal") is False:
                raise Unsupported("attention is not causal")
            masks.append(attention_mask)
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
        self._text = text

    @property
    def has_recording_hooks(self) -> bool:
        """Whether transformers has hooked the layers, as it does for the first hidden states."""
        return bool(self._text.layers[0]._forward_hooks)

    def trace(self, path: str, arguments: Mapping[str, Any]) -> Trace:
        """Follows a call to the module at `path`."""
        given = {k: v.cpu() if isinstance(v, Tensor) else v for k, v in arguments.items()}
        # Following the forward takes as long as a GPU needs for the prompt, so it is not repeated.
        usual = _right_padded(given)
        settings = self._settings(path, given)
        earlier = self._usual.get(settings)
        if usual and earlier:
            return earlier._replace(prompts=usual)
        trace = self._follow(path, given)
        # A tensor with no mark belongs to one prompt, as Qwen3-VL's `rope_deltas` does.
        if usual and not any(isinstance(each, Tensor) for each in trace.meanings):
            has_pads = any(not prompt.mask[-2:].any() for prompt in usual)
            is_read_rightly = list(map(Prompt.key, usual)) == list(map(Prompt.key, trace.prompts))
            if has_pads and is_read_rightly:
                self._usual = {settings: trace}
        return trace

    def _settings(self, path: str, arguments: Mapping[str, Any]) -> str:
        """Returns all that a call's meaning depends on, besides the values of its tensors."""
        given = {
            k: (v.shape, v.dtype) if isinstance(v, Tensor) else v for k, v in arguments.items()
        }
        configs = [vars(self._skeleton.config), vars(self._text.config)]
        fields = (field for config in configs for field in config.items())
        return repr((path, given, [(k, v) for k, v in fields if isinstance(v, int | str | list)]))

    def _follow(self, path: str, given: Mapping[str, Any]) -> Trace:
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
            depth = len(self._masks)
            if not depth:
                raise Unsupported("it runs no layer")
            distinct = {id(mask): mask for mask in self._masks}.values()
            keys, *others = (_keys_in(mask, ids.shape) for mask in distinct)
        if any(not np.array_equal(keys, other) for other in others):
            raise Unsupported("its layers have different masks")
        lines = zip(ids.long().numpy(), keys, positions, strict=True)
        prompts = [Prompt(*(np.array(part) for part in line)) for line in lines]
        values = output if isinstance(output, tuple) else output.values()
        return Trace(prompts, output, [_meaning(value) for value in values], depth)
