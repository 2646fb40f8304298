"""Prompts to ids and a mask without our recipes, from the checkpoint's own files where it has any.

So the templates stand here a second time, for files that have none.
"""

import json
import re
import tempfile
from collections.abc import Callable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flux2_te.errors import need_extra
from flux2_te.spec import Spec

_KLEIN = "<|im_start|>user\n{1}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_DEV = "<s>[SYSTEM_PROMPT]{0}[/SYSTEM_PROMPT][INST]{1}[/INST]"
_SYSTEM = (
    "You are an AI that reasons about image descriptions. You give structured responses "
    "focusing on object relationships, object{}attribution and actions without speculation."
)
_TURN, _END = "<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n"
_KREA = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, "
    "quantity, text, spatial relationships of the objects and background:<|im_end|>\n"
)
_QWEN_IMAGE = "<|im_start|>system\nComprehend and analyze the provided prompt.<|im_end|>\n"
_OTHERS = {  # what is left out of the result, and what follows it before the prompt
    "z-image": ("", _TURN),
    "flux3": ("", _TURN),
    "krea-2": (_KREA + _TURN, ""),
    "qwen-image-2.1": (_QWEN_IMAGE, _TURN),
}


class Inputs(NamedTuple):
    ids: Tensor
    mask: Tensor
    positions: Tensor | None = None
    read: Tensor | None = None  # 1 for the rows that the image model reads, if not all
    dropped: int = 0  # leading rows


def _fast(tokenizer: Any, **settings: Any) -> Any:
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **settings)


def _from_gguf(fields: dict[str, Any], qwen: bool) -> Any:
    from tokenizers import AddedToken, Regex, Tokenizer, models, pre_tokenizers
    from transformers import Qwen2Tokenizer

    tokens, kinds = fields["tokenizer.ggml.tokens"], fields["tokenizer.ggml.token_type"]
    ids = {token: id for id, token in enumerate(tokens)}
    merges = [tuple(merge.split(" ")) for merge in fields.get("tokenizer.ggml.merges", [])]
    if qwen:
        tokenizer = Qwen2Tokenizer(vocab=ids, merges=merges)
    else:
        need_extra("verifying a tekken tokenizer", "verify", "mistral_common")
        tekken = json.loads((files("mistral_common") / "data/tekken_240911.json").read_bytes())
        plain = Tokenizer(models.BPE(ids, merges, ignore_merges=True))
        split = pre_tokenizers.Split(Regex(tekken["config"]["pattern"]), "isolated")
        in_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        plain.pre_tokenizer = pre_tokenizers.Sequence([split, in_bytes])
        tokenizer = _fast(plain, bos_token="<s>", eos_token="</s>")
    added = (token for token, kind in zip(tokens, kinds, strict=True) if kind in (3, 4))
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in added], True)
    tokenizer.chat_template = fields.get("tokenizer.chat_template")
    return tokenizer


def _tekken(data: bytes) -> Callable[[str], list[int]]:
    need_extra("verifying a tekken tokenizer", "verify", "mistral_common")
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "tekken.json")).write_bytes(data)
        tekken = Tekkenizer.from_file(path)
    special = {tekken.id_to_piece(id): id for id in range(tekken.num_special_tokens)}
    pieces = re.compile(f"({'|'.join(map(re.escape, special))})").split
    return lambda text: [
        id
        for piece in pieces(text)
        for id in ([special[piece]] if piece in special else tekken.encode(piece, False, False))
    ]


def _tekken_inside(spec: Spec) -> bytes:
    from safetensors import safe_open

    with safe_open(spec.checkpoint.name, "np") as file:
        return file.get_tensor("tekken_model").tobytes()


class TheirTokens:
    def __init__(self, spec: Spec, gguf_fields: dict[str, Any]) -> None:
        origin, recipe = spec.tokenize.origin, spec.recipe
        self._dev, self._limit = recipe.family == "mistral", spec.length
        self._name = recipe.name
        self._system = _SYSTEM.format(" " if "simpletuner" in recipe.name else "\n")
        self._tokenizer, settings = None, dict[str, Any]()
        if origin.startswith("inside ") and "tekken_model" in gguf_fields:
            self._ids = _tekken(gguf_fields["tekken_model"])
        elif origin.startswith("inside ") and gguf_fields:
            self._tokenizer = _from_gguf(gguf_fields, not self._dev)
        elif origin.startswith("inside "):
            self._ids = _tekken(_tekken_inside(spec))
        elif Path(origin).name.startswith("tekken"):
            self._ids = _tekken(Path(origin).read_bytes())
        else:
            self._tokenizer, settings = self._from_files(spec)
        if (tokenizer := self._tokenizer) is not None:
            self._ids = lambda text: tokenizer(text, add_special_tokens=False).input_ids
        own_family = spec.config.family == recipe.family
        self.has_template = bool(own_family and tokenizer is not None and tokenizer.chat_template)
        self.has_template &= recipe.name not in (
            "krea-2",
            "qwen-image-2.1",
        )  # diffusers has its own
        pad = (
            own_family
            and settings.get("pad_token")
            and tokenizer is not None
            and tokenizer.pad_token
        )
        (self._pad,) = self._ids(pad or ("<pad>" if self._dev else "<|endoftext|>"))
        asked = spec.options.pad_side or ("right" if recipe.name.endswith("-right") else None)
        stated = settings.get("padding_side") if own_family else None
        self.side = asked or stated or ("left" if self._dev else "right")
        self.side = "right" if recipe.name in _OTHERS else self.side

    @staticmethod
    def _from_files(spec: Spec) -> tuple[Any, dict[str, Any]]:
        from tokenizers import Tokenizer
        from transformers import AutoTokenizer

        origin, checkpoint = Path(spec.tokenize.origin), spec.checkpoint
        if not origin.is_file():  # built in
            return _fast(Tokenizer.from_str(checkpoint.tokenizer(spec.recipe)[0].decode())), {}
        config, jinja, in_json = (
            checkpoint.beside_tokenizer(str(origin), name)
            for name in ("tokenizer_config.json", "chat_template.jinja", "chat_template.json")
        )
        if config and origin.name in ("tokenizer.json", "vocab.json"):
            tokenizer = AutoTokenizer.from_pretrained(origin.parent, trust_remote_code=False)
        else:
            tokenizer = _fast(Tokenizer.from_file(str(origin)))
        if jinja:
            tokenizer.chat_template = jinja.read_text("utf-8")
        elif in_json:
            tokenizer.chat_template = json.loads(in_json.read_bytes())["chat_template"]
        return tokenizer, json.loads(config.read_bytes()) if config else {}

    def _render(self, prompt: str) -> str:
        prompt = prompt.replace("[IMG]", "") if self._dev else prompt
        if not self.has_template and self._name in _OTHERS:
            prompt = prompt or " " * (self._name == "qwen-image-2.1")
            return "".join(_OTHERS[self._name]) + prompt + _END
        if not self.has_template or self._tokenizer is None:
            return (_DEV if self._dev else _KLEIN).format(self._system, prompt)
        messages: list[dict[str, Any]] = [{"role": "user", "content": prompt}]
        if self._dev:
            turns = {"system": self._system, "user": prompt}.items()
            messages = [{"role": r, "content": [{"type": "text", "text": t}]} for r, t in turns]
        return self._tokenizer.apply_chat_template(
            messages,
            tokenize=False,
            add_generation_prompt=not self._dev,
            enable_thinking=self._name != "klein" and not self._dev,
        )

    def _of_other_model(self, prompts: Sequence[str]) -> Inputs:
        dropped = len(self._ids(_OTHERS[self._name][0]))
        limit, end = self._limit + dropped, self._ids(_END) if self._name == "krea-2" else []
        whole = [self._ids(self._render(prompt)) for prompt in prompts]
        cut = [ids[: len(ids) - len(end)][: limit - len(end)] + end for ids in whole]
        counts = torch.tensor(list(map(len, cut)))[:, None]
        rows = ((counts + 79) // 80 * 80).clamp_max(limit) if self._name == "flux3" else counts
        places = torch.arange(int(rows.max()))
        ids = torch.tensor([own + [self._pad] * (len(places) - len(own)) for own in cut])
        text = places < counts
        return Inputs(ids, text.long(), places.where(text, 1), places < rows, dropped)

    def __call__(self, prompts: Sequence[str]) -> Inputs:
        if self._name in _OTHERS:
            return self._of_other_model(prompts)
        ids = torch.full((len(prompts), self._limit), self._pad)
        mask = torch.zeros_like(ids)
        for number, prompt in enumerate(prompts):
            own = torch.tensor(self._ids(self._render(prompt))[: self._limit])
            rows = slice(-len(own), None) if self.side == "left" else slice(len(own))
            ids[number, rows], mask[number, rows] = own, 1
        return Inputs(ids, mask)
