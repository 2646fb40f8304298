"""Decides whether the text model is still the one that was loaded, by comparing it with a twin.

The twin is a copy on the meta device, made at load, which the program never sees.
"""

from collections.abc import Mapping
from itertools import chain
from operator import is_
from types import FunctionType
from typing import Any

import torch
import transformers
from torch import nn

from flux2_te.checkpoint.tensor_names import EMBEDDING
from flux2_te.checkpoint.tensors import Stored
from flux2_te.hosts.transformers import patches
from flux2_te.hosts.transformers.put_off import count_fallback
from flux2_te.hosts.transformers.weights.mapped_tensor import MappedTensor, needs_gradient
from flux2_te.hosts.transformers.weights.tracking import drop_values
from flux2_te.hosts.transformers.weights.weight import Owner, Weight
from flux2_te.hosts.trunk.prompt import Unsupported
from flux2_te.torch_private import has_global_forward_hooks

TRUNK_PARTS = ("embed_tokens", "layers", "rotary_emb")  # of the text model, beside its final norm
_CHANGE_NO_VALUE = ("training", "gradient_checkpointing", "name_or_path")
_SETTINGS = bool | int | float | str | FunctionType | transformers.PretrainedConfig | None


def shown_weight(tensor: object, stored: Stored | None) -> Weight | None:
    """Returns the tensor's weight, if the tensor shows all of these stored values."""
    if isinstance(tensor, MappedTensor) and not tensor.is_view and tensor.shown.stored is stored:
        return tensor.shown
    return None


def changed_setting(module: nn.Module, twin: nn.Module) -> str | None:
    """Names an attribute that differs from the twin's, such as a norm's epsilon."""
    for name, loaded in vars(twin).items():
        is_setting = isinstance(loaded, _SETTINGS) and not name.startswith("_")
        if is_setting and name not in _CHANGE_NO_VALUE:
            now = vars(module).get(name)
            if now is not loaded and (type(now) is not type(loaded) or now != loaded):
                return name
    return None


def check_attention(text: Any) -> None:
    attention = text.config._attn_implementation
    if attention not in ("sdpa", "eager"):
        raise Unsupported(f"{attention} treats padding in its own way")


def check_modes(text: Any) -> None:
    """Raises `Unsupported` for a mode of torch or of the model that our layers would not obey."""
    if torch.jit.is_tracing():  # which would take our result for a constant
        raise Unsupported("the program traces it")
    if has_global_forward_hooks():
        raise Unsupported("the program has hooked every module")
    check_attention(text)
    has_dropout = getattr(text.config, "attention_dropout", 0)
    if has_dropout and any(layer.self_attn.training for layer in text.layers):
        raise Unsupported("it is in training mode, with dropout")


class TrunkState:
    """The embedding, the layers and the rotary, at a time when nothing in them was changed.

    Making one raises `Unsupported` if anything was. Only the last layer may have hooks on its
    result, since all that we compute comes before those.
    """

    def __init__(
        self, text: Any, twin: Any, stored: Mapping[str, Stored], owner: Owner, classes: set[type]
    ) -> None:
        self._tensors: dict[str, MappedTensor] = {}
        self._modules: list[nn.Module] = []
        self._stored = stored
        self._owner = owner
        self._last_layer = f"layers.{len(twin.layers) - 1}"
        for name in TRUNK_PARTS:
            self._compare(name, text._modules.get(name), twin.get_submodule(name))
        self.weights = {name: tensor.shown for name, tensor in self._tensors.items()}
        self._parameters = [t for t in self._tensors.values() if isinstance(t, nn.Parameter)]
        self.device = self.weights[EMBEDDING].device
        self.dtype = self.weights[EMBEDDING].dtype
        if any((p.device, p.dtype) != (self.device, self.dtype) for p in self._parameters):
            raise Unsupported("its weights differ in their device or their dtype")
        self._inputs_need_gradients = bool(patches.forward_hooks(text.embed_tokens))
        classes = classes | set(map(type, self._modules))
        models_file = type(twin).__module__
        patched = patches.patched_code(classes, models_file)
        if patched:
            raise Unsupported(f"the program has patched {patched}")
        self._note(text, patches.namespaces(classes, models_file))

    def _compare(self, name: str, module: nn.Module | None, twin: nn.Module) -> None:
        if module is None or type(module) is not type(twin):
            raise Unsupported(f"the program has replaced its {name}")
        if list(module._modules) != list(twin._modules):
            raise Unsupported(f"the program has changed the parts of its {name}")
        setting = changed_setting(module, twin)
        if setting or not patches.has_own_forward(module):
            raise Unsupported(f"the program has changed its {name}.{setting or 'forward'}")
        if self._is_hooked(name, module):
            raise Unsupported(f"the program has hooked its {name}")
        for field, loaded in chain(twin._parameters.items(), twin._buffers.items()):
            tensor = module._parameters.get(field, module._buffers.get(field))
            if loaded is not None or tensor is not None:
                self._compare_tensor(f"{name}.{field}", tensor)
        self._modules.append(module)
        for child, its_twin in twin.named_children():
            self._compare(f"{name}.{child}", module._modules[child], its_twin)

    def _is_hooked(self, name: str, module: nn.Module) -> bool:
        if any(hook is not count_fallback for hook in module._forward_pre_hooks.values()):
            return True
        if name == self._last_layer:
            return bool(module._forward_hooks_with_kwargs)
        return not all(map(patches.only_asks_for_gradients, patches.forward_hooks(module)))

    def _compare_tensor(self, name: str, tensor: Any) -> None:
        weight = shown_weight(tensor, self._stored.get(name))
        if weight is None or weight.owner is not self._owner:
            raise Unsupported(f"the program has changed or trained its {name}")
        if not drop_values(tensor):
            raise Unsupported("a backward pass may still need the copies of its weights")
        self._tensors[name] = tensor

    def _note(self, text: nn.Module, namespaces: list[Mapping[str, Any]]) -> None:
        """Copies every dictionary that was looked at, since comparing those is far quicker."""
        self._dictionaries: list[Mapping[str, Any]] = [text._modules, *namespaces]
        self._with_tensors: list[Mapping[str, Any]] = []
        for module in self._modules:
            hooks: list[Any] = [module._forward_hooks, module._forward_pre_hooks]
            self._dictionaries += [vars(module), module._modules, *hooks]
            self._with_tensors += filter(None, (module._parameters, module._buffers))
        self._copies = [dictionary.copy() for dictionary in self._dictionaries]  # type: ignore[attr-defined]
        self._held_tensors = self._tensors_now()
        self._types = list(map(type, self._modules))
        self._changes = self._owner.changes

    def needs_gradients(self) -> bool:
        if self._inputs_need_gradients and torch.is_grad_enabled():
            return True
        return needs_gradient(*self._parameters)

    def _tensors_now(self) -> list[torch.Tensor]:
        return [tensor for dictionary in self._with_tensors for tensor in dictionary.values()]

    def check_current(self) -> None:
        if not self.is_current():
            raise Unsupported("the program has changed it")

    def is_current(self) -> bool:
        if self._changes != self._owner.changes or self._types != list(map(type, self._modules)):
            return False
        tensors = self._tensors_now()
        if len(tensors) != len(self._held_tensors):
            return False
        if not all(map(is_, tensors, self._held_tensors)):
            return False
        try:
            return self._dictionaries == self._copies
        except (RuntimeError, ValueError):  # an array has taken another value's place
            return False
