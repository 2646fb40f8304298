"""Timing that is fair to every contender: they take turns, in a changing order."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

Key = TypeVar("Key")
Work = Callable[[], object]


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()


def graphed(work: Work, device: torch.device) -> Work:
    """`work` as one CUDA graph, which takes launch time out of it; unchanged off CUDA."""
    if device.type != "cuda":
        return work
    stream = torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
    with torch.cuda.graph(graph, stream=stream):
        work()

    def replay(keep_alive: Work = work) -> None:  # a graph does not own the tensors that it reads
        graph.replay()

    return replay


def _seconds(work: Work, device: torch.device) -> float:
    began = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - began


def race(
    contenders: Mapping[Key, Work], device: torch.device, rounds: int, turn_seconds: float
) -> dict[Key, float]:
    """The median seconds of one call of each, by the wall clock, until the device has finished.

    Contenders take turns, so that a card that heats up slows them all alike. A turn's first half is
    not counted, and the order changes, since the power that one draws lowers the next one's clock.
    """
    times: dict[Key, list[float]] = {key: [] for key in contenders}
    for work in contenders.values():
        for _ in range(3 if device.type == "cuda" else 1):  # to compile, and to capture graphs
            work()
    synchronize(device)
    order = random.Random(0)
    for _ in range(rounds):
        for key, work in order.sample(list(contenders.items()), len(contenders)):
            turn: list[float] = []
            while not turn or sum(turn) < turn_seconds:
                turn.append(_seconds(work, device))
            times[key] += turn[len(turn) // 2 :]
    return {key: statistics.median(values) for key, values in times.items()}


def time_each_call(
    contenders: Mapping[Key, Work], device: torch.device, turns: int, calls: int, pause: float
) -> dict[Key, list[float]]:
    """Returns the seconds of every call, with no warm-up, as each contender takes its turns.

    The device is idle for `pause` seconds before each call.
    """
    times: dict[Key, list[float]] = {key: [] for key in contenders}
    order = random.Random(0)
    for _ in range(turns):
        for key, work in order.sample(list(contenders.items()), len(contenders)):
            for _ in range(calls):
                time.sleep(pause)
                times[key].append(_seconds(work, device))
    return times
