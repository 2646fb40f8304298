"""The step from the checks, which need no torch, to a loaded engine."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from flux2_te.kernels import head_start
from flux2_te.options import Options
from flux2_te.spec import Spec

if TYPE_CHECKING:
    from flux2_te.engine import Engine


def load_engine(spec: Spec, options: Options) -> Engine:
    if (
        "torch" not in sys.modules
        and options.device not in ("cpu", "mps")
        and options.backend != "torch"
    ):
        head_start.begin()
    from flux2_te.engine import start

    return start(spec, options)
