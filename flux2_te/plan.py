"""Options and a machine in, every choice of how to run out. A pure function, with no torch.

`auto` falls back and says why. An explicit option that cannot be met is an error.
"""

from dataclasses import dataclass

from flux2_te.checkpoint.config import Config
from flux2_te.errors import Flux2TEError
from flux2_te.options import Options

GPU_BATCH = 16
HOST_BATCH = 4  # enough to hide widening a layer, in a few hundred MB
_WEIGHT_BYTES = {"fp8": 1, "bf16": 2, "fp32": 4}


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


@dataclass(frozen=True)
class Plan:
    device: str
    backend: str
    precision: str
    dtype: str
    resident: bool  # weights stay on the device; otherwise each layer is read as it is needed
    graphs: bool
    batch_size: int
    fallback: str | None  # why `auto` did not choose Triton

    @property
    def arithmetic(self) -> str:
        """The type of activations and of the residual stream."""
        return "fp32" if self.precision == "fp32" else "bf16"

    def describe(self) -> str:
        ops = "Triton kernels" if self.backend == "triton" else "torch ops"
        why = f": {self.fallback}" if self.fallback else ""
        return f"running on {self.device} in {self.precision} with {ops}{why}"


def make_plan(options: Options, machine: Machine, config: Config, taps: tuple[int, ...]) -> Plan:
    device = _device(options.device, machine)
    gpu = machine.gpu if device.startswith("cuda") else None
    precision = _precision(options.precision, device, gpu, config)
    obstacle = _triton_obstacle(options, machine, gpu, precision)
    if obstacle and options.backend == "triton":
        raise Flux2TEError(f"--backend triton cannot run: {obstacle}")
    backend = "torch" if obstacle or options.backend == "torch" else "triton"
    batch_size = HOST_BATCH
    if gpu:
        weights = max(taps) * config.layer_parameters * _WEIGHT_BYTES[precision]
        widths = 3 * config.mlp_width + 3 * config.q_width + (3 + 3 * len(taps)) * config.hidden
        prompt = options.max_length * widths * max(_WEIGHT_BYTES[precision], 2)
        batch_size = min(max((gpu.free_bytes - weights) // (2 * prompt), 1), GPU_BATCH)
    return Plan(
        device=device,
        backend=backend,
        precision=precision,
        dtype=options.dtype or ("fp32" if precision == "fp32" else "bf16"),
        resident=device != "cpu" or precision == "fp8",
        graphs=backend == "triton" and gpu is not None,
        batch_size=options.batch_size or batch_size,
        fallback=obstacle if options.backend == "auto" else None,
    )


def _device(asked: str, machine: Machine) -> str:
    if asked in ("auto", "cuda") or asked.startswith("cuda:"):
        if machine.gpu:
            return f"cuda:{machine.gpu_index}"
        if asked == "auto":
            return "mps" if machine.mps else "cpu"
        raise Flux2TEError(f"--device {asked}: torch sees {machine.gpu_count or 'no'} CUDA GPUs")
    if asked == "mps" and not machine.mps:
        raise Flux2TEError("--device mps: torch sees no Apple GPU")
    return asked


def _precision(asked: str, device: str, gpu: Gpu | None, config: Config) -> str:
    if asked == "auto":
        return "bf16" if device == "mps" or (gpu and gpu.capability >= 80) else "fp32"
    if asked == "fp8":
        if gpu and gpu.capability < 89:
            raise Flux2TEError(
                f"--precision fp8 needs sm_89 or later (RTX 40, H100), "
                f"and {gpu.name} is sm_{gpu.capability}"
            )
        if device == "mps":
            raise Flux2TEError("--precision fp8 does not run on Apple GPUs")
        widths = (config.hidden, config.mlp_width, config.q_width, config.kv_width)
        if gpu and any(width % 16 for width in widths):
            raise Flux2TEError(
                f"--precision fp8 needs widths that 16 divides, and this model's are {widths}"
            )
    return asked


def _triton_obstacle(
    options: Options, machine: Machine, gpu: Gpu | None, precision: str
) -> str | None:
    if machine.interpreter and (gpu or options.backend == "triton"):
        if gpu or precision != "fp32":  # its bf16 arithmetic is garbage, with no error
            return "TRITON_INTERPRET is set, and the interpreter serves only fp32 on the CPU"
        return machine.triton_problem
    if gpu is None:
        return "no CUDA GPU was found" if options.device == "auto" else "Triton needs a CUDA GPU"
    if gpu.capability < 80:
        return f"Triton needs Ampere (sm_80) or later, and {gpu.name} is sm_{gpu.capability}"
    return machine.triton_problem
