"""What a plan knows of a machine. `machine.py` finds it out."""

import math
import re
from dataclasses import dataclass
from enum import Enum

_FOR_OTHERS = 12 * 2**30  # of main memory: the system, and klein-4b's image model in bf16
_AMD_WITHOUT_BF16 = ("gfx8", "gfx900", "gfx902", "gfx906", "gfx90c", "gfx10")  # to the RX 6000


class Int8Matmul(Enum):
    """The ways to sum INT8 products exactly, the quickest first."""

    AVX512_VNNI = "AVX-512 VNNI"  # torch's own matmul, which is a plain loop on any other CPU
    VNNI = "VNNI"  # oneDNN's
    AVX2 = "AVX2"  # oneDNN's, which is exact only if no two neighbouring codes sum past 128


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int  # 86 for sm_86, and 0 for an AMD card
    free_bytes: int
    amd_architecture: str = ""  # such as gfx1030

    @property
    def architecture(self) -> str:
        return self.amd_architecture or f"sm_{self.capability}"

    @property
    def has_bf16(self) -> bool:
        if self.amd_architecture:
            return not self.amd_architecture.startswith(_AMD_WITHOUT_BF16)
        return self.capability >= 80

    @property
    def has_fp16_tensor_cores(self) -> bool:
        if self.capability == 75:  # the GTX 16 and its Quadro and laptop kin have none
            return bool(re.search(r"RTX|\bT4G?\b", self.name))
        return self.capability >= 70


@dataclass(frozen=True)
class Machine:
    gpu: Gpu | None = None  # the card that the options point at
    gpu_index: int = 0
    gpu_count: int = 0
    mps: bool = False
    triton_problem: str | None = None  # why Triton cannot run on that card
    interpreter: bool = False  # TRITON_INTERPRET is on
    host_bytes: int = 0  # free main memory
    old_triton: bool = False  # too old for Hopper's matmuls
    cpu_has_bf16: bool = False  # its bf16 matmuls are quicker than its fp32 ones
    unseen_gpu: str | None = None  # why torch sees no NVIDIA card, where there is one
    host_total: int = 0  # all of main memory
    cpu_int8: Int8Matmul | None = None
    is_interactive: bool = False  # a person sends one prompt at a time, and waits for the first too
    has_plain_layers: bool = False  # an earlier engine has left its layers on the device
    pinned_bytes: int = 0  # that an earlier engine has left pinned
    hosts_pinnable: float = math.inf  # how many more a host program lets us pin

    @property
    def spare_bytes(self) -> int:
        """The main memory that we may hold for good, since an image model may follow."""
        free = self.host_bytes + self.pinned_bytes
        spare = self.host_total - _FOR_OTHERS if self.host_total else free
        return max(min(free // 2, spare), 0)

    @property
    def pinnable_bytes(self) -> int:
        """The main memory that we may pin. It cannot be swapped."""
        allowed = min(self.spare_bytes, self.pinned_bytes + self.hosts_pinnable)
        return int(max(allowed, self.pinned_bytes))
