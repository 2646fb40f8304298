"""Finds how much memory a plan may use, and asks a host program for more."""

from contextlib import suppress
from dataclasses import replace
from typing import Protocol

from flux2_te.checkpoint.trunk_weights import TrunkWeights
from flux2_te.config.run_settings import RunSettings
from flux2_te.config.workload import Workload
from flux2_te.engine.retained import Retained
from flux2_te.errors import NoRoom
from flux2_te.planning.hardware import Machine
from flux2_te.planning.machine import probe


class HostProgram(Protocol):
    """An interactive program that fills the card with weights of its own, and can take them off."""

    def evictable_bytes(self, device: str) -> int:
        """Returns how much it gives back unasked, as soon as we allocate."""

    def make_room(self, size: int, device: str) -> None: ...

    def pinnable_bytes(self) -> float:
        """Returns how much more main memory may be pinned in its process."""

    def count_pinned(self, change: int) -> None:
        """Adds what we pin or free to its own count."""

    def check_cancelled(self) -> None:
        """Raises once its user has cancelled the work."""


def machine_for(
    device: str, retained: Retained, host: HostProgram | None, spare_bytes: int = 0
) -> Machine:
    """Looks at the machine. A plan is for all layers, so those that are loaded count as free."""
    machine = replace(
        probe(device),
        is_interactive=host is not None,
        has_plain_layers=bool(retained.layers),
        pinned_bytes=retained.pinned.size,
    )
    gpu = machine.gpu
    if gpu is None:
        if machine.host_bytes:  # 0 means that it is not known
            machine = replace(machine, host_bytes=machine.host_bytes + retained.device_bytes)
        return machine
    free = gpu.free_bytes + retained.device_bytes
    if host is not None and device.startswith("cuda"):
        free += host.evictable_bytes(device)
        machine = replace(machine, hosts_pinnable=host.pinnable_bytes())
    return replace(machine, gpu=replace(gpu, free_bytes=max(free - spare_bytes, 0)))


def make_room_to_generate(
    host: HostProgram,
    weights: TrunkWeights,
    settings: RunSettings,
    workload: Workload,
    retained: Retained,
) -> None:
    """Has the host unload its models, as far as the layers need that in order to stay."""
    device = settings.device
    machine = machine_for(device, retained, host)
    if machine.gpu is None:
        return
    one_sequence = replace(workload, sequences=1)
    idle = replace(machine, gpu=probe(device, idle=True).gpu)
    needed = weights.plan(settings, idle, one_sequence).resident_bytes
    if machine.gpu.free_bytes >= needed:
        return
    if host.evictable_bytes(device):  # it gives way unasked, and unloading would drop its pins
        with suppress(NoRoom):
            if not weights.plan(settings, machine, one_sequence).streamed_layers:
                return
    host.make_room(needed - retained.device_bytes, device)
