"""The part of the plan that fits weights and batches into a card's memory. No torch."""

from dataclasses import dataclass

from flux2_te.config.options import DTYPE_BYTES, LEAST_MEMORY, Options
from flux2_te.config.shapes import Config
from flux2_te.errors import NoRoom, size_text

GPU_BATCH = 16
STREAMED_BATCH = 48  # about 30 prompts hide a layer's copy on an H100, and fewer on slower cards
KEPT_VECTORS = 16384  # of the embedding table, on a card that holds every layer
QUANTIZERS = 3  # threads that may quantise a matrix at once
_LIBRARY_BYTES = 160 * 2**20  # cuBLAS's workspaces, and the allocator's rounding
_WEIGHT_BYTES = {"fp8": 1, "bf16": 2, "fp32": 4}


@dataclass(frozen=True)
class Placement:
    streamed_layers: int
    pinned: bool
    batch_size: int
    why: str


def layer_bytes(config: Config, precision: str) -> int:
    return config.layer_parameters * _WEIGHT_BYTES[precision]


def prompt_bytes(options: Options, config: Config, taps: int, backend: str, hopper: bool) -> int:
    """A prompt's share of the activations, with its result and the one before it."""
    mlp: float = 3 * config.mlp_width  # cuBLAS writes gate and up, and then comes their product
    if backend == "triton" and hopper and options.precision != "fp32":
        mlp = config.mlp_width * (1.5 if options.precision == "fp8" else 1)
    widest = max(mlp, 2 * (config.q_width + config.kv_width)) + 3 * config.hidden
    scratch = widest * max(_WEIGHT_BYTES[options.precision], 2)
    if backend == "torch":  # its ops make fp32 copies
        scratch *= 2
    results = 2 * taps * config.hidden * DTYPE_BYTES[options.dtype or "bf16"]
    return int(1.15 * options.max_length * (scratch + results))  # freed blocks do not all fit again


def fit(
    options: Options, config: Config, count: int, each: int, total: int | None, free: int, host: int
) -> Placement:
    """Keeps all `count` layers on the card if a batch fits beside them, and otherwise streams.

    A prompt takes `each` bytes, and the job has `total` prompts, if that is known.
    """
    budget, asked = min(free, options.max_memory or free), options.batch_size
    layer = layer_bytes(config, options.precision)
    loading = 0
    if options.precision == "fp8":
        loading = QUANTIZERS * (2 * config.mlp_width * config.hidden + 2**26)

    def useful(batch_size: int) -> int:
        return max(min(batch_size, total or batch_size), 1)

    vector = config.hidden * max(_WEIGHT_BYTES[options.precision], 2)
    room = budget - _LIBRARY_BYTES - count * layer - min(KEPT_VECTORS, config.vocabulary) * vector
    sizes = f"{count} layers take {size_text(count * layer)}, and {size_text(budget)} may be used"
    least = options.max_memory == LEAST_MEMORY
    if not least and room >= max(each * useful(asked or 1), loading):
        batch_size = useful(asked or min(room // (2 * each), GPU_BATCH))  # twice, for its graph
        return Placement(0, False, batch_size, f"every layer stays on the card: {sizes}")

    room = budget - _LIBRARY_BYTES - 2 * layer - loading
    batch_size = useful(asked or min(room // each, STREAMED_BATCH))
    room -= batch_size * each
    if room < 0:
        raise NoRoom(
            f"streaming this model in batches of {batch_size} needs {size_text(budget - room)} of "
            f"GPU memory, and {size_text(budget)} is free or allowed. "
            "Raise --max-memory, lower --batch-size, or use --device cpu"
        )
    streamed = count if least else max(count - room // layer, min(count, 1))
    many_passes = total is None or total > batch_size
    pinned = many_passes and 2 * streamed * layer <= host
    source = "main memory" if pinned else "their files"
    why = f"{streamed} layers are streamed from {source}, in batches of {batch_size}: {sizes}"
    return Placement(streamed, pinned, batch_size, why)
