"""The quantisers and offloaders that we know, which are skipped when they are given our model.

Given anything else, or a model that the program has already changed, they run as they always did.
A few other functions cannot work on the model as we keep it, so it is made ready for them.
"""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial, wraps
from inspect import ismethod, signature
from types import ModuleType
from typing import Any

from torch import nn

from flux2_te.hosts.transformers.import_hooks import when_imported
from flux2_te.hosts.transformers.served_model import ServedModel
from flux2_te.hosts.transformers.weights.tracking import release, watch_parameter_data

Function = Callable[..., Any]


@dataclass(frozen=True)
class _Call:
    """A call of an entry point for our model."""

    title: str
    model: ServedModel
    arguments: Mapping[str, Any]
    run_on: Callable[[nn.Module], Any]  # makes the same call for another model


def _quantize(call: _Call) -> Any:
    if call.arguments.get("activations") is not None:  # which is no mere saving of memory
        return call.run_on(call.model)
    call.model._stand_in.skip(call.title)
    call.model._stand_in.put_off(call.model, call.run_on)
    return None


def _quantize_and_return(call: _Call) -> ServedModel:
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


def _offload_with_accelerate(call: _Call) -> ServedModel:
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
        if not isinstance(model, ServedModel) or not model._stand_in.is_unchanged(model):
            return theirs(*values, **named)
        arguments = dict(parameters.bind(*values, **named).arguments)
        del arguments[first]
        other_values = values[1:]
        other_named = {name: value for name, value in named.items() if name != first}

        def run_on(other: nn.Module) -> Any:
            return theirs(other, *other_values, **other_named)

        return instead(_Call(title, model, arguments, run_on))

    return entry_point


def _preparing(theirs: Function, prepare: Callable[[object], None]) -> Function:
    """Wraps a function, so that each of its arguments is prepared first."""

    @wraps(theirs)
    def entry_point(*values: Any, **named: Any) -> Any:
        for argument in (*values, *named.values()):
            prepare(argument)
        return theirs(*values, **named)

    return entry_point


def _is_built(argument: object) -> bool:
    return isinstance(argument, nn.Module) and "_modules" in vars(argument)


def _quantize_after_all(reason: str, argument: Any) -> None:
    for part in list(argument.modules()) if _is_built(argument) else []:
        if isinstance(part, ServedModel):
            part._stand_in.memory.quantize_after_all(reason)


def _release_all(argument: Any) -> None:
    tensors = [*argument.parameters(), *argument.buffers()] if _is_built(argument) else [argument]
    for tensor in tensors:
        release(tensor)


def _release_for_compiler(argument: Any) -> None:
    """The forward of a `TextEncoder` is never compiled, so only a part of one needs this."""
    module: Any = argument.__self__ if ismethod(argument) else argument
    if _is_built(module) and not any(isinstance(part, ServedModel) for part in module.modules()):
        _release_all(module)


_BEFORE_PEFT = partial(_quantize_after_all, "PEFT chooses its layers by the quantised ones")
# Each function's module, its name there, and what each of its arguments needs first.
_NEEDING: list[tuple[str, str, Callable[[object], None]]] = [
    ("peft.utils.other", "prepare_model_for_kbit_training", _BEFORE_PEFT),
    ("peft.tuners.tuners_utils", "BaseTuner.inject_adapter", _BEFORE_PEFT),
    (
        "optimum.quanto.quantize",
        "quantization_map",
        partial(_quantize_after_all, "the program asks which layers are quantised"),
    ),
    # These hand tensors to C++ themselves, which must get ordinary ones.
    ("torch.nn.parallel.distributed", "DistributedDataParallel.__init__", _release_all),
    ("torch.utils", "swap_tensors", _release_all),
    ("torch", "compile", _release_for_compiler),
]


def _patch(name: str, wrap: Callable[[Function], Function], module: ModuleType) -> None:
    class_name, _, function_name = name.rpartition(".")
    holder = getattr(module, class_name, None) if class_name else module
    theirs = getattr(holder, function_name, None)
    if theirs is None:
        return
    ours = wrap(theirs)
    if class_name:
        setattr(holder, function_name, staticmethod(ours) if ismethod(theirs) else ours)
        return
    # The program's modules may have imported the function already, under any name.
    for other in list(sys.modules.values()):
        names = object.__getattribute__(other, "__dict__") if isinstance(other, ModuleType) else {}
        for alias in [alias for alias, value in list(names.items()) if value is theirs]:
            names[alias] = ours


@cache
def watch_entry_points() -> None:
    watch_parameter_data()
    for module, name, title, instead in _KNOWN:
        wrap = partial(_recognising, title=title, instead=instead)
        when_imported(module, partial(_patch, name, wrap))
    for module, name, prepare in _NEEDING:
        when_imported(module, partial(_patch, name, partial(_preparing, prepare=prepare)))
