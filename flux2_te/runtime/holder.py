"""Holds a spec's engine, which can be given back and loads again when it is next needed."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from flux2_te.config.chats import Instruction
from flux2_te.config.options import Options
from flux2_te.config.sampling import Sampling
from flux2_te.errors import Flux2TEError
from flux2_te.runtime.start import start
from flux2_te.runtime.upsampling import Upsampling
from flux2_te.spec import Spec, resolve
from flux2_te.tokenizer.rewrites import Rewrite
from flux2_te.tokenizer.tokens import quote

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from flux2_te.runtime.decoder import Decoder
    from flux2_te.runtime.engine import Engine
    from flux2_te.runtime.weights.placement import HostCache


class EngineHolder:
    """Owns an engine, for one call at a time."""

    def __init__(self, spec: Spec, engine: Engine | None = None) -> None:
        self.spec = spec
        self._engine: Engine | None = None
        self._variant: Engine | None = None  # the last one with another length or template
        self._decoder: Decoder | None = None  # it and the engine take turns, and pass layers on
        self._decoder_prompts = 0  # how many it was planned for
        self._digests: dict[str, str] = {}  # so that untouched files are hashed once
        self._lock = threading.RLock()
        self._process = os.getpid()
        if engine:
            self._keep(engine)

    @classmethod
    def started(cls, spec: Spec) -> EngineHolder:
        """A holder whose model is loaded now, unless a service has it."""
        return cls(spec, None if spec.service else start(spec))

    def _keep(self, engine: Engine) -> Engine:
        """Keeps an engine and its settings, so that a later load gives the same values there."""
        self._engine = engine
        self.spec = engine.spec.using(device=engine.plan.device)
        return engine

    @property
    def device(self) -> torch.device:
        import torch

        asked = torch.device("cpu" if (name := self.spec.options.device) == "auto" else name)
        try:
            return torch.empty(0, device=asked).device
        except (AssertionError, RuntimeError):
            raise Flux2TEError(f"--device {name}: torch cannot use it here") from None

    def _turn(self) -> threading.RLock:
        """Returns the lock, which a forked child makes anew: it may have inherited a held one."""
        if self._process != os.getpid():
            if self.spec.options.device not in ("cpu", "auto"):
                raise Flux2TEError(
                    "an encoder on a GPU cannot be used in a forked child. Start workers with "
                    'multiprocessing_context="spawn", or share one through `flux2-te serve`'
                )
            import torch

            torch.set_num_threads(1)  # OpenMP would wait for ever for the parent's threads
            self._lock = threading.RLock()
            self._process = os.getpid()
            self._engine = self._variant = self._decoder = None
        return self._lock

    def engine(self) -> Engine:
        with self._turn():
            return self._engine or self._keep(start(self.spec, kept=self._give_way()))

    def _give_way(self) -> HostCache | None:
        """Drops what is loaded, and returns what the next engine can take over from it."""
        if (engine := self._decoder.engine if self._decoder else self._engine) is None:
            return None
        engine.weights.kept.take_over(engine.weights.layers)
        self._engine = self._variant = self._decoder = None
        return engine.weights.kept

    def upsample(
        self, texts: Sequence[str], instruction: Instruction, sampling: Sampling
    ) -> list[str]:
        with self._turn():
            request = Upsampling(self.spec, texts, instruction, sampling)
            rewrites = [Rewrite(text) for text in texts]
            if request.wanted:
                request.write(self._decoder_for(request), rewrites.__setitem__)
        request.warn_of_faults(rewrites, list(map(quote, texts)), 3)
        return [rewrite.text for rewrite in rewrites]

    def _decoder_for(self, request: Upsampling) -> Decoder:
        from flux2_te.runtime.decoder import Decoder

        count = len(request.wanted)
        if (
            self._decoder is None
            or self._decoder.engine.spec.length < request.spec.length
            or self._decoder_prompts < count
        ):
            self._decoder = Decoder(start(request.spec, count, self._give_way()))
            self._decoder_prompts = count
        return self._decoder

    def encode(
        self, texts: Sequence[str], spec: Spec | None = None
    ) -> tuple[list[int], list[Tensor]]:
        """Token counts, and the embeddings, mask and text ids. `spec` is a variant of its own."""
        from flux2_te.runtime.loop import from_service, on_device

        with self._turn():
            if self.spec.service:
                return from_service(self.spec, texts, self.device)
            engine = self.engine()
            if spec and spec.tokenize is not self.spec.tokenize:
                if not (self._variant and self._variant.spec.tokenize is spec.tokenize):
                    self._variant = engine.variant(spec)
                engine = self._variant
            return on_device(engine, texts)

    def write(self, texts: Sequence[str], write: Callable[[int, memoryview], None]) -> None:
        """Encodes `texts`, and calls `write` from threads with each one's number and bytes."""
        from flux2_te.runtime.pipeline import Pipeline

        with self._turn():
            if self.spec.service:
                return self.spec.service.encode(str(self.spec.options.dtype), texts, write)
            Pipeline(self.engine()).encode(texts, write)

    def unload(self) -> None:
        with self._turn():
            loaded = bool(self._engine or self._decoder)
            self._engine = self._variant = self._decoder = None
            if loaded:
                from flux2_te.runtime.release import release_memory

                release_memory()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the options and no weights. The copy opens the same files when it is used."""
        identity = self.spec.identity(self._digests)
        return _reopen, (self.spec.portable_options(), identity, dict(self._digests))


def _reopen(options: Options, identity: tuple[str, ...], digests: dict[str, str]) -> EngineHolder:
    spec = resolve(options)
    if spec.identity(digests) != identity:
        raise Flux2TEError(f"{options.model} has changed since this encoder was pickled")
    return EngineHolder(spec)
