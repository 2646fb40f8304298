"""Why torch sees no NVIDIA card on a machine that has one, and the command that mends it."""

import os
import shutil
import subprocess
import sys

# CUDA's major version, the oldest driver that runs it, and torch's build for it.
_BUILDS = ((13, 580, "cu130"), (12, 528, "cu126"))


def nvidia_card() -> tuple[str, int] | None:
    """The first card's name and its driver's major version, by the driver's own tool."""
    if not (tool := shutil.which("nvidia-smi")):
        return None
    query = [tool, "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        lines = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True).stdout
        name, _, driver = lines.partition("\n")[0].rpartition(", ")
        return name, int(driver.partition(".")[0])
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


def why_unseen(card: tuple[str, int], torch_cuda: str | None) -> str:
    name, driver = card
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None and torch_cuda:
        return f"CUDA_VISIBLE_DEVICES={visible!r} hides the {name}; unset it to use the card"
    build = next((build for _, oldest, build in _BUILDS if driver >= oldest), None)
    install = (
        f'"{sys.executable}" -m pip install --force-reinstall torch '
        f"--index-url https://download.pytorch.org/whl/{build or _BUILDS[0][2]}"
    )
    if torch_cuda is None:
        first = "" if build else "Update NVIDIA's driver. "
        return (
            f"this torch is built without CUDA, so it cannot use the {name}. {first}Run: {install}"
        )
    needed = next((n for major, n, _ in _BUILDS if torch_cuda.startswith(f"{major}.")), 0)
    if driver < needed:
        return (
            f"the {name}'s driver, {driver}, is too old for this torch's CUDA {torch_cuda}. "
            f"Update it to {needed} or later{f', or run: {install}' if build else ''}"
        )
    attempt = f'"{sys.executable}" -c "import torch; torch.cuda.init()"'
    return f"torch cannot open the {name}. To see why, run: {attempt}"
