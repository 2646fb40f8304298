"""These tests run on the GPU where there is one, and in Triton's interpreter elsewhere."""

from importlib.util import find_spec

collect_ignore_glob = [] if find_spec("triton") else ["test_*.py"]
