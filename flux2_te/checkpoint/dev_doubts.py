"""What cannot be known of dev's tokenizer from the files at hand, said when it is used."""

from pathlib import Path

from flux2_te.checkpoint.base import Checkpoint
from flux2_te.checkpoint.files import read_json
from flux2_te.errors import warn


def warn_of_stand_in(origin: str) -> None:
    if origin.startswith("inside ") or Path(origin).name.startswith("tekken"):
        warn(
            f"the tekken tokenizer {origin} stands in for dev's tokenizer.json, and may split "
            "some words otherwise. To be sure of diffusers' ids, pass that file with --tokenizer"
        )


def warn_of_pad_side(checkpoint: Checkpoint, origin: str) -> None:
    path = checkpoint.beside_tokenizer(origin, "tokenizer_config.json")
    side = path and read_json(path).get("padding_side")
    if side != "left":
        says = f"{path} pads on the {side}" if side else "no tokenizer config says where to pad"
        warn(
            f"dev is padded on the left, and {says}: diffusers may then pad on the right. "
            "Choose with --pad-side left or --pad-side right"
        )
