"""`upsample`'s job on many prompts. No finished rewrite is lost, however the job ends."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from flux2_te.config.chats import Instruction
from flux2_te.config.sampling import Sampling
from flux2_te.engine.session import Session
from flux2_te.errors import log
from flux2_te.jobs.progress import progress
from flux2_te.outputs.inputs import noted
from flux2_te.outputs.rewrite_journal import RewriteJournal
from flux2_te.outputs.rewrites import Destination
from flux2_te.prompts.prompt import Prompt
from flux2_te.spec import Spec
from flux2_te.text.upsampling import Upsampling
from flux2_te.tokenizer.rewrites import Rewrite, one_line

if TYPE_CHECKING:
    from flux2_te.engine.decoder import Decoder


def new_seed() -> int:
    return secrets.randbelow(10**6)


def announce_seed(sampling: Sampling) -> None:
    if sampling.temperature:
        log.info("to write the same again, pass --seed %d", sampling.seed)


def start_decoder(spec: Spec, upsampling: Upsampling) -> "Decoder":
    return upsampling.load(Session(spec.weights, spec.options.run_settings(), owns_process=True))


def _write_the_rest(
    spec: Spec, upsampling: Upsampling, done: set[int], ended: Callable[[int, Rewrite], None]
) -> None:
    left = len(set(upsampling.wanted) - done)
    if done:
        log.info("an earlier run finished %d rewrites, and %d are left", len(done), left)
    if not left:
        return
    decoder = start_decoder(spec, upsampling)
    with progress(left) as advance:

        def count(number: int, rewrite: Rewrite) -> None:
            ended(number, rewrite)
            advance(1)

        upsampling.generate(decoder, count, done)


def rewrite_all(
    spec: Spec,
    prompts: Sequence[Prompt],
    instruction: Instruction,
    sampling: Sampling,
    seed: int | None,
    destination: Destination,
) -> None:
    sources = {prompt.source for prompt in prompts if prompt.source}
    job = [
        [destination.name, sorted(noted(source, destination.folder) for source in sources)],
        [spec.fingerprint, spec.tokenize.sha256, spec.options.precision],
        [asdict(instruction), asdict(sampling)],
    ]
    journal = RewriteJournal(destination.folder, job, seed, new_seed())
    sampling = replace(sampling, seed=journal.seed)
    upsampling = Upsampling(spec, [prompt.text for prompt in prompts], instruction, sampling)
    finished = journal.finished(prompts)
    empty = set(range(len(prompts))).difference(upsampling.wanted)
    unchanged = {number: Rewrite(prompts[number].text) for number in empty}
    destination.prepare(finished | unchanged)
    if seed is None:
        announce_seed(sampling)

    def keep(number: int, rewrite: Rewrite) -> None:
        if not rewrite.is_missing:
            rewrite = rewrite._replace(text=one_line(rewrite.text))
        journal.add(prompts[number], rewrite)
        finished[number] = rewrite

    journal.begin()
    try:
        _write_the_rest(spec, upsampling, set(finished), keep)
        rewrites = [rewrite for _, rewrite in sorted((finished | unchanged).items())]
        destination.write(rewrites)
    except BaseException:
        if len(journal):
            done = f"{len(finished):,} of {len(upsampling.wanted):,} rewrites are done and kept"
            log.warning("%s. The same command finishes the job", done)
        else:
            journal.delete()
        raise
    journal.delete()
    upsampling.warn_of_faults(rewrites, [prompt.id for prompt in prompts], 1)
