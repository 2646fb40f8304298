"""transformers' config for a weight file that transformers cannot read itself."""

from typing import Any

import transformers
from tokenizers import Tokenizer

from flux2_te.checkpoint.base import Checkpoint
from flux2_te.checkpoint.config_json import ACTIVATION_NAMES
from flux2_te.config.chats import chat_for
from flux2_te.config.recipes import DEV, KLEIN
from flux2_te.config.shapes import Config
from flux2_te.errors import Flux2TEError, naming_read_errors

_TEXT_MODELS = {
    "qwen3": "Qwen3Model",
    "qwen3_vl": "Qwen3VLTextModel",
    "qwen2_5_vl": "Qwen2_5_VLTextModel",
    "mistral": "MistralModel",
    "llama": "LlamaModel",
}
_ROTARY_SECTIONS = {"qwen3_vl": [24, 20, 20], "qwen2_5_vl": [16, 24, 24]}


def text_model_class(config: Config) -> Any:
    """Returns the class with no output head and no vision tower, which such files may lack."""
    if config.family not in _TEXT_MODELS:
        raise Flux2TEError(f"{config.family} must be loaded from its folder, whose config it needs")
    return getattr(transformers, _TEXT_MODELS[config.family])


def config_for(config: Config) -> Any:
    if config.named_thetas or config.windows:
        raise Flux2TEError("a model with several kinds of layer must be loaded from its folder")
    rope: dict[str, Any] = {"rope_type": "default"}
    if config.family in _ROTARY_SECTIONS:
        # Another size of head can take only text, for which any split gives the same.
        is_published = config.head_size == 128
        for_text = [config.head_size // 2, 0, 0]
        rope["mrope_section"] = _ROTARY_SECTIONS[config.family] if is_published else for_text
    if transformers.__version__.startswith("4."):
        rotary = {"rope_theta": config.theta, "rope_scaling": rope}
    else:
        rotary = {"rope_parameters": rope | {"rope_theta": config.theta}}
    return text_model_class(config).config_class(
        vocab_size=config.vocabulary,
        hidden_size=config.hidden,
        intermediate_size=config.mlp_width,
        num_hidden_layers=config.whole_depth,  # so that indices from the end keep their meaning
        num_attention_heads=config.heads,
        num_key_value_heads=config.kv_heads,
        head_dim=config.head_size,
        rms_norm_eps=config.eps,
        hidden_act=next(k for k, ours in ACTIVATION_NAMES.items() if ours == config.activation),
        attention_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        sliding_window=None,
        dtype="bfloat16",
        **rotary,
    )


def stop_ids(checkpoint: Checkpoint) -> list[int]:
    """Returns the tokens that end the model's text, which a folder's generation config lists."""
    recipe = DEV if checkpoint.config.family == "mistral" else KLEIN
    with naming_read_errors():
        tokenizer = Tokenizer.from_buffer(checkpoint.tokenizer(recipe)[0])
    ids = map(tokenizer.token_to_id, chat_for(recipe, checkpoint.config).stops)
    return [id for id in ids if id is not None]
