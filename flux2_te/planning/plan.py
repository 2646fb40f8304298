"""Settings, a workload and a machine in, every choice of how to run out. No torch.

`auto` falls back and says why. An explicit setting that cannot be met is an error.
"""

from dataclasses import dataclass, replace

from flux2_te.config.run_settings import RunSettings
from flux2_te.config.shapes import Config
from flux2_te.config.workload import Workload
from flux2_te.errors import NoRoom
from flux2_te.planning.compute import Compute, arithmetic_of, choose_compute, why_no_gpu
from flux2_te.planning.hardware import Int8Matmul, Machine
from flux2_te.planning.host_placement import place_on_host
from flux2_te.planning.memory import (
    GPU_BATCH,
    GPU_SEQUENCES,
    HOST_BATCH,
    HOST_SEQUENCES,
    KEPT_VECTORS,
    Placement,
    place_on_card,
    resident_bytes,
    slow_tokens,
)
from flux2_te.planning.needs import Files, Needs, encoding_bytes, needs_of

_ONLY_COPIES = "a prompt waits for the layers' copies, whatever the ops"


@dataclass(frozen=True)
class Plan:
    workload: Workload
    device: str
    backend: str
    precision: str
    dtype: str
    streamed_layers: int  # are read in each pass; the others stay on the device
    pinned_layers: int  # of those, which the host keeps ready, so that their files are read once
    pinnable_layers: int  # in all, with those that earlier engines have left pinned
    mapped: bool  # a CPU's matmuls read the layers in their files
    packed: bool  # layers stay as their file has them, and are decoded in each pass
    unpacked_layers: int  # the first ones of a packed plan, which are decoded only once
    unpacks_in_triton: bool  # formats that have a kernel use it, whatever the ops
    multiplies_packed: bool  # a few rows are multiplied by the packed weights as they are
    whole_table: bool  # the embedding table is on the device
    kept_vectors: int  # of that table, where it is not
    graphs: bool
    quantizes: bool  # weights become FP8 or INT8 as they are read
    lean_cpu_ops: bool  # the CPU's matmuls are so quick that the passes between them count
    may_round_one_row: bool  # a CPU multiplies a new token in bf16, whatever the arithmetic
    packs_int8: bool  # a CPU holds a second copy of the layers, which oneDNN reads sooner
    resident_bytes: int  # with which every layer would stay on the device
    slow_tokens: str | None  # why text is generated slowly here, and what would help
    batch_size: int  # prompts that are encoded at once
    sequences: int  # of the whole context that fit at once, or 0 if the workload generates none
    most_sequences: int  # that may be generated at once, where shorter ones fit in that room
    has_spare_sequence: bool  # one more would fit than the workload has
    fallback: str | None  # why `auto` did not choose Triton
    reasons: dict[str, str]

    @property
    def arithmetic(self) -> str:
        """The type of activations and of the residual stream."""
        return arithmetic_of(self.precision, self.device)

    @property
    def weights_stay(self) -> bool:
        """Whether a pass neither copies nor decodes any layer."""
        return not (self.streamed_layers or self.packed)

    @property
    def holds_every_layer(self) -> bool:
        """Whether the layers stay on the device, in a form that is quick for any work."""
        if self.streamed_layers:
            return self.mapped
        return self.multiplies_packed or not self.packed

    def describe(self) -> str:
        text = f"running on {self.device} in {self.precision}"
        if self.precision == "fp8" and self.backend != "triton":
            text += " (emulated: slower and less exact than bf16)"
        text += " with Triton kernels" if self.backend == "triton" else " with torch ops"
        if self.fallback:
            text += f": {self.fallback}"
        return text


def make_plan(
    settings: RunSettings,
    machine: Machine,
    config: Config,
    workload: Workload,
    files: Files,
) -> Plan:
    compute = choose_compute(settings, machine, config)
    needs = needs_of(settings, compute, machine, config, workload, files)
    if compute.gpu is None:
        rows = workload.context or workload.rows
        place = place_on_host(settings, needs, compute.device, machine, rows)
    else:
        try:
            place = place_on_card(settings, needs, compute.gpu.free_bytes, machine.pinnable_bytes)
        except NoRoom:
            if not (compute.has_triton and compute.waits_for_copies):
                raise
            with_triton = replace(settings, backend="triton")  # its activations take half the room
            return make_plan(with_triton, machine, config, workload, files)

    batch_size = place.batch_size
    if workload.generates:  # such an engine encodes too, in the room that its KV cache leaves free
        fitting = place.room / (2 * encoding_bytes(compute, machine, config, workload))
        most = GPU_BATCH if compute.gpu else HOST_BATCH
        batch_size = settings.batch_size or max(int(min(fitting, most)), 1)
    why_no_graphs = _why_no_graphs(compute, place, needs)
    misses_triton = not compute.waits_for_copies or needs.decodes_in_torch
    is_cpu = compute.device == "cpu"
    asks_for_fp32 = compute.precision == "fp32" and "fp32" in (settings.precision, settings.dtype)
    # Among several, a text would depend on whether it was left alone in its batch.
    writes_one_text = workload.sequences in (None, 1)
    has_quick_matmuls = compute.precision == "int8" or (
        compute.precision == "bf16" and machine.cpu_has_bf16
    )
    return Plan(
        workload=workload,
        device=compute.device,
        backend=compute.backend,
        precision=compute.precision,
        dtype=compute.dtype,
        streamed_layers=place.streamed_layers,
        pinned_layers=place.pinned_layers,
        pinnable_layers=place.pinnable_layers,
        mapped=place.mapped,
        packed=place.packed,
        unpacked_layers=place.unpacked_layers,
        unpacks_in_triton=compute.has_triton and compute.gpu is not None,
        multiplies_packed=needs.can_multiply_packed and place.packed,
        whole_table=workload.generates or (place.whole_table and compute.backend == "triton"),
        kept_vectors=0 if place.streamed_layers else KEPT_VECTORS,
        graphs=why_no_graphs is None,
        quantizes=needs.quantizes,
        lean_cpu_ops=is_cpu and has_quick_matmuls,
        may_round_one_row=is_cpu and writes_one_text and not asks_for_fp32,
        packs_int8=is_cpu and _packs_int8(compute, machine, place, needs),
        resident_bytes=resident_bytes(needs),
        slow_tokens=slow_tokens(place, compute.device, needs) if workload.generates else None,
        batch_size=batch_size,
        sequences=place.batch_size if workload.generates else 0,
        most_sequences=settings.batch_size or (GPU_SEQUENCES if compute.gpu else HOST_SEQUENCES),
        has_spare_sequence=place.room >= (place.batch_size + 1) * needs.prompt_bytes,
        fallback=compute.triton_obstacle if settings.backend == "auto" and misses_triton else None,
        reasons=_reasons(settings, compute, machine, place, why_no_graphs),
    )


def _packs_int8(compute: Compute, machine: Machine, place: Placement, needs: Needs) -> bool:
    if compute.precision != "int8" or not needs.generates:
        return False
    has_room = place.room > needs.layers * needs.layer_bytes
    return has_room and machine.cpu_int8 is not Int8Matmul.AVX512_VNNI


def _why_no_graphs(compute: Compute, place: Placement, needs: Needs) -> str | None:
    if compute.backend != "triton" or compute.gpu is None:
        return "they need the Triton kernels on a GPU"
    if not place.has_room_for_graphs:
        return "layers are streamed"
    if place.packed and needs.decodes_in_torch:
        return "torch decodes the layers"
    return None


def _reasons(
    settings: RunSettings,
    compute: Compute,
    machine: Machine,
    place: Placement,
    why_no_graphs: str | None,
) -> dict[str, str]:
    backend = _ONLY_COPIES if compute.waits_for_copies else "the card runs Triton"
    reasons = {
        "device": compute.gpu.name if compute.gpu else why_no_gpu(machine),
        "backend": compute.triton_obstacle or backend,
        "precision": "the quickest on this device that is as exact as bf16",
        "batch_size": "the most that pays and fits",
    }
    for name in reasons:
        if getattr(settings, name) not in ("auto", None):
            reasons[name] = "as asked"
    reasons["weights"] = place.why
    reasons["graphs"] = why_no_graphs or "for each shape of batch that comes often"
    return reasons
