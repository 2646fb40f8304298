"""What users would run otherwise, on the same weights: diffusers, and compiled transformers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flux2_te.bench.other_peers import OTHER_PEERS
from flux2_te.bench.timing import graphed
from flux2_te.checkpoint.containers.synthetic import RandomTensor
from flux2_te.checkpoint.tensor_names import needed_shapes
from flux2_te.config.recipes import DEV
from flux2_te.errors import Flux2TEError
from flux2_te.spec import Spec

Encode = Callable[[Sequence[str]], Tensor]


def transformers_model(spec: Spec, device: torch.device, dtype: torch.dtype) -> Any:
    """The whole causal model, as diffusers loads it. Layers past the last tap are random."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = spec.config
    settings = AutoConfig.for_model(
        config.family.removesuffix("_vl"),
        hidden_size=config.hidden,
        intermediate_size=config.mlp_width,
        num_hidden_layers=config.depth,
        num_attention_heads=config.heads,
        num_key_value_heads=config.kv_heads,
        head_dim=config.head_size,
        vocab_size=config.vocabulary,
        hidden_act=config.activation.replace("gelu_tanh", "gelu_pytorch_tanh"),
        rms_norm_eps=config.eps,
        rope_parameters={"rope_type": "default", "rope_theta": config.theta},
        attention_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        sliding_window=None,
        tie_word_embeddings=True,
    )
    with device:
        model = AutoModelForCausalLM.from_config(settings, dtype=dtype).eval().requires_grad_(False)
    for name, shape in needed_shapes(config, config.depth).items():
        stored = spec.tensors.get(name) or RandomTensor(name, shape)
        stored.read_into(model.model.get_parameter(name).data)
    return model


def transformers_tokenizer(spec: Spec) -> Any:
    from transformers import PreTrainedTokenizerFast

    recipe = spec.recipe
    prompt = "messages[1].content[0].text" if recipe.family == DEV.family else "messages[0].content"
    return PreTrainedTokenizerFast(
        tokenizer_object=spec.tokenize.copy(),
        pad_token=recipe.pad_token,
        padding_side=recipe.pad_side,
        chat_template=f"{{{{ {recipe.before!r} + {prompt} + {recipe.after!r} }}}}",
    )


def diffusers_peer(spec: Spec, model: Any, tokenizer: Any) -> Encode:
    from diffusers import Flux2KleinPipeline, Flux2Pipeline

    if not spec.recipe.is_flux2:
        if spec.recipe.name not in OTHER_PEERS:
            raise Flux2TEError(f"--peers is not implemented for {spec.recipe.name}")
        return partial(OTHER_PEERS[spec.recipe.name], spec, model, tokenizer)
    embed = Flux2KleinPipeline._get_qwen3_prompt_embeds
    if spec.recipe.family == DEV.family:
        embed = Flux2Pipeline._get_mistral_3_small_prompt_embeds

    @torch.no_grad()
    def encode(prompts: Sequence[str]) -> Tensor:
        how = {"max_sequence_length": spec.tokenize.limit, "hidden_states_layers": spec.taps}
        return embed(model, tokenizer, list(prompts), **how)

    return encode


def compiled_peer(spec: Spec, model: Any, tokenizer: Any, prompts: int) -> Encode:
    """transformers' layers up to the last tap under torch.compile, replayed as one CUDA graph."""
    trunk = model.model
    device = model.device
    length = spec.tokenize.limit
    ids, mask = torch.ones(2, prompts, length, dtype=torch.int64, device=device)
    positions = torch.arange(length, device=device)
    out = torch.empty(prompts, length, spec.width, dtype=model.dtype, device=device)
    # Compiling one layer for all of them takes seconds, where the whole stack takes minutes.
    run_layer = torch.compile(
        lambda layer, x, sees, angles: layer(x, attention_mask=sees, position_embeddings=angles),
        dynamic=False,
    )

    @torch.no_grad()
    def run() -> None:
        states = [trunk.embed_tokens(ids)]
        angles = trunk.rotary_emb(states[0], positions[None])
        sees = (positions[:, None] >= positions) & mask.bool()[:, None, None]
        for layer in trunk.layers[: max(spec.taps)]:
            states.append(run_layer(layer, states[-1], sees, angles))
        torch.cat([states[tap] for tap in spec.taps], -1, out=out)

    replay = graphed(run, device)

    def encode(texts: Sequence[str]) -> Tensor:
        rendered = [spec.recipe.render(text) for text in texts]
        batch = tokenizer(
            rendered, padding="max_length", truncation=True, max_length=length, return_tensors="np"
        )
        ids.copy_(torch.from_numpy(batch["input_ids"]))
        mask.copy_(torch.from_numpy(batch["attention_mask"]))
        replay()
        return out.clone()

    return encode
