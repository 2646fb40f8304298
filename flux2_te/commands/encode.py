"""`flux2-te encode`."""

from pathlib import Path
from typing import Annotated

import typer

from flux2_te.commands import flags
from flux2_te.errors import Flux2TEError
from flux2_te.jobs.stacked import encode_stacked
from flux2_te.options import Options, parse_layers
from flux2_te.prompts.prompt import Prompt
from flux2_te.prompts.text import read_prompts
from flux2_te.recipes import MAX_LENGTH
from flux2_te.tokenizer import check_prompt


def encode(
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="One prompt, taken as it is.")
    ] = None,
    file: Annotated[
        Path | None, typer.Option(metavar="PATH", help="A text file with one prompt a line.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="PATH",
            help="A .safetensors or .npy file. By default a new name in the working folder.",
        ),
    ] = None,
    model: flags.Model = None,
    tokenizer: flags.Tokenizer = None,
    recipe: flags.Recipe = None,
    layers: flags.Layers = None,
    max_length: flags.MaxLength = MAX_LENGTH,
    batch_size: flags.BatchSize = None,
    device: flags.Device = "auto",
    backend: flags.Backend = "auto",
    precision: flags.Precision = "auto",
    dtype: flags.Dtype = None,
) -> None:
    """Encode prompts, write their embeddings, and print the path."""
    options = Options(
        model=model,
        tokenizer=tokenizer,
        recipe=recipe,
        layers=parse_layers(layers),
        max_length=max_length,
        batch_size=batch_size,
        device=device,
        backend=backend,
        precision=precision,
        dtype=dtype,
    )
    if prompt is not None and file is None:
        check_prompt(prompt, "the prompt")
        prompts, name_after = [Prompt(prompt, "the prompt")], prompt
    elif file is not None and prompt is None:
        prompts, name_after = read_prompts(file), file.stem
    else:
        raise Flux2TEError("give either one PROMPT or --file")
    print(encode_stacked(prompts, options, output, name_after))
