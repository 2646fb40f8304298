"""Hidden states for a host's ids, masks and positions. `TextEncoder` and the node both end here."""

import threading
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from flux2_te.checkpoint.base import Checkpoint
from flux2_te.checkpoint.tensors import Stored
from flux2_te.checkpoint.whole_model import WholeModel
from flux2_te.config.options import Options
from flux2_te.config.recipes import MAX_LENGTH
from flux2_te.config.sampling import Sampling
from flux2_te.errors import Flux2TEError, log
from flux2_te.hosts.trunk.engines import Engines, Frame, HostsMemory
from flux2_te.hosts.trunk.pieces import Piece, Prompt, Unsupported, pieces_of
from flux2_te.hosts.trunk.remembered import Remembered
from flux2_te.runtime.decoder import Ids, Watch
from flux2_te.runtime.loop import laid_out
from flux2_te.tokenizer.tokens import Tokens


def _frame(piece: Piece, length: int, precision: str) -> Frame:
    pad_id = piece.blind_id
    if pad_id is None:  # then only FP8's anchors depend on it
        pad_id = piece.tokens.ids[-1] if precision == "fp8" and _has_pads(piece.tokens) else 0
    return Frame(piece.tokens.ids[0], pad_id, max(MAX_LENGTH, 1 << (length - 1).bit_length()))


def _has_pads(tokens: Tokens) -> bool:
    return bool(tokens.layout and tokens.layout.pads)


class Trunk:
    """A checkpoint's layers. It learns which hidden states its host reads, and runs no deeper."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        tensors: Mapping[str, Stored],
        remembers: int | None = None,
        memory: HostsMemory | None = None,
        is_quiet: bool = False,
    ) -> None:
        self.taps: tuple[int, ...] = ()  # all that have been asked for
        self.vocabulary = checkpoint.config.vocabulary
        self._engines = Engines(checkpoint, tensors, memory, is_quiet)
        self._remembered = Remembered(remembers)
        self._lock = threading.Lock()
        self._settled = tuple[object, ...]()

    def states(
        self, prompts: Sequence[Prompt], taps: Collection[int], options: Options
    ) -> dict[int, Tensor]:
        """Returns [prompts, rows, hidden] for these taps and for earlier ones, with no final norm.

        The prompts have one length. The tensors are views of a new one, on the options' device.
        """
        with self._lock, torch.no_grad():
            self.taps = tuple(sorted({*self.taps, *taps}))
            if (settled := (self.taps, options.precision, options.dtype)) != self._settled:
                self._remembered.clear()
                self._settled = settled
            keys = [prompt.key() for prompt in prompts]
            found = {key: rows for key in keys if (rows := self._remembered.get(key)) is not None}
            new = {key: one for key, one in zip(keys, prompts, strict=True) if key not in found}
            if new:
                self._engines.prepare(options, self.taps)
                found |= zip(new, self._compute_and_remember(new, options), strict=True)
            joined = torch.stack([found[key].to(options.device) for key in keys])
            return dict(zip(self.taps, joined.chunk(len(self.taps), -1), strict=True))

    def _compute_and_remember(self, prompts: dict[bytes, Prompt], options: Options) -> list[Tensor]:
        results, checks = self._launch(list(prompts.values()), options)
        # New memory is slow to touch, so that is done while the device works.
        copies = [torch.zeros_like(rows, device="cpu") for rows in results]
        for check in checks:
            check()
        for key, copy, rows in zip(prompts, copies, results, strict=True):
            self._remembered.keep(key, copy.copy_(rows))
        return results

    def _launch(
        self, prompts: Sequence[Prompt], options: Options
    ) -> tuple[list[Tensor], list[Callable[[], None]]]:
        """Starts computing. Returns each prompt's rows, and the checks that they are finite."""
        runs: dict[tuple[Frame, int], list[tuple[int, Tokens]]] = {}
        for number, prompt in enumerate(prompts):
            for piece in pieces_of(prompt):
                is_alone = piece.tokens.layout and piece.tokens.layout.positions
                frame = _frame(piece, len(prompt.ids), options.precision)
                run = runs.setdefault((frame, len(runs) if is_alone else -1), [])
                run.append((number, piece.tokens))
        results: dict[int, Tensor] = {}
        checks = []
        for (frame, _), run in runs.items():
            numbers, pieces = zip(*run, strict=True)
            embeds, check = self._engines.run(frame, partial(laid_out, prompts=pieces))
            checks.append(check)
            for number, rows in zip(numbers, embeds.to(options.device), strict=True):
                results[number] = results[number] + rows if number in results else rows
        return [results[number] for number in range(len(prompts))], checks

    def write(
        self,
        whole: WholeModel,
        prompts: Sequence[Ids],
        sampling: Sampling,
        options: Options,
        watch: Watch | None = None,
    ) -> list[list[int]]:
        """Returns each prompt's new tokens, or raises `Unsupported`."""
        if options.precision == "fp8":
            raise Unsupported("text is generated, and FP8 only encodes")
        if not all(0 <= min(ids) <= max(ids) < self.vocabulary for ids in prompts):
            raise Flux2TEError(f"the prompt has a token that {whole.name} lacks")
        # A host's limit may be far more than will be written.
        left = max(whole.context - max(map(len, prompts)), 1)
        sampling = replace(sampling, max_new_tokens=min(sampling.max_new_tokens, left))
        with self._lock:
            self._engines.prepare(options, self.taps)
            try:
                written = self._engines.write(whole, prompts, sampling, watch)
            except BaseException as error:  # such as a cancel. Its frames hold the whole model.
                for each in filter(None, (error, error.__context__)):
                    traceback.clear_frames(each.__traceback__)
                raise
            finally:
                if options.device.startswith("cuda"):
                    torch.cuda.empty_cache()
        if any(ids[-1] not in sampling.stops for ids in written):
            limit = sampling.max_new_tokens
            log.warning(
                "the generated text is unfinished: it reached its limit of %d tokens", limit
            )
        return written

    @property
    def depth(self) -> int:
        """How many layers the states that have been asked for need."""
        return max(self.taps, default=0)

    @property
    def is_on_device(self) -> bool:
        return self._engines.is_on_device

    def resident_matrix(self, name: str) -> Tensor | None:
        """Returns the engine's own copy of a matrix, if any. It must only be read."""
        with self._lock:
            return self._engines.resident_matrix(name)

    def leave_device(self) -> None:
        with self._lock:
            self._engines.leave_device()

    def unload(self) -> None:
        with self._lock:
            self._remembered.clear()
            self._engines.unload()
