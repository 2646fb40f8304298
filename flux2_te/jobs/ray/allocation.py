"""How many workers there are, and what each is given. Pure functions, with no Ray."""

from collections.abc import Sequence
from dataclasses import dataclass

from flux2_te.errors import Flux2TEError
from flux2_te.planning.hardware import Machine
from flux2_te.planning.memory import HOST_BATCH, STREAMED_BATCH
from flux2_te.spec import Spec

_CHUNK_ON_GPU = 480  # prompts; two seconds of an H100. A killed worker redoes two chunks
_CHUNK_ON_CPU = 16
_CHUNKS_A_WORKER = 4  # at least, so that a short job still spreads evenly


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    cpus: int
    gpus: int


@dataclass(frozen=True)
class Allocation:
    count: int
    threads: int | None  # of each CPU worker; None for workers with a GPU each
    nodes: Sequence[Node]  # those that a worker may land on


def allocate(asked: int | None, device: str, nodes: Sequence[Node], owner: str) -> Allocation:
    gpus = sum(node.gpus for node in nodes)
    if device == "cuda" and not gpus:
        raise Flux2TEError(f"--device cuda: {owner} has no GPUs")
    if device != "cpu" and gpus:
        if asked and asked > gpus:
            raise Flux2TEError(f"--workers {asked}: each needs a GPU, and {owner} has {gpus}")
        return Allocation(asked or gpus, None, [node for node in nodes if node.gpus])
    count = asked or max(sum(node.cpus > 0 for node in nodes), 1)
    for threads in range(max(node.cpus for node in nodes), 0, -1):
        if sum(node.cpus // threads for node in nodes) >= count:
            return Allocation(count, threads, [node for node in nodes if node.cpus >= threads])
    cpus = sum(node.cpus for node in nodes)
    raise Flux2TEError(f"--workers {count}: each needs a CPU, and {owner} has {cpus}")


def common_precision(spec: Spec, machines: Sequence[Machine]) -> str:
    """Returns the one precision of the whole job, which is part of every file's name.

    Making each machine's plan also refuses, while the folder is untouched, what a worker would.
    """
    spec = spec.using(device="cuda" if machines[0].gpu else "cpu")
    chosen = {spec.plan(each).precision: each.gpu and each.gpu.name for each in machines}
    # fp32 suits a mix of CPUs, or of cards without bf16. It would waste a card that has bf16.
    if len(chosen) > 1 and not (machines[0].gpu and "bf16" in chosen):
        return "fp32"
    if len(chosen) > 1:
        each = " and ".join(f"{precision} on {name}" for precision, name in chosen.items())
        raise Flux2TEError(f"--precision auto means {each}; name one")
    return next(iter(chosen))


def chunk_size(tasks: int, workers: Allocation, batch_size: int | None) -> int:
    """Returns the tasks in one chunk: whole batches, where their size is known."""
    on_cpu = workers.threads is not None
    unit = batch_size or (HOST_BATCH if on_cpu else STREAMED_BATCH)
    most = _CHUNK_ON_CPU if on_cpu else _CHUNK_ON_GPU
    most = min(most, tasks // (_CHUNKS_A_WORKER * workers.count))
    return max(most // unit, 1) * unit
