"""`flux2-te install-comfyui`."""

from pathlib import Path

import typer

from flux2_te.config.options import user_path
from flux2_te.errors import Flux2TEError, printable
from flux2_te.outputs.atomic import naming_errors

_NODE = b"from flux2_te.comfyui import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS\n"


def install_comfyui(
    folder: str = typer.Argument(..., metavar="FOLDER", help="ComfyUI's, or its portable build's."),
) -> None:
    """Add the node to ComfyUI, from this installation. Run this with ComfyUI's own Python."""
    places = [user_path(folder) / name for name in ("custom_nodes", "ComfyUI/custom_nodes")]
    nodes = next(filter(Path.is_dir, places), None)
    if nodes is None:
        raise Flux2TEError(f"{folder} is not ComfyUI's folder: it has no custom_nodes")
    root = nodes / "flux2-te"
    node = root / "__init__.py"
    with naming_errors(root):
        if node.exists() and node.read_bytes() != _NODE:
            raise Flux2TEError(f"{node} was not written by flux2-te, and is not replaced")
        root.mkdir(exist_ok=True)
        node.write_bytes(_NODE)
    print(printable(str(root)))
