"""`upsample`'s job on many prompts. No finished rewrite is lost, however the job ends."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from flux2_te.config.chats import Instruction
from flux2_te.config.sampling import Sampling
from flux2_te.errors import log
from flux2_te.jobs.progress import progress
from flux2_te.outputs.inputs import noted
from flux2_te.outputs.rewrite_journal import RewriteJournal
from flux2_te.outputs.rewrites import Destination
from flux2_te.prompts.prompt import Prompt
from flux2_te.runtime.start import start_job
from flux2_te.runtime.upsampling import Upsampling
from flux2_te.spec import Spec
from flux2_te.tokenizer.rewrites import Rewrite, one_line

if TYPE_CHECKING:
    from flux2_te.runtime.decoder import Decoder


def new_seed() -> int:
    return secrets.randbelow(10**6)


def announce_seed(sampling: Sampling) -> None:
    if sampling.temperature:
        log.info("to write the same again, pass --seed %d", sampling.seed)


def start_decoder(request: Upsampling) -> "Decoder":
    engine = start_job(request.spec, len(request.wanted))
    from flux2_te.runtime.decoder import Decoder

    return Decoder(engine)


def _write_the_rest(
    request: Upsampling, done: set[int], ended: Callable[[int, Rewrite], None]
) -> None:
    left = len(set(request.wanted) - done)
    if done:
        log.info("an earlier run finished %d rewrites, and %d are left", len(done), left)
    if not left:
        return
    decoder = start_decoder(request)
    with progress(left) as advance:

        def count(number: int, rewrite: Rewrite) -> None:
            ended(number, rewrite)
            advance(1)

        request.write(decoder, count, done)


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
    request = Upsampling(spec, [prompt.text for prompt in prompts], instruction, sampling)
    finished = journal.finished(prompts)
    empty = set(range(len(prompts))).difference(request.wanted)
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
        _write_the_rest(request, set(finished), keep)
        rewrites = [rewrite for _, rewrite in sorted((finished | unchanged).items())]
        destination.write(rewrites)
    except BaseException:
        if len(journal):
            done = f"{len(finished):,} of {len(request.wanted):,} rewrites are done and kept"
            log.warning("%s. The same command finishes the job", done)
        else:
            journal.delete()
        raise
    journal.delete()
    request.warn_of_faults(rewrites, [prompt.id for prompt in prompts], 1)
