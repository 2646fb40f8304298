"""What this system takes for a file's name."""

import os
import re
import sys

_DEVICE = re.compile(r"(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[1-9¹²³]) *(\..*)?", re.I | re.S)
_FORBIDDEN = re.compile(r'[<>:"|?*\\\x00-\x1f]')  # after a colon, NTFS would write a hidden stream


def is_device(name: str) -> bool:
    """Whether Windows keeps the name for a device, as it does `CON` with any ending."""
    return sys.platform == "win32" and bool(_DEVICE.fullmatch(name))


def name_problem(name: str) -> str | None:
    windows = sys.platform == "win32"
    if is_device(name):
        return "is the name of a device on Windows"
    found = _FORBIDDEN.search(name) if windows else re.search("\0", name)
    if found:
        return f"cannot be a file's name here, since it holds {found[0]!r}"
    units = name.encode("utf-16-le", "surrogatepass")[::2] if windows else os.fsencode(name)
    return "is too long for a file's name" if len(units) > 255 else None
