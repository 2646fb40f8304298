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
DECODED_WHILE_LOADING = 2**21  # values that each of those threads decodes at once in torch
MOST_PACKED_ROWS = 4  # that multiply straight from packed weights. More decode them first.
DECODING_BYTES = 16  # the most that a decoder in torch holds for each value
_LIBRARY_BYTES = 160 * 2**20  # cuBLAS's workspaces, and the allocator's rounding
_BUS_RATE = 25e9  # bytes a second, over 16 lanes
_WEIGHT_BYTES = {"fp8": 1, "int8": 1, "bf16": 2, "fp32": 4}


@dataclass(frozen=True)
class Placement:
    streamed_layers: int
    batch_size: int
    why: str
    packed: bool = False
    whole_table: bool = False
    pinned_layers: int = 0
    pinnable_layers: int = 0
    unpacked_layers: int = 0
    has_room_for_graphs: bool = True


def layer_bytes(config: Config, precision: str) -> int:
    return config.layer_parameters * _WEIGHT_BYTES[precision]


def decoded_at_once(config: Config) -> int:
    """Returns how many values of a packed layer torch decodes at once. Fewer take more launches."""
    return min(-(-config.mlp_width // 3) * config.hidden, 2**24)


def prompt_bytes(options: Options, config: Config, taps: int, backend: str, hopper: bool) -> int:
    """A prompt's share of the activations, with its result and the one before it."""
    precision = options.precision
    in_triton = backend == "triton"
    # Widths are counted in values of the activations' type, of which an 8-bit code is a half.
    if in_triton and (precision == "int8" or (hopper and precision == "fp8")):
        mlp_width = 1.5 * config.mlp_width  # the gate's product, and its codes
    elif in_triton and hopper and precision == "bf16":
        mlp_width = config.mlp_width
    else:
        mlp_width = 3 * config.mlp_width  # cuBLAS writes gate and up, and then comes their product
    attention_width = 2 * (config.q_width + config.kv_width)
    row_width = max(mlp_width, attention_width) + 3 * config.hidden
    scratch = row_width * max(_WEIGHT_BYTES[precision], 2)
    if not in_triton:  # torch's ops make fp32 copies
        scratch *= 3 if precision == "int8" else 2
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
    decodes_in_torch: bool = False  # some quantised matrix has no kernel here
    has_triton_ops: bool = False
    multiplies_packed: bool = False  # packed layers would never be decoded for a new token
    prefers_packed: bool = False  # so they are quicker packed, and no plain ones are loaded


def _loading_bytes(config: Config, precision: str, quantizes: bool) -> int:
    """Returns what quantising needs for a while."""
    if not quantizes:
        return 0
    matrices = QUANTIZERS * (2 * config.mlp_width * config.hidden + 2**26)
    if precision == "fp8":  # its known rows take one whole layer in bf16
        return max(matrices, layer_bytes(config, "bf16"))
    return matrices


def _vector_bytes(config: Config, precision: str) -> int:
    return config.hidden * max(_WEIGHT_BYTES[precision], 2)


def _fixed_bytes(config: Config, precision: str, needs: Needs) -> int:
    vector = _vector_bytes(config, precision)
    return _LIBRARY_BYTES + needs.beside + min(KEPT_VECTORS, config.vocabulary) * vector


def _unpacking_bytes(config: Config, needs: Needs) -> int:
    """Returns what decoding needs while the layers load."""
    upload = config.mlp_width * config.hidden if needs.packed else 0
    decoding = DECODED_WHILE_LOADING * DECODING_BYTES if needs.decodes_in_torch else 0
    return QUANTIZERS * (upload + decoding)


@dataclass(frozen=True)
class _Form:
    """A way for the layers to lie on a card."""

    is_packed: bool
    sizes: Sequence[int]
    beside: int  # what it needs besides the layers
    loading: int  # what loading needs for a while


def _forms(config: Config, precision: str, needs: Needs) -> list[_Form]:
    """Returns the plain form, and then the packed one if that is smaller."""
    layer = layer_bytes(config, precision)
    quantizing = _loading_bytes(config, precision, needs.quantizes)
    unpacking = _unpacking_bytes(config, needs)
    plain = _Form(False, [layer] * needs.layers, 0, quantizing + unpacking)
    if not 0 < sum(needs.packed) < 0.9 * sum(plain.sizes):
        return [plain]
    decoding = decoded_at_once(config) * DECODING_BYTES if needs.decodes_in_torch else 0
    return [plain, _Form(True, needs.packed, layer + quantizing + decoding, 0)]


def resident_bytes(config: Config, precision: str, needs: Needs) -> int:
    """Returns the least memory in which a card holds the layers at their quickest, for a prompt."""
    form = _forms(config, precision, needs)[-1 if needs.prefers_packed else 0]
    layers = sum(form.sizes) + form.beside
    return layers + _fixed_bytes(config, precision, needs) + max(needs.prompt_bytes, form.loading)


def slow_tokens(
    place: Placement, device: str, precision: str, config: Config, needs: Needs
) -> str | None:
    """Says what each new token costs where the layers cannot stay, and what would keep them."""
    is_decoded_anew = place.packed and not needs.multiplies_packed
    if not (place.streamed_layers or is_decoded_anew) or (device, precision) == ("cpu", "int8"):
        return None
    sizes = needs.packed if place.packed else [layer_bytes(config, precision)]
    moved = place.streamed_layers * max(sizes)
    cost = f"must decode {needs.layers - place.unpacked_layers} of them anew"
    if device.startswith("cuda") and moved:
        cost = f"copies {size_text(moved)} to it, which is {moved / _BUS_RATE:.2g} s over PCIe 4"
    elif moved:
        cost = f"reads {size_text(moved)} of them from their files"
    needed = resident_bytes(config, precision, needs)
    fitting = f"{size_text(1.01 * needed)} in {precision}"
    in_int8 = resident_bytes(config, "int8", replace(needs, packed=(), quantizes=True))
    if in_int8 < needed and precision != "int8" and device != "mps":
        fitting += f", or with {size_text(1.01 * in_int8)} in int8"
    return (
        f"the layers cannot all stay on {device} in {precision}, so each new token {cost}. "
        f"They would stay with {fitting}"
    )


def _useful(batch_size: int, needs: Needs) -> int:
    return max(min(batch_size, needs.prompts or batch_size), 1)


def _about(form: _Form, budget: int) -> str:
    taken = f"{len(form.sizes)} layers take {size_text(sum(form.sizes))}"
    return f"{taken}{' packed' if form.is_packed else ''}, and {size_text(budget)} may be used"


def _resident(
    options: Options, config: Config, needs: Needs, form: _Form, budget: int
) -> Placement | None:
    """Keeps every layer on the card, if they fit in this form."""
    each = needs.prompt_bytes
    room = budget - _fixed_bytes(config, options.precision, needs) - sum(form.sizes) - form.beside
    if room < max(each * _useful(options.batch_size or 1, needs), form.loading):
        return None
    batch_size = _useful(options.batch_size or min(room // (2 * each), GPU_BATCH), needs)
    why = f"every layer stays on the card: {_about(form, budget)}"
    if not form.is_packed:
        # The table saves a warm prompt a few hundredths of its time, so only spare room goes.
        room -= 2 * each * batch_size  # twice, for its graph
        has_room = room >= 8 * config.vocabulary * _vector_bytes(config, options.precision)
        has_table = has_room and needs.prompts is None and not options.max_memory
        return Placement(0, batch_size, why, whole_table=has_table)
    if not needs.decodes_in_torch:
        return Placement(0, batch_size, why, packed=True)

    # torch may take longer to decode a layer than to multiply by it, so most room goes to that.
    batch_size = _useful(options.batch_size or batch_size // 2, needs)
    room -= max(each * batch_size, _unpacking_bytes(config, needs))
    growth = layer_bytes(config, options.precision) - min(form.sizes)
    unpacked = min(max(room // growth, 0), needs.layers)
    why += f". {unpacked} of them are kept decoded" if unpacked else ""
    return Placement(0, batch_size, why, packed=True, unpacked_layers=unpacked)


def _streamed(
    options: Options, config: Config, needs: Needs, form: _Form, budget: int, pinnable: int
) -> Placement | int:
    """Streams as few layers as it can, or returns the memory with which it could stream all."""
    count = needs.layers
    each = needs.prompt_bytes
    is_least = options.max_memory == LEAST_MEMORY
    buffers = 2 * max(form.sizes, default=layer_bytes(config, options.precision))
    room = budget - _LIBRARY_BYTES - needs.beside - buffers - form.beside - form.loading
    most = GPU_BATCH if needs.beside else STREAMED_BATCH
    batch_size = _useful(options.batch_size or min(room // each, most), needs)
    room -= batch_size * each
    if room < 0:
        return budget - room
    passes_again = needs.prompts is None or needs.prompts > batch_size or needs.beside > 0

    # A packed layer is copied sooner than Python launches its kernels, so a prompt needs a graph.
    can_capture = needs.has_triton_ops and not (is_least or needs.decodes_in_torch)
    wants_graphs = can_capture and form.is_packed and passes_again
    wants_graphs &= sum(form.sizes) - room <= pinnable
    if wants_graphs and room < each and batch_size > 1 and not options.batch_size:
        batch_size -= 1
        room += each
    has_graphs = wants_graphs and room >= each
    room -= each if has_graphs else 0

    for streamed in range(count if is_least else min(count, 1), count + 1):
        moved = sum(form.sizes[index] for index in spread_evenly(streamed, count))
        if sum(form.sizes) - moved <= room:
            break
    pinnable_layers = pinnable // max(form.sizes, default=1)
    pinned = 0
    if passes_again:
        pinned = streamed if moved <= pinnable else pinnable_layers
    source = "main memory" if pinned else "their files"
    if 0 < pinned < streamed:
        source = f"their files and, for {pinned} of them, from main memory"
    why = f"{streamed} layers are streamed from {source}, in batches of {batch_size}"
    return Placement(
        streamed,
        batch_size,
        f"{why}: {_about(form, budget)}",
        form.is_packed,
        pinned_layers=pinned,
        pinnable_layers=pinnable_layers,
        has_room_for_graphs=has_graphs and pinned == streamed,
    )


def fit(options: Options, config: Config, needs: Needs, free: int, pinnable: int) -> Placement:
    """Places the layers in the first way that has room for a batch: plain, packed or streamed."""
    budget = min(free, options.max_memory or free)
    forms = _forms(config, options.precision, needs)
    if options.max_memory != LEAST_MEMORY:
        for form in reversed(forms) if needs.prefers_packed else forms:
            if place := _resident(options, config, needs, form, budget):
                return place
    needed = []
    for form in reversed(forms):
        result = _streamed(options, config, needs, form, budget, pinnable)
        if isinstance(result, Placement):
            return result
        needed.append(result)
    batch_size = _useful(options.batch_size or 1, needs)
    error = NoRoom(
        f"streaming this model in batches of {batch_size} needs {size_text(min(needed))} of "
        f"GPU memory, and {size_text(budget)} is free or allowed. "
        "Raise --max-memory, lower --batch-size, or use --device cpu"
    )
    error.needed = min(needed)
    raise error
