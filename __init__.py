"""Makes a clone of this repository in ComfyUI's custom_nodes a node. Nothing else uses this."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

# sys.path is left alone, or other nodes would see our tests and benchmarks as packages.
if "flux2_te" not in sys.modules:
    _spec = spec_from_file_location("flux2_te", Path(__file__).parent / "flux2_te/__init__.py")
    sys.modules["flux2_te"] = module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules["flux2_te"])

from flux2_te.comfyui import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]
