"""Finds the trunk in ComfyUI's encoder, and checks that ours computes what it would."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from inspect import signature
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from flux2_te.checkpoint.containers.synthetic import RandomCheckpoint
from flux2_te.checkpoint.tensor_names import FINAL_NORM
from flux2_te.config.options import LONGEST_LENGTH
from flux2_te.config.run_settings import RunSettings
from flux2_te.config.shapes import Config
from flux2_te.hosts.trunk.pending import Pending, PendingTuple
from flux2_te.hosts.trunk.pieces import Prompt, Unsupported
from flux2_te.hosts.trunk.trunk import Trunk
from flux2_te.model.torch_ops import rms_norm

# Of the trunk's forward. Any other argument must be None, False or empty.
_UNDERSTOOD = {
    *("attention_mask", "embeds", "num_tokens", "dtype"),
    *("intermediate_output", "final_layer_norm_intermediate"),
}


class Weights(NamedTuple):
    """What computes a trunk's states for some prompts."""

    states: Callable[[list[Prompt], Collection[int]], Mapping[int, Tensor]]  # with no final norm
    final_norm: Callable[[], Tensor]


def understood(
    method: Callable[..., Any], names: Collection[str], values: Any, named: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns a method's arguments by their names, or raises if any but `names` is in use."""
    bound = signature(method).bind(None, *values, **named)
    bound.apply_defaults()
    _, *given = bound.arguments.items()
    for name, value in given:
        is_on = isinstance(value, Tensor) or bool(value)
        if is_on and name not in names:
            raise Unsupported(f"its trunk is given {name}")
    return dict(given)


@dataclass(frozen=True)
class TheirTrunk:
    module: Any
    config: Config  # the file's sizes, with ComfyUI's depth, theta and eps

    def arguments(self, *values: Any, **named: Any) -> dict[str, Any]:
        """Returns a call's arguments by their names, or raises if it asks for more than states."""
        return understood(type(self.module).forward, _UNDERSTOOD, values, named)

    def output(self, ids: Tensor, arguments: Mapping[str, Any], weights: Weights) -> PendingTuple:
        """Returns what the module's forward would: the last state, and the chosen ones."""
        depth = self.config.depth
        device = arguments["embeds"].device
        prompts = _prompts(ids, arguments["attention_mask"])

        def normed(rows: Tensor) -> Tensor:
            if self.module.norm is None:
                return rows
            return rms_norm(rows, weights.final_norm().to(device), self.config.eps)

        def states(taps: list[int]) -> list[Tensor]:
            found = weights.states(prompts, taps)
            return [found[tap].to(device, torch.float32, copy=True) for tap in taps]

        def chosen() -> Tensor | None:
            asked = arguments["intermediate_output"]
            if asked is None:
                return None
            if isinstance(asked, int):  # a layer, and not the state before it
                (rows,) = states([range(1, depth + 1)[asked]])
            else:
                taps = [tap for tap in range(depth + 1) if asked == "all" or tap in asked]
                each = zip(taps, states(taps), strict=True)
                rows = torch.stack([normed(x) if tap == depth else x for tap, x in each], 1)
            return normed(rows) if arguments["final_layer_norm_intermediate"] else rows

        return PendingTuple([Pending(lambda: normed(states([depth])[0])), Pending(chosen)])


def _prompts(ids: Tensor, mask: Tensor | None) -> list[Prompt]:
    if not 0 < ids.shape[1] <= LONGEST_LENGTH:
        raise Unsupported(f"the prompt has {ids.shape[1]:,} tokens")
    values = np.ones(ids.shape) if mask is None else mask.cpu().float().numpy()
    keys = values == 1
    if values.shape != ids.shape or values[~keys].any():
        raise Unsupported("the attention mask is unusual")
    prompts = []
    for line, own in zip(ids.numpy(), keys, strict=True):
        # ComfyUI lets a row with no key attend to the pads. For prompt weights it encodes a line of
        # pads alone, whose rows are all equal, as they are with no mask.
        if not own.any() and not np.ptp(line):
            own = ~own
        if not own[0]:
            raise Unsupported("the prompt is padded on the left")
        prompts.append(Prompt(line, own, np.arange(len(line))))
    return prompts


def _check_in_miniature(trunk: TheirTrunk) -> None:
    """Raises unless a small random trunk of ComfyUI's class and settings agrees with ours."""
    import comfy.ops

    config = replace(trunk.config, hidden=16, mlp_width=16, depth=2, vocabulary=8)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": 8}
    settings = replace(trunk.module.config, **sizes)
    small = type(trunk.module)(settings, "cpu", torch.float32, comfy.ops.manual_cast)
    tensors = RandomCheckpoint("miniature", config).tensors(config.depth)
    values = {name: tensor.read().float() for name, tensor in tensors.items()}
    small.load_state_dict(values, strict=False, assign=True)
    ours = Trunk("miniature", config, tensors, is_quiet=True)
    states = partial(ours.states, settings=RunSettings(device="cpu", precision="fp32"))
    weights = Weights(states, cache(tensors[FINAL_NORM].read))
    ids = torch.tensor([[1, 5, 2, 7, 0, 0], [0] * 6])
    trunk = TheirTrunk(small, config)
    for asked, has_norm in (([2, 0, 1], False), (-2, False), (1, True)):
        named = {"attention_mask": (ids > 0).long(), "embeds": small.embed_tokens(ids)}
        named |= {"intermediate_output": asked, "final_layer_norm_intermediate": has_norm}
        output = trunk.output(ids, trunk.arguments(None, **named), weights)
        for a, b in zip(output, small(None, **named), strict=True):
            if a.shape != b.shape or not (a - b).norm() < 1e-4 * b.norm():
                raise Unsupported("its layers compute something else than ours")


def find_trunk(encoder: nn.Module, ours: Config) -> TheirTrunk:
    """Returns the one trunk of ComfyUI's encoder. `ours` is what we make of the same weights."""
    found = [
        (path, part) for path, part in encoder.named_modules() if hasattr(part, "embed_tokens")
    ]
    if len(found) != 1:
        raise Unsupported("it does not have exactly one language model")
    path, module = found[0]
    for name, weight in encoder.named_parameters():
        if not name.startswith(path) and ".visual." not in name and weight.numel() > 1:
            raise Unsupported(f"it also has the weight {name}")
    theirs: Any = module.config
    sizes = theirs.hidden_size, theirs.intermediate_size, theirs.num_attention_heads
    if sizes != (ours.hidden, ours.mlp_width, ours.heads):
        raise Unsupported("ComfyUI takes it for a model of other sizes")
    depth = theirs.num_hidden_layers
    eps = theirs.rms_norm_eps
    theta = theirs.rope_theta
    trunk = TheirTrunk(module, replace(ours, depth=depth, eps=eps, theta=theta))
    with torch.no_grad():
        _check_in_miniature(trunk)
    return trunk
