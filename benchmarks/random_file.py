"""Writes large safetensors files of random weights quickly, and in little memory."""

import json
import struct
from functools import cache
from pathlib import Path

import torch

from flux2_te.checkpoint.containers.synthetic import RandomTensor

_TYPES = {
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.int8: "I8",
    torch.uint8: "U8",
}


@cache
def random_values(shape: tuple[int, ...]) -> torch.Tensor:
    """All tensors of one shape are the same."""
    return RandomTensor("", shape).read()


def save(tensors: dict[str, torch.Tensor], file: str) -> None:
    """The safetensors library would refuse tensors that share their memory."""
    ordered = sorted(tensors.items(), key=lambda entry: -entry[1].element_size())
    header, start = {}, 0
    for name, tensor in ordered:
        place = [start, start + tensor.nbytes]
        header[name] = {"dtype": _TYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": place}
        start += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with Path(file).open("wb") as out:
        out.write(struct.pack("<Q", len(text)) + text)
        for _, tensor in ordered:
            out.write(tensor.reshape(-1).view(torch.uint8).numpy().data)
