"""Python imports this as it starts, since `flux2-te run` puts its folder on PYTHONPATH."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec

# The program may start a Python of another environment, which is then left as it is.
if "FLUX2_TE_RUN_NOTE" in os.environ and find_spec("flux2_te"):
    from flux2_te.hosts.transformers.replacing import activate_for_run

    activate_for_run()

# This file hides any other of its name, as Debian and virtual environments have.
_here = os.path.dirname(__file__)  # noqa: PTH120 (it is compared with sys.path's own text)
_hidden = PathFinder.find_spec("sitecustomize", [path for path in sys.path if path != _here])
if _hidden and _hidden.loader:
    sys.modules["sitecustomize"] = module_from_spec(_hidden)
    _hidden.loader.exec_module(sys.modules["sitecustomize"])
