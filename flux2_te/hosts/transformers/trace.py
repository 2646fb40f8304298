"""Learns what a call means from transformers' own code, which runs with no weights.

Its rules for masks, positions and outputs differ between models and releases, so none is copied.
The model's forward runs on a skeleton whose parts only note what they are given, and mark what
they return: the embedding gives 0, each layer adds 1, and the final norm adds a half.
`images.py` has what a call with images needs besides.
"""

import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from flux2_te.config.options import LONGEST_LENGTH
from flux2_te.errors import Flux2TEError
from flux2_te.hosts.transformers import images
from flux2_te.hosts.trunk.prompt import Prompt, Unsupported
from flux2_te.model.rotary import Rotary
from flux2_te.model.row_inputs import RowInputs
from flux2_te.overriding import overriding

_UNDERSTOOD = {
    *("input_ids", "attention_mask", "position_ids", "cache_position", "mm_token_type_ids"),
    *("token_type_ids", "use_cache", "return_dict", "logits_to_keep", "output_hidden_states"),
    *("tie_last_hidden_states", "inputs_embeds", "visual_pos_masks", "deepstack_visual_embeds"),
    *images.IMAGE_ARGUMENTS,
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
    text_arguments: Mapping[str, Any] | None = None  # where the text model was given embeddings


def _meaning(value: Any) -> Any:
    """Returns the `State` or the `Logits` that a traced value stands for, or else the value."""
    if isinstance(value, tuple):
        return [_meaning(item) for item in value]
    if not isinstance(value, Tensor) or value.ndim != 3:
        return value
    mark = float(value[0, 0, 0])
    return Logits(value.shape[1]) if mark < 0 else State(int(mark), mark % 1 >= 0.5)


def _additions_follow_taps(value: Any) -> bool:
    """Whether the first layer's traced hidden state lacks DeepStack's first addition."""
    if isinstance(value, tuple | list):
        return any(map(_additions_follow_taps, value))
    return isinstance(value, Tensor) and value.ndim == 3 and float(value[0, 0, 0]) == 1


def _making_on_cpu() -> AbstractContextManager[object]:
    """Sets a program's default device aside. That slows each op, so it is done only if need be."""
    return nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")


def paths_down_to(path: str) -> list[str]:
    """Returns the model's own path, which is empty, and each one on the way to `path`."""
    names = path.split(".") if path else []
    return [".".join(names[:count]) for count in range(len(names) + 1)]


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


def _plain_positions(positions: Tensor, shape: torch.Size) -> np.ndarray | None:
    """Returns [prompts, rows], unless the rotary is given fractions, or three axes that differ."""
    axes = positions.expand(3, *shape)
    if (axes == axes[0].long()).all():
        return axes[0].long().numpy()
    return None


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
    """Raises `Unsupported` for a call that our layers cannot serve, without tracing it."""
    for name, value in arguments.items():
        if name not in _UNDERSTOOD and value is not None and value is not False:
            raise Unsupported(f"the call has {name}")
    if arguments.get("use_cache"):
        raise Unsupported("the call asks for a KV cache")
    if isinstance(arguments.get("logits_to_keep"), Tensor):
        raise Unsupported("the call picks the rows of its logits")
    ids = arguments.get("input_ids")
    embeddings = arguments.get("inputs_embeds")
    if isinstance(ids, Tensor) and ids.ndim == 2 and not ids.is_floating_point():
        shape = ids.shape
    elif isinstance(embeddings, Tensor) and embeddings.ndim == 3:
        shape = embeddings.shape[:2]
    else:
        raise Unsupported("the call has no batch of token ids")
    if not shape.numel() or shape[1] > LONGEST_LENGTH:
        raise Unsupported(f"the batch has the shape {list(shape)}")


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

        self._paths = paths_down_to(text_model_path(skeleton))
        text: Any = skeleton.get_submodule(self._paths[-1])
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

    def trace(self, module: Any, real_text: Any, arguments: Mapping[str, Any]) -> Trace:
        """Follows a call to one of the real model's modules, under which `real_text` lies."""
        if images.has_embeddings(arguments):
            return self._follow_with_embeddings(module, real_text, arguments)
        path = module._path
        given = images.on_cpu(arguments)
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
        with self._lock, torch.no_grad(), _making_on_cpu():
            output = self._run(self._skeleton.get_submodule(path), given)
            return self._read(output, given["input_ids"].long().numpy())

    def _follow_with_embeddings(
        self, module: Any, real_text: Any, arguments: Mapping[str, Any]
    ) -> Trace:
        text = self._text
        looked_up: list[Tensor] = []
        text_calls: list[dict[str, Any]] = []
        text_forward = text.forward

        def look_up(ids: Tensor) -> Tensor:
            looked_up.append(real_text.embed_tokens(ids))
            return looked_up[-1]

        def on_marks(**named: Any) -> Any:
            text_calls.append(named)
            with _making_on_cpu():
                return text_forward(**images.marked(named))

        paths = self._paths[self._paths.index(module._path) :]
        with (
            self._lock,
            images.with_real_towers(self._skeleton, module, paths),
            overriding(text.embed_tokens, "forward", look_up),
            overriding(text, "forward", on_marks),
        ):
            output = self._run(self._skeleton.get_submodule(module._path), arguments)
            (text_arguments,) = text_calls
            embeddings = text_arguments["inputs_embeds"]
            if embeddings.shape[2] != text.config.hidden_size:
                raise Unsupported("its input embeddings have another width")
            ids = images.token_ids(arguments.get("input_ids"), looked_up, embeddings)
            inputs = images.row_inputs(text_arguments, _additions_follow_taps(_values(output)))
            with torch.no_grad(), _making_on_cpu():
                trace = self._read(output, ids, inputs)
        if len(inputs[0].deepstack.additions) >= trace.depth:
            raise Unsupported("DeepStack adds to the output of its last layer")
        return trace._replace(text_arguments=text_arguments)

    def _run(self, module: nn.Module, given: Mapping[str, Any]) -> Any:
        self._masks.clear()
        self._positions.clear()
        try:
            return module(**given)
        except (Unsupported, Flux2TEError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # the real model may succeed, or give its own error
            raise Unsupported(f"its forward could not be followed ({error})") from None

    def _read(self, output: Any, ids: np.ndarray, inputs: Sequence[RowInputs] = ()) -> Trace:
        """Puts together what the skeleton's parts have noted."""
        shape = torch.Size(ids.shape)
        depth = len(self._masks)
        if not depth:
            raise Unsupported("it runs no layer")
        distinct = {id(mask): mask for mask in self._masks}.values()
        keys, *others = (_keys_in(mask, shape) for mask in distinct)
        if any(not np.array_equal(keys, other) for other in others):
            raise Unsupported("its layers have different masks")

        each_inputs: list[RowInputs | None] = list(inputs) or [None] * len(ids)
        try:
            (given_positions,) = self._positions
            positions = _plain_positions(given_positions, shape)
        except (ValueError, RuntimeError):
            raise Unsupported("its positions have an unusual shape") from None
        if positions is None:
            positions = np.zeros(shape, np.int64)
            tables = images.rotary_of(self._text, given_positions)
            cos, sin = (table.expand(*shape, -1) for table in tables)
            for number, own in enumerate(each_inputs):
                rotary = Rotary(cos[number], sin[number])
                each_inputs[number] = (own or RowInputs())._replace(rotary=rotary)
        prompts = [
            Prompt(np.array(ids[n]), np.array(keys[n]), np.array(positions[n]), each_inputs[n])
            for n in range(len(ids))
        ]
        return Trace(prompts, output, [_meaning(value) for value in _values(output)], depth)


def _values(output: Any) -> list[Any]:
    return list(output if isinstance(output, tuple) else output.values())
