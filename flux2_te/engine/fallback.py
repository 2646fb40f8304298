"""How a Triton that cannot run is told from other faults, so that the start can do without it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from flux2_te.errors import Flux2TEError


class TritonFailed(Exception):
    """Triton could not start. The message is the cause."""


@contextmanager
def trying_triton() -> Iterator[None]:
    try:
        yield
    except (torch.OutOfMemoryError, Flux2TEError):
        raise
    except Exception as error:  # whatever a broken Triton, compiler or cache folder raises
        root: BaseException = error
        while root.__cause__:  # a compiler's outer errors end in a caret under a line of source
            root = root.__cause__
        cause = str(root).strip().rpartition("\n")[2][:200] or type(root).__name__
        raise TritonFailed(cause) from None
