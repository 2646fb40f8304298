"""The commands, gathered into one program."""

from typing import Any

import typer

from flux2_te.commands.bench import bench
from flux2_te.commands.encode import encode
from flux2_te.commands.help import GroupedHelp, examples
from flux2_te.commands.inspect import inspect
from flux2_te.commands.install_ai_toolkit import install_ai_toolkit
from flux2_te.commands.install_comfyui import install_comfyui
from flux2_te.commands.quantize import quantize
from flux2_te.commands.run import run
from flux2_te.commands.serve import serve
from flux2_te.commands.upsample import upsample
from flux2_te.commands.verify import verify
from flux2_te.version import VERSION

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_COMMANDS: list[tuple[Any, str, str]] = [  # each with its line in the list, and its examples
    (
        run,
        "Run a trainer or a script, with us as its text encoder.",
        examples(
            "run --gpu-memory none run.py config/my_lora.yaml",
            "run simpletuner train",
            "run accelerate launch train.py --rank 16",
        ),
    ),
    (
        encode,
        "Turn prompts into embeddings, in files or a trainer's cache.",
        examples(
            'encode "a red fox" -o fox.safetensors',
            "encode --file captions.csv -o cache/ --dry-run",
            "encode --trainer-config dataset.toml --model klein-9b",
        ),
    ),
    (
        upsample,
        "Rewrite prompts as longer ones, with the encoder's weights.",
        examples(
            'upsample "a red fox" --seed 1',
            "upsample --file ideas.txt -o prompts.jsonl",
            "upsample --file photos/ --output-ext long --keep ohwx",
        ),
    ),
    (serve, "Keep the encoder loaded, behind an HTTP address.", examples("serve --port 8000")),
    (inspect, "Describe a model, a file, a folder or a cache.", examples("inspect klein-4b")),
    (
        verify,
        "Compare our embeddings with transformers'.",
        examples("verify --precision fp8", "verify cache/"),
    ),
    (bench, "Time the kernels and whole prompts.", examples("bench --peers --plot speed.png")),
    (
        quantize,
        "Write a model as one INT8 file of half the size.",
        examples("quantize --model qwen_3_4b.safetensors -o qwen_3_4b_int8.safetensors"),
    ),
    (install_comfyui, "Add our node to ComfyUI.", examples("install-comfyui ~/ComfyUI")),
    (
        install_ai_toolkit,
        "Be the text encoder of the jobs that ai-toolkit's page starts.",
        examples("install-ai-toolkit ~/ai-toolkit --gpu-memory none"),
    ),
]
for command, summary, epilog in _COMMANDS:
    settings = {"allow_interspersed_args": command is not run}  # a script's flags are its own
    app.command(cls=GroupedHelp, short_help=summary, epilog=epilog, context_settings=settings)(
        command
    )


def _print_version(asked: bool) -> None:
    if asked:
        print(f"flux2-te {VERSION}")
        raise typer.Exit


@app.callback()
def _root(
    version: bool = typer.Option(
        False, "--version", callback=_print_version, is_eager=True, help="Print the version."
    ),
) -> None:
    """Turn prompts into FLUX.2 prompt embeddings."""
