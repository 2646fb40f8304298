"""The driver's side: checks the nodes, hands the tasks to Ray Data, and counts what comes back."""

import io
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from flux2_te.config.options import Options
from flux2_te.errors import Flux2TEError, log
from flux2_te.jobs.executor import Executor
from flux2_te.jobs.preflight import Workers
from flux2_te.jobs.progress import Advance
from flux2_te.jobs.ray import cluster
from flux2_te.jobs.ray.allocation import Allocation, Node, allocate, chunk_size, common_precision
from flux2_te.jobs.ray.worker import Worker, check_node, node_cards, node_cpu
from flux2_te.jobs.writer import Destination, Task
from flux2_te.outputs.atomic import naming_errors, partial_path, remove_partials
from flux2_te.planning.hardware import Machine
from flux2_te.spec import Spec
from flux2_te.version import VERSION


@contextmanager
def _explaining_ray_errors(where: str) -> Iterator[None]:
    from ray.exceptions import RayError

    try:
        yield
    except RayError as error:
        cause = str(error).strip().rpartition("\n")[2]
        raise Flux2TEError(f"Ray failed {where}: {cause}") from None


def _on_each(nodes: Sequence[Node], function: Callable[[], Any]) -> list[Any]:
    """Calls `function` on each node. It asks for no resources, so that a busy node answers too."""
    import ray

    def run(version: str, call: bytes) -> tuple[Any, str | None]:  # nested, so it travels whole
        try:
            from flux2_te.jobs.ray.worker import run_pickled
        except ImportError as error:
            return None, f"flux2-te {version} is not installed there ({error})"
        return run_pickled(version, call)

    remote = ray.remote(num_cpus=0, max_calls=1)(run)
    placed = (remote.options(label_selector={"ray.io/node-id": node.id}) for node in nodes)
    pending = [each.remote(VERSION, pickle.dumps(function)) for each in placed]
    results = []
    problems = []
    for node, answer in zip(nodes, pending, strict=True):
        with _explaining_ray_errors(f"on the node {node.address}"):
            result, error = ray.get(answer)
        results.append(result)
        problems += [f"the node {node.address} ({node.id[:8]}): {error}"] if error else []
    if problems:
        raise Flux2TEError(
            "\n  ".join([f"{len(problems)} of {len(nodes)} nodes cannot work:", *problems])
        )
    return results


def _warn_if_busy(workers: Allocation) -> None:
    import ray

    kind = "CPU" if workers.threads else "GPU"
    wanted = workers.count * (workers.threads or 1)
    free = ray.available_resources().get(kind, 0)
    if free < wanted:
        log.warning(f"{free:g} {kind}s of the cluster are free, not {wanted}: workers will wait")


class Driver(Executor):
    """Encodes on Ray workers. A private Ray starts only when there is work; `stack` ends it."""

    def __init__(self, workers: Workers, stack: ExitStack) -> None:
        self._asked = workers
        self._stack = stack
        self._folders: set[Path] = set()
        stack.callback(self._tidy)

    def _tidy(self) -> None:
        """Removes the partial files that killed workers left. It runs once Ray has been left."""
        for folder in self._folders:
            remove_partials(folder)

    def precision(self, spec: Spec) -> str:
        address = self._asked.address
        options = spec.options
        machines = self._look_here(options) if address is None else self._join(address, options)
        return common_precision(spec, machines)

    def _look_here(self, options: Options) -> list[Machine]:
        import torch

        count = self._asked.count or 1
        cards = node_cards() if options.device != "cpu" else []
        here = Node("", "", max(torch.get_num_threads(), count), len(cards))
        self._allocation = allocate(count, options.device, [here], "this machine")
        return cards[:count] or [node_cpu()]

    def _join(self, address: str, options: Options) -> list[Machine]:
        self._stack.enter_context(cluster.joined(address))
        import ray

        nodes = []
        for node in (node for node in ray.nodes() if node["Alive"]):
            cpus, gpus = (int(node["Resources"].get(kind, 0)) for kind in ("CPU", "GPU"))
            nodes.append(Node(node["NodeID"], node["NodeManagerAddress"], cpus, gpus))
        self._allocation = allocate(self._asked.count, options.device, nodes, "the cluster")
        if self._allocation.threads:  # any CPU runs the other precisions, and asking takes seconds
            depends_on_cpu = options.precision in ("auto", "int8")
            return _on_each(self._allocation.nodes, node_cpu) if depends_on_cpu else [Machine()]
        found = _on_each(self._allocation.nodes, partial(node_cards, at_least_one=True))
        return [card for cards in found for card in cards]

    def ready(self, spec: Spec, to: Destination, tasks: list[Task]) -> Callable[[Advance], None]:
        options = spec.options
        root = to.root.absolute()
        workers = self._allocation
        size = chunk_size(len(tasks), workers, options.batch_size)
        chunks = [tasks[first : first + size] for first in range(0, len(tasks), size)]
        workers = replace(workers, count=min(workers.count, len(chunks)))
        options = replace(spec.portable_options(), device="cpu" if workers.threads else "cuda")
        to = replace(to, root=root, digests=dict(to.digests))
        marker = partial_path(root)
        self._stack.enter_context(redirect_stdout(io.StringIO()))  # Ray prints its events there
        places = {name.rpartition("/")[0] for task in tasks for name in task.names}
        self._folders = {root, *(root / place for place in places)}
        with naming_errors(root):
            marker.touch()
        if self._asked.address is None:
            gpus = 0 if workers.threads else workers.count
            self._stack.enter_context(cluster.private(workers.count, gpus))
        else:
            for digests in _on_each(workers.nodes, partial(check_node, options, to, marker)):
                to.digests.update(digests)
            _warn_if_busy(workers)
        each = f"CPU threads for each: {workers.threads}" if workers.threads else "one for each GPU"
        log.info(f"starting Ray workers: {workers.count} ({each})")
        arguments = options, to, marker, len(tasks), workers.threads
        return partial(self._encode, workers, arguments, chunks)

    def _encode(
        self, workers: Allocation, arguments: tuple, chunks: list[list[Task]], advance: Advance
    ) -> None:
        import ray.data

        rows = [{"tasks": pickle.dumps(chunk)} for chunk in chunks]
        reserved = workers.threads if self._asked.address else 1  # a private Ray counts workers
        reports = ray.data.from_items(rows, override_num_blocks=len(rows)).map_batches(
            Worker,
            fn_constructor_args=arguments,
            batch_size=1,
            num_cpus=reserved if workers.threads else 0,
            num_gpus=0 if workers.threads else 1,
            # A second call at once keeps a card busy while the first one's files are written. On
            # a CPU it would bring a second OpenMP team, which slows both.
            compute=ray.data.ActorPoolStrategy(
                size=workers.count,
                max_concurrent_calls_per_actor=1 if workers.threads else 2,
                max_tasks_in_flight_per_actor=2,
                enable_true_multi_threading=True,
            ),
        )
        told = set()
        with _explaining_ray_errors("in a worker"):
            for batch in reports.iter_batches(batch_size=None, prefetch_batches=0):
                for report in map(pickle.loads, batch["report"]):
                    for note in report.notes:
                        if note not in told:
                            told.add(note)
                            log.log(note[0], "%s", note[1])
                    if report.error:
                        raise Flux2TEError(report.error)
                    advance(report.done, report.seconds)
