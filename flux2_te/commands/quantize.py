"""`flux2-te quantize`."""

import shutil
from pathlib import Path

from flux2_te.checkpoint.opening import open_checkpoint
from flux2_te.commands.flags import flag, switch
from flux2_te.config.options import Options, user_path
from flux2_te.errors import Flux2TEError, log, naming_read_errors, printable, size_text, warn
from flux2_te.jobs.progress import progress
from flux2_te.outputs.atomic import naming_errors, open_output
from flux2_te.quantize.contents import check_settings, other_tensors, provenance_of, tekken_of


def _check_output(path: Path, overwrite: bool) -> None:
    if path.suffix.lower() != ".safetensors":
        raise Flux2TEError(f"-o {path} must end in .safetensors")
    if path.is_file() and not overwrite:
        raise Flux2TEError(f"{path} exists. Choose another name, or pass --overwrite")


def quantize(
    model: str = flag("PATH", "A preset, a hub id, a folder or a weight file, as for encode."),
    output: str = flag("FILE", "The .safetensors file to write.", "-o", "--output", default=...),
    overwrite: bool = switch("--overwrite", "Replace that file if it exists."),
) -> None:
    """Write a model as one INT8 file of about half the size, which ComfyUI reads too."""
    path = user_path(output)
    _check_output(path, overwrite)
    with naming_read_errors():
        checkpoint = open_checkpoint(Options(model).model_name)
        config = checkpoint.config
        check_settings(config, checkpoint.name)
        tensors = checkpoint.tensors(config.depth)
        others = other_tensors(checkpoint)
        tekken = tekken_of(checkpoint)
        metadata = provenance_of(checkpoint).metadata()
    sources = {file for stored in (*tensors.values(), *others.values()) for file in stored.files()}
    if path.exists() and any(map(path.samefile, sources)):
        raise Flux2TEError(f"{path} holds the weights that are being read. Choose another name")
    if checkpoint.notice:
        warn(checkpoint.notice)
    from flux2_te.quantize.writing import Int8File

    contents = Int8File(checkpoint, tensors, others, tekken, metadata)
    with open_output(path) as pending, naming_errors(path):
        free = shutil.disk_usage(path.parent).free
        if free < contents.size:
            raise Flux2TEError(
                f"{path} needs {size_text(contents.size)}, and its disk has {size_text(free)} free"
            )
        with progress(config.depth, "layers") as advance:
            contents.write(pending.file, lambda: advance(1))
    log.info("wrote %s", size_text(contents.size))
    print(printable(str(path)))
