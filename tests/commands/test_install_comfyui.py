import runpy
from pathlib import Path

import pytest

from flux2_te import comfyui


@pytest.mark.parametrize("given", ["portable", "portable/ComfyUI"])
def test_it_installs_again_and_again(cli, given):
    root = Path("portable/ComfyUI/custom_nodes/flux2-te")
    root.parent.mkdir(parents=True)
    assert cli("install-comfyui", given)[:2] == (0, f"{root}\n")
    names = runpy.run_path(str(root / "__init__.py"))
    assert names["NODE_CLASS_MAPPINGS"] is comfyui.NODE_CLASS_MAPPINGS
    assert cli("install-comfyui", given).code == 0


def test_what_is_not_ours_is_left_alone(refused):
    assert "has no custom_nodes" in refused("install-comfyui", ".")
    theirs = Path("custom_nodes/flux2-te/__init__.py")
    theirs.parent.mkdir(parents=True)
    theirs.write_text("# mine")
    assert "is not replaced" in refused("install-comfyui", ".") and theirs.read_text() == "# mine"
