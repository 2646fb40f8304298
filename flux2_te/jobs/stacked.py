"""Prompts to one file, stacked in order and streamed to the disk."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from flux2_te.checkpoint.tensors import FileTensor
from flux2_te.errors import Flux2TEError
from flux2_te.jobs.progress import progress
from flux2_te.options import Options
from flux2_te.outputs.atomic import check_space, naming_errors, open_output, open_unused_name
from flux2_te.outputs.contents import Contents
from flux2_te.outputs.formats import FORMATS, Format
from flux2_te.prompts.prompt import Prompt
from flux2_te.spec import Spec, resolve
from flux2_te.startup import load_engine
from flux2_te.tokenizer import warn_if_cut


def _format_of(output: Path | None) -> Format:
    name = output.suffix.lower()[1:] if output else "safetensors"
    if name not in FORMATS:
        raise Flux2TEError(f"-o {output}: the name must end in .safetensors or .npy")
    return FORMATS[name]


def _refuse_overwriting_weights(output: Path, spec: Spec) -> None:
    shards = {tensor.path for tensor in spec.tensors.values() if isinstance(tensor, FileTensor)}
    if output.exists() and any(output.samefile(shard) for shard in shards):
        raise Flux2TEError(f"-o {output} would overwrite the model's own weights")


def encode_stacked(
    prompts: Sequence[Prompt], options: Options, output: Path | None, name_after: str
) -> Path:
    """Write `output`, or a new file named after `name_after`, and return its path."""
    kind = _format_of(output)
    dtype = kind.choose_dtype(options.dtype)
    options = replace(options, dtype=dtype)
    with open_output(output) if output else open_unused_name(name_after, kind.suffix) as pending:
        path, file = pending.path, pending.file
        spec = resolve(options)
        _refuse_overwriting_weights(path, spec)
        texts, counts = [prompt.text for prompt in prompts], []
        for first in range(0, len(texts), 1024):
            for index, tokens in enumerate(spec.tokenize(texts[first : first + 1024]), first):
                warn_if_cut(texts[index], tokens, prompts[index].where)
                counts.append(tokens.uncut)
        contents = Contents(spec, options.precision, dtype, texts, counts)
        check_space(
            path.parent, len(texts) * contents.prompt_bytes + sum(map(len, kind.preamble(contents)))
        )

        engine = load_engine(spec, options)
        from flux2_te.jobs.pipeline import encode_each

        with naming_errors(path):
            file.writelines(kind.preamble(replace(contents, precision=engine.plan.precision)))
        begin, turn = file.tell(), threading.Lock()

        def write(number: int, data: memoryview) -> None:
            with turn, naming_errors(path):
                file.seek(begin + number * len(data))
                file.write(data)

        with progress(len(texts)) as advance:
            encode_each(engine, texts, write, advance)
    return path
