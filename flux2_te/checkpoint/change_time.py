"""When a file last changed. Unlike its modification time, no program sets this one back."""

import sys
import time
from pathlib import Path

if sys.platform == "win32":
    import ctypes
    import msvcrt

    def change_time(path: Path) -> int:
        """Returns NTFS's change time, or the present if the disk keeps none."""
        basic = (ctypes.c_int64 * 5)()  # FILE_BASIC_INFO: created, read, written, changed, flags
        with path.open("rb") as file:
            handle = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno()))
            ctypes.windll.kernel32.GetFileInformationByHandleEx(handle, 0, basic, 40)
        return basic[3] or time.time_ns()

else:

    def change_time(path: Path) -> int:
        return path.stat().st_ctime_ns
