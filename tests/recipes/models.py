"""Small random trunks and diffusers pipelines of the image models that are not FLUX.2."""

import json

import diffusers
import torch

from tests import references as ref

HIDDEN, TAPS = 32, {"z-image": 1, "flux3": 8, "krea-2": 12, "qwen-image-2.1": 1}
CLASSES = {
    "z-image": "ZImagePipeline",
    "flux3": "Flux3DistilledModularPipeline",
    "krea-2": "Krea2Pipeline",
    "qwen-image-2.1": "QwenImage21Pipeline",
}
SIZES = {"hidden_size": HIDDEN, "intermediate_size": 32, "num_hidden_layers": 36}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1}
TEMPLATE = (
    "{% set m = messages[0] %}{{ '<|im_start|>' + m.role + '\\n' }}"
    "{{ (m.content if m.content is string else m.content[0].text) + '<|im_end|>\\n' }}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def random_vl(**sizes):
    from transformers import Qwen3VLConfig, Qwen3VLForConditionalGeneration

    torch.manual_seed(1)
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [4, 2, 2]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"out_hidden_size": HIDDEN, "deepstack_visual_indexes": [], "patch_size": 2}
    text = ref.SMALL | SIZES | {"rope_parameters": rope, "tie_word_embeddings": True} | sizes
    config = Qwen3VLConfig(text_config=text, vision_config=vision, tie_word_embeddings=True)
    model = Qwen3VLForConditionalGeneration(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.uniform_(0.5, 1.5)
    return model


def save_pipeline_folder(folder, recipe, model, definition):
    """Each pipeline keeps its own class of encoder, and Qwen-Image a processor."""
    (model.model if recipe == "krea-2" else model).save_pretrained(folder / "text_encoder")
    words = folder / ("processor" if recipe == "qwen-image-2.1" else "tokenizer")
    words.mkdir()
    (words / "tokenizer.json").write_bytes(definition)
    index = "modular_model_index.json" if recipe == "flux3" else "model_index.json"
    (folder / index).write_text(json.dumps({"_class_name": CLASSES[recipe]}))
    return folder


class Processor:
    """What these pipelines use of Qwen3VLProcessor for text, which itself needs torchvision."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer

    def __call__(self, **arguments):
        return self.tokenizer(**arguments)

    def apply_chat_template(self, messages, tokenize, return_dict=False, **more):
        text = self.tokenizer.apply_chat_template(messages, tokenize=False, **more)
        return [self.tokenizer(text).input_ids] if tokenize else text


def _transformer(recipe):
    torch.manual_seed(0)
    heads = {"attention_head_dim": 16, "num_attention_heads": 2, "num_layers": 1}
    if recipe == "z-image":
        sizes = {"dim": 32, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2}
        model = diffusers.ZImageTransformer2DModel(
            in_channels=4, cap_feat_dim=HIDDEN, axes_dims=[8, 4, 4], **sizes
        )
        model.x_pad_token.data.normal_()  # they start as uninitialised memory
        model.cap_pad_token.data.normal_()
        return model
    if recipe == "flux3":
        sizes = {"in_channels": 8, "cond_in_channels": 8, "num_single_layers": 1, "flow_map": True}
        return diffusers.Flux3Transformer2DModel(
            joint_attention_dim=8 * HIDDEN, axes_dims_rope=(4, 4, 4, 4), **heads, **sizes
        )
    heads |= {"in_channels": 16, "axes_dims_rope": (8, 4, 4)}
    if recipe == "qwen-image-2.1":
        return diffusers.QwenImage21Transformer2DModel(
            out_channels=16, context_in_dim=HIDDEN, **heads
        )
    text = {"hidden_dim": HIDDEN, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes = {f"text_{name}": size for name, size in text.items()}
    sizes |= {"intermediate_size": 32, "text_intermediate_size": 32, "num_key_value_heads": 2}
    return diffusers.Krea2Transformer2DModel(
        num_layerwise_text_blocks=1, num_refiner_text_blocks=1, **heads, **sizes
    )


def _vae(recipe):
    channels = 16 if recipe == "qwen-image-2.1" else 4
    sizes = {"base_dim": 4, "z_dim": channels, "num_res_blocks": 1}
    sizes |= {"latents_mean": [0.0] * channels, "latents_std": [1.0] * channels}
    if recipe == "z-image":
        return diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2, shift_factor=0.0)
    if recipe == "flux3":
        return ref.image_model_parts(8, halvings=3)["vae"]
    if recipe == "krea-2":
        return diffusers.AutoencoderKLQwenImage(**sizes)
    return diffusers.AutoencoderKLQwenImage21(decoder_base_dim=4, **sizes)


def pipeline(recipe, tokenizer, model=None):
    parts = {"transformer": _transformer(recipe), "vae": _vae(recipe), "text_encoder": model}
    parts["scheduler"] = diffusers.FlowMatchEulerDiscreteScheduler(
        use_dynamic_shifting=recipe != "flux3"
    )
    if recipe == "flux3":
        blocks = diffusers.Flux3DistilledAutoBlocks()
        blocks.sub_blocks.pop("prompt_upsampler")
        pipe = blocks.init_pipeline()
        pipe.update_components(**{name: part for name, part in parts.items() if part is not None})
        pipe.tokenizer = Processor(tokenizer) if model else None
        return pipe
    if recipe == "qwen-image-2.1":
        return diffusers.QwenImage21Pipeline(processor=Processor(tokenizer), **parts)
    parts |= {"tokenizer": tokenizer if model else None}
    if recipe == "z-image":
        return diffusers.ZImagePipeline(**parts)
    pipe = diffusers.Krea2Pipeline(**parts | {"text_encoder": model and model.model})
    if len(tokenizer) < 1000:  # diffusers' two counts are those of the real tokenizer
        texts = pipe.prompt_template_encode_prefix, pipe.prompt_template_encode_suffix
        start, end = (len(tokenizer(text).input_ids) for text in texts)
        pipe.prompt_template_encode_start_idx = start
        pipe.prompt_template_encode_num_suffix_tokens = end
    return pipe


def their_rows(recipe, pipe, prompt, length):
    """The rows that the image model reads, from diffusers' own function."""
    if recipe == "z-image":
        return pipe._encode_prompt(prompt, max_sequence_length=length)[0]
    if recipe == "flux3":
        from diffusers.modular_pipelines.flux3.encoders import Flux3TextEncoderStep

        embed = Flux3TextEncoderStep._get_qwen3_vl_prompt_embeds
        return embed(pipe.text_encoder, pipe.tokenizer, prompt, max_sequence_length=length)[0]
    if recipe == "krea-2":
        embeds, mask = pipe.get_text_hidden_states(prompt, length)
        return embeds[mask].flatten(1)
    return pipe._get_qwen_prompt_embeds(prompt)[0][0, :length]
