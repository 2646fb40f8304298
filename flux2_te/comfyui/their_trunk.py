"""Finds the trunk in ComfyUI's encoder, and checks that ours computes what it would."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flux2_te.checkpoint.containers.synthetic import RandomCheckpoint
from flux2_te.checkpoint.tensor_names import FINAL_NORM
from flux2_te.comfyui.prompts import IMAGE_ARGUMENTS, Tokens, prompts_of
from flux2_te.config.run_settings import RunSettings
from flux2_te.config.shapes import Config
from flux2_te.engine.request import NO_TOKEN
from flux2_te.hosts.trunk.pending import Pending, PendingTuple
from flux2_te.hosts.trunk.prompt import Prompt, Unsupported
from flux2_te.hosts.trunk.trunk import Trunk
from flux2_te.model.torch_ops import rms_norm

# Of the trunk's forward. Any other argument must be None, False or empty.
_UNDERSTOOD = {
    *("attention_mask", "embeds", "num_tokens", "dtype"),
    *("intermediate_output", "final_layer_norm_intermediate"),
}


class StateProvider(NamedTuple):
    """What computes a trunk's states for some prompts. `sources.py` makes one."""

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
    image_arguments: Collection[str] = ()  # those that are known to mean what we take them for

    def arguments(self, *values: Any, **named: Any) -> dict[str, Any]:
        """Returns a call's arguments by their names, or raises if it asks for more than states."""
        return understood(
            type(self.module).forward, {*_UNDERSTOOD, *self.image_arguments}, values, named
        )

    def output(
        self, tokens: Tokens, arguments: Mapping[str, Any], provider: StateProvider
    ) -> PendingTuple:
        """Returns what the module's forward would: the last state, and the chosen ones.

        Nothing is computed here. The layers run when ComfyUI reads one of the two.
        """
        depth = self.config.depth
        device = arguments["embeds"].device
        prompts = prompts_of(self.module, tokens, arguments)

        def normed(rows: Tensor) -> Tensor:
            if self.module.norm is None:
                return rows
            return rms_norm(rows, provider.final_norm().to(device), self.config.eps)

        def states(taps: list[int]) -> list[Tensor]:
            found = provider.states(prompts, taps)
            return [found[tap].to(device, torch.float32, copy=True) for tap in taps]

        def chosen() -> Tensor | None:
            asked = arguments["intermediate_output"]
            if asked is None:
                return None
            if isinstance(asked, int):
                layer = range(depth)[asked]  # which may count from the end
                (rows,) = states([layer + 1])  # its output
            else:
                taps = [tap for tap in range(depth + 1) if asked == "all" or tap in asked]
                each = zip(taps, states(taps), strict=True)
                rows = torch.stack([normed(x) if tap == depth else x for tap, x in each], 1)
            return normed(rows) if arguments["final_layer_norm_intermediate"] else rows

        return PendingTuple([Pending(lambda: normed(states([depth])[0])), Pending(chosen)])


class _Miniature:
    """A small random trunk of ComfyUI's class and settings, and ours on the same weights."""

    def __init__(self, trunk: TheirTrunk) -> None:
        import comfy.ops

        config = replace(trunk.config, hidden=16, mlp_width=16, depth=2, vocabulary=8)
        sizes = {
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 2,
            "vocab_size": 8,
        }
        settings = replace(trunk.module.config, **sizes)
        self._theirs = type(trunk.module)(settings, "cpu", torch.float32, comfy.ops.manual_cast)
        tensors = RandomCheckpoint("miniature", config).tensors(config.depth)
        values = {name: tensor.read().float() for name, tensor in tensors.items()}
        self._theirs.load_state_dict(values, strict=False, assign=True)
        ours = Trunk("miniature", config, tensors, is_quiet=True)
        states = partial(ours.states, settings=RunSettings(device="cpu", precision="fp32"))
        self._provider = StateProvider(states, cache(tensors[FINAL_NORM].read))
        self._trunk = TheirTrunk(self._theirs, config, IMAGE_ARGUMENTS)

    def _agrees(self, tokens: Tokens, asked: object, has_norm: bool, **named: Any) -> bool:
        named |= {"intermediate_output": asked, "final_layer_norm_intermediate": has_norm}
        ours = self._trunk.output(tokens, self._trunk.arguments(None, **named), self._provider)
        embeddings = named["embeds"].clone()  # later releases write each layer's output over them
        theirs = self._theirs(None, **named | {"embeds": embeddings})
        pairs = zip(ours, theirs, strict=True)
        return all(a.shape == b.shape and (a - b).norm() < 1e-4 * b.norm() for a, b in pairs)

    def agrees_on_text(self) -> bool:
        ids = torch.tensor([[1, 5, 2, 7, 0, 0], [0] * 6])
        named = {"attention_mask": (ids > 0).long(), "embeds": self._theirs.embed_tokens(ids)}
        tokens = Tokens(ids, are_embedded=False)
        cases = (([2, 0, 1], False), (-2, False), (1, True))
        return all(self._agrees(tokens, asked, has_norm, **named) for asked, has_norm in cases)

    def agrees_on_images(self) -> bool:
        """Gives it embeddings, positions on as many axes as it has, and DeepStack's additions."""
        generator = torch.Generator().manual_seed(0)
        axes = 3 if self._theirs.config.rope_dims else 1
        named = {
            "embeds": torch.randn(1, 5, 16, generator=generator),
            "position_ids": torch.randint(40, (axes, 5), generator=generator),
            "deepstack_embeds": [torch.randn(2, 16, generator=generator)],
            "visual_pos_masks": torch.tensor([[False, True, True, False, False]]),
            "embeds_info": [{"type": "image", "index": 1, "size": 2, "extra": None}],
        }
        tokens = Tokens(torch.full((1, 5), NO_TOKEN), are_embedded=True)
        try:
            return self._agrees(tokens, [1, 2], False, **named)
        except Exception:  # whatever another ComfyUI raises. Text may still be ours.
            return False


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
        miniature = _Miniature(trunk)
        if not miniature.agrees_on_text():
            raise Unsupported("its layers compute something else than ours")
        if miniature.agrees_on_images():
            return replace(trunk, image_arguments=IMAGE_ARGUMENTS)
    return trunk
