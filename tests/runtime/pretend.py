"""Stand-ins for CUDA's streams and graphs, so that the logic around them is tested with no card."""

import threading
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import torch

from flux2_te.planning.plan import Gpu, Machine
from flux2_te.runtime.capture import Captured
from flux2_te.spec import Spec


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
    monkeypatch.setattr("flux2_te.runtime.weights.pinning._register", lambda *_: None)
    return current, recorded


capturing = []  # not empty while the input holds nothing yet


def capture(work, stream, pool):
    """As with a real graph, nothing is computed until a replay, and always into one place."""
    capturing.append(work)
    result = torch.full_like(work(), torch.nan)
    capturing.clear()
    graph = SimpleNamespace(replay=lambda: result.copy_(work()), pool=lambda: pool)
    return Captured(graph, result)


def card(monkeypatch, free_bytes):
    """Plans are made for an RTX 4090 with this much free, and then followed on the CPU."""
    machine, plan = Machine(Gpu("RTX 4090", 89, free_bytes), gpu_count=1), Spec.plan
    monkeypatch.setattr("flux2_te.runtime.build.probe", lambda _: machine)
    monkeypatch.setattr("flux2_te.runtime.build.is_proven", lambda _: True)
    monkeypatch.setattr(Spec, "plan", lambda *a: replace(plan(*a), device="cpu", graphs=False))
    return machine
