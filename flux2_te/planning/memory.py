"""The part of the plan that fits the layers and a batch into a device's memory. No torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from flux2_te.config.run_settings import RunSettings
from flux2_te.errors import NoRoom, size_text
from flux2_te.planning.needs import DECODING_BYTES, Needs, decoded_at_once

HOST_BATCH = 4  # enough to hide widening a layer, in a few hundred MB
GPU_BATCH = 16
GPU_SEQUENCES = 256  # generated at once. From about there on, the arithmetic takes the time.
HOST_SEQUENCES = 32
STREAMED_BATCH = 48  # about 30 prompts hide a layer's copy on an H100, and fewer on slower cards
KEPT_VECTORS = 16384  # of the embedding table, on a card that holds every layer
_LIBRARY_BYTES = 160 * 2**20  # cuBLAS's workspaces, and the allocator's rounding
_SHARE_FOR_SEQUENCES = 0.85  # of the room, since freed blocks do not all fit again
_SPARE_BESIDE_DECODED = 2**29  # the loading threads' workspaces, and the blocks that they free
_BUS_RATE = 25e9  # bytes a second, over 16 lanes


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
    mapped: bool = False
    has_room_for_graphs: bool = True
    room: float = 0  # bytes that are left for batches, where no layer is streamed


@dataclass(frozen=True)
class _Form:
    """A way for the layers to lie on a card: plain, or packed as their file has them."""

    is_packed: bool
    sizes: Sequence[int]
    scratch: int  # what it takes besides the layers
    loading: int  # what it takes while it loads


def spread_evenly(some: int, count: int) -> list[int]:
    """Which of `count` layers to stream: resident layers between them hide more of each copy."""
    return [(n + 1) * count // some - 1 for n in range(some)]


def _fixed_bytes(needs: Needs) -> int:
    vectors = min(KEPT_VECTORS, needs.config.vocabulary) * needs.vector_bytes
    return _LIBRARY_BYTES + needs.generating_bytes + vectors


def _forms(needs: Needs) -> list[_Form]:
    """Returns the plain form, and then the packed one if that is smaller."""
    sizes = [needs.layer_bytes] * needs.layers
    plain = _Form(False, sizes, scratch=0, loading=needs.quantizing_bytes + needs.unpacking_bytes)
    if not 0 < sum(needs.packed_sizes) < 0.9 * sum(sizes):
        return [plain]
    scratch = needs.layer_bytes + needs.quantizing_bytes
    if needs.decodes_in_torch:
        scratch += decoded_at_once(needs.config) * DECODING_BYTES
    return [plain, _Form(True, needs.packed_sizes, scratch, loading=0)]


def _quickest_first(needs: Needs) -> list[_Form]:
    forms = _forms(needs)
    return forms[::-1] if needs.prefers_packed else forms


def resident_bytes(needs: Needs) -> int:
    """Returns the least memory in which a card holds the layers at their quickest, for a prompt."""
    form = _quickest_first(needs)[0]
    layers = sum(form.sizes) + form.scratch
    return layers + _fixed_bytes(needs) + max(needs.prompt_bytes, form.loading)


def slow_tokens(place: Placement, device: str, needs: Needs) -> str | None:
    """Says what each new token costs where the layers cannot stay, and what would keep them."""
    precision = needs.precision
    is_decoded_anew = place.packed and not needs.multiplies_packed
    if not (place.streamed_layers or is_decoded_anew):
        return None
    if place.mapped and place.room > 0:  # the system keeps the files in memory
        return None
    largest_layer = max(needs.packed_sizes) if place.packed else needs.layer_bytes
    moved = place.streamed_layers * largest_layer
    if not moved:
        cost = f"must decode {needs.layers - place.unpacked_layers} of them anew"
    elif device.startswith("cuda"):
        cost = f"copies {size_text(moved)} to it, which is {moved / _BUS_RATE:.2g} s over PCIe 4"
    else:
        cost = f"reads {size_text(moved)} of them from their files"
    needed = resident_bytes(needs)
    fitting = f"{size_text(1.01 * needed)} in {precision}"
    in_int8 = resident_bytes(replace(needs, precision="int8", packed_sizes=(), quantizes=True))
    if in_int8 < needed and precision != "int8" and device != "mps":
        fitting += f", or with {size_text(1.01 * in_int8)} in int8"
    return (
        f"the layers cannot all stay on {device} in {precision}, so each new token {cost}. "
        f"They would stay with {fitting}"
    )


def useful_batch(batch_size: int, needs: Needs) -> int:
    """Returns a batch size of at least one, and no more than the prompts that will come."""
    return max(min(batch_size, needs.prompts or batch_size), 1)


def _about(form: _Form, budget: int) -> str:
    taken = f"{len(form.sizes)} layers take {size_text(sum(form.sizes))}"
    if form.is_packed:
        taken += " packed"
    return f"{taken}, and {size_text(budget)} may be used"


def _resident(settings: RunSettings, needs: Needs, form: _Form, budget: int) -> Placement | None:
    """Keeps every layer on the card, if they fit in this form."""
    each = needs.prompt_bytes
    room = budget - _fixed_bytes(needs) - sum(form.sizes) - form.scratch
    if room < max(each * useful_batch(settings.batch_size or 1, needs), form.loading):
        return None
    if needs.generates:
        fitting = min(int(_SHARE_FOR_SEQUENCES * room) // each, GPU_SEQUENCES)
    else:
        fitting = min(room // (2 * each), GPU_BATCH)  # a batch counts twice, for its graph
    batch_size = useful_batch(settings.batch_size or fitting, needs)
    why = f"every layer stays on the card: {_about(form, budget)}"
    if not form.is_packed:
        # The table saves a warm prompt a few hundredths of its time, so only spare room goes.
        spare = room - 2 * each * batch_size
        has_room = spare >= 8 * needs.config.vocabulary * needs.vector_bytes
        has_table = has_room and needs.prompts is None and not settings.gpu_memory.is_limited
        return Placement(0, batch_size, why, whole_table=has_table, room=room)
    if not needs.decodes_in_torch:
        return Placement(0, batch_size, why, packed=True, room=room)

    # torch may take longer to decode a layer than to multiply by it, so most room goes to that.
    batch_size = useful_batch(settings.batch_size or batch_size // 2, needs)
    room -= max(each * batch_size, needs.unpacking_bytes) + _SPARE_BESIDE_DECODED
    growth = needs.layer_bytes - min(form.sizes)
    unpacked = min(max(room // growth, 0), needs.layers)
    if unpacked:
        why += f". {unpacked} of them are kept decoded"
    return Placement(0, batch_size, why, packed=True, unpacked_layers=unpacked)


def _streamed_bytes(form: _Form, streamed: int) -> int:
    return sum(form.sizes[index] for index in spread_evenly(streamed, len(form.sizes)))


def _fewest_to_stream(form: _Form, room: int) -> int:
    count = len(form.sizes)
    for streamed in range(1, count):
        if sum(form.sizes) - _streamed_bytes(form, streamed) <= room:
            return streamed
    return count


def _source_of(streamed: int, pinned: int) -> str:
    if pinned == 0:
        return "their files"
    if pinned < streamed:
        return f"their files and, for {pinned} of them, from main memory"
    return "main memory"


def _streamed(
    settings: RunSettings, needs: Needs, form: _Form, budget: int, pinnable: int
) -> Placement | int:
    """Streams as few layers as it can, or returns the memory with which it could stream all."""
    each = needs.prompt_bytes
    offloads = settings.gpu_memory.offloads
    buffers = 2 * max(form.sizes, default=needs.layer_bytes)
    room = budget - _LIBRARY_BYTES - needs.generating_bytes - buffers - form.scratch - form.loading
    most = GPU_BATCH if needs.generates else STREAMED_BATCH
    batch_size = useful_batch(settings.batch_size or min(room // each, most), needs)
    room -= batch_size * each
    if room < 0:
        return budget - room
    passes_again = needs.prompts is None or needs.prompts > batch_size or needs.generates

    # A packed layer is copied sooner than Python launches its kernels, so a prompt needs a graph.
    can_capture = needs.has_triton_ops and not (offloads or needs.decodes_in_torch)
    can_pin_the_rest = sum(form.sizes) - room <= pinnable
    wants_graphs = can_capture and form.is_packed and passes_again and can_pin_the_rest
    if wants_graphs and room < each and batch_size > 1 and not settings.batch_size:
        batch_size -= 1
        room += each
    has_graphs = wants_graphs and room >= each
    if has_graphs:
        room -= each

    streamed = needs.layers if offloads else _fewest_to_stream(form, room)
    pinnable_layers = pinnable // max(form.sizes, default=1)
    if not passes_again:
        pinned = 0
    elif _streamed_bytes(form, streamed) <= pinnable:
        pinned = streamed
    else:
        pinned = pinnable_layers
    source = _source_of(streamed, pinned)
    why = f"{streamed} layers are streamed from {source}, in batches of {batch_size}"
    return Placement(
        streamed,
        batch_size,
        f"{why}: {_about(form, budget)}",
        packed=form.is_packed,
        pinned_layers=pinned,
        pinnable_layers=pinnable_layers,
        has_room_for_graphs=has_graphs and pinned == streamed,
    )


def place_on_card(settings: RunSettings, needs: Needs, free: int, pinnable: int) -> Placement:
    """Places the layers in the first way that has room for a batch: plain, packed or streamed."""
    budget = min(free, settings.gpu_memory.limit or free)
    if not settings.gpu_memory.offloads:
        for form in _quickest_first(needs):
            place = _resident(settings, needs, form, budget)
            if place:
                return place
    needed = []
    for form in reversed(_forms(needs)):
        result = _streamed(settings, needs, form, budget, pinnable)
        if isinstance(result, Placement):
            return result
        needed.append(result)
    batch_size = useful_batch(settings.batch_size or 1, needs)
    error = NoRoom(
        f"streaming this model in batches of {batch_size} needs {size_text(min(needed))} of "
        f"GPU memory, and {size_text(budget)} is free or allowed. "
        "Raise --max-memory, lower --batch-size, or use --device cpu"
    )
    error.needed = min(needed)
    raise error
