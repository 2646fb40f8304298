"""The flags that choose a model and how it runs, shared by the commands."""

from typing import Annotated

from typer import Option

Model = Annotated[
    str | None,
    Option(
        metavar="NAME|PATH",
        help="klein-4b (the default), klein-9b, tiny, a hub id, or a diffusers or transformers "
        "folder. Also read from FLUX2_TE_MODEL.",
    ),
]
Tokenizer = Annotated[
    str | None,
    Option(metavar="PATH", help="A tokenizer.json or its folder, in place of the model's own."),
]
Recipe = Annotated[
    str | None,
    Option(metavar="klein", help="Template, layers and padding. A Qwen3 checkpoint gets klein."),
]
Layers = Annotated[
    str | None,
    Option(metavar="N,N,...", help="Hidden layers to join, in order. klein's are 9,18,27."),
]
MaxLength = Annotated[int, Option(metavar="N", help="Rows for each prompt.")]
BatchSize = Annotated[
    int | None,
    Option(metavar="N", help="Prompts in one pass. By default up to 16 on a GPU, 4 elsewhere."),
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
