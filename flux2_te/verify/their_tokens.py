"""Prompts to ids and a mask without our tokenizer, from the checkpoint's own files."""

import json
import re
import tempfile
from collections.abc import Callable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from flux2_te.errors import need_extra
from flux2_te.spec import Spec
from flux2_te.verify.their_recipes import THEIR_RECIPES, Inputs, model_inputs


def _fast(tokenizer: Any, **settings: Any) -> Any:
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **settings)


def _from_gguf(fields: dict[str, Any], qwen: bool) -> Any:
    from tokenizers import AddedToken, Regex, Tokenizer, models, pre_tokenizers
    from transformers import Qwen2Tokenizer

    tokens = fields["tokenizer.ggml.tokens"]
    kinds = fields["tokenizer.ggml.token_type"]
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
        path = Path(scratch, "tekken.json")
        path.write_bytes(data)
        tekken = Tekkenizer.from_file(path)
    special = {tekken.id_to_piece(id): id for id in range(tekken.num_special_tokens)}
    pieces = re.compile(f"({'|'.join(map(re.escape, special))})").split

    def ids_of(piece: str) -> list[int]:
        return [special[piece]] if piece in special else tekken.encode(piece, False, False)

    return lambda text: [id for piece in pieces(text) for id in ids_of(piece)]


def _tekken_inside(spec: Spec) -> bytes:
    from safetensors import safe_open

    with safe_open(spec.checkpoint.name, "np") as file:
        return file.get_tensor("tekken_model").tobytes()


class TheirTokens:
    def __init__(self, spec: Spec, gguf_fields: dict[str, Any]) -> None:
        origin = spec.tokenize.origin
        recipe = spec.recipe
        self.recipe = theirs = THEIR_RECIPES[recipe.name.removesuffix("-right")]
        self._length = spec.length
        self._tokenizer = None
        settings = dict[str, Any]()
        if origin.startswith("inside ") and "tekken_model" in gguf_fields:
            self._ids = _tekken(gguf_fields["tekken_model"])
        elif origin.startswith("inside ") and gguf_fields:
            self._tokenizer = _from_gguf(gguf_fields, recipe.family != "mistral")
        elif origin.startswith("inside "):
            self._ids = _tekken(_tekken_inside(spec))
        elif Path(origin).name.startswith("tekken"):
            self._ids = _tekken(Path(origin).read_bytes())
        else:
            self._tokenizer, settings = self._from_files(spec)
        tokenizer = self._tokenizer
        if tokenizer is not None:
            self._ids = lambda text: tokenizer(text, add_special_tokens=False).input_ids
        own = tokenizer if spec.config.family == recipe.family else None
        settings = {} if own is None else settings
        self.has_template = (
            theirs.uses_chat_template and own is not None and bool(own.chat_template)
        )
        pad = own.pad_token if own is not None and settings.get("pad_token") else theirs.pad_token
        (self._pad,) = self._ids(pad)
        asked = "right" if recipe.name.endswith("-right") else spec.options.pad_side
        stated = settings.get("padding_side") if theirs.multiple is None else None
        self.side = asked or stated or theirs.pad_side

    @staticmethod
    def _from_files(spec: Spec) -> tuple[Any, dict[str, Any]]:
        from tokenizers import Tokenizer
        from transformers import AutoTokenizer

        origin = Path(spec.tokenize.origin)
        checkpoint = spec.checkpoint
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
        recipe = self.recipe
        prompt = self.recipe.clean(prompt)
        if not self.has_template or self._tokenizer is None:
            return recipe.template.format(prompt)
        messages: list[dict[str, Any]] = [{"role": "user", "content": prompt}]
        if recipe.system:
            turns = {"system": recipe.system, "user": prompt}.items()
            messages = [{"role": r, "content": [{"type": "text", "text": t}]} for r, t in turns]
        return self._tokenizer.apply_chat_template(
            messages,
            tokenize=False,
            add_generation_prompt=not recipe.system,
            enable_thinking=recipe.thinking,
        )

    def __call__(self, prompts: Sequence[str]) -> Inputs:
        dropped = len(self._ids(self.recipe.dropped))
        end = self._ids(self.recipe.kept_end)
        limit = self._length + dropped
        whole = (self._ids(self._render(each)) for each in prompts)
        cut = [ids[: len(ids) - len(end)][: limit - len(end)] + end for ids in whole]
        return model_inputs(self.recipe, cut, limit, dropped, self._pad, self.side)
