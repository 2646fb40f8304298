"""Refuses the settings in a model's folder that transformers would obey and that we do not."""

import re
from typing import Any

from flux2_te.checkpoint.base import Checkpoint
from flux2_te.checkpoint.config_json import text_section
from flux2_te.config.layouts import text_only
from flux2_te.config.recipes import Recipe
from flux2_te.errors import Flux2TEError
from flux2_te.tokenizer.tokens import PromptTokenizer

_ATTENTION_KEYS = ("attn_implementation", "_attn_implementation")
_REFUSED_IF_SET = ("split_special_tokens", "add_prefix_space", "fast_tokenizer_files")
_ADDED_TOKEN_KEYS = ("added_tokens_decoder", "additional_special_tokens", "extra_special_tokens")
# The keys that are read here, of a model's config and of a tokenizer's.
MODEL_KEYS = ("tie_last_hidden_states", *_ATTENTION_KEYS)
TOKENIZER_KEYS = (
    *("padding_side", "pad_token", "chat_template", "truncation_side"),
    *_REFUSED_IF_SET,
    *_ADDED_TOKEN_KEYS,
)
_ANY_PROMPT = " A Fox,\n on snow. "  # a template that trims or recases a prompt changes this one
_TRAINING_MARK = re.compile(r"\{%-?\s*(end)?generation\s*-?%\}")  # transformers' own tag


def check_model_settings(checkpoint: Checkpoint, recipe: Recipe) -> None:
    """Checks the keys of a config.json that change an embedding and leave the trunk as it is."""
    name = checkpoint.name
    config = checkpoint.config
    raw = checkpoint.settings("config.json")
    settings = raw | text_section(raw)
    taps_last_layer = recipe.final_norm and config.whole_depth in recipe.taps
    if taps_last_layer and settings.get("tie_last_hidden_states") is False:
        raise Flux2TEError(
            f"{name}: tie_last_hidden_states is false in its config.json, which is not "
            f"implemented. Delete that key to get layer {config.whole_depth} with the final norm"
        )
    if recipe.layout is text_only:
        return
    same_as_sdpa = (None, "sdpa") if recipe.pad_side == "left" else (None, "sdpa", "eager")
    for key in _ATTENTION_KEYS:
        if settings.get(key) not in same_as_sdpa:
            raise Flux2TEError(
                f"{name}: {key} is {settings[key]!r} in its config.json, with which transformers "
                "gives other pad rows than usual. Delete that key to get the usual ones"
            )


def _text_of(token: Any) -> str:
    return str(token.get("content") if isinstance(token, dict) else token)


def _added_tokens(settings: dict[str, Any]) -> list[str]:
    tokens: list[Any] = []
    for key in _ADDED_TOKEN_KEYS:
        listed = settings.get(key)
        if isinstance(listed, dict | list):
            tokens += listed.values() if isinstance(listed, dict) else listed
    return [_text_of(token) for token in tokens]


def check_tokenizer_settings(settings: dict[str, Any], tokenize: PromptTokenizer) -> None:
    where = f"the config of the tokenizer {tokenize.origin}"
    changed = [key for key in _REFUSED_IF_SET if settings.get(key)]
    if settings.get("truncation_side") == "left":
        changed.append("truncation_side")
    if changed:
        key = changed[0]
        raise Flux2TEError(
            f"{where} sets {key} to {settings[key]!r}, which is not implemented. "
            "Delete that key, or pass another tokenizer with --tokenizer"
        )
    for token in _added_tokens(settings):
        if not tokenize.ids_of([token]):
            raise Flux2TEError(
                f"{where} adds the token {token!r}, which that file lacks. Load the tokenizer "
                "with transformers and save it again, which puts the token into the file"
            )


def _rendered(template: str, thinks: bool) -> str | None:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    try:
        return jinja.from_string(_TRAINING_MARK.sub("{% if 1 %}{% endif %}", template)).render(
            messages=[{"role": "user", "content": _ANY_PROMPT}],
            add_generation_prompt=True,
            enable_thinking=thinks,
        )
    except Exception:  # a template is a program, and may raise anything
        return None


def check_as_trained(settings: dict[str, Any], recipe: Recipe, origin: str) -> None:
    """Raises where diffusers would take another pad token or template than the recipe's."""
    pad_token = _text_of(settings.get("pad_token") or recipe.pad_token)
    template = settings.get("chat_template")
    if recipe.layout is not text_only and pad_token != recipe.pad_token:
        own = f"the pad token {pad_token!r}"
    elif recipe.family == "qwen3" and isinstance(template, str):
        if _rendered(template, thinks="<think>" not in recipe.after) == recipe.render(_ANY_PROMPT):
            return
        own = "a chat template"
    else:
        return
    raise Flux2TEError(
        f"the tokenizer {origin} has {own} that {recipe.name} was not trained with, and diffusers "
        f"would use it. To encode as in training, pass --recipe {recipe.name}"
    )
