"""Python imports this as it starts, since `flux2-te run` puts its folder on PYTHONPATH."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec


def _without_flux2_te() -> None:
    """Stops the program. A Python that the running program starts for some other work goes on."""
    problem = f"flux2-te is not installed in {sys.executable}"
    if "FLUX2_TE_RUN_OWNER" in os.environ:
        print(f"flux2-te: nothing is replaced in a process, since {problem}", file=sys.stderr)
        return
    advice = "Install it with that Python, and run the command again"
    print(f"error: {problem}, which the program uses. {advice}", file=sys.stderr, flush=True)
    os._exit(1)  # Python would report SystemExit as a fault of its own start


if "FLUX2_TE_RUN_NOTE" in os.environ:
    if find_spec("flux2_te"):
        from flux2_te.hosts.transformers.replacing import activate_for_run

        activate_for_run()
    elif find_spec("transformers"):  # a Python without that has no model to replace
        _without_flux2_te()

# This file hides any other of its name, as Debian and virtual environments have.
_here = os.path.dirname(__file__)  # noqa: PTH120 (it is compared with sys.path's own text)
_hidden = PathFinder.find_spec("sitecustomize", [path for path in sys.path if path != _here])
if _hidden and _hidden.loader:
    sys.modules["sitecustomize"] = module_from_spec(_hidden)
    _hidden.loader.exec_module(sys.modules["sitecustomize"])
