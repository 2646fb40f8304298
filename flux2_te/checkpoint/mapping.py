"""Which matrices a CPU can multiply where they lie, in a file or in a host's own memory."""

from collections.abc import Mapping

from flux2_te.checkpoint.host_tensor import HostTensor
from flux2_te.checkpoint.quant.comfy_int8 import runs_as_stored
from flux2_te.checkpoint.tensor_names import layer_of
from flux2_te.checkpoint.tensors import FileTensor, Stored
from flux2_te.planning.needs import MAPPED_BYTES


def matrices_in_place(tensors: Mapping[str, Stored]) -> dict[str, FileTensor | HostTensor]:
    """Returns the values or codes of every layer's matrices, or none if any must be decoded."""
    matrices: dict[str, FileTensor | HostTensor] = {}
    for name, stored in tensors.items():
        if layer_of(name) is None or len(stored.shape) == 1:
            continue
        values = stored.parts[0] if runs_as_stored(stored) else stored
        if not isinstance(values, FileTensor | HostTensor) or values.kind not in MAPPED_BYTES:
            return {}
        if isinstance(values, FileTensor) and values.start % MAPPED_BYTES[values.kind]:
            return {}
        matrices[name] = values
    return matrices


def mapped_type(tensors: Mapping[str, Stored]) -> str | None:
    """Returns the one type of the layers' matrices, if all can be used in place."""
    kinds = {values.kind for values in matrices_in_place(tensors).values()}
    return kinds.pop() if len(kinds) == 1 else None
