"""Keeps track of the tensors that show a weight, so that a write to one reaches them all."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from flux2_te.hosts.transformers.weights.weight import Weight
from flux2_te.torch_private import ignoring_subclasses, is_held_by_torch

_FIELDS = ("shown", "backing", "is_view", "has_gradient_hook")
_DATA: Any = Tensor.data
_GRAD: Any = Tensor.grad


class TrackedTensor(Tensor):
    """It reports its weight's device and dtype, whatever lies under it."""

    shown: Weight
    backing: Tensor | None  # the weight's values, if they really lie under this tensor
    is_view: bool  # of a part of the weight, or in another shape
    has_gradient_hook: bool = False

    def __new__(cls, data: Tensor, requires_grad: bool = True) -> Any:
        """Makes an ordinary parameter, for code that rebuilds one as `type(old)(values)`."""
        return nn.Parameter(data, requires_grad)

    def __init__(self, *values: Any, **named: Any) -> None:
        """Takes the arguments of `__new__`, which has done all the work."""

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.shown.device

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return raw_data(self).dtype if self.is_view else self.shown.dtype

    @property
    def data(self) -> Tensor:
        """Has real values, since other tensors and C++ code take what `.data` gives as it is."""
        if self.backing is None:
            values = self.shown.values()
            return track(raw_data(values), type(self), self.shown, values, False)
        return track(raw_data(self), type(self), self.shown, self.backing, self.is_view)

    @data.setter
    def data(self, other: Tensor) -> None:
        if other is self:
            return
        old = self.shown
        if not isinstance(other, TrackedTensor):
            old.owner.before_change(old)
            _set_raw_data(self, other)
            _make_ordinary(self)
            return
        del old.tensors[id(self)]
        old.owner.changes += 1
        if other.is_view:
            _set_raw_data(self, other)
            track(self, type(self), other.shown, other.backing, True)
        else:
            show(self, type(self), other.shown)

    @property
    def grad(self) -> Tensor | None:
        with ignoring_subclasses():
            return _GRAD.__get__(self)

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            release(self)
        with ignoring_subclasses():
            _GRAD.__set__(self, gradient)

    def detach(self) -> Tensor:
        with ignoring_subclasses(), torch.inference_mode(False):
            alias = Tensor.detach(self)
        return track(alias, type(self), self.shown, self.backing, self.is_view)

    def data_ptr(self) -> int:
        give_values(self)
        return raw_data(self).data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        """Off the CPU it serves to find tied weights, which is no reason to fill the card."""
        if self.device.type == "cpu":
            give_values(self)
        return raw_data(self).untyped_storage()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if self.is_view:
            return _ordinary_twin(self, raw_data(self).clone())
        old = self.shown
        if id(old) not in memo:
            owner = memo.get(id(old.owner), old.owner)
            memo[id(old)] = Weight(old.stored, old.device, old.dtype, owner, old.name)
        twin = _ordinary_twin(self, raw_data(old.placeholder()))
        return show(twin, type(self), memo[id(old)])

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles as an ordinary tensor: on the CPU, if the card may not hold the whole model."""
        weight = self.shown
        if self.backing is None and weight.owner.is_limited:
            values = weight.stored.read().to(weight.dtype)
        else:
            give_values(self)
            values = self
        return _ordinary_twin(self, raw_data(values)).__reduce_ex__(protocol)


Tracked = TypeVar("Tracked", bound=TrackedTensor)


def raw_data(tensor: Tensor) -> Tensor:
    """Returns what lies under a tensor, as an ordinary one outside autograd."""
    with ignoring_subclasses(), torch.inference_mode(False):
        return _DATA.__get__(tensor)


def _set_raw_data(tensor: Tensor, values: Tensor) -> None:
    with ignoring_subclasses():
        _DATA.__set__(tensor, values)


def track(
    tensor: Any, kind: type[Tracked], weight: Weight, backing: Tensor | None, is_view: bool
) -> Tracked:
    """Gives a tensor the class `kind`. It stays the same object, with its flags and its ties."""
    if isinstance(tensor, nn.Parameter):
        tensor._is_param = True  # torch's mark of a parameter
    tensor.__class__ = kind
    tensor.shown = weight
    tensor.backing = backing
    tensor.is_view = is_view
    weight.tensors[id(tensor)] = tensor
    return tensor


def show(tensor: Tensor, kind: type[Tracked], weight: Weight) -> Tracked:
    """Makes a tensor show the whole weight, and hold no copy of it."""
    _set_raw_data(tensor, weight.placeholder())
    return track(tensor, kind, weight, weight.mapped, False)


def _make_ordinary(tensor: Any) -> None:
    del tensor.shown.tensors[id(tensor)]
    for field in _FIELDS:
        vars(tensor).pop(field, None)
    is_parameter = vars(tensor).pop("_is_param", False)
    tensor.__class__ = nn.Parameter if is_parameter else Tensor


def _ordinary_twin(tensor: Tensor, values: Tensor) -> Tensor:
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(values, tensor.requires_grad)
    return values.requires_grad_(tensor.requires_grad)


def _point_at(tensor: TrackedTensor, values: Tensor) -> None:
    """Puts these values of the whole weight under the tensor."""
    if tensor.backing is values:
        return
    own = values
    if tensor.is_view:
        assert tensor.backing is not None
        old = raw_data(tensor)
        offset = (old.data_ptr() - tensor.backing.data_ptr()) // old.element_size()
        with torch.inference_mode(False):
            own = old.new_empty(0).set_(values.untyped_storage(), offset, old.shape, old.stride())
    _set_raw_data(tensor, own)
    tensor.backing = values


def give_values(tensor: TrackedTensor) -> None:
    """Gives a tensor real values, for autograd or for a pointer. They stay until `drop_values`."""
    if tensor.backing is None:
        weight = tensor.shown
        weight.owner.changes += 1
        weight.owner.make_room_for(weight)
        _point_at(tensor, weight.values())


def prepare_for_autograd(tensor: TrackedTensor) -> None:
    give_values(tensor)
    if tensor.is_leaf and not tensor.has_gradient_hook:
        # An optimiser may write through a pointer, so a gradient counts as a write.
        tensor.register_post_accumulate_grad_hook(release)
        tensor.has_gradient_hook = True


def drop_values(tensor: TrackedTensor) -> bool:
    """Frees the copy under a parameter. Returns False if autograd still needs that."""
    if tensor.backing is None or tensor.backing is tensor.shown.mapped:
        return True
    if is_held_by_torch(tensor):
        return False
    show(tensor, type(tensor), tensor.shown)
    return True


def release(tensor: Tensor) -> None:
    """Makes a tensor and all its aliases ordinary ones, with values of their own."""
    if not isinstance(tensor, TrackedTensor):
        return
    weight = tensor.shown
    weight.owner.before_change(weight)
    values = weight.give_away_values()
    for alias in list(weight.tensors.values()):
        _point_at(alias, values)
        _make_ordinary(alias)


def _set_parameter_data(parameter: nn.Parameter, values: Tensor) -> None:
    release(values)
    _DATA.__set__(parameter, values)


def watch_parameter_data() -> None:
    """Makes `parameter.data = ours` share real values. torch does not ask the right-hand side."""
    nn.Parameter.data = property(_DATA.__get__, _set_parameter_data)  # type: ignore[assignment]


class Write:
    """A write to one weight. Where the card may not hold the result, it goes to main memory."""

    def __init__(self, tensor: TrackedTensor) -> None:
        self._kind = type(tensor)
        self._weight = tensor.shown
        self._aliases = [(alias, alias.is_view) for alias in self._weight.tensors.values()]
        self._copy = None
        if self._weight.owner.is_limited and self._weight.mapped is None:
            self._copy = self._weight.values()
        release(tensor)

    def finish(self) -> None:
        if self._copy is None or any(alias.grad_fn for alias, _ in self._aliases):
            return
        offloaded = self._weight.offloaded(self._copy)
        for alias, is_view in self._aliases:
            if is_view:
                track(alias, self._kind, offloaded, self._copy, True)
            else:
                show(alias, self._kind, offloaded)
