"""Models in less GPU memory than they take."""

import gc
from dataclasses import replace
from functools import partial

import pytest
import torch

from flux2_te import Encoder
from flux2_te.checkpoint.containers.synthetic import SHAPES, RandomCheckpoint
from flux2_te.config.options import Options
from flux2_te.engine.weights.loading import Plain, blank_layer, fill_layer
from flux2_te.engine.weights.pinning import PinnedLayers
from flux2_te.engine.weights.streaming import StreamedLayers
from flux2_te.planning.machine import probe
from flux2_te.planning.memory import spread_evenly
from flux2_te.spec import resolve
from flux2_te.text.local import LocalEmbedder
from tests import references as ref
from tests.engine import pretend


def test_streamed_layers_are_distinct_and_evenly_spread():
    assert spread_evenly(3, 27) == [8, 17, 26]
    for count in range(1, 41):
        for some in range(count + 1):
            assert len(set(spread_evenly(some, count)) & set(range(count))) == some


@pytest.mark.parametrize(("streamed", "pinned"), [(1, 0), (1, 1), (3, 0), (3, 3), (7, 3), (7, 7)])
def test_a_buffer_is_refilled_only_once_its_layer_has_been_computed(monkeypatch, streamed, pinned):
    compute, recorded = pretend.streams(monkeypatch)
    spec, cpu = resolve(Options("tiny", layers=(7,))), torch.device("cpu")
    blank = partial(blank_layer, spec.config, "fp8", cpu)
    whole = [fill_layer(blank(), spec.tensors, index) for index in range(7)]
    blocks = [None if n in spread_evenly(streamed, 7) else w.storage for n, w in enumerate(whole)]
    buffers, form = [blank().storage for _ in range(2)], Plain(spec.config, "fp8", spec.tensors)
    layers = StreamedLayers(blocks, buffers, form, cpu, on_host := PinnedLayers())
    assert recorded == [(buffer.data_ptr(), layers._stream) for buffer in buffers]
    on_host.pin(form, on_host.make_room(spread_evenly(streamed, 7), pinned, 7), cpu, buffers[0])
    assert len(on_host.blocks) == pinned and layers.prepare_for_graph() == (pinned == streamed)
    if pinned == streamed:
        monkeypatch.setattr(form, "reads", None)
    next(iter(layers))  # a pass that is abandoned, as on an error
    compute.awaited.clear()
    seen = []

    def read(layer, before):
        """A pending addition reads the scales of the layer before."""
        return [layer.mlp_norm.tolist(), layer.qkv.scales.tolist(), before.down.scales.tolist()]

    for _ in range(2):
        before = whole[0]
        for layer in layers:
            layers._fetcher.submit(int).result()  # every refill that may start has ended
            compute.queue.append(lambda pair=(layer, before): seen.append(read(*pair)))
            before = layer
    compute.run_to(14)
    assert seen == list(map(read, whole, [whole[0], *whole])) * 2
    assert compute.awaited == [layers._stream] * 2 * streamed


@pytest.mark.gpu
@pytest.mark.parametrize("host_bytes", [0, 2**40])
@pytest.mark.parametrize("precision", ["bf16", "fp8", "fp16", "fp32"])
def test_streaming_changes_no_bit(tmp_path, monkeypatch, precision, host_bytes):
    if precision == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("FP8 needs sm_89")
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 9}
    ref.save_random_model(tmp_path, **sizes, initializer_range=0.03, device="cuda")
    options = {"layers": (3, 9), "precision": precision, "batch_size": 2, "max_length": 128}
    prompts = [f"fox {n}" for n in range(10)]
    expected = Encoder.load(tmp_path, **options).encode(prompts).prompt_embeds
    monkeypatch.setattr(
        "flux2_te.engine.room.probe", lambda d: replace(probe(d), host_bytes=host_bytes)
    )
    mib = {"bf16": 300, "fp8": 460, "fp16": 330, "fp32": 330}[precision]
    encoder = Encoder.load(tmp_path, max_memory=f"{mib}MiB", **options)
    plan = encoder.embedder.engine().plan
    assert plan.streamed_layers > 4 and bool(plan.pinned_layers) == bool(host_bytes)
    next(iter(encoder.embedder.engine().weights.layers))  # a pass that is abandoned, as on an error
    assert torch.equal(encoder.encode(prompts).prompt_embeds, expected)

    layers = encoder.embedder.engine().weights.layers

    def stalling():
        """Lets each refill finish before the next layer starts, as a slow host would."""
        for layer in layers:
            layers._fetcher.submit(torch.cuda.synchronize).result()
            yield layer

    encoder.embedder.engine().weights = replace(
        encoder.embedder.engine().weights, layers=stalling()
    )
    assert torch.equal(encoder.encode(prompts[:2]).prompt_embeds, expected[:2])


@pytest.mark.gpu
@pytest.mark.full_size
@pytest.mark.parametrize(("name", "gib"), [("klein-4b", 2), ("klein-9b", 3), ("dev", 6)])
def test_real_shapes_under_a_capped_allocator(name, gib, monkeypatch):
    if torch.cuda.mem_get_info()[0] < 50 * 2**30:
        pytest.skip("needs 50 GiB of free GPU memory for the resident run")
    monkeypatch.setattr("flux2_te.engine.room.probe", lambda d: replace(probe(d), host_bytes=0))
    spec = resolve(Options(), RandomCheckpoint(name, replace(SHAPES[name], vocabulary=272)))

    def tidy():
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()

    tidy()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + gib * 2**30) / total)
    try:
        embedder = LocalEmbedder(spec.using(max_memory=gib * 2**30))
        plan = embedder.engine().plan
        size = plan.batch_size
        prompts = [f"{n} " + "x" * 500 for n in range(size)]
        streamed = [Encoder(embedder).encode(prompts).prompt_embeds.cpu() for _ in range(2)]
        print(name, plan.reasons["weights"])
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    del embedder
    tidy()
    resident = (
        Encoder(LocalEmbedder.loaded(spec.using(batch_size=size)))
        .encode(prompts)
        .prompt_embeds.cpu()
    )
    assert all(torch.equal(embeds, resident) for embeds in streamed)
