"""One call of the stand-in, whose outputs are computed when the program reads them."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from flux2_te.hosts.transformers.outputs import Output
from flux2_te.hosts.transformers.trace import State, state_marked
from flux2_te.hosts.trunk.pending import Pending, PendingTuple


class _Recomputed(torch.autograd.Function):
    """Gives a value a gradient, by having the real model compute it again in the backward pass.

    Many programs call an encoder that they never froze, and never ask for its gradients.
    """

    @staticmethod
    def forward(context: Any, _weight: Tensor, value: Tensor, again: Callable[[], Tensor]) -> Any:
        context.again = again
        return value.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, None, None]:
        with torch.enable_grad():
            context.again().backward(gradients[0])
        return None, None, None


def pending_output(
    traced: Any,
    last: State,
    ours: Callable[[State], Tensor],
    theirs: Callable[[str], Any],
    trained: Tensor | None,
) -> Any:
    """Returns a traced output with real values for its marks.

    `theirs` makes the same call on the real model, and takes the reason. `trained` is a parameter,
    if the outputs must have gradients.
    """
    with_gradients = torch.is_grad_enabled()

    def from_theirs(reason: str, *keys: object) -> Any:
        with torch.set_grad_enabled(with_gradients):
            found = theirs(reason)
        for key in keys:
            found = found[key]
        return found

    @cache
    def hidden_state(state: State, *keys: object) -> Tensor:
        if trained is None:
            return ours(state)
        again = partial(from_theirs, "the program needs its gradients", *keys)
        with torch.enable_grad():
            return _Recomputed.apply(trained, ours(state), again)

    def single(value: Any, *keys: object) -> Any:
        if value is None:
            return None
        if state := state_marked(value):
            return Pending(partial(hidden_state, state, *keys))
        name = keys[0] if isinstance(keys[0], str) else f"output {keys[0]}"
        return Pending(partial(from_theirs, f"the program reads its {name}", *keys))

    # It must not call itself: that cycle would hold the results' GPU memory until a collection.
    def pending(value: Any, key: object) -> Any:
        if isinstance(value, tuple) and any(map(state_marked, value)):
            return PendingTuple(single(item, key, n) for n, item in enumerate(value))
        return single(value, key)

    if isinstance(traced, tuple):
        return PendingTuple(pending(item, n) for n, item in enumerate(traced))
    fields = {name: pending(value, name) for name, value in traced.items()}
    return Output(traced, fields, Pending(partial(ours, last)))
