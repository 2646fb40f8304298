"""Why torch sees no NVIDIA card on a machine that has one, and the command that mends it."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from typing import NamedTuple


class Card(NamedTuple):
    name: str
    driver: int  # its major version
    capability: int  # 86 for sm_86, or 0 where an old driver does not say


class _Build(NamedTuple):
    name: str
    cuda: str  # the major version
    oldest_driver: int
    capabilities: range


# torch's builds, the preferred one first.
_BUILDS = (_Build("cu130", "13", 580, range(75, 1000)), _Build("cu126", "12", 528, range(50, 100)))


def _ask(tool: str, fields: str) -> str:
    query = [tool, f"--query-gpu={fields}", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True)
    return answer.stdout.partition("\n")[0]


def nvidia_card() -> Card | None:
    """The first card, by the driver's own tool."""
    tool = shutil.which("nvidia-smi")
    if not tool:
        return None
    failures = (OSError, ValueError, subprocess.SubprocessError)
    capability = 0
    with suppress(*failures):
        capability = round(10 * float(_ask(tool, "compute_cap")))
    try:
        name, _, driver = _ask(tool, "name,driver_version").rpartition(", ")
        return Card(name, int(driver.partition(".")[0]), capability)
    except failures:
        return None


def how_to_install(card: Card) -> str:
    """Returns the steps to a torch that can run this card."""
    fitting = [b for b in _BUILDS if not card.capability or card.capability in b.capabilities]
    if not fitting:
        return "It is too old for any torch that flux2-te supports"
    build = next((build for build in fitting if card.driver >= build.oldest_driver), fitting[0])
    update = f"Update NVIDIA's driver to {build.oldest_driver} or later. "
    return (
        f'{update if card.driver < build.oldest_driver else ""}Run: "{sys.executable}" -m pip '
        f"install --force-reinstall torch --index-url https://download.pytorch.org/whl/{build.name}"
    )


def no_kernel_image() -> str:
    """Explains CUDA's error of that name."""
    card = nvidia_card()
    cause = f"this torch was built without code for the {card.name if card else 'card'}"
    return f"{cause}. {how_to_install(card)}" if card else cause


def why_unseen(card: Card, torch_cuda: str | None) -> str:
    name, driver, _ = card
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and torch_cuda:
        return f"CUDA_VISIBLE_DEVICES={visible!r} hides the {name}; unset it to use the card"
    if torch_cuda is None:
        return (
            f"this torch is built without CUDA, so it cannot use the {name}. {how_to_install(card)}"
        )
    own = (build for build in _BUILDS if torch_cuda.startswith(f"{build.cuda}."))
    if driver < (needed := next((build.oldest_driver for build in own), 0)):
        return (
            f"the {name}'s driver, {driver}, is too old for this torch's CUDA {torch_cuda}, which "
            f"needs {needed} or later. {how_to_install(card)}"
        )
    attempt = f'"{sys.executable}" -c "import torch; torch.cuda.init()"'
    return f"torch cannot open the {name}. To see why, run: {attempt}"
