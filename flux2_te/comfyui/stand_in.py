"""Puts our trunk in the place of ComfyUI's, for the length of one call."""

import numbers
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from flux2_te.comfyui import generating
from flux2_te.comfyui.sources import Source
from flux2_te.comfyui.their_trunk import TheirTrunk, understood
from flux2_te.errors import Flux2TEError, log
from flux2_te.hosts.trunk.pending import PendingTuple
from flux2_te.hosts.trunk.pieces import Unsupported
from flux2_te.overriding import overriding


def reason_of(error: Exception) -> str:
    """Returns the end of a sentence on why our trunk cannot be used."""
    if isinstance(error, Unsupported):
        return str(error)
    return f"ComfyUI does something that flux2-te does not expect ({repr(error)[:200]})"


def _check_tokens(tokens: dict[str, Any]) -> None:
    sections = (section for some in tokens.values() if isinstance(some, list) for section in some)
    for token, *_ in (entry for section in sections for entry in section):
        if not isinstance(token, numbers.Integral):
            kind = token.get("type") if isinstance(token, dict) else "embedding"
            raise Unsupported(f"the prompt has an {kind}")


def _check_unpatched(patcher: Any, trunk: TheirTrunk) -> None:
    # A patch is its own strength, the patch, and the weight's strength.
    patches = (each for some in patcher.patches.values() for each in some)
    if any((each[0], each[2]) != (0, 1) for each in patches) or patcher.injections:
        raise Unsupported("a LoRA or a merge patches its weights")
    if patcher.weight_wrapper_patches or any(patcher.hook_patches.values()):
        raise Unsupported("a hook patches its weights")
    if any(".transformer" in path for path in patcher.object_patches):
        raise Unsupported("a node has replaced a part of its trunk")
    for part in trunk.module.modules():
        if part._forward_hooks or part._forward_pre_hooks or "forward" in vars(part):
            raise Unsupported("a node has hooked its layers")


def _digits(ids: Tensor) -> Tensor:
    """Returns [prompts, rows, 3], which stands for the embeddings, and is exact even in bf16."""
    return torch.stack([ids >> 16, (ids >> 8) & 255, ids & 255], -1).float()


class StandIn:
    def __init__(self, source: Source, trunk: TheirTrunk) -> None:
        self._source = source
        self._trunk = trunk
        self._said = set[str]()
        self.checked = source.checked
        self.check_generating = source.check_generating

    @contextmanager
    def serving(self, clip: Any, tokens: dict[str, Any]) -> Iterator[None]:
        """Replaces the trunk within the block, or raises `Unsupported`. ComfyUI does the rest."""
        patcher = clip.patcher
        trunk = self._trunk
        looked_up = list[Tensor]()
        _check_tokens(tokens)
        _check_unpatched(patcher, trunk)
        weights = self._source.weights(patcher.load_device)

        def embed(ids: Tensor, *_: object, **__: object) -> Tensor:
            looked_up.append(ids.cpu())
            return _digits(ids)

        def ids_in(arguments: dict[str, Any]) -> Tensor:
            ids = torch.cat(looked_up)
            looked_up.clear()
            if not torch.equal(arguments["embeds"].float().cpu(), _digits(ids)):
                raise Unsupported("the prompt's embeddings are changed")
            return ids

        def forward(*values: Any, **named: Any) -> PendingTuple:
            arguments = trunk.arguments(*values, **named)
            return trunk.output(ids_in(arguments), arguments, weights)

        def generate(model: Any, *values: Any, **named: Any) -> list[int]:
            arguments = understood(type(model).generate, generating.UNDERSTOOD, values, named)
            (ids,) = ids_in(arguments)
            on_ours = partial(self._source.generate, patcher.load_device)
            return generating.generate(ids.tolist(), arguments, trunk.module.config, on_ours)

        with self._source.cleaning_up(), ExitStack() as stack:
            # Loading would apply this clone's object patches, and undo those of another.
            for path, value in (patcher.object_patches_backup | patcher.object_patches).items():
                owner, _, name = f"cond_stage_model.{path}".rpartition(".")
                stack.enter_context(overriding(attrgetter(owner)(clip), name, value, create=True))
            stack.enter_context(overriding(trunk.module.embed_tokens, "forward", embed))
            stack.enter_context(overriding(trunk.module, "forward", forward))
            for model in clip.cond_stage_model.modules():
                if trunk.module in model.children() and hasattr(model, "generate"):
                    stack.enter_context(overriding(model, "generate", partial(generate, model)))
            yield

    def hand_over(self, request: str, has_weights: bool) -> None:
        """Says once why ComfyUI's own encoder is used, or raises if there can be none."""
        if not has_weights:
            raise Flux2TEError(
                f"only ComfyUI's own encoder can do this, since {request}, and it cannot read "
                f"{self._source.name}. Give the node that encoder's own .safetensors file, "
                "or leave this out of the workflow"
            )
        if request not in self._said:
            self._said.add(request)
            log.warning("flux2-te: ComfyUI's own encoder is used, since %s", request)
