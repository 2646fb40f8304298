"""ai-toolkit's own training step on a GPU (Linux): ai_toolkit.py AI_TOOLKIT MODEL PROMPTS WORK.

Run it with ai-toolkit's Python. Each encoder has a process, in which ai-toolkit trains a LoRA on a
random klein 4B with no text cache. The processes take their steps one at a time.

The LoRA has rank 32, and trains in bf16 at 512 x 512 with gradient checkpointing, for two epochs of
10 images. The peak is the most that torch reserved in the whole job. The first step includes
loading our layers. The processes share their caches of compiled kernels, so whichever takes that
step first may compile for the others. The stored run is of ai-toolkit's commit 27a03a9.
"""

import multiprocessing
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.record import record
from flux2_te.prompts.read import read_prompts

IMAGES, SIDE, EPOCHS = 10, 512, 2
# Whether ai-toolkit quantises its encoder, and our `gpu_memory` if ours stands in.
ENCODERS = {
    "ai-toolkit's, in bf16": (False, None),
    "ai-toolkit's, quantised": (True, None),
    "flux2-te, `--gpu-memory none`": (False, "none"),
    "flux2-te, `--gpu-memory all`": (False, "all"),
}


def run_job(job, times: list[float], all_loaded) -> None:
    """Runs a job. If it ends before its first step, the others stop waiting for it."""
    try:
        job.run()
    finally:
        if not times:
            all_loaded.abort()


def prepare(model: Path, prompts: list[str], side: int = SIDE) -> None:
    """Writes the image model and the dataset, and puts the encoder where ai-toolkit looks."""
    import numpy as np
    import torch
    from extensions_built_in.diffusion_models.flux2.src import autoencoder
    from extensions_built_in.diffusion_models.flux2.src.model import Flux2, Klein4BParams
    from PIL import Image
    from safetensors.torch import save_file

    for folder in ("Qwen", "klein", "images"):
        Path(folder).mkdir(exist_ok=True)
    Path("Qwen/Qwen3-4B").symlink_to(model)
    with torch.device("cuda"):
        parts = {
            "flux-2-klein-base-4b": Flux2(Klein4BParams()),
            "ae": autoencoder.AutoEncoder(autoencoder.AutoEncoderParams()),
        }
    for name, part in parts.items():
        save_file(part.bfloat16().state_dict(), f"klein/{name}.safetensors")
    for number, prompt in enumerate(prompts):
        pixels = np.random.default_rng(number).integers(0, 256, (side, side, 3), np.uint8)
        Image.fromarray(pixels).save(f"images/{number}.png")
        Path(f"images/{number}.txt").write_text(prompt, "utf-8")


def job_config(name: str, quantises: bool) -> dict[str, object]:
    train = {"steps": IMAGES * EPOCHS, "dtype": "bf16", "optimizer": "adamw", "lr": 1e-4}
    train |= {"noise_scheduler": "flowmatch", "timestep_type": "sigmoid", "disable_sampling": True}
    train |= {"gradient_checkpointing": True, "train_text_encoder": False}
    process = {
        "type": "sd_trainer",
        "training_folder": "output",
        "device": "cuda",
        "network": {"type": "lora", "linear": 32, "linear_alpha": 32},
        "datasets": [{"folder_path": "images", "resolution": [SIDE], "cache_latents": True}],
        "train": train,
        "model": {"arch": "flux2_klein_4b", "name_or_path": "klein", "quantize_te": quantises},
    }
    return {"job": "extension", "config": {"name": name, "process": [process]}}


def train(label: str, all_loaded, turn) -> dict[str, object]:
    os.dup2(2, 1)  # stdout is for the result
    quantises, gpu_memory = ENCODERS[label]
    if gpu_memory:
        from flux2_te.hosts.transformers.replacing import activate

        activate(gpu_memory=gpu_memory)
    import torch
    from toolkit.job import get_job

    job = get_job(job_config(str(os.getpid()), quantises))
    trainer, times = job.process[0], []
    step = trainer.hook_train_loop

    def timed_step(batch):
        if not times:
            all_loaded.wait(timeout=200)
        with turn:
            torch.cuda.synchronize()
            began = time.perf_counter()
            losses = step(batch)
            torch.cuda.synchronize()
            times.append(time.perf_counter() - began)
        stand_in = getattr(trainer.sd.text_encoder[0], "_stand_in", None)
        is_ours = stand_in is not None and not stand_in.reported_fallbacks
        assert is_ours == bool(gpu_memory), "transformers' own layers ran"
        return losses

    trainer.hook_train_loop = timed_step
    run_job(job, times, all_loaded)
    return {
        "Encoder": label,
        "GPU peak, GiB": torch.cuda.max_memory_reserved() / 2**30,
        "First step, s": times[0],
        "A new caption, ms": statistics.median(times[1:IMAGES]) * 1e3,
        "A caption seen before, ms": statistics.median(times[IMAGES:]) * 1e3,
    }


if __name__ == "__main__":
    root, model, file, work = (Path(name).absolute() for name in sys.argv[1:])
    prompts = list(dict.fromkeys(prompt.text for prompt in read_prompts(str(file))))[:IMAGES]
    sys.path[:0] = [str(root), str(Path.cwd())]
    work.mkdir()
    os.chdir(work)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, os.dup2, (2, 1)) as pool:
        pool.submit(prepare, model, prompts).result()
    with context.Manager() as manager, ProcessPoolExecutor(len(ENCODERS), context) as pool:
        shared = manager.Barrier(len(ENCODERS)), manager.Lock()
        rows = [pool.submit(train, label, *shared) for label in ENCODERS]
        record([row.result() for row in rows])
