"""Stand-ins for CUDA's streams and graphs, so that the logic around them is tested with no card."""

import threading
from contextlib import nullcontext
from copy import copy
from dataclasses import replace
from types import SimpleNamespace

import torch

from flux2_te.checkpoint.trunk_weights import TrunkWeights
from flux2_te.config.run_settings import GpuMemory
from flux2_te.engine.capture import Captured
from flux2_te.engine.graphs import Graphs
from flux2_te.engine.packing import Batch
from flux2_te.model.rows import Span
from flux2_te.planning.hardware import Gpu, Machine


class LateStream:
    """Like a busy card, it runs what was queued only when something waits for it."""

    device, cuda_stream = torch.device("cpu"), 0

    def __init__(self, *_):
        self.queue, self.awaited, self._done, self._lock = [], [], 0, threading.Lock()

    def run_to(self, end):
        with self._lock:
            while self._done < end:
                self.queue[self._done]()
                self._done += 1

    def record_event(self):
        end = len(self.queue)
        return SimpleNamespace(stream=self, synchronize=lambda: self.run_to(end))

    def wait_event(self, event):
        self.awaited.append(event.stream)
        event.synchronize()  # copies take place at once here, so what they wait for must too


def streams(monkeypatch):
    """Gives the current stream, and the list of (address, stream) that tensors are recorded on."""
    current, recorded = LateStream(), []
    monkeypatch.setattr(torch.cuda, "Stream", LateStream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda *_: current)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    record = lambda tensor, stream: recorded.append((tensor.data_ptr(), stream))  # noqa: E731
    monkeypatch.setattr(torch.Tensor, "record_stream", record)
    monkeypatch.setattr("flux2_te.engine.weights.pinning._register", lambda *_: None)
    return current, recorded


capturing = []  # not empty while the input holds nothing yet


def capture(work, stream, pool):
    """As with a real graph, nothing is computed until a replay, and always into one place."""
    capturing.append(work)
    result = torch.full_like(work(), torch.nan)
    capturing.clear()
    graph = SimpleNamespace(replay=lambda: result.copy_(work()), pool=lambda: pool)
    return Captured(graph, result)


def graphs(monkeypatch):
    """Gives engines on the CPU graphs. Like real ones, those see only the buffers of their time."""
    streams(monkeypatch)
    planned(monkeypatch, graphs=True, streamed_layers=0)
    monkeypatch.setattr("flux2_te.engine.graphs.capture", capture)
    monkeypatch.setattr("flux2_te.engine.graphs.allocates_late", lambda: False)
    monkeypatch.setattr("flux2_te.engine.cached_model.allocates_late", lambda: False)
    capture_graph = Graphs._capture

    def from_device_bytes_alone(self, compute, shape, packed):
        if not shape.prompts:  # the prefix cache's pass
            return capture_graph(self, compute, shape, packed)
        batch = compute.args[-1]
        if not isinstance(batch, Batch):  # a step of generating, which then runs with no graph
            return
        engine = copy(compute.func.__self__)

        def replay(on_device):
            on_device = packed if capturing else on_device
            table = on_device[: -shape.rows][-8 * shape.prompts :].view(-1, 8).tolist()
            return engine.compute(batch._replace(spans=list(map(Span._make, table))), on_device)

        capture_graph(self, replay, shape, packed)

    monkeypatch.setattr(Graphs, "_capture", from_device_bytes_alone)


def planned(monkeypatch, **changes):
    """Changes these fields of every plan."""
    plan = TrunkWeights.plan
    monkeypatch.setattr(TrunkWeights, "plan", lambda *given: replace(plan(*given), **changes))


def streaming_every_layer(monkeypatch):
    """Plans as for gpu_memory "none", which `Encoder` has no option for."""
    plan = TrunkWeights.plan

    def offloading(weights, settings, *rest):
        return plan(weights, replace(settings, gpu_memory=GpuMemory(offloads=True)), *rest)

    monkeypatch.setattr(TrunkWeights, "plan", offloading)


def card(monkeypatch, free_bytes):
    """Plans are made for an RTX 4090 with this much free, and then followed on the CPU."""
    machine = Machine(Gpu("RTX 4090", 89, free_bytes), gpu_count=1)
    monkeypatch.setattr("flux2_te.engine.room.probe", lambda _: machine)
    monkeypatch.setattr("flux2_te.engine.self_check.is_proven", lambda _: True)
    planned(monkeypatch, device="cpu", graphs=False)
    return machine
