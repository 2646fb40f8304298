"""The command as a process: signals that come at a bad moment, and a stdout that fails."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from flux2_te.outputs.atomic import PendingFile
from tests import references as ref

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX's signals and devices")

JOB = ("encode", "a", "--model", "tiny", "--layers", 1, "--max-length", 32, "-o", "out/")
DURING_AN_IMPORT = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # CI may ignore it
module, number, manner = sys.argv.pop(1), int(sys.argv.pop(1)), sys.argv.pop(1)
class Finder:
    def find_spec(self, name, *_):
        if name == module and self in sys.meta_path:
            sys.meta_path.remove(self)
            try:
                signal.raise_signal(number)
            except BaseException:
                if manner != "swallows":
                    raise
sys.meta_path.insert(0, Finder())
from flux2_te.cli import run
run()
"""
IN_A_FINALIZER = """
import signal, time, flux2_te.cli, flux2_te.jobs.preflight as preflight
class Litter:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)
def approve(_):
    Litter()
    time.sleep(20)
    print("it went on")
preflight.Preflight.approve = approve
flux2_te.cli.run()
"""


@pytest.mark.parametrize(
    ("module", "name", "manner"),
    [
        ("numpy", "SIGINT", "raises"),
        ("typer", "SIGINT", "raises"),
        ("torch", "SIGINT", "swallows"),
        ("torch", "SIGTERM", "swallows"),
    ],
)
def test_a_signal_during_an_import_ends_the_job_quietly(folder, module, name, manner):
    number = getattr(signal, name)
    run = ref.run_python("-c", DURING_AN_IMPORT, module, int(number), manner, *JOB)
    assert run.returncode in (-number, 128 + number) and "Traceback" not in run.stderr
    assert not list(folder.glob("out/manifest.jsonl")) + list(folder.rglob("*.partial"))


def test_a_signal_in_a_finalizer_is_not_lost(folder):
    run = ref.run_python("-c", IN_A_FINALIZER, *JOB, "--precision", "fp32")
    assert (run.returncode, run.stdout) == (143, "") and "Traceback" not in run.stderr


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("arguments", [("--version",), (*JOB, "--precision", "fp32", "--dry-run")])
def test_a_failed_write_to_stdout_is_an_error(folder, arguments):
    command = [sys.executable, "-m", "flux2_te", *map(str, arguments)]
    environment = ref.python_environment(PYTHONUNBUFFERED="")
    with Path("/dev/full").open("w") as full:
        run = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, env=environment)
    assert run.returncode == 1 and b"cannot write to stdout: No space" in run.stderr


def test_a_signal_that_comes_while_a_file_is_being_made_leaves_none(tmp_path, monkeypatch):
    def interrupted(path, mode):
        path.touch()
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "open", interrupted)
    with pytest.raises(KeyboardInterrupt):
        PendingFile(tmp_path / "manifest.jsonl")
    assert list(tmp_path.iterdir()) == []
