"""Checkpoints that transformers writes, and the embeddings that diffusers gives for them."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from flux2_te.checkpoint.containers.synthetic import byte_tokenizer
from flux2_te.verify.accuracy import group_errors
from flux2_te.verify.transformers_reference import qwen_fp8

CHAT_TEMPLATE = (
    "{{ '<|im_start|>user\\n' + messages[0].content + '<|im_end|>\\n' }}"
    "{{ '<|im_start|>assistant\\n<think>\\n\\n</think>\\n\\n' }}"
)
SMALL = {
    "hidden_size": 48,
    "intermediate_size": 112,
    "num_hidden_layers": 28,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 272,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    "initializer_range": 0.12,
    "bos_token_id": None,
    "eos_token_id": None,
}


def random_model(family="qwen3", dtype=torch.bfloat16, seed=0, device="cpu", **settings):
    """Norm weights and biases are random too: fresh ones are 1 and 0, which hides faults."""
    from transformers import AutoConfig, AutoModelForCausalLM, __version__

    torch.manual_seed(seed)
    settings = SMALL | settings
    if __version__.startswith("4."):  # which would keep its own default beside that
        settings["rope_theta"] = settings.pop("rope_parameters")["rope_theta"]
    config = AutoConfig.for_model(family, **settings)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.uniform_(*((-0.5, 0.5) if name.endswith("bias") else (0.5, 1.5)))
    return model


def save_random_model(folder, shard_size="1GB", tokenizer=None, **settings):
    random_model(**settings).save_pretrained(folder, max_shard_size=shard_size)
    (folder / "tokenizer.json").write_bytes(
        tokenizer.read_bytes() if tokenizer else byte_tokenizer()
    )
    return folder


def save_as_merges(tokenizer, folder):
    """A parsed tokenizer.json in the older form that ComfyUI ships."""
    folder.mkdir(parents=True)
    added = {token["id"]: token for token in tokenizer["added_tokens"]}
    settings = {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "vocab.json").write_text(json.dumps(tokenizer["model"]["vocab"]))
    merges = ["#version: 0.2", *map(" ".join, tokenizer["model"]["merges"])]
    (folder / "merges.txt").write_text("\n".join(merges) + "\n", encoding="utf-8")
    return folder


def load_model(folder, dtype=torch.float32, device="cpu"):
    from transformers import AutoModelForCausalLM

    return (
        AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device).requires_grad_(False)
    )


def load_tokenizer(folder):
    """With the folder's chat template if it is klein's own, and a short equivalent otherwise."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    if (folder / "chat_template.jinja").exists():
        return AutoTokenizer.from_pretrained(folder)
    return PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"),
        pad_token="<|endoftext|>",
        chat_template=CHAT_TEMPLATE,
    )


def diffusers_embeds(model, tokenizer, prompts, taps=(9, 18, 27), length=512):
    from diffusers import Flux2KleinPipeline

    # Nothing reads the logits, which take gigabytes with a real vocabulary.
    with model.lm_head.register_forward_pre_hook(lambda _, rows: rows[0][:, :1]):
        return Flux2KleinPipeline._get_qwen3_prompt_embeds(
            model, tokenizer, prompts, max_sequence_length=length, hidden_states_layers=taps
        )


def image_model_parts(width, halvings=0):
    """A small random FLUX.2 pipeline, less its text encoder."""
    import diffusers

    torch.manual_seed(0)
    return {
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(),
        "vae": diffusers.AutoencoderKLFlux2(
            down_block_types=("DownEncoderBlock2D",) * (halvings + 1),
            up_block_types=("UpDecoderBlock2D",) * (halvings + 1),
            block_out_channels=(8,) * (halvings + 1),
            latent_channels=2,
            norm_num_groups=2,
        ),
        "transformer": diffusers.Flux2Transformer2DModel(
            in_channels=8,
            num_layers=1,
            num_single_layers=1,
            attention_head_dim=16,
            num_attention_heads=2,
            joint_attention_dim=width,
            axes_dims_rope=(4, 4, 4, 4),
            guidance_embeds=False,
        ),
    }


def emulate_qwen_fp8(model):
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.forward = partial(qwen_fp8, weight=layer.weight, bias=layer.bias)
    return model


def assert_fp32_agrees(out, truth, taps=3):
    assert out.prompt_embeds.shape == truth.shape
    groups = group_errors(out.prompt_embeds, truth, out.attention_mask, taps)
    print("worst row:", max(group.worst for group in groups))
    assert all(group.worst <= 1e-3 for group in groups), groups


def times_the_peer(precision):
    """INT8's peer is Qwen's FP8."""
    return 0.5 if precision == "int8" else 1.25


def assert_as_close_as(out, peer, truth, taps=3, precision="bf16"):
    """In every group, our mean error is within the precision's limit of the peer's."""
    ours, theirs = (
        group_errors(embeds, truth, out.attention_mask, taps)
        for embeds in (out.prompt_embeds, peer)
    )
    pairs = list(zip(ours, theirs, strict=True))
    print("mean error, ours/peer:", *(f"{a.rows} {a.mean:.4f}/{b.mean:.4f}" for a, b in pairs))
    assert all(b.mean < 0.5 for b in theirs), "a peer this far off would let anything pass"
    assert all(a.mean <= times_the_peer(precision) * b.mean for a, b in pairs), pairs


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_bytes()), **changes}))


def shard_of(folder, name):
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    return folder / index["weight_map"][name]


def edit_tensor(folder, name, change):
    """Replace a tensor of a sharded model with `change(it)`, or drop it if that is None."""
    shard = shard_of(folder, name)
    tensors = {key: value.clone() for key, value in load_file(shard).items()}
    if (changed := change(tensors.pop(name))) is not None:
        tensors[name] = changed.contiguous()
    save_file(tensors, shard, {"format": "pt"})
    return shard


def drop_tensor(file, name):
    save_file({key: value.clone() for key, value in load_file(file).items() if key != name}, file)


def python_environment(**changes):
    """For a new process that finds this checkout and really compiles kernels."""
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    paths = [str(Path(__file__).parents[1]), environment.get("PYTHONPATH", "")]
    return {**environment, "PYTHONPATH": os.pathsep.join(filter(None, paths)), **changes}


def run_python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=python_environment(**environment),
        capture_output=True,
        text=True,
        timeout=600,
    )


def imported(*arguments):
    """A command's exit code, and the packages that it imported."""
    run = run_python("-X", "importtime", "-m", "flux2_te", *arguments)
    lines = [line for line in run.stderr.splitlines() if line.startswith("import time:")]
    return run.returncode, {line.split("|")[-1].strip().split(".")[0] for line in lines}
