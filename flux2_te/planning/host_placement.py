"""Places the layers for a CPU or a Mac, which would kill or swap rather than refuse memory."""

import math

from flux2_te.config.run_settings import RunSettings
from flux2_te.errors import NoRoom, size_text
from flux2_te.planning.hardware import Machine
from flux2_te.planning.memory import HOST_BATCH, HOST_SEQUENCES, Placement, useful_batch
from flux2_te.planning.needs import MAPPED_BYTES, Needs


def _room_on_a_mac(settings: RunSettings, machine: Machine, batch_bytes: int) -> float:
    """Metal lets a process use two thirds of a small Mac's memory."""
    if settings.gpu_memory.offloads:
        return 0
    allowed = (machine.host_total or math.inf) * 2 / 3
    return min(allowed - batch_bytes, settings.gpu_memory.limit or math.inf)


def _weight_bytes(needs: Needs) -> int:
    layer_bytes = needs.layer_bytes
    if needs.mapped_type:
        layer_bytes = needs.config.layer_parameters * MAPPED_BYTES[needs.mapped_type]
    return needs.layers * layer_bytes + needs.generating_bytes


def _batch_size(settings: RunSettings, needs: Needs, device: str, free: float) -> int:
    each = needs.prompt_bytes
    batch_size = settings.batch_size or int(min(free / each, HOST_BATCH))
    if not needs.generates:
        return batch_size
    # More sequences take half of what the weights leave, if it is a CPU's.
    spare = (free - _weight_bytes(needs)) / 2 if device == "cpu" else 0
    widest = max(batch_size, int(min(spare / each, HOST_SEQUENCES)))
    return useful_batch(settings.batch_size or widest, needs)


def _layers_to_keep(
    settings: RunSettings, needs: Needs, machine: Machine, batch_size: int, room: float
) -> int:
    """Returns how many decoded layers a CPU keeps for its later passes."""
    is_one_pass = needs.prompts is not None and needs.prompts <= batch_size and not needs.generates
    if is_one_pass or settings.gpu_memory.offloads:
        return 0
    is_job = needs.prompts is not None  # beside which there is no image model
    allowed = machine.host_bytes // 2 if is_job else machine.spare_bytes
    fitting = min(allowed, room - needs.generating_bytes) // needs.layer_bytes
    return int(min(max(fitting, 0), needs.layers))


def place_on_host(
    settings: RunSettings, needs: Needs, device: str, machine: Machine, rows: int
) -> Placement:
    free = machine.host_bytes or math.inf  # where it is not known
    if free < needs.prompt_bytes:
        raise NoRoom(
            f"a prompt of {rows:,} rows needs about {size_text(needs.prompt_bytes)} of main "
            f"memory, and {size_text(free)} is free. Lower --max-length, or close other programs"
        )
    batch_size = _batch_size(settings, needs, device, free)
    batch_bytes = batch_size * needs.prompt_bytes
    room = free - batch_bytes
    if device == "mps":
        room = min(room, _room_on_a_mac(settings, machine, batch_bytes))
    weights = _weight_bytes(needs)
    left = max(room - weights + batch_bytes, 0)

    if needs.mapped_type:
        why = "the matmuls read each layer in its file, so the process holds none"
        return Placement(needs.layers, batch_size, why, mapped=True, room=left)
    if (needs.quantizes or needs.generates or device == "mps") and weights < room:
        return Placement(0, batch_size, "every layer stays in memory", room=left)
    if needs.quantizes and needs.precision == "int8":
        raise NoRoom(
            f"INT8 needs {size_text(weights + batch_bytes)} of main memory, and "
            f"{size_text(free)} is free. Write it to a file with `flux2-te quantize`, and run that"
        )
    kept = _layers_to_keep(settings, needs, machine, batch_size, room) if device == "cpu" else 0
    if kept == needs.layers:
        return Placement(
            0, batch_size, "every layer is decoded once, and stays in memory", room=left
        )
    why = "each layer is read from its file as it is needed, so memory holds only one"
    if kept:
        why = f"{kept} layers are decoded once, and the others for each batch"
    return Placement(needs.layers - kept, batch_size, why)
