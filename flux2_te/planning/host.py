"""How much main memory there is, within a container's limit."""

from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_VERSIONS = (  # the limit, what is in use, and the prefix in memory.stat
    ("memory.max", "memory.current", ""),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "total_"),
)


def host_memory() -> tuple[int, int]:
    """Returns the bytes that are free without swapping, and the total. Cached files are free."""
    memory = psutil.virtual_memory()
    free = memory.available
    total = memory.total
    for limit_name, used_name, prefix in _VERSIONS:
        with suppress(OSError, ValueError):  # there is no such group, or its limit is "max"
            limit = int((_CGROUP / limit_name).read_text())
            free = min(free, limit)
            total = min(total, limit)
            words = (_CGROUP / used_name).with_name("memory.stat").read_text().split()
            stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            cached = sum(stat.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive"))
            free = min(free, limit - int((_CGROUP / used_name).read_text()) + cached)
    return max(free, 1), total  # a plan takes 0 for unknown
