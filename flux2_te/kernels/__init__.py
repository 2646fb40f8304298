"""Triton kernels, one family to a file. The names in `__all__` are public.

They are imported on first use: the commands import this package before torch, to start it sooner.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["feed_forward", "load_feed_forward", "rotary_embedding", "rotary_tables"]
_HOMES = {"load_feed_forward": "kernels.public.loading", "rotary_tables": "model.rotary"}

if TYPE_CHECKING:
    from flux2_te.kernels.public.loading import load_feed_forward
    from flux2_te.kernels.public.ops import feed_forward, rotary_embedding
    from flux2_te.model.rotary import rotary_tables
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = import_module(f"flux2_te.{_HOMES.get(name, 'kernels.public.ops')}")
        return globals().setdefault(name, getattr(home, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
