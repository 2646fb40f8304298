"""The one batch loop, through each way in, on a device that holds only so many prompts."""

import time
from pathlib import Path

import numpy as np
import pytest
import torch

import flux2_te
from flux2_te import BatchEncoder, Encoder, Flux2TEError
from flux2_te.engine.engine import Engine
from flux2_te.serve.batcher import Batcher, Busy

FLAGS = {"max_length": 48, "layers": (2,), "precision": "fp32", "batch_size": 8}
JOB = ("encode", "--file", "p.txt", "--model", "tiny", "--max-length", 48, "--layers", 2)
JOB += ("--precision", "fp32", "--batch-size", 8, "--format", "npy")
PROMPTS = [f"fox {'x' * n}" for n in range(1, 12)]


def by_library(cli):
    return Encoder.load("tiny", **FLAGS).encode(PROMPTS).prompt_embeds.cpu()


def by_columns(cli):
    return torch.from_numpy(BatchEncoder("tiny", **FLAGS)({"prompt": PROMPTS})["prompt_embeds"])


def run_job(cli, output):
    Path("p.txt").write_text("\n".join(PROMPTS))
    if (result := cli(*JOB, "-o", output)).code:
        raise Flux2TEError(result.err)


def by_file(cli):
    run_job(cli, "all.npy")
    return torch.from_numpy(np.load("all.npy"))


def by_folder(cli):
    run_job(cli, "out/")
    return torch.stack([item["prompt_embeds"] for item in flux2_te.load("out")])


def by_service(cli):
    embedder = Encoder.load("tiny", **FLAGS).embedder
    with Batcher(embedder, print) as batcher:
        while batcher.spec is None:
            time.sleep(0.01)
        futures = batcher.submit(embedder.spec.tokenize(PROMPTS))
    return torch.from_numpy(np.array([np.frombuffer(f.result(), "f4") for f in futures]))


WAYS = [by_library, by_columns, by_file, by_folder, by_service]


@pytest.fixture
def room(monkeypatch):
    def limit(most, error=torch.OutOfMemoryError):
        run, sizes = Engine.run, []

        def cramped(engine, prompts):
            sizes.append(len(prompts))
            if len(prompts) > most:
                raise error
            return run(engine, prompts)

        monkeypatch.setattr(Engine, "run", cramped)
        return sizes

    return limit


@pytest.mark.parametrize("way", WAYS)
def test_a_batch_that_does_not_fit_is_halved_and_stays_in_order(way, cli, room):
    encoder = Encoder.load("tiny", **FLAGS)
    alone = torch.cat([encoder.encode(prompt).prompt_embeds for prompt in PROMPTS]).cpu()
    sizes = room(3)
    torch.testing.assert_close(way(cli).view_as(alone), alone)
    assert way is by_service or sizes == [8, 4, 2, 2, 2, 2, 2, 1]  # its batches depend on timing


def test_a_macs_shortage_halves_the_batch_too(room):
    sizes = room(4, RuntimeError("MPS backend out of memory (MPS allocated: 5.1 GB)"))
    Encoder.load("tiny", **FLAGS).encode(PROMPTS)
    assert sizes[:2] == [8, 4]


@pytest.mark.parametrize("way", WAYS)
def test_one_prompt_that_does_not_fit_is_an_error(way, cli, room):
    room(0)
    with pytest.raises(Busy if way is by_service else Flux2TEError, match="out of memory"):
        way(cli)


@pytest.mark.parametrize("way", WAYS)
def test_nan_in_a_late_batch_names_its_prompt(way, cli, monkeypatch):
    run = Engine.run

    def spoilt(engine, prompts):
        embeds, peaks = run(engine, prompts)
        return embeds, peaks.where(
            peaks.new_tensor([len(each.ids) for each in prompts]) != 39, torch.nan
        )

    monkeypatch.setattr(Engine, "run", spoilt)
    with pytest.raises(Flux2TEError, match=f"{PROMPTS[9]!r} is not finite"):
        way(cli)


def test_the_next_call_tries_whole_batches_again(room):
    encoder, sizes = Encoder.load("tiny", **FLAGS), room(4)
    for _ in range(2):
        encoder.encode(PROMPTS[:8])
    assert sizes == [8, 4, 4] * 2


@pytest.mark.parametrize("way", WAYS)
def test_equal_prompts_are_computed_once_and_each_gets_its_rows(way, cli, computed, monkeypatch):
    distinct = by_library(cli)
    order = [3, 3, 0, 9, 3, 1, 2, 4, 5, 6, 0, 7, 8, 10, 9]
    monkeypatch.setitem(globals(), "PROMPTS", [PROMPTS[n] for n in order])
    computed.clear()
    torch.testing.assert_close(way(cli).view(15, 48, -1), distinct[order])
    assert len([ids for ids in computed if ids != [0]]) == 11  # a service warms up with those
