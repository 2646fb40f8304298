"""What the loader hands on as a CLIP. It gives the rows that ComfyUI's own encoder gives."""

import re
import weakref
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from flux2_te.checkpoint.tensor_names import needed_shapes
from flux2_te.config.options import LONGEST_LENGTH
from flux2_te.config.recipes import MAX_LENGTH
from flux2_te.errors import Flux2TEError
from flux2_te.hosts.recent import Recent
from flux2_te.runtime.holder import EngineHolder
from flux2_te.tokenizer.tokens import check_prompt

_INSTEAD = "Connect it to CLIP Text Encode or Load LoRA, or use ComfyUI's Load CLIP for this"
# ComfyUI's, which LoRAs' keys follow.
_NAMES = {"klein-4b": "qwen3_4b", "klein-9b": "qwen3_8b", "dev": "mistral3_24b"}
_NAMES["qwen3-vl-4b"] = "qwen3vl_4b"
# ComfyUI reads a textual inversion at the first, and hides all that follows the others.
_QWENS = r"(?<!\S)embedding:|<\|endoftext\|>"
_UNSUPPORTED = {
    "klein": _QWENS,
    "dev": r"(?<=\s)embedding:|<unk>",
    "z-image": _QWENS,
    # It takes the first for a whole template, and keeps two rows more of one after a line break.
    "krea-2": _QWENS + r"|^<\|im_start\|>|^\s*[\r\n]",
}
_in_use: "weakref.WeakValueDictionary[str, EngineHolder]" = weakref.WeakValueDictionary()


class Unsupported(Flux2TEError, AttributeError):
    """A request that our CLIP cannot meet. As an AttributeError, it makes `hasattr` false."""


class _Limited(SimpleNamespace):
    def __getattr__(self, name: str) -> NoReturn:
        raise Unsupported(f"flux2-te's CLIP has no {name}. {_INSTEAD}")

    def __deepcopy__(self, memo: object = None) -> Any:
        return self

    __copy__ = __deepcopy__
    __eq__, __hash__, __repr__ = object.__eq__, object.__hash__, object.__repr__  # type: ignore


class _Model(_Limited):
    def __getattr__(self, name: str) -> NoReturn:
        if name in _NAMES.values():  # a bypass LoRA looks for its layer, and would pass over less
            raise Flux2TEError(
                "this LoRA patches the text encoder, which flux2-te cannot do. "
                "Use Load LoRA with strength_clip 0, or ComfyUI's Load CLIP"
            )
        super().__getattr__(name)


class _Text(_Limited):
    text: str

    def __getitem__(self, name: object = "all", value: object = None) -> NoReturn:
        raise Unsupported(f"flux2-te's tokens cannot be read or edited ({name!r}). {_INSTEAD}")

    __setitem__ = __len__ = __iter__ = __getitem__

    def __bool__(self) -> bool:
        return True


class Clip(_Limited):
    """The CLIP that the loader gives. Nothing changes it, so it is its own clone."""

    def __init__(self, holder: EngineHolder) -> None:
        self._recent, spec = Recent(holder), holder.spec
        if spec.recipe.name not in _UNSUPPORTED:
            known = " or ".join(_UNSUPPORTED)
            raise Flux2TEError(f"ComfyUI needs the recipe {known}, not {spec.recipe.name}")
        model = "dev" if spec.recipe.name == "dev" else spec.recipe.trunk or spec.config.published
        prefix = f"{_NAMES[model or 'klein-4b']}.transformer.model."
        names = needed_shapes(spec.config, spec.config.depth)
        weights = dict.fromkeys(prefix + name for name in names)
        self._used = {prefix + key for key in needed_shapes(spec.config, max(spec.taps))}
        self.cond_stage_model = _Model(state_dict=weights.copy)
        self.patcher = _Limited(set_attachments=lambda *_: None)

    def clone(self, *_: object, **__: object) -> "Clip":
        return self

    def is_dynamic(self) -> bool:
        return False

    def add_patches(
        self, patches: dict[Any, Any], strength_patch: float = 1.0, strength_model: float = 1.0
    ) -> list[Any]:
        """Refuses a LoRA that patches the encoder. Load LoRA offers the image model's keys too."""
        names = {key: key if isinstance(key, str) else key[0] for key in patches}
        used = sorted(self._used.intersection(names.values()))
        if used and (strength_patch, strength_model) != (0, 1):
            raise Flux2TEError(
                f"this LoRA patches the text encoder ({len(used)} weights, such as {used[0]}), "
                "which flux2-te cannot do. Set strength_clip to 0, or use ComfyUI's Load CLIP"
            )
        ours = self.cond_stage_model.state_dict()
        return [key for key, name in names.items() if name in ours]

    def tokenize(self, text: str, return_word_ids: bool = False, **others: object) -> _Text:
        check_prompt(text, "the prompt")
        for name in (name for name, value in others.items() if value not in (None, [], {})):
            for_images = name == "llama_template" and "<|vision_" in str(others[name])
            what = "prompts with images" if for_images else name
            raise Unsupported(f"flux2-te's CLIP takes no {what}. {_INSTEAD}")
        if found := re.search(_UNSUPPORTED[self._recent.holder.spec.recipe.name], text):
            raise Flux2TEError(
                f"flux2-te cannot follow ComfyUI's meaning of {found[0]!r} in a prompt. "
                "Remove it, or use ComfyUI's Load CLIP"
            )
        return _Text(text=text.replace("\\(", "(").replace("\\)", ")"))

    def _rows(self, text: str) -> tuple[torch.Tensor, torch.Tensor]:
        holder = self._recent.holder
        spec, recipe = holder.spec, holder.spec.recipe
        if (other := _in_use.get(spec.checkpoint.name, holder)) is not holder:
            other.unload()  # ComfyUI keeps old loaders' outputs, and memory is to hold a file once
        _in_use[spec.checkpoint.name] = holder
        if recipe.removes and recipe.removes in text:
            recipe = replace(recipe, removes="")
        (count,) = spec.variant(spec.length, recipe).tokenize.count([text])
        rows = max(count - recipe.dropped, MAX_LENGTH)
        length = max(rows, spec.length)  # a service may have more, which change no others
        if count > LONGEST_LENGTH:
            raise Flux2TEError(
                f"the prompt has {count:,} tokens, and the most is {LONGEST_LENGTH:,}"
            )
        ((embeds, mask),) = self._recent.encode([text], length, recipe)
        kept = slice(-count, None) if recipe.pad_side == "left" else slice(rows)
        return embeds[None, kept].to(torch.float32, copy=True), mask[None, kept].clone()

    def encode_from_tokens(
        self, tokens: _Text, return_pooled: object = False, return_dict: bool = False
    ) -> Any:
        if not isinstance(tokens, _Text):
            raise Unsupported(f"flux2-te's CLIP encodes only its own tokens. {_INSTEAD}")
        embeds, mask = self._rows(tokens.text)
        if return_dict:
            is_masked = self._recent.holder.spec.recipe.name != "krea-2"
            more = {"attention_mask": mask} if is_masked else {}
            return {"cond": embeds, "pooled_output": None, **more}
        return (embeds, None) if return_pooled else embeds

    def encode_from_tokens_scheduled(
        self,
        tokens: _Text,
        unprojected: bool = False,
        add_dict: dict[str, Any] | None = None,
        show_pbar: bool = True,
    ) -> list[list[Any]]:
        extras = self.encode_from_tokens(tokens, return_dict=True)
        return [[extras.pop("cond"), extras | (add_dict or {})]]

    def encode(self, text: str) -> torch.Tensor:
        return self.encode_from_tokens(self.tokenize(text))
