"""Puts our trunk in the place of ComfyUI's, for the length of one call."""

import numbers
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from flux2_te.comfyui import generating
from flux2_te.comfyui.embedding import MarkedIds, RealEmbeddings
from flux2_te.comfyui.prompts import prompts_of
from flux2_te.comfyui.sources import Source
from flux2_te.comfyui.their_trunk import TheirTrunk, understood
from flux2_te.errors import Flux2TEError, log
from flux2_te.hosts.trunk.pending import PendingTuple
from flux2_te.hosts.trunk.prompt import Unsupported
from flux2_te.overriding import overriding


def reason_of(error: Exception) -> str:
    """Returns the end of a sentence on why our trunk cannot be used."""
    if isinstance(error, Unsupported):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError):
        return "the card ran out of memory"
    log.debug("an unexpected error", exc_info=error)
    return f"ComfyUI does something that flux2-te does not expect ({repr(error)[:200]})"


def _kinds_besides_ids(tokens: dict[str, Any]) -> set[str]:
    """Returns what else a prompt holds, such as "image" or "embedding"."""
    kinds = set()
    sections = (section for some in tokens.values() if isinstance(some, list) for section in some)
    for token, *_ in (entry for section in sections for entry in section):
        if isinstance(token, dict):
            kinds.add(str(token.get("type")))
        elif not isinstance(token, numbers.Integral):
            kinds.add("embedding")
    return kinds


def _check_unpatched(patcher: Any, replaced: list[nn.Module]) -> None:
    is_patched = bool(patcher.injections)
    for patches in patcher.patches.values():
        for patch_strength, _, weight_strength, *_ in patches:
            is_patched = is_patched or patch_strength != 0 or weight_strength != 1
    if is_patched:
        raise Unsupported("a LoRA or a merge patches its weights")
    if patcher.weight_wrapper_patches or any(patcher.hook_patches.values()):
        raise Unsupported("a hook patches its weights")
    if any(".transformer" in path for path in patcher.object_patches):
        raise Unsupported("a node has replaced a part of its trunk")
    for part in (part for module in replaced for part in module.modules()):
        if part._forward_hooks or part._forward_pre_hooks or "forward" in vars(part):
            raise Unsupported("a node has hooked its layers")


class StandIn:
    def __init__(self, source: Source, trunk: TheirTrunk) -> None:
        self._source = source
        self._trunk = trunk
        self._reported_reasons: set[str] = set()
        self.checked = source.checked
        self.check_generating = source.check_generating

    @contextmanager
    def serving(self, clip: Any, tokens: dict[str, Any]) -> Iterator[None]:
        """Replaces the trunk within the block, or raises `Unsupported`. ComfyUI does the rest."""
        patcher = clip.patcher
        trunk = self._trunk
        encoder = clip.cond_stage_model
        _check_unpatched(patcher, [trunk.module])
        if clip.has_weights:  # without them, the CPU is better than nothing
            self._source.check_device(patcher.load_device)
        provider = self._source.provider(patcher.load_device)
        kinds = _kinds_besides_ids(tokens)
        towers = {}
        if kinds - {"embedding"}:
            if not trunk.image_arguments:
                raise Unsupported("its layers take images in another way than ours")
            towers = self._source.towers(patcher.load_device)
            _check_unpatched(patcher, [encoder.get_submodule(path).visual for path in towers])
        embed = RealEmbeddings(self._source.look_up) if kinds else MarkedIds()

        def forward(*values: Any, **named: Any) -> PendingTuple:
            arguments = trunk.arguments(*values, **named)
            return trunk.output(embed.tokens_in(arguments["embeds"]), arguments, provider)

        def generate(model: Any, *values: Any, **named: Any) -> list[int]:
            names = {*generating.UNDERSTOOD, *trunk.image_arguments}
            arguments = understood(type(model).generate, names, values, named)
            (prompt,) = prompts_of(trunk.module, embed.tokens_in(arguments["embeds"]), arguments)
            on_ours = partial(self._source.generate, patcher.load_device)
            return generating.generate(prompt, arguments, model, on_ours)

        with self._source.cleaning_up(), ExitStack() as stack:
            # Loading would apply this clone's object patches, and undo those of another.
            for path, value in (patcher.object_patches_backup | patcher.object_patches).items():
                owner, _, name = f"cond_stage_model.{path}".rpartition(".")
                stack.enter_context(overriding(attrgetter(owner)(clip), name, value, create=True))
            stack.enter_context(overriding(trunk.module.embed_tokens, "forward", embed))
            stack.enter_context(overriding(trunk.module, "forward", forward))
            for path, tower in towers.items():
                stack.enter_context(overriding(encoder.get_submodule(path), "visual", tower))
            for model in encoder.modules():
                if trunk.module in model.children() and hasattr(model, "generate"):
                    stack.enter_context(overriding(model, "generate", partial(generate, model)))
            yield

    def hand_over(self, reason: str, has_weights: bool) -> None:
        """Says once why ComfyUI's own encoder is used, or raises if there can be none."""
        if not has_weights:
            raise Flux2TEError(
                f"only ComfyUI's own encoder can do this, since {reason}, and it cannot read "
                f"{self._source.name}. Give the node that encoder's own .safetensors file, "
                "or leave this out of the workflow"
            )
        if reason not in self._reported_reasons:
            self._reported_reasons.add(reason)
            log.warning("flux2-te: ComfyUI's own encoder is used, since %s", reason)
