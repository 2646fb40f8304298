"""ai-toolkit with its page's defaults (Linux): ai_toolkit_page.py AI_TOOLKIT MODEL PROMPTS WORK.

Run it with ai-toolkit's Python. klein 4B and Ideogram 4 each train with their own encoder and with
ours, from one seed. Each job has a process, and the processes take their steps one at a time.
Each also has an empty home folder, so that none finds the kernels that another has compiled.

The models are random. Both networks are to be quantised to FP8, and images have 512, 768 and 1024
pixels a side. Unlike the page, a job has 12 steps, one sample of two steps at each end, and no LoRA
for Ideogram's unconditional pass. Main memory is the process's own peak, and then that with its
mapped files. klein's GPU peak is 9.48 GiB even with no encoder, and its training steps reserve 7.3
GiB.
"""

import json
import multiprocessing
import os
import random
import shutil
import statistics
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import ai_toolkit
from benchmarks.record import record
from flux2_te.checkpoint.containers.synthetic import SHAPES
from flux2_te.prompts.read import read_prompts

STEPS = 12
# What the page sets for each model, besides quantising both networks and `low_vram`.
MODELS = {
    "klein 4B": ({"arch": "flux2_klein_4b", "name_or_path": "klein"}, "weighted"),
    "Ideogram 4": ({"arch": "ideogram4", "name_or_path": "ideogram"}, "linear"),
}
# Whether ai-toolkit is to quantise its encoder, and whether ours stands in.
ENCODERS = {"ai-toolkit's": (True, False), "flux2-te": (True, True)}
VL_TEMPLATE = (
    "<|im_start|>user\n{{ messages[0].content[0].text }}<|im_end|>\n<|im_start|>assistant\n"
)


def prepare_ideogram(tokenizer: Path) -> None:
    """Writes a random Ideogram 4 in FP8, as it is published, and a random Qwen3-VL-8B."""
    import torch
    from diffusers import AutoencoderKLFlux2
    from extensions_built_in.diffusion_models.ideogram4.src import transformer
    from safetensors.torch import save_file
    from transformers import AutoTokenizer, Qwen3VLConfig, Qwen3VLModel

    shape = SHAPES["qwen3-vl-8b"]
    text = {"hidden_size": shape.hidden, "intermediate_size": shape.mlp_width}
    text |= {"num_hidden_layers": shape.depth, "vocab_size": shape.vocabulary}
    text |= {"num_attention_heads": shape.heads, "num_key_value_heads": shape.kv_heads}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": shape.theta}
    config = Qwen3VLConfig(text_config=text, vision_config={"out_hidden_size": shape.hidden})
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        Qwen3VLModel(config).save_pretrained("Qwen/Qwen3-VL-8B-Instruct", max_shard_size="5GB")
        weights = transformer.Ideogram4Transformer2DModel(
            transformer.Ideogram4Config()
        ).state_dict()
    words = AutoTokenizer.from_pretrained(tokenizer, chat_template=VL_TEMPLATE)
    words.save_pretrained("Qwen/Qwen3-VL-8B-Instruct")
    for name in [name for name in weights if name.startswith("layers") and weights[name].ndim == 2]:
        scales = weights[name].float().abs().amax(1) / 448
        weights[name] = (weights[name] / scales[:, None]).to(torch.float8_e4m3fn)
        weights[f"{name}_scale"] = scales
    Path("ideogram/transformer").mkdir(parents=True)
    save_file(weights, "ideogram/transformer/diffusion_pytorch_model.safetensors")
    AutoencoderKLFlux2().save_pretrained("ideogram/vae")


def job_config(name: str, names: dict, timesteps: str, quantises: bool) -> dict:
    """The page's job, with fewer steps, and with one sample of two steps at its start and end."""
    train = {"steps": STEPS, "batch_size": 1, "dtype": "bf16", "gradient_checkpointing": True}
    train |= {"optimizer": "adamw8bit", "lr": 1e-4, "optimizer_params": {"weight_decay": 1e-4}}
    train |= {"noise_scheduler": "flowmatch", "timestep_type": timesteps}
    train |= {"train_text_encoder": False, "cache_text_embeddings": False}
    dataset = {"folder_path": f"images-{name}", "resolution": [512, 768, 1024]}
    dataset |= {"caption_ext": "txt", "caption_dropout_rate": 0.05}
    sample = {"sampler": "flowmatch", "sample_every": 250, "width": 1024, "height": 1024}
    sample |= {"samples": [{"prompt": "a red fox"}], "guidance_scale": 4, "sample_steps": 2}
    saving = {"quantize": True, "qtype": "qfloat8", "low_vram": True}
    saving |= {"quantize_te": quantises, "qtype_te": "qfloat8"}
    process = {
        "type": "diffusion_trainer",
        "training_folder": "output",
        "device": "cuda",
        "network": {"type": "lora", "linear": 32, "linear_alpha": 32},
        "datasets": [dataset],
        "train": train,
        "model": names | saving,
        "sample": sample,
    }
    return {"job": "extension", "config": {"name": name, "process": [process]}}


def memory_gib(*fields: str) -> float:
    lines = (line.split() for line in Path("/proc/self/status").read_text().splitlines())
    return sum(int(words[1]) for words in lines if words[0].rstrip(":") in fields) / 2**20


def watch_own_memory(peaks: list[float]) -> None:
    """Notes the peak of the memory that the system cannot take back, unlike a mapped file's."""
    while True:
        peaks[0] = max(peaks[0], memory_gib("RssAnon", "RssShmem"))
        time.sleep(0.05)


def page_job(name: str, model: str, quantises: bool) -> dict:
    return job_config(name, *MODELS[model], quantises)


def train(config_of, model: str, encoder: str, all_loaded, turn) -> dict[str, object]:
    os.dup2(2, 1)  # stdout is for the result
    name = str(os.getpid())
    home = Path(f"home-{name}").absolute()
    home.mkdir()
    os.environ["HOME"] = str(home)
    own_peak = [0.0]
    threading.Thread(target=watch_own_memory, args=(own_peak,), daemon=True).start()
    quantises, is_ours = ENCODERS[encoder]
    if is_ours:
        from flux2_te.hosts.transformers.replacing import activate

        activate()
    import torch
    from toolkit.job import get_job

    def seed() -> None:  # after loading, since a quantiser draws random numbers too
        random.seed(0)
        torch.manual_seed(0)

    shutil.copytree("images", f"images-{name}")  # ai-toolkit writes into a dataset's folder
    job = get_job(config_of(name, model, quantises))
    trainer = job.process[0]
    step = trainer.hook_train_loop
    times, losses = [], []

    def timed_step(batch):
        if not times:
            all_loaded.wait(timeout=400)
        with turn:
            began = time.perf_counter()
            result = step(batch)
            losses.append(float(result["loss"]))  # which waits for the card
            times.append(time.perf_counter() - began)
        return result

    trainer.hook_after_model_load = seed
    trainer.hook_train_loop = timed_step
    ai_toolkit.run_job(job, times, all_loaded)
    print(model, encoder, json.dumps({"losses": losses, "seconds": times}))
    return {
        "Model": model,
        "Encoder": encoder,
        "GPU peak, GiB": torch.cuda.max_memory_reserved() / 2**30,
        "Main memory, GiB": own_peak[0],
        "With mapped files, GiB": memory_gib("VmHWM"),
        "A step, ms": statistics.median(times[1:STEPS]) * 1e3,
        "In the second epoch, ms": statistics.median(times[STEPS:]) * 1e3
        if times[STEPS:]
        else None,
        "losses": losses,
    }


def with_differences(rows: list[dict]) -> list[dict]:
    own = {row["Model"]: row["losses"] for row in rows if row["Encoder"] == "ai-toolkit's"}
    for row in rows:
        pairs = zip(row.pop("losses"), own[row["Model"]], strict=True)
        row["Largest difference of a loss, %"] = 100 * max(abs(a / b - 1) for a, b in pairs)
    return rows


def train_side_by_side(config_of, models) -> list[dict]:
    context = multiprocessing.get_context("spawn")
    jobs = [(model, encoder) for model in models for encoder in ENCODERS]
    with context.Manager() as manager, ProcessPoolExecutor(len(jobs), context) as pool:
        shared = manager.Barrier(len(jobs)), manager.Lock()
        running = [pool.submit(train, config_of, *job, *shared) for job in jobs]
        return with_differences([each.result() for each in running])


if __name__ == "__main__":
    root, encoder_folder, file, work = (Path(name).absolute() for name in sys.argv[1:])
    prompts = list(dict.fromkeys(prompt.text for prompt in read_prompts(str(file))))
    sys.path[:0] = [str(root), str(Path.cwd())]
    work.mkdir()
    os.chdir(work)
    context = multiprocessing.get_context("spawn")
    Path("Qwen").mkdir()
    with ProcessPoolExecutor(2, context, os.dup2, (2, 1)) as pool:
        klein = pool.submit(ai_toolkit.prepare, encoder_folder, prompts[:STEPS], 1024)
        pool.submit(prepare_ideogram, encoder_folder).result()
        klein.result()
    record(train_side_by_side(page_job, MODELS))
