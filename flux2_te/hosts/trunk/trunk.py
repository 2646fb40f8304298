"""Hidden states for a host's ids, masks and positions. `TextEncoder` and the node both end here."""

import threading
import traceback
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

import torch
from torch import Tensor

from flux2_te.checkpoint.tensor_names import EMBEDDING, layer_of
from flux2_te.checkpoint.tensors import Stored
from flux2_te.checkpoint.trunk_weights import TrunkWeights
from flux2_te.checkpoint.whole_model import WholeModel
from flux2_te.config.run_settings import GpuMemory, RunSettings
from flux2_te.config.sampling import Sampling
from flux2_te.config.shapes import Config
from flux2_te.config.workload import USUAL_ROWS, Workload
from flux2_te.engine.decoder import Decoder, Watch
from flux2_te.engine.loop import Check, run_batches
from flux2_te.engine.release import release_memory
from flux2_te.engine.request import Request, SharedPrefix, States
from flux2_te.engine.room import HostProgram
from flux2_te.engine.session import Session
from flux2_te.errors import Flux2TEError, NoRoom, log
from flux2_te.hosts.result_cache import ResultCache
from flux2_te.hosts.trunk.pieces import Piece, pieces_of
from flux2_te.hosts.trunk.prompt import Prompt, Unsupported
from flux2_te.model.row_inputs import RowInputs
from flux2_te.model.sampler import Process

_MOST_PINNED_BYTES = 2**27  # of one call's results: 17 of klein 4B's


def _blank_on_host(rows: Tensor, is_pinned: bool) -> Tensor:
    """Other memory is slow to touch for the first time, so that is done here."""
    if is_pinned:
        with suppress(RuntimeError):  # the system may allow no more
            return torch.empty(rows.shape, dtype=rows.dtype, device="cpu", pin_memory=True)
    return torch.zeros_like(rows, device="cpu")


def _prefix_of(piece: Piece, precision: str) -> SharedPrefix:
    """A host's template is not known, so its prompts share only their first token."""
    if not piece.ids:  # it begins with an embedding of its own, and shares nothing
        return SharedPrefix((0,), piece.blind_id or 0)
    first_token = (piece.ids[0],)
    if piece.blind_id is not None:
        return SharedPrefix(first_token, piece.blind_id)
    has_pad_ids = len(piece.ids) > piece.layout.tokens
    if precision == "fp8" and has_pad_ids:  # nothing else then depends on the pad token
        return SharedPrefix(first_token, piece.ids[-1])
    return SharedPrefix(first_token)


@contextmanager
def _letting_go_on_errors() -> Iterator[None]:
    """A cancel's traceback would otherwise hold the engine, and with it the card's memory."""
    try:
        yield
    except BaseException as error:
        for each in filter(None, (error, error.__context__)):
            traceback.clear_frames(each.__traceback__)
        raise


class Trunk:
    """A model's layers. It learns which hidden states its host reads, and runs no deeper."""

    def __init__(
        self,
        name: str,
        config: Config,
        tensors: Mapping[str, Stored],
        cache_bytes: int | None = None,
        host: HostProgram | None = None,
        is_quiet: bool = False,
    ) -> None:
        names = [each for each in tensors if each == EMBEDDING or layer_of(each) is not None]
        weights = TrunkWeights(name, config, {each: tensors[each] for each in names})
        self.session = Session(weights, RunSettings(), host=host, is_quiet=is_quiet)
        self.taps: tuple[int, ...] = ()  # all that have been asked for
        self.vocabulary = config.vocabulary
        self._results = ResultCache(cache_bytes)
        self._results_are_for: object = None
        # A person's image is new or comes with a new prompt, and hashing it takes some time.
        self._remembers_images = host is None and cache_bytes != 0
        self._host = host
        self._lock = threading.Lock()

    @property
    def depth(self) -> int:
        """How many layers the states that have been asked for need."""
        return max(self.taps, default=0)

    def expect(self, tap: int) -> None:
        """Has later calls compute this state too."""
        if tap not in self.taps:
            with self._lock:
                self.taps = tuple(sorted({*self.taps, tap}))

    def forget(self, taps: Collection[int]) -> None:
        with self._lock:
            self.taps = tuple(tap for tap in self.taps if tap not in taps)

    def _workload(self, rows: int = USUAL_ROWS) -> Workload:
        rounded = rows + -rows % USUAL_ROWS
        return Workload(self.depth, states=max(len(self.taps), 1), rows=rounded)

    def _key(self, prompt: Prompt) -> Hashable:
        if prompt.inputs is None or self._remembers_images:
            return prompt.key()
        return object()  # which is never found, and never kept

    def states(
        self,
        prompts: Sequence[Prompt],
        taps: Collection[int],
        settings: RunSettings,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> dict[int, Tensor]:
        """Returns [prompts, rows, hidden] for these taps and for earlier ones, with no final norm.

        The prompts have one length. The tensors are new, and on the settings' device. `meanwhile`
        is called once, while a card works.
        """
        with self._lock, torch.no_grad(), _letting_go_on_errors():
            self.taps = tuple(sorted({*self.taps, *taps}))
            decisive = (self.taps, settings.precision, settings.dtype)
            if decisive != self._results_are_for:
                self._results.clear()
                self._results_are_for = decisive
            keys = [self._key(prompt) for prompt in prompts]
            found: dict[Hashable, Tensor] = {}
            new: dict[Hashable, Prompt] = {}
            for key, prompt in zip(keys, prompts, strict=True):
                rows = self._results.get(key)
                if rows is None:
                    new[key] = prompt
                else:
                    found[key] = rows.to(settings.device)
            checks: list[Check] = []
            if new:
                computed, checks = self._launch_anywhere(list(new.values()), settings)
                found.update(zip(new, computed, strict=True))
            by_prompt = [found[key].chunk(len(self.taps), -1) for key in keys]
            by_tap = [torch.stack(rows) for rows in zip(*by_prompt, strict=True)]
            meanwhile()
            if new:
                self._keep({key: found[key] for key in new if isinstance(key, bytes)}, checks)
            return dict(zip(self.taps, by_tap, strict=True))

    def _keep(self, results: dict[bytes, Tensor], checks: list[Check]) -> None:
        """Waits for the device, and keeps a copy of each result if all are finite."""
        # A copy to pinned memory is quick, and the next call moves it on while the card works.
        self._results.unpin()
        is_small = sum(rows.nbytes for rows in results.values()) <= _MOST_PINNED_BYTES
        pins = is_small and self._host is None and all(check.peaks.is_cuda for check in checks)
        copies = {key: _blank_on_host(rows, pins) for key, rows in results.items()}
        for key, copy in copies.items():
            copy.copy_(results[key], non_blocking=pins)
        for check in checks:
            check.of_all()
        for key, copy in copies.items():
            self._results.keep(key, copy, pins)

    def _launch_anywhere(
        self, prompts: Sequence[Prompt], settings: RunSettings
    ) -> tuple[list[Tensor], list[Check]]:
        """The CPU stands in for a card that is full."""
        self.session.configure(settings)
        try:
            return self._launch(self.session, prompts, settings)
        except NoRoom as error:
            if settings.device == "cpu":
                raise
            log.warning("%s. This prompt is encoded on the CPU, which is slow", str(error))
        self.session.offload()
        release_memory()  # a load that has overrun leaves what it had placed
        once = GpuMemory(offloads=True)
        on_cpu = replace(settings, device="cpu", precision="auto", backend="torch", gpu_memory=once)
        session = Session(self.session.weights, on_cpu, host=self._host)
        return self._launch(session, prompts, settings)

    def _launch(
        self, session: Session, prompts: Sequence[Prompt], settings: RunSettings
    ) -> tuple[list[Tensor], list[Check]]:
        """Starts computing. Returns each prompt's rows, and the checks that they are finite."""
        states = States(self.taps)
        numbered: list[tuple[int, Request]] = []
        for number, prompt in enumerate(prompts):
            for piece in pieces_of(prompt, session.weights.config):
                prefix = _prefix_of(piece, settings.precision)
                request = Request(piece.ids, piece.layout, prefix, states, inputs=piece.inputs)
                numbered.append((number, request))
        numbered.sort(key=lambda each: (each[1].prefix, each[1].inputs is not None))
        numbers = iter(number for number, _ in numbered)

        results: dict[int, Tensor] = {}
        checks = []
        with session.turn():
            engine = session.engine(self._workload(len(prompts[0].ids)))
            for batch in run_batches(engine, [request for _, request in numbered]):
                checks.append(batch.check)
                for rows in batch.embeds.to(settings.device):
                    number = next(numbers)
                    results[number] = results[number] + rows if number in results else rows
        return [results[number] for number in range(len(prompts))], checks

    def generate(
        self,
        whole: WholeModel,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        settings: RunSettings,
        watch: Watch | None = None,
        process: Process | None = None,
    ) -> list[list[int]]:
        """Returns each prompt's new tokens, or raises `Unsupported`.

        It borrows room for the whole model, whatever may stay on the card between calls.
        """
        if settings.precision == "fp8":
            raise Unsupported("text is generated, and FP8 only encodes")
        session = self.session
        prompts = [prompt.keys_only(session.weights.config) for prompt in prompts]
        if not all(prompt.has_only_tokens_below(self.vocabulary) for prompt in prompts):
            raise Flux2TEError(f"the prompt has a token that {whole.name} lacks")
        ids = [prompt.ids.tolist() for prompt in prompts]
        inputs = [prompt.inputs or RowInputs() for prompt in prompts]
        longest = max(map(len, ids))
        left = max(whole.context - longest, 1)  # a host's limit may be far more than is generated
        if process is not None and left < sampling.max_new_tokens:
            raise Unsupported("its logits processors count on more tokens than its context has")
        sampling = replace(sampling, max_new_tokens=min(sampling.max_new_tokens, left))
        with self._lock, session.turn():
            session.configure(settings)
            session.weights = replace(session.weights, tensors=whole.tensors, head=whole.head)
            workload = replace(
                self._workload(),
                depth=session.weights.config.depth,
                context=whole.room_for(longest, sampling.max_new_tokens),
                sequences=len(prompts),
            )

            def run(decoder: Decoder) -> list[list[int]]:
                if process is not None and len(ids) > decoder.engine.plan.sequences:
                    raise Unsupported("its logits processors need a wider batch than fits")
                return decoder.generate(ids, sampling, watch, inputs=inputs, process=process)

            try:
                with _letting_go_on_errors():
                    # No variable holds the engine, so that a borrowed one goes with this line.
                    generated = run(Decoder(session.borrowed_engine(workload)))
            except NoRoom as error:  # whose advice names the command line's flags
                raise NoRoom(
                    f"generating {sampling.max_new_tokens:,} tokens needs more memory than is "
                    f"free on {settings.device}. Ask for fewer, or free some"
                ) from error
            finally:
                if settings.device.startswith("cuda"):
                    torch.cuda.empty_cache()
        if any(new[-1] not in sampling.stops for new in generated):
            limit = sampling.max_new_tokens
            log.warning(
                "the generated text is unfinished: it reached its limit of %d tokens", limit
            )
        return generated

    def resident_matrix(self, name: str) -> Tensor | None:
        """Returns the engine's own copy of a matrix, if any. It must only be read."""
        engine = self.session.loaded
        return None if engine is None else engine.weights.resident_matrix(name)

    def unload(self) -> None:
        with self._lock:
            self._results.clear()
            self.session.unload()
