"""Stands in for ComfyUI's embedding table, to learn which tokens its trunk is then given."""

from collections.abc import Callable

import torch
from torch import Tensor

from flux2_te.comfyui.prompts import Tokens
from flux2_te.engine.request import NO_TOKEN
from flux2_te.hosts.trunk.prompt import Unsupported


def _digits(ids: Tensor) -> Tensor:
    """Returns [prompts, rows, 3], which stands for the embeddings, and is exact even in bf16."""
    return torch.stack([ids >> 16, (ids >> 8) & 255, ids & 255], -1).float()


class MarkedIds:
    """For text alone. It gives each token's id in the place of its embedding."""

    def __init__(self) -> None:
        self._looked_up: list[Tensor] = []

    def __call__(self, ids: Tensor, *_: object, **__: object) -> Tensor:
        self._looked_up.append(ids.cpu())
        return _digits(ids)

    def tokens_in(self, embeddings: Tensor) -> Tokens:
        ids = torch.cat(self._looked_up)
        self._looked_up.clear()
        if not torch.equal(embeddings.float().cpu(), _digits(ids)):
            raise Unsupported("the prompt's embeddings are changed")
        return Tokens(ids, are_embedded=False)


class RealEmbeddings:
    """For prompts into which ComfyUI puts an image's rows, or a textual inversion's."""

    def __init__(self, look_up: Callable[[list[int]], Tensor]) -> None:
        self._look_up = look_up
        self._first_tokens: dict[int, Tensor] = {}

    def __call__(self, ids: Tensor, *_: object, **__: object) -> Tensor:
        flat = ids.flatten().tolist()
        vectors = self._look_up(flat).to(ids.device).float()
        if flat:
            self._first_tokens[flat[0]] = vectors[0].clone()
        return vectors.view(*ids.shape, vectors.shape[1])

    def tokens_in(self, embeddings: Tensor) -> Tokens:
        """Finds each prompt's first token, which the engine computes more exactly if it is one."""
        ids = torch.full(embeddings.shape[:2], NO_TOKEN, device="cpu")
        for id, vector in self._first_tokens.items():
            begins_with_it = (embeddings[:, 0] == vector.to(embeddings)).all(-1)
            ids[begins_with_it.cpu(), 0] = id
        return Tokens(ids, are_embedded=True)
