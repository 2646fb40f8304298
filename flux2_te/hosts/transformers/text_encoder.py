"""`TextEncoder`, the public class of a transformers model that runs on our layers."""

import os
from typing import Any

from flux2_te.hosts.transformers.loading import load
from flux2_te.hosts.transformers.request import Request
from flux2_te.hosts.transformers.served_model import ServedModel
from flux2_te.hosts.transformers.settings import Settings


class TextEncoder(ServedModel):
    """A transformers Qwen3, Qwen3-VL or Mistral model whose hidden states come from our layers.

    Make one with `TextEncoder.from_pretrained`. It is an instance of transformers' class, with all
    its modules and parameters, and transformers' own layers run for any call that we cannot serve.
    """

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | os.PathLike[str],
        *,
        precision: str = "auto",
        gpu_memory: str | int = "auto",
        cache_memory: str | int = "auto",
        **arguments: Any,
    ) -> Any:
        """Opens a hub id, a folder or one weight file. Other arguments are transformers' own.

        `gpu_memory` is what stays on the card between calls: "none", "all" or a size. By default
        it is all, unless the program quantises or offloads the model. `cache_memory` is the main
        memory for results that may be asked for again: "none" or a size.
        """
        name = os.fspath(pretrained_model_name_or_path)
        request = Request(cls._their_class, name, arguments, TextEncoder)
        return load(request, Settings(precision, gpu_memory, cache_memory))
