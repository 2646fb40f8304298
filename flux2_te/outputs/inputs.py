"""How an output notes the input that it was made from.

A job changes only what the same input wrote, so outputs name their inputs. In memory an input is
its absolute path. Outputs are moved and shared, so on the disk it is a path from the output's
folder, or from `~` where that path would spell out the user's home folder.
"""

import os
from pathlib import Path


def noted(source: str, folder: Path) -> str:
    """The form of the input `source` that an output in `folder` stores."""
    path = Path(source)
    root = folder.resolve()
    home = Path(os.path.expanduser("~")).resolve()  # noqa: PTH111 (Path.home raises without one)
    if path.is_relative_to(home) and not root.is_relative_to(home):
        return f"~/{path.relative_to(home).as_posix()}"
    if path.anchor != root.anchor:  # another drive
        return source
    return f"./{Path(os.path.relpath(path, root)).as_posix()}"


def located(note: str, folder: Path) -> str | None:
    """The absolute path that `noted` stored. None for a note that names no file, such as stdin."""
    path = os.path.expanduser(note)  # noqa: PTH111
    if "\0" in path or not (note.startswith("./") or os.path.isabs(path)):  # noqa: PTH117
        return None
    return str((folder.resolve() / path).resolve())
