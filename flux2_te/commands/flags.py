"""The flags that choose a model and how it runs, shared by the commands."""

from dataclasses import fields
from typing import Annotated, Any

from typer import Option

from flux2_te.config.options import Options, parse_layers, parse_size

Model = Annotated[
    str | None,
    Option(
        metavar="NAME|PATH",
        help="klein-4b (the default), klein-9b, dev, tiny, a hub id, a diffusers or transformers "
        "folder, or a .safetensors or .gguf file. Also read from FLUX2_TE_MODEL.",
    ),
]
Tokenizer = Annotated[
    str | None,
    Option(metavar="PATH", help="A tokenizer.json or its folder, in place of the model's own."),
]
Recipe = Annotated[
    str | None,
    Option(
        metavar="klein|dev", help="Template, layers and padding. Qwen3 gets klein, Mistral dev."
    ),
]
Layers = Annotated[
    str | None,
    Option(
        metavar="N,N,...", help="Hidden layers to join, in order. klein: 9,18,27. dev: 10,20,30."
    ),
]
MaxLength = Annotated[int, Option(metavar="N", help="Rows for each prompt.")]
BatchSize = Annotated[
    int | None,
    Option(metavar="N", help="Prompts in one pass. By default, what pays and fits."),
]
Device = Annotated[str, Option(metavar="auto|cpu|mps|cuda[:N]", help="Where to run.")]
Backend = Annotated[str, Option(metavar="auto|triton|torch", help="Whose kernels to run.")]
Precision = Annotated[
    str,
    Option(
        metavar="auto|bf16|fp32|fp8",
        help="The arithmetic. auto is bf16 on a GPU that has it, and fp32 elsewhere.",
    ),
]
Dtype = Annotated[
    str | None,
    Option(
        metavar="bf16|fp16|fp32",
        help="What is stored. By default bf16 in .safetensors, fp32 in .npy.",
    ),
]
MaxMemory = Annotated[
    str | None,
    Option(
        metavar="SIZE", help="GPU memory to use at most, as in 6GiB. What does not fit is streamed."
    ),
]


def options_from(given: dict[str, Any]) -> Options:
    """Options from a command's arguments, of which it takes those that it knows."""
    values = {field.name: given[field.name] for field in fields(Options) if field.name in given}
    values["layers"] = parse_layers(values.get("layers"))
    values["max_memory"] = parse_size(values.get("max_memory"))
    return Options(**values)
