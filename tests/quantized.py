"""Quantised tensors of random bytes, which reach every code, and files of them."""

import numpy as np
import torch
from safetensors.torch import save_file

GGUF_SCALES = {"Q8_0": [0], "Q4_0": [0], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208]}
GGUF_LARGEST = {"Q8_0": 127, "Q4_0": 8, "Q4_K": 945, "Q5_K": 1953, "Q6_K": 4096}
KINDS = ["float8_e4m3fn", "float8_e5m2", "block fp8", "nvfp4", "nvfp4 smoothed", "mxfp8"]
KINDS += ["int8", *GGUF_SCALES, *(f"int8 convrot {group}" for group in (4, 16, 64, 256))]
KINDS += ["w3a8", "w4a8", "w4a8 with fp32 scales", "w5a8", "w6a8"]
# Of `FORMATS` in `tests/verify/test_formats.py`
FILES_WITH_KERNELS = [
    "fp8",
    "nvfp4",
    "smoothed nvfp4",
    "mxfp8",
    "int8",
    "w4a8",
    "block fp8",
    "gguf",
]
FILES = [*FILES_WITH_KERNELS, "nf4", "rowwise", "quanto", "sdnq", "mflux"]


def gguf_blocks(kind, rows, width, seed=0):
    """Any bytes are a block, given sane fp16 scales. The `gguf` package cannot make K-quants."""
    import gguf

    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    rng = np.random.default_rng(seed)
    blocks = rng.integers(0, 256, (rows * width // values, size), np.uint8)
    for at in GGUF_SCALES[kind]:
        scales = rng.uniform(-0.15, 0.15, (len(blocks), 1)) / GGUF_LARGEST[kind]
        blocks[:, at : at + 2] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(rows, -1)


def stored(kind, rows, width, path, head=0):
    """One matrix as a checkpoint gives it."""
    from flux2_te.checkpoint.containers.gguf_file import GgufTensor
    from flux2_te.checkpoint.containers.safetensors_header import read_shard_and_metadata
    from flux2_te.checkpoint.quant.block_fp8 import BlockScaledFp8
    from flux2_te.checkpoint.quant.comfy_fp8 import TensorScaledFp8
    from flux2_te.checkpoint.quant.comfy_grouped import GroupedInt8
    from flux2_te.checkpoint.quant.comfy_int8 import Int8
    from flux2_te.checkpoint.quant.mxfp8 import Mxfp8
    from flux2_te.checkpoint.quant.nvfp4 import Nvfp4
    from flux2_te.checkpoint.quant.nvfp4_smoothed import SmoothedNvfp4

    def parts(*tensors):
        save_file({str(n): tensor for n, tensor in enumerate(tensors)}, path)
        found = read_shard_and_metadata(path)[0]
        return tuple(found[str(n)] for n in range(len(tensors)))

    def noise(*shape):
        return torch.randint(0, 256, shape, dtype=torch.uint8)

    torch.manual_seed(rows)
    shape, scale = (rows, width), torch.tensor(0.0123)
    if kind in GGUF_SCALES:
        blocks = torch.from_numpy(gguf_blocks(kind, rows, width))
        return GgufTensor(f"gguf {kind}" + " interleaved" * bool(head), shape, parts(blocks), head)
    if kind.startswith("nvfp4"):
        tiles = noise(-(-rows // 128) * 128, -(-width // 64) * 4).view(torch.float8_e4m3fn)
        plain = noise(rows, -(-width // 16) * 8), tiles, scale
        if kind == "nvfp4":
            return Nvfp4(kind, shape, parts(*plain))
        return SmoothedNvfp4(kind, shape, parts(*plain, torch.rand(width).bfloat16()))
    if kind == "mxfp8":
        codes = noise(rows, -(-width // 32) * 32).view(torch.float8_e4m3fn)
        return Mxfp8(kind, shape, parts(codes, noise(-(-rows // 128) * 128, -(-width // 128) * 4)))
    if kind[2:4] == "a8":
        bits, is_fp32 = int(kind[1]), "fp32" in kind
        scales = torch.rand(rows, width // (32 if is_fp32 else 16)) * 2 ** (9 - bits)
        own = [
            noise(rows, width * bits // 8),
            scales if is_fp32 else scales.to(torch.float8_e4m3fn),
        ]
        extras = ("codebook",) if bits < 5 and not is_fp32 else ()
        own += [torch.rand(rows), *(torch.randn(2**bits) for _ in extras)]
        return GroupedInt8(kind, shape, parts(*own), 0, bits, 64 if is_fp32 else 256, extras)
    if kind == "int8":
        return Int8(kind, shape, parts(noise(*shape).view(torch.int8), scale))
    if kind.startswith("int8 convrot"):
        codes = noise(*shape).view(torch.int8)
        codes[0] = -128  # which gives the largest sums, but for the next row's signs
        codes[1] = torch.where(torch.arange(width) // 16 % 4 == 3, 127, -128)
        return Int8(kind, shape, parts(codes, torch.rand(rows, 1)), group=int(kind.split()[-1]))
    if kind == "block fp8":
        scales = torch.rand(-(-rows // 128), -(-width // 128)).bfloat16()
        return BlockScaledFp8(kind, shape, parts(noise(*shape).view(torch.float8_e4m3fn), scales))
    return TensorScaledFp8(kind, shape, parts(noise(*shape).view(getattr(torch, kind)), scale))
