"""The path of cards that compute in fp32. With no GPU it runs on stand-ins for CUDA's streams."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from flux2_te import Encoder
from flux2_te.bench import peers
from flux2_te.checkpoint.containers.synthetic import SHAPES, RandomCheckpoint
from flux2_te.config.options import Options
from flux2_te.engine.weights import placement
from flux2_te.engine.weights.pinning import PinnedLayers
from flux2_te.engine.weights.streaming import StreamedLayers
from flux2_te.planning.machine import probe
from flux2_te.spec import resolve
from flux2_te.text.local import LocalEmbedder
from tests import references as ref
from tests.engine import pretend
from tests.engine.test_gpu import need

PROMPTS, TAPS = ["", "a red fox", "two hounds"], (1, 2, 4)


def on_the_host(placer, streamed):
    """In place of `_Placer._layers`, which leaves a CPU's layers in their files."""
    config = placer._config
    tensors = placer._stored.tensors
    count = max(TAPS)
    cpu = torch.device("cpu")
    example = placement.blank_layer(config, "fp32", cpu)
    form = placement.Packed(tensors, example, placement.Unpacker(False))
    assert form.size(0) < 0.6 * len(example.storage)
    new = partial(example.storage.new_empty, form.size(0))
    blocks = [None] * streamed + [new() for _ in range(count - streamed)]
    placer.layer_reads += [
        read for n in range(streamed, count) for read in form.reads(blocks[n], n)
    ]
    return StreamedLayers(blocks, [new(), new()], form, cpu, PinnedLayers()), example


@pytest.mark.parametrize(("dtype", "streamed"), [(torch.bfloat16, 0), (torch.float16, 3)])
def test_widened_layers_give_diffusers_answer_in_fp32(tmp_path, monkeypatch, dtype, streamed):
    ref.save_random_model(tmp_path, dtype=dtype, num_hidden_layers=5, attention_bias=True)
    if torch.cuda.is_available():
        machine = probe("cuda")
        turing = replace(machine, gpu=replace(machine.gpu, capability=75))
        monkeypatch.setattr("flux2_te.engine.room.probe", lambda _: turing)
        pretend.planned(monkeypatch, packed=True, streamed_layers=streamed)
    else:
        pretend.streams(monkeypatch)
        monkeypatch.setattr(placement._Placer, "_layers", lambda self: on_the_host(self, streamed))
    out = Encoder.load(tmp_path, layers=TAPS, max_length=48, precision="fp32").encode(PROMPTS)
    model, tokenizer = ref.load_model(tmp_path), ref.load_tokenizer(tmp_path)
    ref.assert_fp32_agrees(out, ref.diffusers_embeds(model, tokenizer, PROMPTS, TAPS, 48))


@pytest.mark.gpu
@pytest.mark.full_size
def test_klein_4b_stays_on_an_8_gb_card_without_bf16(monkeypatch):
    need(25)
    machine, free = probe("cuda"), int(7.2 * 2**30)  # beside a desktop
    pascal = replace(machine, gpu=replace(machine.gpu, capability=61, free_bytes=free))
    monkeypatch.setattr("flux2_te.engine.room.probe", lambda _: pascal)
    spec = resolve(Options(), RandomCheckpoint("4b", replace(SHAPES["klein-4b"], vocabulary=272)))
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    with Encoder(LocalEmbedder.loaded(spec)) as encoder:
        plan, out = encoder.embedder.engine().plan, encoder.encode([*PROMPTS, "x" * 600])
    peak = torch.cuda.max_memory_reserved() - before
    print(f"peak {peak / 2**30:.2f} GiB in batches of {plan.batch_size}")
    assert (plan.precision, plan.packed, plan.streamed_layers) == ("fp32", True, 0) and peak <= free
    model = peers.transformers_model(spec, torch.device("cuda"), torch.float32)
    theirs = peers.diffusers_peer(spec, model, peers.transformers_tokenizer(spec))
    ref.assert_fp32_agrees(out, theirs([*PROMPTS, "x" * 600]))
