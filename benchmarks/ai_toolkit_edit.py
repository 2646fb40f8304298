"""An edit model's job in ai-toolkit (Linux): ai_toolkit_edit.py AI_TOOLKIT TOKENIZER PROMPTS WORK.

The method is that of `ai_toolkit_page.py`, for Qwen-Image-Edit-2509, whose prompts hold a control
image. Its encoder is a random Qwen2.5-VL-7B, with Qwen3's tokenizer. The image model has only 4 of
its 60 blocks, so that it loads quickly: the difference of the peaks counts, and not their ratio.
Images have 512 pixels a side, there are no samples, and a second epoch follows the first 12 steps.
"""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import ai_toolkit_page
from benchmarks.record import record
from flux2_te.config.shapes import TRUNKS
from flux2_te.prompts.read import read_prompts

SHAPE = TRUNKS["qwen2.5-vl-7b"]
TOWER = {"hidden_size": 1280, "intermediate_size": 3420, "depth": 32}
IMAGE_MODEL = {"num_layers": 4}
SIDE = 512
DEVICE = "cuda"


def write_encoder(tokenizer: Path) -> None:
    import torch
    import transformers

    text = {"hidden_size": SHAPE.hidden, "intermediate_size": SHAPE.mlp_width}
    text |= {"num_hidden_layers": SHAPE.depth, "vocab_size": SHAPE.vocabulary}
    text |= {"num_attention_heads": SHAPE.heads, "num_key_value_heads": SHAPE.kv_heads}
    rope = {"rope_type": "default", "rope_theta": SHAPE.theta, "mrope_section": [16, 24, 24]}
    text |= {"rope_parameters": rope, "rms_norm_eps": SHAPE.eps}
    vision = TOWER | {"out_hidden_size": SHAPE.hidden}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
    torch.set_default_dtype(torch.bfloat16)
    with torch.device(DEVICE):
        model = transformers.Qwen2_5_VLForConditionalGeneration(config)
    model.save_pretrained("edit/text_encoder", max_shard_size="5GB")
    words = transformers.Qwen2Tokenizer.from_pretrained(tokenizer)
    words.save_pretrained("edit/tokenizer")
    images = transformers.Qwen2VLImageProcessor()
    processor = transformers.Qwen2VLProcessor(images, words, transformers.Qwen2VLVideoProcessor())
    processor.save_pretrained("edit/processor")


def write_the_rest(prompts: list[str]) -> None:
    import numpy as np
    import torch
    from diffusers import AutoencoderKLQwenImage, QwenImageTransformer2DModel
    from PIL import Image

    with torch.device(DEVICE):
        image_model = QwenImageTransformer2DModel(joint_attention_dim=SHAPE.hidden, **IMAGE_MODEL)
        image_model.bfloat16().save_pretrained("edit/transformer")
        AutoencoderKLQwenImage().bfloat16().save_pretrained("edit/vae")
    generator = np.random.default_rng(0)
    for folder in ("images", "controls"):
        Path(folder).mkdir()
        for number in range(len(prompts)):
            pixels = generator.integers(0, 256, (SIDE, SIDE, 3), np.uint8)
            Image.fromarray(pixels).save(f"{folder}/{number}.png")
    for number, prompt in enumerate(prompts):
        Path(f"images/{number}.txt").write_text(prompt, "utf-8")


def edit_job(name: str, _model: str, quantises: bool) -> dict:
    names = {"arch": "qwen_image_edit_plus", "name_or_path": "edit"}
    job = ai_toolkit_page.job_config(name, names, "weighted", quantises)
    (process,) = job["config"]["process"]
    process["datasets"][0] |= {"resolution": [SIDE], "control_path_1": "controls"}
    process["train"] |= {"disable_sampling": True, "steps": 2 * ai_toolkit_page.STEPS}
    return job


if __name__ == "__main__":
    root, tokenizer, file, work = (Path(name).absolute() for name in sys.argv[1:])
    prompts = list(dict.fromkeys(prompt.text for prompt in read_prompts(str(file))))
    sys.path[:0] = [str(root), str(Path.cwd())]
    work.mkdir()
    os.chdir(work)
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), os.dup2, (2, 1)) as pool:
        encoder = pool.submit(write_encoder, tokenizer)
        pool.submit(write_the_rest, prompts[: ai_toolkit_page.STEPS]).result()
        encoder.result()
    record(ai_toolkit_page.train_side_by_side(edit_job, ["Qwen-Image-Edit-2509"]))
