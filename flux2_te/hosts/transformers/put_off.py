"""A quantiser that was skipped, and that runs after all if the program does more than encode.

Training, saving and loading depend on the quantised layers. And to stream unquantised weights
through transformers' layers for every call would be far slower than what the program asked for.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from flux2_te.errors import log
from flux2_te.hosts.transformers import patches
from flux2_te.hosts.transformers.weights.mapped_tensor import MappedTensor, needs_gradient
from flux2_te.hosts.transformers.weights.weight import Written

Step = Callable[[nn.Module], object]  # one call of the program's, given the module that it was for
_CALLS_IN_A_ROW = 3  # a fallback now and then leaves the model ours


class PutOffQuantizer:
    def __init__(self, name: str, parts: "weakref.WeakValueDictionary[str, Any]") -> None:
        self._name = name
        self._parts = parts  # the model and its modules down to the text model, by their paths
        self.steps: list[tuple[str, Step]] = []  # each with the path of its module
        self.load_quantized: Callable[[], nn.Module] | None = None  # if loading was to quantise
        self.is_offloaded = False  # then the program did not mean to keep even those weights
        self.fallbacks_in_a_row = 0

    @property
    def is_waiting(self) -> bool:
        return bool(self.steps or self.load_quantized) and not self.is_offloaded

    def copy_from(self, other: "PutOffQuantizer") -> None:
        self.steps = list(other.steps)
        self.load_quantized = other.load_quantized
        self.is_offloaded = other.is_offloaded

    def is_due(self, may_stream: bool) -> bool:
        """Notes that transformers' layers are about to run. Returns whether to quantise first."""
        self.fallbacks_in_a_row += 1
        if not self.is_waiting:
            return False
        # Checkpointing repeats a call for its gradients, and must find the same modules then.
        if self._parts and needs_gradient(*self._parts[min(self._parts)].parameters()):
            return True
        return not may_stream and self.fallbacks_in_a_row >= _CALLS_IN_A_ROW

    def run(self, reason: str) -> None:
        """Quantises one linear layer at a time, so that the card never holds the rest as well."""
        if not self._parts:  # the program has kept only some layers
            return
        path = min(self._parts)
        model = self._parts[path]
        linears = {name: part for name, part in model.named_modules() if self._may_replace(part)}
        log.warning("the skipped quantiser now runs on %s, since %s", self._name, reason)
        steps = self.steps
        load_quantized = self.load_quantized
        self.steps = []
        self.load_quantized = None
        with torch.inference_mode(False), torch.no_grad(), _without_autocast(model):
            loaded = load_quantized() if load_quantized else None
            for name, linear in linears.items():
                weight = linear.get_parameter("weight")
                # PEFT has moved a layer that it wraps to this child.
                full_name = f"{path}.{name}".lstrip(".").removesuffix(".base_layer")
                if loaded is None:
                    quantized = _quantized(full_name, linear, steps)
                else:
                    quantized = loaded.get_submodule(full_name).to(weight.device)
                _carry_over(weight, quantized, has_its_values=loaded is None)
                parent, _, child = name.rpartition(".")
                setattr(model.get_submodule(parent), child, quantized.train(linear.training))
        if loaded is not None:
            _describe_as_quantized(model, loaded)

    def _may_replace(self, module: nn.Module) -> bool:
        """Whether it is a linear layer that nothing else depends on staying as it is."""
        if type(module) is not nn.Linear or patches.is_intercepted(module):
            return False
        weight = module.weight
        if not isinstance(weight, MappedTensor):
            return False
        return not (self.load_quantized and isinstance(weight.shown.stored, Written))


def _quantized(name: str, linear: nn.Module, steps: list[tuple[str, Step]]) -> nn.Module:
    """Runs the steps on a model that has only this layer, under the name that it had."""
    model = linear
    for part in reversed(name.split(".")):
        parent = nn.Module()
        parent.add_module(part, model)
        model = parent
    for path, step in steps:
        if not path or name.startswith(f"{path}."):
            step(model.get_submodule(path))
    return model.get_submodule(name)


def _carry_over(weight: nn.Parameter, quantized: Any, has_its_values: bool) -> None:
    """Keeps what the program has done with a weight since it asked for the quantiser."""
    if not weight.requires_grad:
        quantized.requires_grad_(False)
        return
    new = quantized._parameters.get("weight")
    is_still_plain = type(new) is nn.Parameter and new.dtype == weight.dtype
    if is_still_plain and has_its_values:  # as before quanto's freeze. An optimiser may hold it.
        quantized.weight = weight


def _without_autocast(model: nn.Module) -> torch.autocast:
    return torch.autocast(next(model.parameters()).device.type, enabled=False)


def _describe_as_quantized(model: Any, loaded: Any) -> None:
    """Copies what transformers needs in order to move and save a quantised model."""
    model.config.quantization_config = loaded.config.quantization_config
    for name, value in vars(loaded).items():
        vars(model).setdefault(name, value)


def count_fallback(layer: nn.Module, _: object) -> None:
    """A hook before the first layer. It also sees programs that call each layer themselves."""
    weight = next((p for p in layer.parameters() if isinstance(p, MappedTensor)), None)
    if weight is not None:
        weight.shown.owner.before_their_layers()
