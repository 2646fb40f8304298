"""transformers' whole model, with our forward and our `generate`."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from inspect import signature
from typing import Any

import torch
from torch import nn

from flux2_te.hosts.transformers.stand_in import StandIn
from flux2_te.hosts.transformers.weights.mapped_tensor import moving_model
from flux2_te.hosts.trunk.prompt import Unsupported

_falling_back: ContextVar[StandIn | None] = ContextVar("falling_back", default=None)


class ServedModel(nn.Module):
    """All of `TextEncoder` but its `from_pretrained`, so that loading can build on it."""

    # The model, and each module on the way down to its text model, is of this class.
    _stand_in: StandIn
    _path: str
    _their_class: Any = None

    def __new__(cls, *values: Any, **named: Any) -> Any:
        """Builds transformers' own model, as `type(encoder)(config)` expects."""
        if cls._their_class is None:
            raise TypeError("make a TextEncoder with TextEncoder.from_pretrained")
        return cls._their_class(*values, **named)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        before = self._stand_in.device()
        with moving_model():
            super()._apply(fn, recurse)
        after = self._stand_in.device()
        if after != before:
            self._stand_in.memory.after_move(after)
        return self

    # What a program saves or loads after its quantiser has that quantiser's tensors.

    def save_pretrained(self, *values: Any, **named: Any) -> Any:
        self._stand_in.memory.quantize_after_all("the program saves it")
        return self._their_class.save_pretrained(self, *values, **named)

    def _save_to_state_dict(self, *values: Any) -> None:
        self._stand_in.memory.quantize_after_all("the program takes its state dict")
        super()._save_to_state_dict(*values)

    def _load_from_state_dict(self, *values: Any) -> None:
        self._stand_in.memory.quantize_after_all("the program loads a state dict into it")
        super()._load_from_state_dict(*values)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ServedModel":
        other = object.__new__(type(self))
        memo[id(self)] = other
        stand_in = copy.deepcopy(self._stand_in, memo)  # first, since the weights refer to it
        vars(other).update(copy.deepcopy(vars(self), memo))
        stand_in.parts[self._path] = other
        return other

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles as transformers' own model, which loads without us."""
        state = self.__getstate__()
        del state["_stand_in"], state["_path"]
        return object.__new__, (self._their_class,), state


class _FromOneFile(ServedModel):
    """transformers' text model, with the names and the `generate` of a whole model."""

    @property
    def model(self) -> ServedModel:
        return self

    @property
    def language_model(self) -> ServedModel:
        return self

    def generate(self, *values: Any, **named: Any) -> torch.Tensor:
        return self._stand_in.generate_from_file(self, values, named)


@contextmanager
def _theirs_throughout(stand_in: StandIn) -> Iterator[None]:
    """Keeps the inner modules from deciding again, once an outer one has fallen back."""
    token = _falling_back.set(stand_in)
    try:
        yield
    finally:
        _falling_back.reset(token)


def _ours_or_theirs(theirs: Any, name: str, ours: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(getattr(theirs, name))
    def method(self: Any, *values: Any, **named: Any) -> Any:
        stand_in = self._stand_in
        if _falling_back.get() is not stand_in:
            try:
                return ours(stand_in, self, values, named)
            except Unsupported as reason:
                stand_in.report_fallback(str(reason))
            if name == "forward":
                stand_in.prepare_fallback(self)
        with _theirs_throughout(stand_in):
            return getattr(theirs, name)(self, *values, **named)

    return method


@cache
def _subclass(ours: type[ServedModel], theirs: Any, is_one_file: bool) -> type[ServedModel]:
    """Returns the subclass of both. It has their name, which pipelines note when they are saved."""
    names = list(signature(theirs.forward).parameters)[1:]

    def call(stand_in: StandIn, module: Any, values: tuple[Any, ...], named: Any) -> Any:
        return stand_in.call(module, dict(zip(names, values, strict=False), **named))

    members = {"__module__": theirs.__module__, "_their_class": theirs}
    members["forward"] = torch.compiler.disable(_ours_or_theirs(theirs, "forward", call))
    if hasattr(theirs, "generate"):
        members["generate"] = _ours_or_theirs(theirs, "generate", StandIn.generate)
    bases = (_FromOneFile, ours, theirs) if is_one_file else (ours, theirs)
    return type(theirs.__name__, bases, members)


def adopt(module: Any, path: str, stand_in: StandIn, ours: Any) -> None:
    """Makes the module at `path` an instance of `ours`. All else about it stays as it is."""
    is_one_file = stand_in.source.whole_file is not None
    module.__class__ = _subclass(ours, module.__class__, is_one_file)
    module._stand_in = stand_in
    module._path = path
    stand_in.parts[path] = module
