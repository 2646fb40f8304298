"""Finds how to start the program that `flux2-te run` is given, and starts it."""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, NoReturn

from flux2_te.errors import Flux2TEError

_LAUNCHER = "flux2_te.hosts.transformers.launch"
_PYTHON_ENDINGS = (".py", ".pyw", ".pyz", ".pyc")
_SHELL_ENDINGS = (".sh", ".bash", ".bat", ".cmd", ".ps1")
_EXECUTABLE_STARTS = (b"\x7fELF", b"MZ", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe")


class Program(NamedTuple):
    command: list[str]  # up to its own arguments
    is_shell_script: bool = False


def _first_line(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.readline(256)


def _ignores_pythonpath() -> bool:
    """Whether this Python has a ._pth file, as Windows' embedded one has, which fixes its path."""
    return any(Path(sys.executable).parent.glob("python*._pth"))


def _in_python(*arguments: str) -> Program:
    launcher = ["-m", _LAUNCHER] if _ignores_pythonpath() else []
    return Program([sys.executable, *launcher, *arguments])


def _installed(name: str, script: Path) -> str:
    found = shutil.which(name) or shutil.which(Path(name).name)
    if found is None:
        raise Flux2TEError(f"{script} needs {name}, which is not installed")
    return found


def _refuse_new_pythonpath(script: Path) -> None:
    lines = script.read_text("utf-8", errors="replace").splitlines()
    for number, line in enumerate(lines, 1):
        _, is_set, value = line.partition("PYTHONPATH=")
        is_comment = line.lstrip().lower().startswith(("#", "rem ", "::"))
        if is_set and not is_comment and "PYTHONPATH" not in value:
            raise Flux2TEError(
                f"{script}, line {number}, replaces PYTHONPATH, through which our encoder reaches "
                "Python. Add to it instead, as in PYTHONPATH=$PYTHONPATH:more, or put "
                "`flux2-te run` in the place of python in the script"
            )


def _shell_script(path: Path, first_line: bytes) -> Program:
    _refuse_new_pythonpath(path)
    ending = path.suffix.lower()
    if ending in (".bat", ".cmd"):
        interpreter = [_installed("cmd", path), "/c"]
    elif ending == ".ps1":
        interpreter = [_installed("powershell" if sys.platform == "win32" else "pwsh", path)]
        interpreter.append("-File")
    elif first_line.startswith(b"#!") and first_line[2:].strip():
        name, *argument = os.fsdecode(first_line[2:]).strip().split(maxsplit=1)
        interpreter = [_installed(name, path), *argument]
    else:
        interpreter = [_installed("bash" if ending == ".bash" else "sh", path)]
    return Program([*interpreter, str(path)], is_shell_script=True)


def _not_in_python(name: str, path: Path) -> Program:
    if _ignores_pythonpath():
        raise Flux2TEError(
            f"{sys.executable} is an embedded Python, which ignores PYTHONPATH, so nothing would "
            f"be replaced in what {name} starts. Give the Python script itself, or -m and its "
            "module. For ai-toolkit's page, use `flux2-te install-ai-toolkit`"
        )
    first_line = _first_line(path)
    if first_line.startswith(_EXECUTABLE_STARTS) or _names_python(first_line):
        return Program([str(path.absolute())])
    return _shell_script(path, first_line)


def _names_python(first_line: bytes) -> bool:
    return first_line.startswith(b"#!") and b"python" in first_line


def _is_python_script(path: Path) -> bool:
    first_line = _first_line(path)
    if path.suffix.lower() in _PYTHON_ENDINGS or _names_python(first_line):
        return True
    is_other = first_line.startswith((b"#!", *_EXECUTABLE_STARTS))
    return not is_other and path.suffix.lower() not in _SHELL_ENDINGS


def find_program(name: str, is_module: bool) -> Program:
    """Takes a module, a Python script or its folder, a shell script, or an installed command."""
    path = Path(name)
    if is_module:
        return _in_python("-m", name)
    if (path / "__main__.py").is_file() or (path.is_file() and _is_python_script(path)):
        return _in_python(name)
    if path.is_file():
        return _not_in_python(name, path)
    found = shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name)
    if found is None:
        raise Flux2TEError(f"{name} is neither a script nor an installed command")
    return _not_in_python(name, Path(found))


def become(command: list[str], environment: Mapping[str, str]) -> NoReturn:
    """Runs the command in the place of this process, which Windows cannot do."""
    for name in ("SIGPIPE", "SIGXFSZ"):  # Python ignores both, and a program would inherit that
        signal.signal(getattr(signal, name), signal.SIG_DFL)
    os.execve(command[0], command, environment)


def run_as_child(command: list[str], environment: Mapping[str, str]) -> int:
    """Runs the command, passes signals on to it, and returns the exit code to end with."""
    child = subprocess.Popen(command, env=environment)
    if sys.platform == "win32":
        for number in (signal.SIGINT, signal.SIGBREAK):  # the console sends them to both
            signal.signal(number, lambda *_: None)
        code = child.wait()
        return code - 2**32 if code >= 2**31 else code  # Python takes only signed ones
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, lambda received, _: child.send_signal(received))
    code = child.wait()
    return 128 - code if code < 0 else code  # as a shell reports a signal
