"""Starts a script or a module with our encoder, in a Python that ignores PYTHONPATH.

Windows' embedded Python is one. Its arguments are those of `python`: SCRIPT or -m MODULE, and more.
"""

import runpy
import sys

from flux2_te.hosts.transformers.replacing import activate_for_run

if __name__ == "__main__":
    activate_for_run()
    del sys.argv[0]
    if sys.argv[0] == "-m":
        del sys.argv[0]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")
