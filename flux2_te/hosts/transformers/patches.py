"""Finds code that a program has put in place of transformers' or torch's own."""

import sys
from collections.abc import Iterator, Mapping
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch.nn.functional as F
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

_OWN_PACKAGES = ("torch", "transformers", "kernels")
_GENERAL_CLASSES = ("torch.nn.modules.", "transformers.activations")
_CAPTURING_MODULES = ("transformers.utils.output_capturing", "transformers.utils.generic")
# Besides their classes, the layers' arithmetic is in these functions.
_IN_THE_MODELS_FILE = (
    *("apply_rotary_pos_emb", "rotate_half", "repeat_kv", "eager_attention_forward"),
    *("create_causal_mask", "create_sliding_window_causal_mask"),
    *("apply_multimodal_rotary_pos_emb", "get_llama_4_attn_scale"),
)
_IN_TORCH = ("linear", "embedding", "silu", "scaled_dot_product_attention")


def _is_in_own_package(module: str) -> bool:
    return module.partition(".")[0] in _OWN_PACKAGES


def _is_foreign(function: object) -> bool:
    """Whether it, or a function that it wraps, was written elsewhere."""
    while isinstance(function, FunctionType):
        # A wrapper takes on the `__module__` of what it wraps, but keeps its own globals.
        if not _is_in_own_package(function.__globals__.get("__name__", "")):
            return True
        function = getattr(function, "__wrapped__", None)
    if function is None or isinstance(function, BuiltinFunctionType):
        return False
    return not _is_in_own_package(type(function).__module__)


def _methods(kind: type) -> Iterator[tuple[str, object]]:
    yield "forward", kind.forward  # type: ignore[attr-defined]
    for name, member in vars(kind).items():
        if isinstance(member, FunctionType) and not name.startswith("__"):
            yield name, member


def namespaces(kinds: set[type], models_file: str) -> list[Mapping[str, Any]]:
    """Returns all that `patched_code` looks at, so that a change in it can be noticed."""
    attention = (ALL_ATTENTION_FUNCTIONS._global_mapping, ALL_ATTENTION_FUNCTIONS._local_mapping)
    return [*map(vars, kinds), vars(sys.modules[models_file]), vars(F), *attention]


def patched_code(kinds: set[type], models_file: str) -> str | None:
    """Names a patched function of these classes, or of the module that defines the text model."""
    functions: dict[str, object] = {"sdpa attention": ALL_ATTENTION_FUNCTIONS["sdpa"]}
    for kind in kinds:
        functions |= {f"{kind.__name__}.{name}": method for name, method in _methods(kind)}
    for name in _IN_THE_MODELS_FILE:
        functions[name] = getattr(sys.modules[models_file], name, None)
    for name in _IN_TORCH:
        functions[f"torch's {name}"] = getattr(F, name)
    return next((name for name, function in functions.items() if _is_foreign(function)), None)


def is_own_class(kind: type, models_file: str) -> bool:
    return kind.__module__ == models_file or kind.__module__.startswith(_GENERAL_CLASSES)


def has_own_forward(module: nn.Module) -> bool:
    """Whether it runs its class's forward. Code that undoes a patch leaves that bound to it."""
    forward = vars(module).get("forward")
    if forward is None:
        return True
    is_bound_to_it = getattr(forward, "__self__", None) is module
    return is_bound_to_it and getattr(forward, "__func__", None) is type(module).forward


def only_records(hook: object) -> bool:
    """Whether it is the hook with which transformers collects hidden states."""
    return getattr(hook, "__module__", None) in _CAPTURING_MODULES


def only_asks_for_gradients(hook: object) -> bool:
    """Whether it is the hook that transformers puts on the embedding, for checkpointing."""
    is_transformers = getattr(hook, "__module__", None) == "transformers.modeling_utils"
    return is_transformers and getattr(hook, "__name__", None) == "make_inputs_require_grads"


def install_recording_hooks(text: nn.Module) -> None:
    """Hooks the layers when transformers would have, so that the program's later hooks follow."""
    from transformers.utils.output_capturing import maybe_install_capturing_hooks

    maybe_install_capturing_hooks(text)


def forward_hooks(module: nn.Module) -> list[Any]:
    """Returns the program's hooks on a module's result."""
    return [hook for hook in module._forward_hooks.values() if not only_records(hook)]


def is_intercepted(module: nn.Module) -> bool:
    """Whether calling it does more than its class's forward."""
    has_hooks = bool(forward_hooks(module) or module._forward_pre_hooks)
    return has_hooks or not has_own_forward(module)
