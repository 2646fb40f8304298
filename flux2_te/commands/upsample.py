"""`flux2-te upsample`."""

import json
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import typer

from flux2_te.commands.flags import flag, switch, with_model_flags
from flux2_te.commands.inputs import Inputs
from flux2_te.config.chats import INSTRUCTION, MAX_NEW_TOKENS, TOP_K, TOP_P, chat_for
from flux2_te.config.options import Options, user_path
from flux2_te.config.sampling import Sampling
from flux2_te.errors import Flux2TEError, log, printable
from flux2_te.jobs.progress import progress
from flux2_te.outputs.atomic import naming_errors, open_output, open_unused_name
from flux2_te.prompts.prompt import Prompt
from flux2_te.prompts.read import read_prompts
from flux2_te.prompts.reading import Reading
from flux2_te.runtime.start import start_job
from flux2_te.runtime.upsampling import Upsampling, one_line
from flux2_te.spec import resolve


@contextmanager
def _typing() -> Iterator[Callable[[str], None]]:
    """Yields a call that shows what a growing text has gained, and ends the line afterwards."""
    shown = 0

    def show(text: str) -> None:
        nonlocal shown
        line = one_line(text)
        print(printable(line[shown:]), end="", flush=True)
        shown = len(line)

    try:
        yield show
    finally:
        print()


def _records(prompts: list[Prompt], texts: list[str]) -> str:
    pairs = zip(prompts, texts, strict=True)
    records = ({"id": old.id, "prompt": new, "original": old.text} for old, new in pairs)
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


@contextmanager
def _keeping_finished(
    request: Upsampling, prompts: list[Prompt]
) -> Iterator[Callable[[int, list[int]], None]]:
    """Yields a call that counts a finished rewrite. If the block stops, those get their own file.

    The real output stays as it was, so that nothing takes a part for the whole.
    """
    finished: dict[int, list[int]] = {}

    def note(number: int, ids: list[int]) -> None:
        finished[number] = ids
        advance(1)

    try:
        with progress(len(prompts)) as advance:
            yield note
    except BaseException:
        if numbers := sorted(finished):
            texts = [one_line(request.rewrite(n, finished[n])) for n in numbers]
            with open_unused_name("rewrites so far", ".jsonl") as kept, naming_errors(kept.path):
                kept.file.write(_records([prompts[n] for n in numbers], texts).encode())
            log.warning("%d of %d rewrites are done, in %s", len(texts), len(prompts), kept.path)
        raise


def _check_output(path: Path, overwrite: bool) -> None:
    if path.suffix.lower() != ".jsonl":
        raise Flux2TEError(f"-o {path} must end in .jsonl")
    if path.is_file() and not overwrite:
        raise Flux2TEError(f"{path} exists. Choose another name, or pass --overwrite")


@with_model_flags("layers", "max_length", "dtype", "pad_side")
def upsample(
    options: Options,
    prompt: str | None = typer.Argument(None, metavar="PROMPT", help="One prompt to rewrite."),
    file: list[str] | None = flag(
        "PATH", "Prompts, as for encode. Their rewrites are JSON lines, with their ids."
    ),
    input_format: str | None = flag("NAME", "How to read --file, as for encode."),
    column: str | None = flag("NAME|N", "A table's prompts, as for encode."),
    id_column: str | None = flag("NAME|N", "A table's ids, as for encode."),
    header_line: int | None = flag("N", "The line that holds a table's header, from 1."),
    delimiter: str | None = flag("CHAR", "What separates a table's cells: , ; | or tab."),
    encoding: str | None = flag("NAME", "Of input files that have no BOM. By default utf-8."),
    caption_ext: str | None = flag("ENDING", "Of caption files in folders. By default txt."),
    output: str | None = flag(
        "FILE", "A .jsonl file to write, in place of stdout.", "--output", "-o"
    ),
    overwrite: bool = switch("--overwrite", "Replace that file if it exists."),
    system: str | None = flag("FILE", "The instruction, in place of the built-in one."),
    temperature: float | None = flag(
        "T", "0 always takes the likeliest token. By default 0.7, or 0.15 for dev."
    ),
    top_k: int = flag("N", "Choose among this many tokens. 0 is all.", default=TOP_K),
    top_p: float = flag("P", "Choose among the tokens that make up this share.", default=TOP_P),
    min_p: float = flag("P", "Leave out tokens under this share of the likeliest.", default=0.0),
    repetition_penalty: float = flag("X", "Above 1, avoid any earlier token.", default=1.0),
    presence_penalty: float = flag("X", "Above 0, avoid the tokens written so far.", default=0.0),
    seed: int | None = flag("N", "The same seed gives the same text. By default a new one."),
    max_new_tokens: int = flag("N", "The most tokens of a rewrite.", default=MAX_NEW_TOKENS),
) -> None:
    """Rewrite prompts as longer ones with the encoder's own weights, and print them."""
    reading = Reading(
        input_format, column, id_column, header_line, delimiter, encoding, caption_ext
    )
    if (prompt is None) != bool(file):
        raise Flux2TEError("give either one PROMPT or --file")
    if path := output and user_path(output):
        _check_output(path, overwrite)
    prompts, instruction = Inputs(prompt, file or [], reading, None).read(None), INSTRUCTION
    if system is not None:
        if user_path(system).is_dir():
            raise Flux2TEError(f"--system {system} is a folder. Name the instruction's file")
        instruction = read_prompts(system, Reading("whole", encoding=encoding))[0].text
    spec = resolve(options, local=True)
    sampling = Sampling(
        max_new_tokens,
        chat_for(spec.recipe, spec.config).temperature if temperature is None else temperature,
        top_k,
        top_p,
        min_p,
        repetition_penalty,
        presence_penalty,
        secrets.randbelow(10**6) if seed is None else seed,
    )
    request = Upsampling(spec, [each.text for each in prompts], instruction, sampling)
    if seed is None and sampling.temperature:
        log.info("to write the same again, pass --seed %d", sampling.seed)
    with ExitStack() as stack:
        pending = stack.enter_context(open_output(path)) if path else None
        engine = start_job(request.spec, len(prompts))
        from flux2_te.runtime.decoder import Decoder

        decoder, is_typed = Decoder(engine), not (file or path) and sys.stdout.isatty()
        if is_typed:
            with _typing() as show:
                written = request.write(decoder, so_far=show)
                if not request.text_of(written[0]).strip():
                    show(prompts[0].text)  # which is kept
        else:
            with _keeping_finished(request, prompts) as note:
                written = request.write(decoder, ended=note)
        texts = list(map(one_line, request.texts(written)))
        if pending:
            with naming_errors(pending.path):
                pending.file.write(_records(prompts, texts).encode())
    if path:
        print(printable(str(path)))
    elif not is_typed:
        text = _records(prompts, texts) if file else texts[0] + "\n"
        # A pipe gets UTF-8, which `encode` reads, whatever the system's code page.
        typer.echo(printable(text) if sys.stdout.isatty() else text.encode(), nl=False)
