"""Real processes, really killed, on a disk that really fills."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from safetensors import safe_open

import flux2_te
from flux2_te import Encoder, Flux2TEError
from tests import references as ref

WINDOWS = sys.platform == "win32"
posix = pytest.mark.skipif(WINDOWS, reason="uses POSIX's signals, or replaces a file in use")

PROMPTS = [f"fox {n}" for n in range(300)]
JOB = ("encode", "--file", "p.txt", "--model", "tiny", "--max-length", "48", "--batch-size", "2")
JOB += ("--layers", "9", "--precision", "fp32", "--dtype", "fp32", "--device", "cpu")


@pytest.fixture(autouse=True)
def prompts(folder):
    Path("p.txt").write_text("\n".join(PROMPTS))


def stored():
    return list(Path("out").glob("*.safetensors"))


def started(output, ready, *flags):
    job = subprocess.Popen(
        [sys.executable, "-m", "flux2_te", *JOB, "-o", output, *map(str, flags)],
        env=ref.python_environment(),
        stderr=subprocess.PIPE,
        text=True,
        # CI may ignore SIGINT.
        preexec_fn=None if WINDOWS else lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    deadline = time.monotonic() + 120
    while not ready():
        assert job.poll() is None and time.monotonic() < deadline
        time.sleep(0.005)
    return job


def assert_resumes(cli, *flags):
    done = len(stored())
    assert 0 < done < len(PROMPTS)
    for path in stored():
        with safe_open(path, "pt") as file:  # it refuses a file of the wrong length
            assert file.get_tensor("prompt_embeds").isfinite().all()
    with pytest.raises(Flux2TEError, match="has not finished"):
        flux2_te.load("out")
    result = cli(*JOB, "-o", "out/", *flags)
    assert f"{len(PROMPTS) - done} encoded, {done} already there" in result.err
    assert not list(Path("out").glob(".*partial"))
    expected = Encoder.load("tiny", max_length=48, layers=[9], precision="fp32").encode(PROMPTS)
    ours = torch.stack([item["prompt_embeds"] for item in flux2_te.load("out")])
    ref.assert_fp32_agrees(expected, ours, taps=1)


@pytest.mark.parametrize(
    "name", ["SIGKILL", *(pytest.param(n, marks=posix) for n in ("SIGINT", "SIGTERM"))]
)
def test_a_stopped_job_resumes(cli, name):
    job = started("out/", lambda: len(stored()) > 5)
    job.kill() if name == "SIGKILL" else job.send_signal(getattr(signal, name))
    assert "Traceback" not in job.communicate()[1] and job.returncode != 0
    assert_resumes(cli)


CTRL_C = """
import ctypes, itertools, time, flux2_te.cli
from flux2_te.engine.engine import Engine
run, calls, kernel = Engine.run, itertools.count(), ctypes.windll.kernel32
def interrupted(self, *batch):
    if next(calls) == 9:
        kernel.SetConsoleCtrlHandler(None, False)  # a parent may have turned it off
        kernel.GenerateConsoleCtrlEvent(0, 0)
        time.sleep(30)
    return run(self, *batch)
Engine.run = interrupted
flux2_te.cli.run()
"""


@pytest.mark.skipif(not WINDOWS, reason="sends Ctrl-C through a Windows console")
def test_ctrl_c_in_a_console(cli):
    job = subprocess.run(
        [sys.executable, "-c", CTRL_C, *JOB, "-o", "out/"],
        env=ref.python_environment(),
        capture_output=True,
        creationflags=subprocess.CREATE_NO_WINDOW,  # a console of its own, which no one else hears
    )
    assert job.returncode == 130 and b"Traceback" not in job.stderr, job.stderr
    assert not list(Path("out").glob(".*partial"))
    assert_resumes(cli)


def test_a_second_job_is_refused(cli):
    job = started("out/", stored)
    psutil.Process(job.pid).suspend()
    try:
        second = cli(*JOB, "-o", "out/")
    finally:
        psutil.Process(job.pid).resume()
    assert second.code == 1 and "another flux2-te job is writing to out" in second.err
    job.communicate()
    assert job.returncode == 0 and len(flux2_te.load("out")) == len(PROMPTS)


def test_a_killed_stacked_job_leaves_no_file_and_the_next_clears_up(cli, folder):
    job = started("all.npy", lambda: any(p.stat().st_size > 50_000 for p in folder.glob(".*")))
    job.kill()
    job.communicate()
    assert not Path("all.npy").exists()
    assert cli(*JOB, "-o", "all.npy").code == 0
    assert Path("all.npy").exists() and not list(folder.glob("*.partial"))


@posix
def test_weights_that_are_replaced_midway_stop_the_job(own_qwen):
    job = started("out/", stored, "--model", own_qwen)
    psutil.Process(job.pid).suspend()
    shard = ref.shard_of(own_qwen, "model.layers.1.mlp.up_proj.weight")
    Path("copy").write_bytes(shard.read_bytes())
    Path("copy").replace(shard)
    psutil.Process(job.pid).resume()
    assert f"error: {shard} changed while it was in use" in job.communicate()[1]


@pytest.mark.skipif(sys.platform != "linux", reason="mounts a tmpfs")
def test_a_disk_that_fills_midway(cli):
    Path("out").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", "out"]
    if os.geteuid() or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a small tmpfs")
    try:
        job = started("out/", stored)
        psutil.Process(job.pid).suspend()
        Path("out/ballast").write_bytes(bytes(6 * 2**20))
        psutil.Process(job.pid).resume()
        errors = job.communicate()[1]
        assert job.returncode == 1 and "No space left" in errors and "Traceback" not in errors
        Path("out/ballast").unlink()
        assert_resumes(cli)
    finally:
        subprocess.run(["umount", "--lazy", "out"], check=True)


FAULT = """
import itertools, torch, flux2_te.cli
from flux2_te.engine.engine import Engine
run, download, calls, copies = Engine.run, Engine.download, itertools.count(), []
def keeping(self, results):  # torch aborts if it frees a copy's memory after the fault
    copies.append(download(self, results))
    return copies[-1]
def faulty(self, *batch):
    if next(calls) == 20:
        torch._assert_async(torch.zeros((), device="cuda"))
        torch.cuda.synchronize()
    return run(self, *batch)
Engine.run, Engine.download = faulty, keeping
flux2_te.cli.run()
"""


@pytest.mark.gpu
def test_a_gpu_error_midway(cli):
    run = ref.run_python("-c", FAULT, *JOB, "-o", "out/", "--device", "cuda")
    assert "error: the GPU failed" in run.stderr and "Traceback" not in run.stderr, run.stderr
    assert run.returncode != 0
    assert_resumes(cli, "--device", "cuda")
