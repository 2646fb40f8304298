"""An embedder whose model runs in this process. torch is imported when the model first loads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from flux2_te.config.chats import Instruction
from flux2_te.config.sampling import Sampling
from flux2_te.engine.session import Session
from flux2_te.engine.start import prepare_to_import_torch
from flux2_te.spec import Spec
from flux2_te.text.embedder import Advance, Embedder, Encoded, Write
from flux2_te.text.requests import RequestMaker
from flux2_te.text.upsampling import Upsampling
from flux2_te.text.writing import Writers
from flux2_te.tokenizer.rewrites import Rewrite
from flux2_te.tokenizer.tokens import quote

if TYPE_CHECKING:
    from flux2_te.engine.engine import Engine


class LocalEmbedder(Embedder):
    def __init__(
        self, spec: Spec, prompt_count: int | None = None, owns_process: bool = False
    ) -> None:
        """`prompt_count` is a job's, where that is known. `owns_process` is as for `Session`."""
        super().__init__(spec)
        self.session = Session(spec.weights, spec.options.run_settings(), owns_process=owns_process)
        self.make_request = RequestMaker(spec)
        self._workload = spec.workload(prompt_count)
        self._writers = Writers()

    @classmethod
    def loaded(
        cls, spec: Spec, prompt_count: int | None = None, owns_process: bool = False
    ) -> LocalEmbedder:
        embedder = cls(spec, prompt_count, owns_process)
        embedder.load()
        return embedder

    def engine(self) -> Engine:
        """Returns the engine for this spec, which is loaded if need be."""
        engine = self.session.engine(self._workload)
        plan = engine.plan
        options = self.spec.options
        settled = (plan.device, plan.precision, plan.dtype)
        if (options.device, options.precision, options.dtype) != settled:
            self.spec = self.spec.using(
                device=plan.device, precision=plan.precision, dtype=plan.dtype
            )
        return engine

    def load(self) -> None:
        with self.session.turn():
            engine = self.engine()
            from flux2_te.engine.gpu_errors import LOADING_ADVICE, explaining_gpu_errors

            with explaining_gpu_errors(LOADING_ADVICE):  # FP8 reads its weights a second time here
                engine.use_prefix(self.make_request.prefix, self.make_request.states)

    def unload(self) -> None:
        self.session.unload()

    def encode(self, texts: Sequence[str], variant: Spec | None = None) -> Encoded:
        with self.session.turn():
            engine = self.engine()
            from flux2_te.text.stacking import encode_to_tensor

            if variant is None or variant.tokenize is self.spec.tokenize:
                return encode_to_tensor(engine, self.spec, self.make_request, texts)
            return encode_to_tensor(engine, variant, RequestMaker(variant), texts)

    def stream(self, texts: Sequence[str], write: Write, advance: Advance = lambda _: None) -> None:
        with self._writers.writing(texts, write, advance) as writing, self.session.turn():
            engine = self.engine()
            prompts = self.spec.tokenize.in_steps(writing.distinct_texts, engine.plan.batch_size)
            writing.launch(engine, map(self.make_request, prompts))

    def upsample(
        self, texts: Sequence[str], instruction: Instruction, sampling: Sampling
    ) -> list[str]:
        upsampling = Upsampling(self.spec, texts, instruction, sampling)
        rewrites = [Rewrite(text) for text in texts]
        if upsampling.wanted:
            with self.session.turn():
                upsampling.generate(upsampling.load(self.session), rewrites.__setitem__)
        upsampling.warn_of_faults(rewrites, [quote(text) for text in texts], 3)
        return [rewrite.text for rewrite in rewrites]

    def check_unchanged(self) -> None:
        """A load refuses files that have changed since the spec was made."""


def settle_precision(spec: Spec) -> str:
    """Returns what `auto` means on this machine. The card is not opened, so it may be full."""
    if spec.options.precision != "auto":
        return spec.options.precision
    prepare_to_import_torch(spec.options.run_settings())
    from flux2_te.planning.machine import probe

    return spec.plan(probe(spec.options.device, idle=True)).precision
