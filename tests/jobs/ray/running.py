"""Starts jobs as real processes, and compares their folders with one process's."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch

from tests import references as ref

PROMPTS = [f"fox {n % 190}" + " red" * (n % 5) for n in range(200)]  # ten come twice
MODEL = ("--model", "tiny", "--max-length", "48", "--layers", "9", "--device", "cpu")
JOB = ("encode", "--file", "p.txt", *MODEL)


def start(*arguments, before=(), **environment):
    return subprocess.Popen(
        [*before, sys.executable, "-m", "flux2_te", *map(str, arguments)],
        env=ref.python_environment(**environment),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # CI may ignore it
    )


def finish(job, output="out"):
    out, err = job.communicate(timeout=300)
    assert (job.returncode, out) == (0, f"{output}\n"), err
    assert "Traceback" not in err
    return err


def plain(cli, *flags):
    """The job in this process, on one thread like the workers: threads can change a last bit."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        assert cli(*JOB, "-o", "plain/", *flags).code == 0
    finally:
        torch.set_num_threads(threads)


def until(condition, job=None):
    deadline = time.monotonic() + 200
    while not (found := condition()):
        assert job is None or job.poll() is None, job.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def stored(folder="out"):
    return [path for path in Path(folder).glob("[!.]*") if path.suffix in (".safetensors", ".pt")]


def alive(processes):
    def runs(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(runs, processes))


def descendants(job):
    return psutil.Process(job.pid).children(recursive=True)


def workers(job):
    return [process for process in alive(descendants(job)) if "MapWorker" in process.name()]


def assert_same_folder(ours, theirs, but=()):
    """Byte for byte, hidden files included."""
    names = sorted(path.name for path in Path(ours).iterdir())
    assert names == sorted(path.name for path in Path(theirs).iterdir()) and len(names) > 4
    for name in set(names).difference(but):
        one, other = (Path(folder, name).read_bytes() for folder in (ours, theirs))
        if name == ".flux2-te-sums.jsonl":  # in the order of writing, which a retry repeats
            # Each line ends with its file's modification time.
            one, other = ({n.rsplit(b",", 1)[0] for n in x.splitlines()} for x in (one, other))
        assert one == other, name
