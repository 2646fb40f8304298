"""The command that installs the Triton which suits the installed torch.

torch.compile works only with the Triton that torch was released with. We run on any of them, so
advising the newest would break the host program for no gain.
"""

import sys

# By torch's minor release, from triton-windows's README and from torch's own pin.
TRITON_FOR_TORCH = {
    "2.5": "3.1",
    "2.6": "3.2",
    "2.7": "3.3",
    "2.8": "3.4",
    "2.9": "3.5",
    "2.10": "3.6",
    "2.11": "3.6",
    "2.12": "3.7",
    "2.13": "3.7",
    "2.14": "3.8",
}


def how_to_install_triton(torch_version: str) -> str:
    package = "triton-windows" if sys.platform == "win32" else "triton"
    minor = ".".join(torch_version.split(".")[:2])
    if minor not in TRITON_FOR_TORCH:
        return f"Install the release of {package} that is made for torch {minor}"
    return f'Run: "{sys.executable}" -m pip install "{package}=={TRITON_FOR_TORCH[minor]}.*"'
