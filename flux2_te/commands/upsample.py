"""`flux2-te upsample`."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import typer

from flux2_te.checkpoint.opening import open_checkpoint
from flux2_te.commands.flags import flag, switch, with_model_flags
from flux2_te.commands.inputs import Inputs
from flux2_te.config.chats import INSTRUCTION, TOP_K, TOP_P, chat_for, instruction_for, sampling_for
from flux2_te.config.options import Options, user_path
from flux2_te.errors import Flux2TEError, naming_read_errors, printable, warn
from flux2_te.jobs.rewriting import announce_seed, new_seed, rewrite_all, start_decoder
from flux2_te.outputs.rewrites import CaptionFiles, Destination, JsonLines, print_for_encode
from flux2_te.prompts.prompt import Prompt
from flux2_te.prompts.read import read_prompts
from flux2_te.prompts.reading import Reading, caption_ending
from flux2_te.spec import Spec, resolve, settle_recipe
from flux2_te.text.upsampling import Upsampling
from flux2_te.tokenizer.rewrites import Rewrite, one_line, spelling_in
from flux2_te.tokenizer.tokens import quote


@contextmanager
def _typing() -> Iterator[Callable[[str], None]]:
    """Yields a call that shows what a growing text has gained, and ends the line afterwards."""
    shown = ""

    def show(text: str) -> None:
        nonlocal shown
        line = one_line(text)
        if not line.startswith(shown):  # its start was reasoning, or a word was put before it
            print()
            shown = ""
        print(printable(line.removeprefix(shown)), end="", flush=True)
        shown = line

    try:
        yield show
    finally:
        print()


def _print_one(spec: Spec, upsampling: Upsampling, prompt: str) -> None:
    rewrites = [Rewrite(prompt)]
    decoder = start_decoder(spec, upsampling) if upsampling.wanted else None
    if decoder and sys.stdout.isatty():
        with _typing() as show:
            upsampling.generate(decoder, rewrites.__setitem__, so_far=show)
            show(rewrites[0].text)
    else:
        if decoder:
            upsampling.generate(decoder, rewrites.__setitem__)
        print_for_encode(one_line(rewrites[0].text) + "\n")
    upsampling.warn_of_faults(rewrites, [quote(prompt)], 1)


def _destination(
    inputs: Inputs, prompts: list[Prompt], output: str | None, ending: str | None, overwrite: bool
) -> Destination:
    path = user_path(output) if output else None
    is_folder = bool(path and (path.is_dir() or str(output).endswith(("/", os.sep))))
    if not (is_folder or ending):
        return JsonLines(prompts, path, overwrite)
    if path and not is_folder:
        raise Flux2TEError(f"with --output-ext, -o must be a folder. End {output} with /")
    if len(inputs.files) != 1:
        raise Flux2TEError("to write caption files, give one folder as --file")
    return CaptionFiles(prompts, Path(inputs.files[0]), inputs.reading, path, ending, overwrite)


def _resolve(options: Options) -> Spec:
    """Names the recipe, which settles the pad token and the template. They play no part here."""
    with naming_read_errors():
        checkpoint = open_checkpoint(options.model_name)
        recipe = settle_recipe(options, checkpoint)
    return resolve(replace(options, recipe=recipe.name), checkpoint)


def _read_system(file: str | None, encoding: str | None) -> str:
    if file is None:
        return INSTRUCTION
    if user_path(file).is_dir():
        raise Flux2TEError(f"--system {file} is a folder. Name the instruction's file")
    return read_prompts(file, Reading("whole", encoding=encoding))[0].text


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
        "PATH",
        "A .jsonl file, or DIR/ for a folder's captions. By default stdout.",
        "--output",
        "-o",
    ),
    output_ext: str | None = flag(
        "ENDING", "Write a folder's captions with this ending, beside the originals or under -o."
    ),
    overwrite: bool = switch("--overwrite", "Replace files that exist."),
    keep: list[str] | None = flag(
        "WORD", "A word, such as a trigger, that a rewrite must have if its prompt has it."
    ),
    think: bool | None = typer.Option(
        None,
        "--think/--no-think",
        help="Let Qwen reason first. By default it does if the instruction says to think.",
    ),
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
    max_new_tokens: int | None = flag(
        "N", "The most tokens of a rewrite. By default 512, or 2048 with thinking."
    ),
) -> None:
    """Rewrite prompts as longer ones with the encoder's own weights, and print them."""
    reading = Reading(
        input_format, column, id_column, header_line, delimiter, encoding, caption_ext
    )
    if (prompt is None) != bool(file):
        raise Flux2TEError("give either one PROMPT or --file")
    inputs = Inputs(prompt, file or [], reading, None)
    prompts = inputs.read(None)
    ending = caption_ending(output_ext, "--output-ext")
    destination = _destination(inputs, prompts, output, ending, overwrite)
    system_text = _read_system(system, encoding)
    spec = _resolve(options)
    instruction = instruction_for(spec.recipe, system_text, think, keep or ())
    for word in instruction.keep:
        if not any(spelling_in(each.text, word) for each in prompts):
            warn(f"--keep {quote(word)} changes nothing, since no prompt has that word")
    sampling = sampling_for(
        chat_for(spec.recipe, spec.config),
        instruction,
        max_new_tokens,
        temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        presence_penalty=presence_penalty,
    )
    if prompt is None or output:
        return rewrite_all(spec, prompts, instruction, sampling, seed, destination)
    sampling = replace(sampling, seed=new_seed() if seed is None else seed)
    upsampling = Upsampling(spec, [prompt], instruction, sampling)
    if seed is None:
        announce_seed(sampling)
    _print_one(spec, upsampling, prompt)
