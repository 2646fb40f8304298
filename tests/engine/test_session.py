"""An encoder that is unloaded, copied or inherited."""

import copy
import os
import pickle
import weakref

import pytest
import torch

from flux2_te import BatchEncoder, Encoder, Flux2TEError
from tests import references as ref

SHORT = {"max_length": 48, "layers": (1, 3)}
FORK = """
import multiprocessing, sys, threading, torch, flux2_te
torch.set_num_threads(2)
encoder = flux2_te.Encoder.load("tiny", layers=(2,))
expected = encoder.encode(["a", "é"]).prompt_embeds.cpu()
def child():
    try:
        print(torch.allclose(encoder.encode(["a", "é"]).prompt_embeds, expected, atol=1e-4))
    except flux2_te.Flux2TEError as error:
        print(error)
def busy():
    while True:
        encoder.encode("b")
threading.Thread(target=busy, daemon=True).start()
for _ in range(3):
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    process.kill()
sys.stdout.flush()
import os; os._exit(0)
"""
HELD = """
import dataclasses, sys, torch, flux2_te
from flux2_te.checkpoint.containers.synthetic import SHAPES, RandomCheckpoint
from flux2_te.config.options import Options
from flux2_te.text.local import LocalEmbedder
from flux2_te.spec import resolve
shape = dataclasses.replace(SHAPES["klein-4b"], vocabulary=272)
spec = resolve(Options(layers=(1, 2, 3), precision=sys.argv[1]), RandomCheckpoint("4b", shape))
with flux2_te.Encoder(LocalEmbedder(spec)) as encoder:
    expected = [encoder.encode(f"fox {n}").prompt_embeds.cpu() for n in range(3)]
    assert len(encoder.embedder.engine().graphs) == 1
    print(torch.cuda.memory_reserved())
print(torch.cuda.memory_reserved())
"""


def test_unload_drops_the_engine_and_the_next_call_loads_it_again(qwen):
    with Encoder.load(qwen, **SHORT) as encoder:
        expected, engine = (
            encoder.encode("a fox").prompt_embeds,
            weakref.ref(encoder.embedder.engine()),
        )
    assert engine() is None and encoder.device == expected.device
    encoder.unload()
    assert torch.equal(encoder.encode("a fox").prompt_embeds, expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda e: pickle.loads(pickle.dumps(e))])
def test_a_copy_carries_no_weights_and_gives_the_same(qwen, duplicate, monkeypatch):
    monkeypatch.chdir(qwen.parent)
    encoder, columns = Encoder.load(qwen.name, **SHORT), BatchEncoder(qwen.name, **SHORT)
    monkeypatch.chdir(qwen)
    assert len(pickle.dumps(encoder)) < 2000
    assert torch.equal(*(e.encode("a").prompt_embeds for e in (encoder, duplicate(encoder))))
    ours, theirs = (c({"prompt": ["a"]})["prompt_embeds"] for c in (columns, duplicate(columns)))
    assert (ours == theirs).all()


def test_changed_weights_stop_a_copy_and_a_second_load(own_qwen):
    with Encoder.load(own_qwen, **SHORT) as encoder:
        pickled = pickle.dumps(encoder)
    unsampled = torch.tensor(777), torch.tensor(3).bfloat16()
    ref.edit_tensor(own_qwen, "model.layers.1.mlp.up_proj.weight", lambda w: w.put(*unsampled))
    with pytest.raises(Flux2TEError, match="changed since this encoder was pickled"):
        pickle.loads(pickled)
    with pytest.raises(Flux2TEError, match="changed while it was in use"):
        encoder.encode("a")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system does not fork")
def test_a_child_forked_in_the_middle_of_a_call_works_or_says_what_to_do():
    lines = ref.run_python("-c", FORK, OMP_NUM_THREADS="2").stdout.splitlines()
    expected = 'multiprocessing_context="spawn"' if torch.cuda.is_available() else "True"
    assert len(lines) == 3 and all(expected in line for line in lines)


@pytest.mark.gpu
@pytest.mark.parametrize("allocator", ["native", "cudaMallocAsync"])  # the second is ComfyUI's
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_no_gpu_memory_is_held_after_unload(precision, allocator):
    """In a process of its own, since other tests' graphs keep cuBLAS's workspaces alive."""
    if precision == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("FP8 needs sm_89")
    run = ref.run_python("-c", HELD, precision, PYTORCH_CUDA_ALLOC_CONF=f"backend:{allocator}")
    assert run.returncode == 0, run.stderr
    loaded, unloaded = map(int, run.stdout.split())
    assert 2**28 < loaded < 2**30 and unloaded == 0
