"""How much memory a workload's weights and activations take. No torch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from flux2_te.config.run_settings import DTYPE_BYTES, WITH_FP32_ROWS, RunSettings
from flux2_te.config.shapes import Config
from flux2_te.config.workload import Workload
from flux2_te.planning.compute import Compute, arithmetic_of
from flux2_te.planning.hardware import Gpu, Machine

ROWS_READ_AT_ONCE = 1024  # of prompts, before text is generated
QUANTIZERS = 3  # threads that may quantise a matrix at once
DECODED_WHILE_LOADING = 2**21  # values that each of those threads decodes at once in torch
MOST_PACKED_ROWS = 4  # that multiply straight from packed weights. More decode them first.
DECODING_BYTES = 16  # the most that a decoder in torch holds for each value
_WEIGHT_BYTES = {"fp8": 1, "int8": 1, "bf16": 2, "fp16": 2, "fp32": 4}
_SAMPLING_BYTES = 64  # for each token of the vocabulary
# The types in which a CPU can multiply matrices where they lie, and the size of a value.
MAPPED_BYTES = {"int8": 1, "bfloat16": 2, "float16": 2, "float32": 4}


@dataclass(frozen=True)
class Files:
    """What a plan needs to know of how the layers are stored."""

    # Each layer's bytes if it stays packed, given the bytes of a value that is not quantised.
    packed_sizes: Callable[[int], Sequence[int]] = lambda _: ()
    have_kernels: bool = True  # Triton can decode every quantised matrix
    are_sixteen_bits: bool = True  # every layer is in one plain type of that size
    are_int8: bool = False  # every matrix is as the INT8 matmuls take it
    mapped_type: str | None = None  # the one type of all matrices, if they can be used in place
    have_own_head: bool = False  # the output head is not the embedding table


@dataclass(frozen=True)
class Needs:
    config: Config
    precision: str
    layers: int
    prompt_bytes: int  # for each prompt of a batch. When text is generated, that has its KV cache.
    prompts: int | None  # how many will come, if that is known
    quantizes: bool  # the weights become FP8 or INT8 as they are read
    generating_bytes: int = 0  # that generating takes once: the table, the head and the prefill
    packed_sizes: Sequence[int] = ()  # of each layer as it is stored, if the card can decode it
    decodes_in_torch: bool = False  # some quantised matrix has no kernel here
    has_triton_ops: bool = False
    can_multiply_packed: bool = False  # kernels can generate straight from packed weights
    multiplies_packed: bool = False  # and the batch is small enough for them
    prefers_packed: bool = False  # and no plain layers are loaded already
    mapped_type: str | None = None  # of the matrices, if a CPU can multiply straight from the file

    @property
    def generates(self) -> bool:
        return self.generating_bytes > 0

    @property
    def layer_bytes(self) -> int:
        return layer_bytes(self.config, self.precision)

    @property
    def vector_bytes(self) -> int:
        """Of one row of the embedding table."""
        return self.config.hidden * _row_value_bytes(self.precision)

    @property
    def quantizing_bytes(self) -> int:
        """What quantising takes while the layers load."""
        if not self.quantizes:
            return 0
        matrices = QUANTIZERS * (2 * self.config.mlp_width * self.config.hidden + 2**26)
        if self.precision == "fp8":  # its prefix cache takes one whole layer in bf16
            return max(matrices, layer_bytes(self.config, "bf16"))
        return matrices

    @property
    def unpacking_bytes(self) -> int:
        """What decoding takes while the layers load."""
        each = 0
        if self.packed_sizes:
            each += self.config.mlp_width * self.config.hidden
        if self.decodes_in_torch:
            each += DECODED_WHILE_LOADING * DECODING_BYTES
        return QUANTIZERS * each


def _row_value_bytes(precision: str) -> int:
    return 4 if precision in WITH_FP32_ROWS else 2


def layer_bytes(config: Config, precision: str) -> int:
    return config.layer_parameters * _WEIGHT_BYTES[precision]


def decoded_at_once(config: Config) -> int:
    """Returns how many values of a packed layer torch decodes at once. Fewer take more launches."""
    return min(-(-config.mlp_width // 3) * config.hidden, 2**24)


def _prompt_bytes(config: Config, compute: Compute, rows: int, states: int, hopper: bool) -> int:
    """Returns a prompt's share of the activations, with its result and the one before it."""
    precision = compute.precision
    in_triton = compute.gpu is not None and compute.backend == "triton"
    # Widths are counted in values of the activations' type, of which an 8-bit code is a half.
    if in_triton and (precision == "int8" or (hopper and precision == "fp8")):
        mlp_width = 1.5 * config.mlp_width  # the gate's product, and its codes
    elif in_triton and hopper and precision == "bf16":
        mlp_width = config.mlp_width
    else:
        mlp_width = 3 * config.mlp_width  # cuBLAS writes gate and up, and then comes their product
    attention_width = 2 * (config.q_width + config.kv_width)
    row_width = max(mlp_width, attention_width) + 3 * config.hidden
    scratch = row_width * _row_value_bytes(precision)
    if not in_triton:  # torch's ops make fp32 copies
        scratch *= 3 if precision == "int8" else 2
    results = 2 * states * config.hidden * DTYPE_BYTES[compute.dtype]
    return int(1.15 * rows * (scratch + results))  # freed blocks do not all fit again


def encoding_bytes(compute: Compute, machine: Machine, config: Config, workload: Workload) -> int:
    """Returns what each prompt of a batch takes while it is encoded."""
    hopper = compute.gpu is not None and compute.gpu.capability == 90 and not machine.old_triton
    return _prompt_bytes(config, compute, workload.rows, workload.states, hopper)


def _value_bytes(compute: Compute) -> int:
    return DTYPE_BYTES[arithmetic_of(compute.precision, compute.device)]


def sequence_bytes(config: Config, value_bytes: int, rows: int) -> int:
    """Returns what one sequence takes while text is generated: its KV cache and its sampling."""
    kv_cache = rows * config.depth * 2 * config.kv_width * value_bytes
    return kv_cache + _SAMPLING_BYTES * config.vocabulary


def _for_generating(needs: Needs, compute: Compute, workload: Workload, files: Files) -> Needs:
    config = needs.config
    tables = 2 if files.have_own_head else 1
    table_bytes = config.vocabulary * config.hidden * _value_bytes(compute)
    prefill = _prompt_bytes(config, compute, ROWS_READ_AT_ONCE, states=1, hopper=False)
    return replace(
        needs,
        prompt_bytes=sequence_bytes(config, _value_bytes(compute), workload.context),
        prompts=workload.sequences,
        generating_bytes=tables * table_bytes + prefill,
    )


def _on_a_card(
    needs: Needs, settings: RunSettings, compute: Compute, gpu: Gpu, machine: Machine, files: Files
) -> Needs:
    """Adds whether the layers could stay packed there, and who would decode them."""
    sizes = files.packed_sizes(4 if compute.precision == "fp32" else 2)
    has_kernels = compute.has_triton and files.have_kernels
    has_triton_ops = compute.backend == "triton"
    is_int8 = compute.precision == "int8"
    decodes = bool(sizes) and not (is_int8 and files.are_int8)
    if is_int8:  # its weights are balanced, and so cannot be made layer by layer
        sizes = ()
    can_multiply = needs.generates and bool(sizes) and has_kernels and has_triton_ops
    if files.are_sixteen_bits and compute.precision == "fp32" and not gpu.has_bf16:
        sizes = [layer_bytes(needs.config, "bf16")] * needs.layers  # and are widened for each use
    batch_size = min(settings.batch_size or math.inf, needs.prompts or math.inf)
    multiplies = can_multiply and batch_size <= MOST_PACKED_ROWS
    return replace(
        needs,
        packed_sizes=sizes,
        decodes_in_torch=decodes and not has_kernels,
        has_triton_ops=has_triton_ops,
        can_multiply_packed=can_multiply,
        multiplies_packed=multiplies,
        prefers_packed=multiplies and not machine.has_plain_layers,
    )


def _can_map(needs: Needs, files: Files) -> bool:
    """Whether a CPU does as well to convert the weights as it multiplies, if need be."""
    if needs.quantizes or (files.mapped_type == "int8") != (needs.precision == "int8"):
        return False
    if needs.generates and needs.precision == "bf16":  # converting takes longer than one row
        return files.mapped_type == "bfloat16"
    return True


def needs_of(
    settings: RunSettings,
    compute: Compute,
    machine: Machine,
    config: Config,
    workload: Workload,
    files: Files,
) -> Needs:
    precision = compute.precision
    needs = Needs(
        config=config,
        precision=precision,
        layers=workload.depth,
        prompt_bytes=encoding_bytes(compute, machine, config, workload),
        prompts=workload.prompts,
        quantizes=precision == "fp8" or (precision == "int8" and not files.are_int8),
    )
    if workload.generates:
        needs = _for_generating(needs, compute, workload, files)
    if compute.gpu:
        needs = _on_a_card(needs, settings, compute, compute.gpu, machine, files)
    elif compute.device == "cpu" and compute.backend == "torch" and _can_map(needs, files):
        needs = replace(needs, mapped_type=files.mapped_type)
    return needs
