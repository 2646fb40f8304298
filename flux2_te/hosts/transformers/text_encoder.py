"""`TextEncoder`: a transformers model that has no layers until something needs the real ones."""

import os
from collections.abc import Callable, Iterator
from functools import cache, partial, wraps
from inspect import signature
from typing import Any

import torch
from torch import nn

from flux2_te.hosts.transformers.callers import Purpose, caller
from flux2_te.hosts.transformers.stand_in import StandIn
from flux2_te.hosts.trunk.pieces import Unsupported

_VISION_PARTS = ("visual", "vision_tower", "multi_modal_projector")
# Methods that change no value. Trainers call them on a frozen encoder too.
_FOR_TRAINING = (
    *("gradient_checkpointing_enable", "gradient_checkpointing_disable"),
    *("activation_checkpointing_enable", "activation_checkpointing_disable"),
)


class TextEncoder(nn.Module):
    """Stands in for a transformers Qwen3, Qwen3-VL or Mistral model that is used as a text encoder.

    Make one with `TextEncoder.from_pretrained`. It is also an instance of transformers' class, and
    becomes a plain one as soon as it is asked for something that only the real model can do.
    """

    # Each module from the top down to the text model is a shell of this class.
    _stand_in: StandIn
    _absent: frozenset[str]  # the names of the real module's other children
    _path: str

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | os.PathLike[str],
        *,
        precision: str = "auto",
        gpu_memory: str | int = "auto",
        **arguments: Any,
    ) -> Any:
        """Opens a hub id, a folder or one weight file. Other arguments are transformers' own.

        `gpu_memory` is what stays on the card between calls: "none", "all" or a size. By default
        it is all, unless the program quantises or offloads the model.
        """
        from flux2_te.hosts.transformers.loading import Request, load

        request = Request(None, os.fspath(pretrained_model_name_or_path), arguments)
        return load(request, precision, gpu_memory)

    def __new__(cls, *values: Any, **named: Any) -> Any:
        """Builds transformers' own model, as `type(encoder)(config)` expects."""
        if cls is TextEncoder:
            raise TypeError("make a TextEncoder with TextEncoder.from_pretrained")
        return cls.__bases__[1](*values, **named)

    @property
    def device(self) -> torch.device:
        return self._stand_in.norm.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self._stand_in.norm.weight.dtype

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        before = self.device
        nn.Module._apply(self, fn, recurse)
        self._stand_in.moved(before)
        return self

    # A method that may hand over must not use super(), since the object's class then changes.

    def _before_looking(self, at: str) -> None:
        purpose, name = caller()
        if purpose is Purpose.UNKNOWN:
            self._stand_in.hand_over(f"{name} looks at its {at}")
        elif purpose is Purpose.SAVES_MEMORY:
            self._stand_in.is_shrunk = True

    def named_modules(self, *values: Any, **named: Any) -> Iterator[tuple[str, Any]]:
        self._before_looking("modules")
        return nn.Module.named_modules(self, *values, **named)

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        self._before_looking("modules")
        return nn.Module.named_children(self)

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """Yields the norm's weight. A loop that goes on, and has not just frozen it, gets all."""
        if not recurse:
            return
        stand_in, weight = self._stand_in, self._stand_in.norm.weight
        was_trained = weight.requires_grad
        yield weight
        if isinstance(self, TextEncoder) and not (was_trained and not weight.requires_grad):
            self._before_looking("parameters")
        if not isinstance(self, TextEncoder):
            rest = nn.Module.parameters(self)
            yield from (each for each in rest if each is not stand_in.norm.weight)

    def _save_to_state_dict(self, *values: Any) -> None:
        self._before_looking("weights")
        nn.Module._save_to_state_dict(self, *values)

    def _load_from_state_dict(self, *values: Any) -> None:
        self._before_looking("weights")
        nn.Module._load_from_state_dict(self, *values)

    def __getattr__(self, name: str) -> Any:
        if name == "generate" and self._stand_in.source.stops:
            return partial(self._stand_in.generate_alone, self)
        if name not in vars(self).get("_absent", ()) or name in self._modules:
            return nn.Module.__getattr__(self, name)
        if name in _VISION_PARTS:  # programs that encode only text look for these, to drop them
            return _Unloaded(self, name)
        return _real_part(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _VISION_PARTS and name in self._absent and value is None:
            self._modules[name] = None
            return
        if name in self._absent or name in self._modules:
            self._stand_in.hand_over(f"the program replaces its {name}")
        nn.Module.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        if name in _VISION_PARTS and name in self._absent:
            self._modules[name] = None
            return
        if name in self._absent or name in self._modules:
            self._stand_in.hand_over(f"the program removes its {name}")
        nn.Module.__delattr__(self, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._stand_in.hand_over("the program copies it")
        return self.__reduce_ex__(protocol)


def _real_part(shell: nn.Module, name: str) -> Any:
    if isinstance(shell, TextEncoder):
        shell._stand_in.hand_over(f"the program uses its {name}")
    return getattr(shell, name)


class _Unloaded:
    """A part of the model that loads when anything is done with it."""

    def __init__(self, shell: nn.Module, name: str) -> None:
        vars(self)["_load"] = lambda: _real_part(shell, name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._load(), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._load(), name, value)

    def __call__(self, *values: Any, **named: Any) -> Any:
        return self._load()(*values, **named)


def _generating(theirs: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(theirs)
    def generate(self: Any, *values: Any, **named: Any) -> Any:
        if isinstance(self, TextEncoder):
            try:
                return self._stand_in.generate(self, values, named)
            except Unsupported as reason:
                self._stand_in.hand_over(str(reason))
        return theirs(self, *values, **named)

    return generate


def _put_off(theirs: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(theirs)
    def method(self: Any, *values: Any, **named: Any) -> Any:
        if not isinstance(self, TextEncoder):
            return theirs(self, *values, **named)
        self._stand_in.put_off.append((self._path, theirs.__name__, values, named))
        return None

    return method


@cache
def shell_class(theirs: Any) -> type[TextEncoder]:
    """Returns the subclass of both. It has their name, which pipelines note when they are saved."""
    names = list(signature(theirs.forward).parameters)[1:]

    @wraps(theirs.forward)
    def forward(self: Any, *values: Any, **named: Any) -> Any:
        if not isinstance(self, TextEncoder):  # a wrapper has kept this method from before
            return theirs.forward(self, *values, **named)
        return self._stand_in.call(self, dict(zip(names, values, strict=False), **named))

    members = {"__module__": theirs.__module__, "forward": torch.compiler.disable(forward)}
    for name in (name for name in _FOR_TRAINING if hasattr(theirs, name)):
        members[name] = _put_off(getattr(theirs, name))
    if hasattr(theirs, "generate"):
        members["generate"] = _generating(theirs.generate)
    return type(theirs.__name__, (TextEncoder, theirs), members)


def shell_of(skeleton: Any, path: str, stand_in: StandIn) -> TextEncoder:
    """Returns a module with the skeleton's settings and none of its children."""
    shell = object.__new__(shell_class(skeleton.__class__))
    vars(shell).update(vars(skeleton) | vars(nn.Module()))
    vars(shell).update(_stand_in=stand_in, _path=path, _absent=frozenset(skeleton._modules))
    stand_in.shells[path] = shell
    return shell
