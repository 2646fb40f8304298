"""The part of the plan that fits weights and batches into a card's memory. No torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from flux2_te.config.options import DTYPE_BYTES, LEAST_MEMORY, Options
from flux2_te.config.recipes import MAX_LENGTH
from flux2_te.config.shapes import Config
from flux2_te.errors import NoRoom, size_text

GPU_BATCH = 16
STREAMED_BATCH = 48  # about 30 prompts hide a layer's copy on an H100, and fewer on slower cards
KEPT_VECTORS = 16384  # of the embedding table, on a card that holds every layer
ROWS_READ_AT_ONCE = 1024  # of one prompt, before text is written
QUANTIZERS = 3  # threads that may quantise a matrix at once
_LIBRARY_BYTES = 160 * 2**20  # cuBLAS's workspaces, and the allocator's rounding
_BUS_RATE = 25e9  # bytes a second, over 16 lanes
_WEIGHT_BYTES = {"fp8": 1, "int8": 1, "bf16": 2, "fp32": 4}


@dataclass(frozen=True)
class Placement:
    streamed_layers: int
    pinned: bool
    batch_size: int
    why: str
    packed: bool = False
    whole_table: bool = False


def layer_bytes(config: Config, precision: str) -> int:
    return config.layer_parameters * _WEIGHT_BYTES[precision]


def prompt_bytes(options: Options, config: Config, taps: int, backend: str, hopper: bool) -> int:
    """A prompt's share of the activations, with its result and the one before it."""
    mlp: float = 3 * config.mlp_width  # cuBLAS writes gate and up, and then comes their product
    if backend == "triton" and options.precision == "int8":
        mlp = 1.5 * config.mlp_width
    elif backend == "triton" and hopper and options.precision != "fp32":
        mlp = config.mlp_width * (1.5 if options.precision == "fp8" else 1)
    widest = max(mlp, 2 * (config.q_width + config.kv_width)) + 3 * config.hidden
    scratch = widest * max(_WEIGHT_BYTES[options.precision], 2)
    if backend == "torch":  # its ops make fp32 copies
        scratch *= 3 if options.precision == "int8" else 2
    results = 2 * taps * config.hidden * DTYPE_BYTES[options.dtype or "bf16"]
    rows = options.max_length or MAX_LENGTH
    return int(1.15 * rows * (scratch + results))  # freed blocks do not all fit again


def spread_evenly(some: int, count: int) -> list[int]:
    """Which of `count` layers to stream: resident layers between them hide more of each copy."""
    return [(n + 1) * count // some - 1 for n in range(some)]


@dataclass(frozen=True)
class Needs:
    layers: int
    packed: Sequence[int]  # each layer's bytes as it is stored, where the card can decode it
    prompt_bytes: int
    prompts: int | None  # of the job, if that is known
    quantizes: bool = False
    beside: int = 0  # bytes that are not the layers', and stay on the device too


def _loading_bytes(config: Config, precision: str, quantizes: bool) -> int:
    """Returns what quantising needs for a while."""
    if not quantizes:
        return 0
    matrices = QUANTIZERS * (2 * config.mlp_width * config.hidden + 2**26)
    # FP8's known rows take one whole layer in bf16.
    return max(matrices, layer_bytes(config, "bf16") if precision == "fp8" else 0)


def _vector_bytes(config: Config, precision: str) -> int:
    return config.hidden * max(_WEIGHT_BYTES[precision], 2)


def _fixed_bytes(config: Config, precision: str, needs: Needs) -> int:
    vector = _vector_bytes(config, precision)
    return _LIBRARY_BYTES + needs.beside + min(KEPT_VECTORS, config.vocabulary) * vector


def _unpacking_bytes(config: Config, needs: Needs) -> int:
    return QUANTIZERS * config.mlp_width * config.hidden if needs.packed else 0


def resident_bytes(config: Config, precision: str, needs: Needs) -> int:
    """Returns the least memory with which `fit` keeps every layer on a card, for one prompt."""
    loading = _loading_bytes(config, precision, needs.quantizes) + _unpacking_bytes(config, needs)
    layers = needs.layers * layer_bytes(config, precision)
    return layers + _fixed_bytes(config, precision, needs) + max(needs.prompt_bytes, loading)


def slow_tokens(
    place: Placement, device: str, precision: str, config: Config, needs: Needs
) -> str | None:
    """Says what each new token costs where the layers cannot stay, and what would keep them."""
    if not (place.streamed_layers or place.packed) or (device, precision) == ("cpu", "int8"):
        return None
    sizes = needs.packed if place.packed else [layer_bytes(config, precision)]
    moved, cost = place.streamed_layers * max(sizes), "must decode every layer anew"
    if device.startswith("cuda") and moved:
        cost = f"copies {size_text(moved)} to it, which is {moved / _BUS_RATE:.2g} s over PCIe 4"
    elif moved:
        cost = f"reads {size_text(moved)} of them from their files"
    fitting = f"{size_text(1.01 * resident_bytes(config, precision, needs))} in {precision}"
    if precision != "int8" and device != "mps":
        in_int8 = resident_bytes(config, "int8", replace(needs, packed=(), quantizes=True))
        fitting += f", or with {size_text(1.01 * in_int8)} in int8"
    return (
        f"the layers cannot all stay on {device} in {precision}, so each new token {cost}. "
        f"They would stay with {fitting}"
    )


def fit(options: Options, config: Config, needs: Needs, free: int, pinnable: int) -> Placement:
    """Places the layers in the first way that has room for a batch: plain, packed or streamed."""
    budget, asked = min(free, options.max_memory or free), options.batch_size
    count, each, total = needs.layers, needs.prompt_bytes, needs.prompts
    layer, unpacking = layer_bytes(config, options.precision), _unpacking_bytes(config, needs)
    quantizing = _loading_bytes(config, options.precision, needs.quantizes)
    # Each form: its layers' sizes, what it needs beside them, and what loading needs for a while.
    plain = (False, [layer] * count, 0, quantizing + unpacking)
    forms: list[tuple[bool, Sequence[int], int, int]] = [plain]
    if 0 < sum(needs.packed) < 0.9 * count * layer:
        forms.append((True, needs.packed, layer + quantizing, 0))

    def useful(batch_size: int) -> int:
        return max(min(batch_size, total or batch_size), 1)

    def about(packed: bool, sizes: Sequence[int]) -> str:
        taken = f"{count} layers take {size_text(sum(sizes))}{' packed' if packed else ''}"
        return f"{taken}, and {size_text(budget)} may be used"

    vector = _vector_bytes(config, options.precision)
    fixed = _fixed_bytes(config, options.precision, needs)
    least = options.max_memory == LEAST_MEMORY
    for packed, sizes, beside, loading in [] if least else forms:
        room = budget - fixed - sum(sizes) - beside
        if room >= max(each * useful(asked or 1), loading):
            batch_size = useful(asked or min(room // (2 * each), GPU_BATCH))  # twice, for its graph
            # The table saves a warm prompt a few hundredths of its time, so only spare room goes.
            spare = room - 2 * each * batch_size >= 8 * config.vocabulary * vector
            table = spare and total is None and not (packed or options.max_memory)
            why = f"every layer stays on the card: {about(packed, sizes)}"
            return Placement(0, False, batch_size, why, packed, table)

    for packed, sizes, beside, loading in reversed(forms):
        room = budget - _LIBRARY_BYTES - needs.beside
        room -= 2 * max(sizes, default=layer) + beside + loading
        batch_size = useful(
            asked or min(room // each, GPU_BATCH if needs.beside else STREAMED_BATCH)
        )
        room -= batch_size * each
        if room < 0:
            continue
        for streamed in range(count if least else min(count, 1), count + 1):
            moved = sum(sizes[index] for index in spread_evenly(streamed, count))
            if sum(sizes) - moved <= room:
                break
        passes_again = total is None or total > batch_size or needs.beside > 0
        pinned = passes_again and moved <= pinnable
        how = f"{'main memory' if pinned else 'their files'}, in batches of {batch_size}"
        why = f"{streamed} layers are streamed from {how}: {about(packed, sizes)}"
        return Placement(streamed, pinned, batch_size, why, packed)
    error = NoRoom(
        f"streaming this model in batches of {batch_size} needs {size_text(budget - room)} of "
        f"GPU memory, and {size_text(budget)} is free or allowed. "
        "Raise --max-memory, lower --batch-size, or use --device cpu"
    )
    error.needed = budget - room
    raise error
