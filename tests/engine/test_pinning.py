"""Layers in pinned main memory."""

import os
import sys
import weakref

import pytest
import torch

from flux2_te.config.options import Options
from flux2_te.engine.weights import pinning
from flux2_te.engine.weights.loading import Plain, blank_layer, fill_layer
from flux2_te.engine.weights.pinning import PinnedLayers
from flux2_te.engine.weights.streaming import StreamedLayers
from flux2_te.spec import resolve
from tests.engine import pretend

CPU = torch.device("cpu")


@pytest.fixture
def spec():
    return resolve(Options("tiny", layers=(5,)))


@pytest.mark.parametrize("needs_card", [False, True])
def test_where_pinning_fails_midway_all_is_freed_and_the_files_serve(
    spec, monkeypatch, caplog, needs_card
):
    pretend.streams(monkeypatch)
    given, changes = [], []

    def scarce(pages, device):
        given.append(weakref.ref(pages))
        if len(given) > 2:
            raise RuntimeError("CUDA error: out of memory")

    monkeypatch.setattr(pinning, "_register", scarce)
    form, pinned = Plain(spec.config, "bf16", spec.tensors), PinnedLayers(changes.append)
    *buffers, whole = (blank_layer(spec.config, "bf16", CPU) for _ in range(3))
    buffers = [layer.storage for layer in buffers]
    for _ in range(2):
        pinned.pin(form, range(5), CPU, buffers[0] if needs_card else None)
    assert [pages() for pages in given] == [None] * 3
    assert changes == [form.size(0)] * 2 + [-form.size(0)] * 2
    assert caplog.text.count("pinning failed (CUDA error") == 1
    expected = [fill_layer(whole, spec.tensors, n).down.weight.tolist() for n in range(5)]
    layers = StreamedLayers([None] * 5, buffers, form, CPU, pinned)
    assert [layer.down.weight.tolist() for layer in layers] == expected


def test_engines_that_stream_other_layers_keep_to_one_budget():
    pinned = PinnedLayers()
    pinned.blocks = dict.fromkeys(pinned.make_room(range(9), 3, 3))
    assert list(pinned.blocks) == [2, 5, 8]
    assert pinned.make_room(range(12), 3, 3) == pinned.make_room([0, 1], 0, 0) == []
    assert len(pinned.make_room(range(12), 5, 5)) == 2
    assert pinned.make_room([1, 2, 3], 3, 5) == [1, 3] and list(pinned.blocks) == [2, 5, 8]
    assert pinned.make_room([1, 2, 3], 3, 4) == [1, 3] and list(pinned.blocks) == [2, 5]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_data_loader_gets_no_copy():
    from pathlib import Path

    pages = pinning._new_pages(2**22)
    start = f"\n{pages.ctypes.data:x}-"
    assert start in Path("/proc/self/maps").read_text()
    if (child := os.fork()) == 0:
        os._exit(start in Path("/proc/self/maps").read_text())
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.gpu
def test_a_real_refusal_harms_no_later_kernel(spec, monkeypatch, caplog):
    card, form = torch.device("cuda", 0), Plain(spec.config, "bf16", spec.tensors)
    pinned = PinnedLayers()
    pinned.pin(form, [0, 1], card)
    assert all(block.is_pinned() for block in pinned.blocks.values())
    register = pinning._register
    monkeypatch.setattr(pinning, "_register", lambda *given: register(*given) or register(*given))
    pinned.pin(form, [2], card)
    assert pinned.blocks == {} and "pinning failed" in caplog.text
    assert torch.ones(3, device=card).sum().item() == 3
