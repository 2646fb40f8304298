"""The engines behind a host's calls. They are built when needed, and as deep as needed."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, Protocol, TypeVar

from torch import Tensor

from flux2_te.checkpoint.base import Checkpoint
from flux2_te.checkpoint.tensor_names import EMBEDDING, needed_shapes
from flux2_te.checkpoint.tensors import Stored
from flux2_te.checkpoint.whole_model import WholeModel
from flux2_te.config.options import LEAST_MEMORY, Options
from flux2_te.config.recipes import Z_IMAGE
from flux2_te.config.sampling import Sampling
from flux2_te.errors import NoRoom, log
from flux2_te.model.anchors import CAPTION_IDS
from flux2_te.model.weights import Layer
from flux2_te.planning.machine import probe
from flux2_te.runtime.build import with_kept
from flux2_te.runtime.decoder import Decoder, Ids, Watch
from flux2_te.runtime.engine import Engine
from flux2_te.runtime.release import release_memory
from flux2_te.runtime.start import start
from flux2_te.runtime.weights.loading import matrix_places
from flux2_te.runtime.weights.pinning import PinnedLayers
from flux2_te.runtime.weights.placement import HostCache
from flux2_te.spec import Spec
from flux2_te.tokenizer.tokens import PromptTokenizer

Result = TypeVar("Result")
_NO_TEMPLATE = replace(Z_IMAGE, name="host", before="", after="", final_norm=False)


class Frame(NamedTuple):
    """What an engine fixes about its prompts, as a template would."""

    first_id: int  # every row attends to it, so its own row is computed in fp32
    pad_id: int
    limit: int  # the most rows


class HostsMemory(Protocol):
    """A host that fills the card with weights of its own, and can take them off."""

    def evictable_bytes(self, device: str) -> int:
        """Returns how much it gives back unasked, as soon as we allocate."""

    def make_room(self, size: int, device: str) -> None: ...

    def pinnable_bytes(self) -> float:
        """Returns how much more main memory may be pinned in its process."""

    def count_pinned(self, change: int) -> None:
        """Adds what we pin or free to its own count."""


class _HostTokenizer(PromptTokenizer):
    """What an engine needs to know of a tokenizer that the host keeps to itself."""

    def __init__(self, frame: Frame, vocabulary: int) -> None:
        self.prefix = [frame.first_id]
        self.pad_id = frame.pad_id
        self.limit = frame.limit
        self._vocabulary = vocabulary

    def after_prefix(self, prompt: str) -> list[int]:
        return [id % self._vocabulary for id in CAPTION_IDS]


class Engines:
    """Runs work on an engine for given options, taps and frame. It serves one thread at a time."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        tensors: Mapping[str, Stored],
        memory: HostsMemory | None,
        is_quiet: bool,
    ) -> None:
        self._checkpoint = checkpoint
        self._tensors = tensors
        self._memory = memory
        self._options = Options()
        self._taps = tuple[int, ...]()
        self._is_quiet = is_quiet
        self._kept = self._new_cache()
        self._backend = "auto"
        self._loaded: dict[Frame, Engine] = {}  # the first, and the latest variant of it
        self._places = matrix_places(checkpoint.config)

    def _new_cache(self) -> HostCache:
        if self._memory is None:
            return HostCache(has_spoken=self._is_quiet)
        pinned = PinnedLayers(self._memory.count_pinned)
        return HostCache(pinned, is_interactive=True, has_spoken=self._is_quiet)

    def _spec(self, options: Options, frame: Frame) -> Spec:
        config = self._checkpoint.config
        names = needed_shapes(config, max(self._taps), has_norm=False)
        return Spec(
            replace(options, max_length=frame.limit, backend=self._backend),
            self._checkpoint,
            replace(_NO_TEMPLATE, taps=self._taps),
            _HostTokenizer(frame, config.vocabulary),
            {name: self._tensors[name] for name in names},
        )

    def prepare(self, options: Options, taps: tuple[int, ...]) -> None:
        """Sets the options and taps of later runs. New taps keep the layers that are loaded."""
        if options != self._options:
            self.leave_device()
            if (options.device, options.precision) != (
                self._options.device,
                self._options.precision,
            ):
                self._kept = self._new_cache()
                self._backend = options.backend
        elif taps != self._taps and self._loaded:
            self._give_way()
        self._options = options
        self._taps = taps

    def _give_way(self) -> None:
        if self._loaded:
            self._kept.take_over(next(iter(self._loaded.values())).weights.layers)
            self._loaded.clear()

    def write(
        self, whole: WholeModel, prompts: Sequence[Ids], sampling: Sampling, watch: Watch | None
    ) -> list[list[int]]:
        """Writes text. It borrows room for the whole model, whatever may stay between calls."""
        tokens = whole.room_for(max(map(len, prompts)), sampling.max_new_tokens)
        options = replace(self._options, max_memory=None, batch_size=None, backend=self._backend)
        tokenize = _HostTokenizer(Frame(prompts[0][0], 0, tokens), whole.head.shape[0])
        spec = Spec(options, self._checkpoint, _NO_TEMPLATE, tokenize, {}).for_decoding(
            whole, tokens
        )
        self._give_way()
        if self._options.max_memory is not None:
            self.leave_device()
        if self._memory and options.device.startswith("cuda"):
            self._borrow(self._memory, spec)
        decoder = Decoder(start(spec, len(prompts), self._kept))
        try:
            return decoder.write(prompts, sampling, watch)
        finally:
            if self._options.max_memory is None:
                self._kept.take_over(decoder.engine.weights.layers)

    def _borrow(self, memory: HostsMemory, spec: Spec) -> None:
        """Has the host unload its models, as far as the layers need that in order to stay."""
        device = spec.options.device
        idle = replace(probe(device, idle=True), has_plain_layers=bool(self._kept.resident))
        needed = spec.plan(idle, 1).resident_bytes
        needed -= sum(layer.storage.nbytes for layer in self._kept.resident)
        self._ask(memory, device)
        machine = probe(device)
        if machine.gpu is None or machine.gpu.free_bytes + self._kept.evictable >= needed:
            return
        if self._kept.evictable:  # it gives way unasked, and unloading would drop its pinned copies
            with suppress(NoRoom):
                if not spec.plan(with_kept(machine, self._kept), 1).streamed_layers:
                    return
        memory.make_room(needed, device)
        self._ask(memory, device)

    def _ask(self, memory: HostsMemory, device: str) -> None:
        self._kept.evictable = memory.evictable_bytes(device)
        self._kept.pinnable = memory.pinnable_bytes()

    def _start(self, spec: Spec) -> Engine:
        device = spec.options.device
        memory = self._memory
        if memory is None or not device.startswith("cuda"):
            return start(spec, kept=self._kept)
        try:
            self._ask(memory, device)
            return start(spec, kept=self._kept)
        except NoRoom as error:
            needed = error.needed
        memory.make_room(needed, device)
        self._ask(memory, device)
        return start(spec, kept=self._kept)

    def _engine(self, frame: Frame) -> Engine:
        if frame in self._loaded:
            return self._loaded[frame]
        spec = self._spec(self._options, frame)
        if self._loaded:
            first_frame, first = next(iter(self._loaded.items()))
            self._loaded = {first_frame: first, frame: first.variant(spec)}
            return self._loaded[frame]
        engine = self._start(spec)
        if engine.plan.fallback:  # so that a broken Triton is tried and reported once
            self._backend = "torch"
        if self._options.max_memory != LEAST_MEMORY:
            self._loaded[frame] = engine
        return engine

    def run(self, frame: Frame, work: Callable[[Engine], Result]) -> Result:
        """Returns `work(engine)`. The CPU stands in for a card that is full."""
        try:
            return work(self._engine(frame))
        except NoRoom as error:
            if self._options.device == "cpu":
                raise
            log.warning("%s. This prompt is encoded on the CPU, which is slow", str(error))
        self.leave_device()
        on_cpu = self._spec(replace(self._options, device="cpu", precision="auto"), frame)
        return work(start(on_cpu.using(backend="torch")))

    @property
    def is_on_device(self) -> bool:
        return bool(self._loaded or self._kept.resident)

    def resident_matrix(self, name: str) -> Tensor | None:
        """Returns the engine's own copy of a matrix, if that stays on the device, unquantised."""
        layers: Iterable[Layer] = self._kept.resident
        for engine in self._loaded.values():
            layers = engine.weights.layers
            if name == EMBEDDING and isinstance(engine.weights.embedding, Tensor):
                return engine.weights.embedding
        if name not in self._places or not isinstance(layers, list):
            return None
        index, field, rows = self._places[name]
        if index >= len(layers):
            return None
        matrix = getattr(layers[index], field)
        return matrix.weight[rows] if matrix.scales is None else None

    def leave_device(self) -> None:
        """Gives back the device's memory. What main memory holds for streaming stays."""
        if self.is_on_device:
            self._loaded = {}
            self._kept.resident = []
            release_memory()

    def unload(self) -> None:
        """Gives back main memory too."""
        was_used = bool(self._kept.known)
        self._loaded = {}
        self._kept = self._new_cache()
        if was_used:
            release_memory()
