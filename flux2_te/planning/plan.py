"""Options and a machine in, every choice of how to run out. A pure function, with no torch.

`auto` falls back and says why. An explicit option that cannot be met is an error.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from flux2_te.config.options import DTYPE_BYTES, LEAST_MEMORY, Options
from flux2_te.config.recipes import Recipe
from flux2_te.config.shapes import Config
from flux2_te.errors import Flux2TEError, NoRoom, size_text
from flux2_te.planning.memory import (
    KEPT_VECTORS,
    MOST_PACKED_ROWS,
    ROWS_READ_AT_ONCE,
    Needs,
    Placement,
    fit,
    layer_bytes,
    prompt_bytes,
    resident_bytes,
    slow_tokens,
)

HOST_BATCH = 4  # enough to hide widening a layer, in a few hundred MB
_FOR_OTHERS = 12 * 2**30  # of main memory: the system, and klein-4b's image model in bf16
_OLDEST_CARDS = {"fp8": (89, "RTX 40, H100"), "int8": (80, "RTX 30, A100")}
_ONLY_COPIES = "a prompt waits for the layers' copies, whatever the ops"
_AMX = "this CPU has AMX, on which --precision bf16 is over twice as fast as fp32"


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int  # 86 for sm_86
    free_bytes: int


@dataclass(frozen=True)
class Machine:
    gpu: Gpu | None = None  # the card that the options point at
    gpu_index: int = 0
    gpu_count: int = 0
    mps: bool = False
    triton_problem: str | None = None  # why Triton cannot run on that card
    interpreter: bool = False  # TRITON_INTERPRET is on
    host_bytes: int = 0  # free main memory
    old_triton: bool = False  # too old for Hopper's matmuls
    amx: bool = False  # the CPU has matrix units for bf16
    unseen_gpu: str | None = None  # why torch sees no NVIDIA card, where there is one
    host_total: int = 0  # all of main memory
    vnni: bool = False  # torch multiplies INT8 quickly on the CPU
    is_interactive: bool = False  # a person sends one prompt at a time, and waits for the first too
    has_plain_layers: bool = False  # an earlier engine has left its layers on the device
    pinned_bytes: int = 0  # that an earlier engine has left pinned
    hosts_pinnable: float = math.inf  # how many more a host program lets us pin

    @property
    def pinnable_bytes(self) -> int:
        """The main memory that we may pin. It cannot be swapped, and an image model may follow."""
        free = self.host_bytes + self.pinned_bytes
        spare = self.host_total - _FOR_OTHERS if self.host_total else free
        allowed = min(free // 2, spare, self.pinned_bytes + self.hosts_pinnable)
        return int(max(allowed, self.pinned_bytes))


@dataclass(frozen=True)
class Files:
    """What a plan needs to know of how the layers are stored."""

    # Each layer's bytes if it stays packed, given the bytes of a value that is not quantised.
    packed_sizes: Callable[[int], Sequence[int]] = lambda _: ()
    have_kernels: bool = True  # Triton can decode every quantised matrix
    are_sixteen_bits: bool = True  # every layer is in one plain type of that size
    are_int8: bool = False  # every matrix is as the INT8 matmuls take it


@dataclass(frozen=True)
class Plan:
    device: str
    backend: str
    precision: str
    dtype: str
    streamed_layers: int  # are read in each pass; the others stay on the device
    pinned_layers: int  # of those, which the host keeps ready, so that their files are read once
    pinnable_layers: int  # in all, with those that earlier engines have left pinned
    packed: bool  # layers stay as their file has them, and are decoded in each pass
    unpacked_layers: int  # the first ones of a packed plan, which are decoded only once
    unpacks_in_triton: bool  # formats that have a kernel use it, whatever the ops
    multiplies_packed: bool  # a few rows are multiplied by the packed weights as they are
    whole_table: bool  # the embedding table is on the device
    kept_vectors: int  # of that table, where it is not
    graphs: bool
    quantizes: bool  # weights become FP8 or INT8 as they are read
    lean_cpu_ops: bool  # the CPU's matmuls are so quick that the passes between them count
    resident_bytes: int  # with which every layer would stay on the device
    slow_tokens: str | None  # why text is written slowly here, and what would help
    batch_size: int
    fallback: str | None  # why `auto` did not choose Triton
    advice: str | None  # what would be much faster here
    reasons: dict[str, str]

    @property
    def arithmetic(self) -> str:
        """The type of activations and of the residual stream."""
        return _arithmetic(self.precision, self.device)

    def describe(self) -> str:
        ops = "Triton kernels" if self.backend == "triton" else "torch ops"
        why = f": {self.fallback}" if self.fallback else ""
        emulated = self.precision == "fp8" and self.backend != "triton"
        how = " (emulated: slower and less exact than bf16)" if emulated else ""
        return f"running on {self.device} in {self.precision}{how} with {ops}{why}"


def _arithmetic(precision: str, device: str) -> str:
    return "fp32" if precision == "fp32" or (precision, device) == ("int8", "cpu") else "bf16"


def make_plan(
    options: Options,
    machine: Machine,
    config: Config,
    recipe: Recipe,
    prompts: int | None = None,
    files: Files = Files(),
    tables: int = 0,
) -> Plan:
    """Settles every choice.

    To write text, the device also holds `tables` matrices of the embedding table's size, and a KV
    cache.
    """
    device = _device(options.device, machine)
    taps = recipe.taps
    gpu = machine.gpu if device.startswith("cuda") else None
    precision = _precision(options.precision, device, machine, config)
    quantizes = precision == "fp8" or (precision == "int8" and not files.are_int8)
    obstacle = triton_obstacle(options, machine, gpu, precision)
    if obstacle and options.backend == "triton":
        raise Flux2TEError(f"--backend triton cannot run: {obstacle}")
    has_triton = not obstacle and options.backend != "torch"
    # Such a prompt waits for the layers' copies whatever the ops, and Triton's are slow to start.
    waits_for_copies = machine.is_interactive and options.max_memory == LEAST_MEMORY
    needs_no_triton = waits_for_copies and (options.backend, precision) == ("auto", "bf16")
    backend = "triton" if has_triton and not needs_no_triton else "torch"
    dtype = options.dtype or ("fp32" if precision == "fp32" else "bf16")
    rows = recipe.usual_rows(options.length_for(recipe))
    settled = replace(options, precision=precision, dtype=dtype, max_length=rows)
    value_bytes = DTYPE_BYTES[_arithmetic(precision, device)]
    beside = 0
    ops = backend if gpu else "torch"
    if tables:  # prompts are read one at a time, and then each needs its KV cache and its sampling
        reading = prompt_bytes(
            replace(settled, max_length=ROWS_READ_AT_ONCE), config, 1, ops, False
        )
        beside = tables * config.vocabulary * config.hidden * value_bytes + reading
        each = rows * config.depth * 2 * config.kv_width * value_bytes + 64 * config.vocabulary
    else:
        hopper = bool(gpu and gpu.capability == 90 and not machine.old_triton)
        each = prompt_bytes(settled, config, len(taps), ops, hopper)
    needs = Needs(max(taps), (), each, prompts, quantizes, beside)
    can_multiply = False
    if gpu:
        sizes = files.packed_sizes(value_bytes)
        has_kernels = has_triton and files.have_kernels
        decodes = bool(sizes) and not (precision == "int8" and files.are_int8)
        if precision == "int8":  # its weights are balanced, and so cannot be made layer by layer
            sizes = ()
        can_multiply = bool(tables and sizes) and has_kernels and backend == "triton"
        if files.are_sixteen_bits and precision == "fp32" and gpu.capability < 80:
            sizes = [layer_bytes(config, "bf16")] * max(taps)
        has_few_rows = min(options.batch_size or math.inf, prompts or math.inf) <= MOST_PACKED_ROWS
        needs = replace(
            needs,
            packed=sizes,
            decodes_in_torch=decodes and not has_kernels,
            has_triton_ops=backend == "triton",
            multiplies_packed=can_multiply and has_few_rows,
            prefers_packed=can_multiply and has_few_rows and not machine.has_plain_layers,
        )
        try:
            place = fit(settled, config, needs, gpu.free_bytes, machine.pinnable_bytes)
        except NoRoom:
            if not (has_triton and needs_no_triton):
                raise
            with_triton = replace(options, backend="triton")  # whose activations take half the room
            return make_plan(with_triton, machine, config, recipe, prompts, files, tables)
    else:
        place = _place_on_host(settled, device, config, needs, machine)
    no_graphs = None
    if backend != "triton" or gpu is None:
        no_graphs = "they need the Triton kernels on a GPU"
    elif not place.has_room_for_graphs:
        no_graphs = "layers are streamed"
    elif place.packed and needs.decodes_in_torch:
        no_graphs = "torch decodes the layers"
    reasons = {
        "device": gpu.name if gpu else _no_gpu(machine),
        "backend": obstacle or (_ONLY_COPIES if needs_no_triton else "the card runs Triton"),
        "precision": "bf16 on a GPU that has it, and fp32 elsewhere",
        "batch_size": "the most that pays and fits",
    }
    reasons |= {
        name: "as asked" for name in reasons if getattr(options, name) not in ("auto", None)
    }
    reasons |= {
        "weights": place.why,
        "graphs": no_graphs or "for each shape of batch that comes often",
    }
    misses_triton = not needs_no_triton or needs.decodes_in_torch
    has_quick_matmuls = precision == "int8" or (precision == "bf16" and machine.amx)
    return Plan(
        device=device,
        backend=backend,
        precision=precision,
        dtype=dtype,
        streamed_layers=place.streamed_layers,
        pinned_layers=place.pinned_layers,
        pinnable_layers=place.pinnable_layers,
        packed=place.packed,
        unpacked_layers=place.unpacked_layers,
        unpacks_in_triton=has_triton and gpu is not None,
        multiplies_packed=can_multiply and place.packed,
        whole_table=place.whole_table and backend == "triton" and not tables,
        kept_vectors=0 if place.streamed_layers or tables else KEPT_VECTORS,
        graphs=no_graphs is None,
        quantizes=quantizes,
        lean_cpu_ops=device == "cpu" and has_quick_matmuls and not tables,
        resident_bytes=resident_bytes(config, precision, needs),
        slow_tokens=slow_tokens(place, device, precision, config, needs) if tables else None,
        batch_size=place.batch_size,
        fallback=obstacle if options.backend == "auto" and misses_triton else None,
        advice=_AMX if machine.amx and (device, options.precision) == ("cpu", "auto") else None,
        reasons=reasons,
    )


def _place_on_host(
    options: Options, device: str, config: Config, needs: Needs, machine: Machine
) -> Placement:
    """Places the layers for a CPU or a Mac, which would kill or swap rather than refuse memory."""
    free = machine.host_bytes  # 0 where it is not known
    count = needs.layers
    each = needs.prompt_bytes
    quantizes = needs.quantizes
    fitting = min(max(free // each, 1), HOST_BATCH) if free else HOST_BATCH
    batch_size = options.batch_size or fitting
    if needs.beside:  # each prompt's KV cache may be large
        batch_size = min(batch_size, needs.prompts or batch_size)
    if 0 < free < each:
        raise NoRoom(
            f"a prompt of {options.max_length:,} rows needs about {size_text(each)} of main "
            f"memory, and {size_text(free)} is free. Lower --max-length, or close other programs"
        )
    weights = count * layer_bytes(config, options.precision) + needs.beside
    room = (free or math.inf) - batch_size * each
    if device == "mps":  # Metal lets a process use two thirds of a small Mac's memory
        room = min(room, (machine.host_total or math.inf) * 2 / 3 - batch_size * each)
        room = min(room, math.inf if options.max_memory is None else options.max_memory)
    rereads = needs.beside and options.precision != "int8"  # it would widen them for each token
    if (quantizes or rereads or device == "mps") and weights < room:
        return Placement(0, batch_size, "every layer stays in memory")
    if quantizes and options.precision == "int8":
        raise NoRoom(
            f"INT8 needs {size_text(weights + batch_size * each)} of main memory, and "
            f"{size_text(free)} is free. Write it to a file with `flux2-te quantize`, and run that"
        )
    why = "each layer is read from its file as it is needed, so memory holds only one"
    return Placement(count, batch_size, why)


def _no_gpu(machine: Machine) -> str:
    return machine.unseen_gpu or "no CUDA GPU was found"


def _device(asked: str, machine: Machine) -> str:
    if asked in ("auto", "cuda") or asked.startswith("cuda:"):
        if machine.gpu:
            return f"cuda:{machine.gpu_index}"
        if asked == "auto":
            return "mps" if machine.mps else "cpu"
        why = machine.unseen_gpu or f"torch sees {machine.gpu_count or 'no'} CUDA GPUs"
        raise Flux2TEError(f"--device {asked}: {why}")
    if asked == "mps" and not machine.mps:
        raise Flux2TEError("--device mps: torch sees no Apple GPU")
    return asked


def _precision(asked: str, device: str, machine: Machine, config: Config) -> str:
    gpu = machine.gpu if device.startswith("cuda") else None
    if asked == "auto":
        return "bf16" if device == "mps" or (gpu and gpu.capability >= 80) else "fp32"
    if asked not in _OLDEST_CARDS:
        return asked
    oldest, examples = _OLDEST_CARDS[asked]
    if gpu and gpu.capability < oldest:
        raise Flux2TEError(
            f"--precision {asked} needs sm_{oldest} or later ({examples}), "
            f"and {gpu.name} is sm_{gpu.capability}"
        )
    if device == "mps":
        raise Flux2TEError(f"--precision {asked} does not run on Apple GPUs")
    widths = (config.hidden, config.mlp_width, config.q_width, config.kv_width)
    if gpu and any(width % 16 for width in widths):
        raise Flux2TEError(
            f"--precision {asked} needs widths that 16 divides, and this model's are {widths}"
        )
    if (asked, device) == ("int8", "cpu") and not machine.vnni:
        raise Flux2TEError(
            "--precision int8 on a CPU needs AVX-512 VNNI or AMX, and this one has neither. "
            "Without them torch's INT8 matmul is far slower than fp32, so leave out --precision"
        )
    return asked


def triton_obstacle(
    options: Options, machine: Machine, gpu: Gpu | None, precision: str
) -> str | None:
    if machine.interpreter and (gpu or options.backend == "triton"):
        if gpu or precision not in (
            "fp32",
            "int8",
        ):  # its bf16 arithmetic is garbage, with no error
            return "TRITON_INTERPRET is set, and the interpreter serves only fp32 on the CPU"
        return machine.triton_problem
    if gpu is None:
        return _no_gpu(machine) if options.device == "auto" else "Triton needs a CUDA GPU"
    if gpu.capability < 80:
        return f"Triton needs Ampere (sm_80) or later, and {gpu.name} is sm_{gpu.capability}"
    return machine.triton_problem
