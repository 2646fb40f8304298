"""The part of the plan that chooses the device, the precision and the ops. No torch."""

from dataclasses import dataclass

from flux2_te.config.run_settings import WITH_FP32_ROWS, RunSettings
from flux2_te.config.shapes import Config
from flux2_te.errors import Flux2TEError
from flux2_te.planning.hardware import Gpu, Machine

_OLDEST_CARDS = {"fp8": (89, "RTX 40, H100"), "int8": (80, "RTX 30, A100")}


@dataclass(frozen=True)
class Compute:
    device: str
    gpu: Gpu | None  # if the device is a card
    precision: str
    dtype: str  # of the results
    has_triton: bool  # it can run here, and the settings allow it
    triton_obstacle: str | None
    # A prompt waits for the layers' copies whatever the ops, and Triton's are slow to start.
    waits_for_copies: bool

    @property
    def backend(self) -> str:
        return "triton" if self.has_triton and not self.waits_for_copies else "torch"


def arithmetic_of(precision: str, device: str) -> str:
    """Returns the type of the activations."""
    if precision in WITH_FP32_ROWS or (precision == "int8" and device == "cpu"):
        return "fp32"
    return "bf16"


def choose_compute(settings: RunSettings, machine: Machine, config: Config) -> Compute:
    device = _device(settings.device, machine)
    gpu = machine.gpu if device.startswith("cuda") else None
    precision = _precision(settings, device, machine, config)
    obstacle = triton_obstacle(settings, machine, gpu, precision)
    if obstacle and settings.backend == "triton":
        raise Flux2TEError(f"--backend triton cannot run: {obstacle}")
    streams_for_a_person = machine.is_interactive and settings.gpu_memory.offloads
    return Compute(
        device=device,
        gpu=gpu,
        precision=precision,
        dtype=_results_dtype(settings, device, precision),
        has_triton=not obstacle and settings.backend != "torch",
        triton_obstacle=obstacle,
        waits_for_copies=streams_for_a_person
        and settings.backend == "auto"
        and precision == "bf16",
    )


def why_no_gpu(machine: Machine) -> str:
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


def _check_card(precision: str, gpu: Gpu) -> None:
    """Raises if the card cannot multiply in these 8 bits."""
    if gpu.amd_architecture:
        can_run = gpu.has_bf16
        needed = "an AMD card with bf16 (RX 7000, MI100)"
    else:
        oldest, examples = _OLDEST_CARDS[precision]
        can_run = gpu.capability >= oldest
        needed = f"sm_{oldest} or later ({examples})"
    if not can_run:
        raise Flux2TEError(
            f"--precision {precision} needs {needed}, and {gpu.name} is {gpu.architecture}"
        )


def _auto_precision(settings: RunSettings, device: str, machine: Machine) -> str:
    """Returns the quickest arithmetic that meets bf16's limit on error."""
    gpu = machine.gpu
    if device == "cpu":
        wants_fp32 = settings.dtype == "fp32" or settings.backend == "triton"  # its interpreter's
        return "bf16" if machine.cpu_has_bf16 and not wants_fp32 else "fp32"
    if gpu is None or device == "mps" or gpu.has_bf16:
        return "bf16"
    return "fp16" if gpu.has_fp16_tensor_cores else "fp32"


def _results_dtype(settings: RunSettings, device: str, precision: str) -> str:
    """A program on a CPU gets the same type whichever arithmetic `auto` finds there."""
    is_fp32 = precision in WITH_FP32_ROWS or (settings.precision, device) == ("auto", "cpu")
    return settings.dtype or ("fp32" if is_fp32 else "bf16")


def _precision(settings: RunSettings, device: str, machine: Machine, config: Config) -> str:
    asked = settings.precision
    gpu = machine.gpu if device.startswith("cuda") else None
    if asked == "auto":
        return _auto_precision(settings, device, machine)
    if asked not in _OLDEST_CARDS:
        return asked
    if gpu:
        _check_card(asked, gpu)
    if device == "mps":
        raise Flux2TEError(f"--precision {asked} does not run on Apple GPUs")
    widths = (config.hidden, config.mlp_width, config.q_width, config.kv_width)
    if gpu and any(width % 16 for width in widths):
        raise Flux2TEError(
            f"--precision {asked} needs widths that 16 divides, and this model's are {widths}"
        )
    if (asked, device) == ("int8", "cpu") and machine.cpu_int8 is None:
        raise Flux2TEError(
            "--precision int8 on a CPU needs an x86 one with AVX2, on which torch's INT8 sums "
            "are seen to be exact. They are not here, so leave out --precision"
        )
    return asked


def triton_obstacle(
    settings: RunSettings, machine: Machine, gpu: Gpu | None, precision: str
) -> str | None:
    if machine.interpreter and (gpu or settings.backend == "triton"):
        # The interpreter's bf16 arithmetic is garbage, with no error.
        if gpu or precision not in ("fp32", "int8"):
            return "TRITON_INTERPRET is set, and the interpreter serves only fp32 on the CPU"
        return machine.triton_problem
    if gpu is None:
        return why_no_gpu(machine) if settings.device == "auto" else "Triton needs a CUDA GPU"
    if gpu.capability < 80 and not gpu.amd_architecture:
        return f"Triton needs Ampere (sm_80) or later, and {gpu.name} is sm_{gpu.capability}"
    if precision == "fp16":
        return "the kernels do not multiply in fp16"
    return machine.triton_problem
