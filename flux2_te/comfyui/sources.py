"""Where the node's hidden states come from: a file, or a service."""

import weakref
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from flux2_te.checkpoint.base import Checkpoint
from flux2_te.checkpoint.tensor_names import EMBEDDING, FINAL_NORM, layer_of
from flux2_te.checkpoint.tensors import Stored
from flux2_te.checkpoint.whole_model import whole_model
from flux2_te.client.service import Service
from flux2_te.comfyui.host import ComfyUI
from flux2_te.comfyui.their_trunk import StateProvider
from flux2_te.comfyui.tower import Tower
from flux2_te.config.options import Options, join_taps
from flux2_te.config.run_settings import GpuMemory, RunSettings
from flux2_te.config.sampling import Sampling
from flux2_te.config.shapes import Config
from flux2_te.engine.decoder import Watch
from flux2_te.engine.release import leaving_nothing
from flux2_te.engine.token_vectors import take_rows
from flux2_te.errors import Flux2TEError
from flux2_te.hosts.result_cache import FOR_ONE_PERSON
from flux2_te.hosts.trunk.prompt import Prompt, Unsupported
from flux2_te.hosts.trunk.trunk import Trunk
from flux2_te.model.weights import DTYPES

_in_use: "weakref.WeakValueDictionary[str, FileSource]" = weakref.WeakValueDictionary()


class Source(Protocol):
    name: str

    def provider(self, device: torch.device) -> StateProvider: ...

    def check_device(self, device: torch.device) -> None:
        """Raises `Unsupported` if ComfyUI's own encoder would run on a device that ours cannot."""
        return None

    def look_up(self, ids: list[int]) -> Tensor:
        """Returns these tokens' embeddings, on the host."""
        raise Unsupported("the prompt has an image or an embedding")

    def towers(self, device: torch.device) -> dict[str, nn.Module]:
        """Returns the vision towers to use, by the paths of the modules that own them."""
        raise Unsupported("the prompt has an image")

    def check_generating(self) -> None:
        """Raises if these weights cannot write text, on our trunk or on ComfyUI's."""
        return None

    def generate(
        self, device: torch.device, prompt: Prompt, sampling: Sampling, watch: Watch
    ) -> list[int]:
        raise Unsupported("a node generates text")

    def cleaning_up(self) -> AbstractContextManager[None]:
        """Returns what surrounds a whole call."""
        return nullcontext()

    def checked(self, result: Any) -> Any:
        """Returns the result of `encode_from_tokens`, once it is known to be right."""
        return result


class FileSource(Source):
    def __init__(
        self,
        checkpoint: Checkpoint,
        tensors: Mapping[str, Stored],
        config: Config,
        settings: RunSettings,
        towers: Mapping[str, Tower],
    ) -> None:
        """`config` is the checkpoint's, with ComfyUI's settings."""
        self.name = checkpoint.name
        self._towers = towers
        self._tensors = tensors
        self._table = cache(tensors[EMBEDDING].table)
        self._settings = settings
        self._depth = len({layer_of(name) for name in tensors} - {None})
        config = replace(config, depth=self._depth)
        self._trunk = Trunk(self.name, config, tensors, FOR_ONE_PERSON, ComfyUI())
        self._whole = cache(partial(whole_model, checkpoint))

    def check_device(self, device: torch.device) -> None:
        if device.type not in ("cpu", "cuda", "mps"):
            raise Unsupported(f"it runs on {device.type}, where flux2-te would take the CPU")

    def _settings_on(self, device: torch.device) -> RunSettings:
        if device.type == "cuda":
            return replace(self._settings, device=f"cuda:{device.index or 0}")
        if device.type == "mps":
            return replace(self._settings, device="mps")
        return replace(self._settings, device="cpu", gpu_memory=GpuMemory())

    def _own_trunk(self) -> Trunk:
        """ComfyUI keeps old loaders' outputs, and memory is to hold a file once."""
        other = _in_use.get(self.name, self)
        if other is not self:
            other._trunk.unload()
            for tower in other._towers.values():
                tower.unload()
        _in_use[self.name] = self
        return self._trunk

    def provider(self, device: torch.device) -> StateProvider:
        return StateProvider(partial(self._states, self._settings_on(device)), self._final_norm)

    def look_up(self, ids: list[int]) -> Tensor:
        self._check_tokens(max(ids, default=0))
        return take_rows(self._table(), ids, for_cuda=False)

    def _check_tokens(self, largest: int) -> None:
        if largest >= self._trunk.vocabulary:
            raise Flux2TEError(f"the prompt has a token that {self.name} lacks")

    def towers(self, device: torch.device) -> dict[str, nn.Module]:
        self._own_trunk()
        return {path: tower.ready(device) for path, tower in self._towers.items()}

    def check_generating(self) -> None:
        self._whole()

    def generate(
        self, device: torch.device, prompt: Prompt, sampling: Sampling, watch: Watch
    ) -> list[int]:
        settings = self._settings_on(device)
        with self._cleaning_up(is_thorough=True):  # loading's threads may have multiplied too
            return self._own_trunk().generate(self._whole(), [prompt], sampling, settings, watch)[0]

    def cleaning_up(self) -> AbstractContextManager[None]:
        # The threads that make INT8 weights multiply, and each takes a workspace of its own.
        return self._cleaning_up(is_thorough=self._settings.precision == "int8")

    def _cleaning_up(self, is_thorough: bool) -> AbstractContextManager[None]:
        keeps_nothing = self._settings.gpu_memory.offloads
        return leaving_nothing(is_thorough) if keeps_nothing else nullcontext()

    def _final_norm(self) -> Tensor:
        if FINAL_NORM not in self._tensors:
            raise Flux2TEError(f"{self.name} is pruned, and lacks the final norm")
        return self._tensors[FINAL_NORM].read()

    def _states(
        self, settings: RunSettings, prompts: list[Prompt], taps: Collection[int]
    ) -> Mapping[int, Tensor]:
        if max(taps) > self._depth:
            raise Flux2TEError(f"{self.name} is pruned: it has {self._depth} layers")
        self._check_tokens(max(prompt.ids.max() for prompt in prompts))
        return self._own_trunk().states(prompts, taps, settings)


class ServedSource(Source):
    """A service takes text. So the tokens are read back, and must be its template around a text."""

    def __init__(
        self, service: Service, tokenizer: Any, config: Config, settings: RunSettings
    ) -> None:
        self.name = service.url
        self._service = service
        self._tokenizer = tokenizer
        service.refuse_others(Options(max_length=service.length, precision=settings.precision))
        if (config.theta, config.eps) != (service.config.theta, service.config.eps):
            raise Flux2TEError(f"{self.name} runs another model than this recipe's")

    def provider(self, device: torch.device) -> StateProvider:
        return StateProvider(self._states, self._final_norm)

    def _final_norm(self) -> Tensor:
        raise Unsupported("the final norm is asked for")

    def _states(self, prompts: list[Prompt], taps: Collection[int]) -> Mapping[int, Tensor]:
        for prompt in prompts:
            if prompt.inputs is not None or not self._has_recipes_positions(prompt):
                raise Unsupported("its positions are not those of the recipe that is served")
        served = self._service.taps
        is_normed = self._service.recipe.final_norm and self._service.config.whole_depth in taps
        if is_normed or not set(taps) <= set(served):
            raise Flux2TEError(
                f"ComfyUI asks for the layers {join_taps(list(taps))}, and {self.name} serves "
                f"{join_taps(served)}, as {self._service.recipe.name}. Check the node's recipe"
            )
        rows = torch.stack([self._rows(prompt) for prompt in prompts])
        return dict(zip(served, rows.chunk(len(served), -1), strict=True))

    def _has_recipes_positions(self, prompt: Prompt) -> bool:
        count = int(prompt.mask.sum())
        layout = self._service.recipe.lay_out(count, self._service.limit)
        pads = prompt.positions[count:]
        expected_pads = layout.pad_position + np.minimum(np.arange(len(pads)), layout.pads - 1)
        known = min(len(pads), max(len(layout.sources) - count, 0)) if layout.pads else 0
        has_text = np.array_equal(prompt.positions[:count], np.arange(count))
        return has_text and np.array_equal(pads[:known], expected_pads[:known])

    def _text(self, ids: list[int]) -> str:
        recipe = self._service.recipe
        whole = self._tokenizer.decode(ids, skip_special_tokens=False)
        text = whole.removeprefix(recipe.before).removesuffix(recipe.after)
        if recipe.render(text) != whole or self._service.count([text]) != [len(ids)]:
            raise Unsupported(
                f"the tokens are not those of the template of {recipe.name}, which is served"
            )
        return text

    def _rows(self, prompt: Prompt) -> Tensor:
        """Returns a prompt's rows. Those that the service leaves out are NaN."""
        service = self._service
        count = int(prompt.mask.sum())
        length = len(prompt.ids)
        text = self._text(prompt.ids[prompt.mask].tolist())
        recipe = service.recipe
        if count > service.limit or (length > service.limit and recipe.has_fixed_rows(length)):
            raise Flux2TEError(
                f"this needs --max-length {length - recipe.dropped}, which {self.name} lacks"
            )
        replies = list[memoryview]()
        dtype = service.default_dtype
        service.encode(dtype, [text], lambda _, data: replies.append(data))
        width = len(service.taps) * service.config.hidden
        served = torch.frombuffer(replies[0], dtype=DTYPES[dtype]).view(-1, width)
        sources = torch.tensor(recipe.lay_out(count, service.limit).sources)
        are_pads = set(prompt.ids[count:]) <= {prompt.ids[-1]} and prompt.mask[:count].all()
        known = (sources >= 0) & (sources < (length if are_pads else count))
        rows = torch.full((length, width), torch.nan)
        rows[sources[known]] = served[known].float()
        return rows

    def checked(self, result: Any) -> Any:
        rows = result["cond"] if isinstance(result, dict) else result
        if (rows[0] if isinstance(rows, tuple) else rows).isnan().any():
            raise Unsupported("it keeps rows that the service leaves out")
        return result
