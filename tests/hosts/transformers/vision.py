"""Small random models that take images, and calls of them as their processors would make."""

import torch
import transformers

from tests import references as ref

IMAGE, VIDEO, START, END, PAD = 9, 10, 8, 11, 2
HIDDEN = ref.SMALL["hidden_size"]
TEXT = ref.SMALL | {"num_hidden_layers": 5, "initializer_range": 0.2, "pad_token_id": None}
TOKENS = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": START}


def _randomized(model):
    for parameter in model.eval().requires_grad_(False).parameters():
        if parameter.ndim == 1:
            parameter.uniform_(0.5, 1.5)
    return model


def _with_rope(text, theta, **more):
    rope = {"rope_type": "default", **more}
    if transformers.__version__.startswith("4."):
        text = {name: value for name, value in text.items() if name != "rope_parameters"}
        return text | {"rope_theta": theta, "rope_scaling": rope}
    return text | {"rope_parameters": rope | {"rope_theta": theta}}


def qwen3_vl():
    vision = {"depth": 3, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"out_hidden_size": HIDDEN, "deepstack_visual_indexes": [0, 1, 2], "patch_size": 2}
    text = _with_rope(TEXT, 50.0, mrope_section=[4, 2, 2], mrope_interleaved=True)
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision, **TOKENS)
    return _randomized(transformers.Qwen3VLForConditionalGeneration(config))


def qwen2_5_vl():
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"out_hidden_size": HIDDEN, "fullatt_block_indexes": [1], "patch_size": 2}
    text = TEXT | {"num_attention_heads": 3, "num_key_value_heads": 1}
    text.pop("head_dim")
    text = _with_rope(text, 50.0, mrope_section=[2, 3, 3])
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision, **TOKENS)
    return _randomized(transformers.Qwen2_5_VLForConditionalGeneration(config))


def _pixtral(text):
    vision = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16, "head_dim": 8}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 2, "image_size": 32}
    config = transformers.Mistral3Config(
        vision_config=vision, text_config=text, image_token_index=IMAGE
    )
    return _randomized(transformers.Mistral3ForConditionalGeneration(config))


def mistral3():
    return _pixtral(_with_rope(TEXT, 50.0) | {"model_type": "mistral", "sliding_window": None})


def ministral3():
    """Its rotary is YaRN's, and it scales its queries from position 64 on."""
    yarn = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64}
    yarn |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
    text = TEXT | {"model_type": "ministral3", "max_position_embeddings": 1024}
    return _pixtral(_with_rope(text, 50.0, **yarn))


MODELS = {make.__name__: make for make in (qwen3_vl, qwen2_5_vl, mistral3, ministral3)}


def saved(family, folder):
    torch.manual_seed(1)
    model = MODELS[family]()
    model.save_pretrained(folder)
    return model


def call_of(family, prompts, side="right", seed=0, device="cpu"):
    """Each prompt lists ids, and images as (frames, height, width) in merged patches."""
    generator = torch.Generator().manual_seed(seed)
    is_qwen = family.startswith("qwen")
    lines = []
    grids = {IMAGE: [], VIDEO: []}
    for prompt in prompts:
        line = []
        for item in prompt:
            if isinstance(item, int):
                line.append(item)
                continue
            frames, height, width = item
            token = VIDEO if frames > 1 else IMAGE
            grids[token].append([frames, 2 * height, 2 * width])
            if family == "qwen3_vl":  # which puts each frame between marks of its own
                line += [START, *[token] * (height * width), END] * frames
            else:
                line += [START, *[token] * (frames * height * width), END]
        lines.append(line)
    length = max(map(len, lines))
    pads = [[PAD] * (length - len(line)) for line in lines]
    ids = [a + b if side == "right" else b + a for a, b in zip(lines, pads, strict=True)]
    ids = torch.tensor(ids)
    call = {"input_ids": ids, "attention_mask": (ids != PAD).long()}
    if not is_qwen:
        sizes = torch.tensor(grids[IMAGE])[:, 1:] * 2
        pixels = torch.randn(len(sizes), 3, *sizes.amax(0), generator=generator)
        call |= {"pixel_values": pixels, "image_sizes": sizes}
    for token, name, grid_name in (
        (IMAGE, "pixel_values", "image_grid_thw"),
        (VIDEO, "pixel_values_videos", "video_grid_thw"),
    ):
        if is_qwen and grids[token]:
            call[grid_name] = torch.tensor(grids[token])
            call[name] = torch.randn(int(call[grid_name].prod(1).sum()), 24, generator=generator)
    if is_qwen and not transformers.__version__.startswith("4."):
        call["mm_token_type_ids"] = (ids == IMAGE).long() + 2 * (ids == VIDEO)
    return {name: tensor.to(device) for name, tensor in call.items()}
