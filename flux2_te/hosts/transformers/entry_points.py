"""The quantisers and offloaders that we know, which are skipped when they are given our model.

Given anything else, or a model that the program has already changed, they run as they always did.
"""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial, wraps
from inspect import signature
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from flux2_te.hosts.transformers.import_hooks import when_imported
from flux2_te.hosts.transformers.text_encoder import TextEncoder
from flux2_te.hosts.transformers.weights.tracking import release

Function = Callable[..., Any]


@dataclass(frozen=True)
class _Call:
    """A call of an entry point for our model."""

    title: str
    model: TextEncoder
    arguments: Mapping[str, Any]
    run_on: Callable[[nn.Module], Any]  # makes the same call for another model


def _quantize(call: _Call) -> Any:
    if call.arguments.get("activations") is not None:  # which is no mere saving of memory
        return call.run_on(call.model)
    call.model._stand_in.skip(call.title)
    call.model._stand_in.put_off(call.model, call.run_on)
    return None


def _quantize_and_return(call: _Call) -> TextEncoder:
    _quantize(call)
    return call.model


def _freeze(call: _Call) -> None:
    """quanto's second step, which finds nothing to do until its first has run."""
    if call.model._stand_in.memory.put_off.steps:
        call.model._stand_in.put_off(call.model, call.run_on)


def _offload(call: _Call) -> None:
    call.model._stand_in.skip(call.title)
    call.model._stand_in.memory.put_off.is_offloaded = True


def _offload_groups(call: _Call) -> None:
    _offload(call)
    call.model.to(call.arguments["onload_device"])


def _offload_with_accelerate(call: _Call) -> TextEncoder:
    """Leaves the hook by which inputs reach the device, and by which diffusers finds that."""
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    if call.arguments.get("state_dict") is not None:  # which gives it other weights
        return call.run_on(call.model)
    _offload(call)
    device = call.arguments.get("execution_device")
    if device is None:
        device = next(call.model.parameters()).device
    hook = AlignDevicesHook(execution_device=device, io_same_device=True)
    return add_hook_to_module(call.model.to(device), hook, append=True)


# Each function's module, its name there, its name for users, and what we do in its place.
_KNOWN: list[tuple[str, str, str, Callable[[_Call], Any]]] = [
    ("optimum.quanto.quantize", "quantize", "quanto's quantiser", _quantize),
    ("optimum.quanto.quantize", "freeze", "quanto's quantiser", _freeze),
    ("torchao.quantization.quant_api", "quantize_", "torchao's quantiser", _quantize),
    ("sdnq.quantizer", "sdnq_post_load_quant", "SDNQ's quantiser", _quantize_and_return),
    ("toolkit.util.quantize", "quantize", "ai-toolkit's quantiser", _quantize),
    (
        "toolkit.memory_management.manager",
        "MemoryManager.attach",
        "ai-toolkit's offloading",
        _offload,
    ),
    ("accelerate.big_modeling", "cpu_offload", "accelerate's offloading", _offload_with_accelerate),
    (
        "diffusers.hooks.group_offloading",
        "apply_group_offloading",
        "diffusers' group offloading",
        _offload_groups,
    ),
]


def _recognising(theirs: Function, title: str, instead: Callable[[_Call], Any]) -> Function:
    """Wraps a function whose first argument is the model."""
    parameters = signature(theirs)
    first = next(iter(parameters.parameters))

    @wraps(theirs)
    def entry_point(*values: Any, **named: Any) -> Any:
        model = values[0] if values else named.get(first)
        if not isinstance(model, TextEncoder) or not model._stand_in.is_unchanged(model):
            return theirs(*values, **named)
        arguments = dict(parameters.bind(*values, **named).arguments)
        del arguments[first]
        other_values = values[1:]
        other_named = {name: value for name, value in named.items() if name != first}

        def run_on(other: nn.Module) -> Any:
            return theirs(other, *other_values, **other_named)

        return instead(_Call(title, model, arguments, run_on))

    return entry_point


def _patch(name: str, title: str, instead: Callable[[_Call], Any], module: ModuleType) -> None:
    class_name, _, function_name = name.rpartition(".")
    holder = getattr(module, class_name, None) if class_name else module
    theirs = getattr(holder, function_name, None)
    if theirs is None:
        return
    ours = _recognising(theirs, title, instead)
    if class_name:
        setattr(holder, function_name, staticmethod(ours))
        return
    # The program's modules may have imported the function already, under any name.
    for other in list(sys.modules.values()):
        names = object.__getattribute__(other, "__dict__") if isinstance(other, ModuleType) else {}
        for alias in [alias for alias, value in names.items() if value is theirs]:
            names[alias] = ours


def _patch_data_parallel() -> None:
    """DistributedDataParallel reads and writes parameters in C++, so it must get ordinary ones."""
    theirs = DistributedDataParallel.__init__

    @wraps(theirs)
    def __init__(self: Any, module: nn.Module, *values: Any, **named: Any) -> None:
        tensors: list[torch.Tensor] = [*module.parameters(), *module.buffers()]
        for tensor in tensors:
            release(tensor)
        theirs(self, module, *values, **named)

    DistributedDataParallel.__init__ = __init__  # type: ignore[method-assign]


@cache
def watch_entry_points() -> None:
    for module, name, title, instead in _KNOWN:
        when_imported(module, partial(_patch, name, title, instead))
    _patch_data_parallel()
