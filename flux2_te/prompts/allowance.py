"""How much an input may unpack to, given its size on the disk.

Real captions shrink some tenfold, and each takes several bytes even then.
"""

from dataclasses import dataclass

from flux2_te.errors import Flux2TEError

MOST_EXPANSION = 200
# What the smallest file may hold.
_ANY_BYTES = 2**24
_ANY_PROMPTS = 2**18


@dataclass
class Allowance:
    stored_bytes: int = 0  # of the compressed files that have been opened

    @property
    def text_bytes(self) -> int:
        return max(_ANY_BYTES, MOST_EXPANSION * self.stored_bytes)

    def check(self, name: str, prompts: int, text_bytes: int) -> None:
        if text_bytes > self.text_bytes:
            limit = f"{self.text_bytes:,} bytes, the limit at {MOST_EXPANSION} times its size"
        elif prompts > (most := max(_ANY_PROMPTS, self.stored_bytes)):
            limit = f"{most:,} rows, the limit for a file of its size"
        else:
            return
        raise Flux2TEError(
            f"{name} unpacks to over {limit}. If that is right, save it as plain text"
        )
