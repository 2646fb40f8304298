"""Where a model's files are: in a folder, or in a hub repository and its cache."""

from pathlib import Path
from typing import Protocol

from flux2_te.checkpoint.hub import Hub, is_hub_id
from flux2_te.config.options import user_path
from flux2_te.errors import Flux2TEError

PRESETS = {
    "klein-4b": "black-forest-labs/FLUX.2-klein-4B",
    "klein-9b": "black-forest-labs/FLUX.2-klein-9B",
    "dev": "black-forest-labs/FLUX.2-dev",
}
OTHER_PRESETS = {  # each is its recipe's name too. A folder of that name goes first.
    "z-image": "Tongyi-MAI/Z-Image-Turbo",
    "flux3": "black-forest-labs/flux-3-image-klein",
    "krea-2": "krea/Krea-2-Raw",
    "qwen-image-2.1": "Qwen/Qwen-Image-2.1",
}


class Source(Protocol):
    name: str

    def find(self, *names: str) -> Path | None:
        """The first of these files that the model has, as a local path."""

    def find_unusual(self, name: str) -> Path | None:
        """The same, for a file that a published encoder needs no network to do without."""


class Folder:
    def __init__(self, root: Path) -> None:
        self.given = root.absolute()  # a link may lie in another pipeline than its target
        self.root = root.resolve()
        self.name = str(self.root)

    def find(self, *names: str) -> Path | None:
        return next((self.root / name for name in names if (self.root / name).is_file()), None)

    def find_unusual(self, name: str) -> Path | None:
        return self.find(name)


def open_source(model: str) -> Source:
    if model in PRESETS:
        return Hub(PRESETS[model])
    path = user_path(model)
    if model and path.is_dir():
        return Folder(path)
    if model in OTHER_PRESETS or is_hub_id(model):
        return Hub(OTHER_PRESETS.get(model, model))
    raise Flux2TEError(
        f"--model {model!r} is not a file, a folder, a hub id (owner/name), "
        f"or one of {', '.join(PRESETS | OTHER_PRESETS)} and tiny"
    )
