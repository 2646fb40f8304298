"""Real processes, really killed, on a disk that really fills."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

import flux2_te
from flux2_te import Encoder, Flux2TEError
from tests import references as ref

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals and mounts")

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
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # CI may ignore it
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


@pytest.mark.parametrize("name", ["SIGKILL", "SIGINT", "SIGTERM"])
def test_a_stopped_job_resumes(cli, name):
    job = started("out/", lambda: len(stored()) > 5)
    job.send_signal(getattr(signal, name))
    assert "Traceback" not in job.communicate()[1] and job.returncode != 0
    assert_resumes(cli)


def test_a_second_job_is_refused(cli):
    job = started("out/", stored)
    job.send_signal(signal.SIGSTOP)
    try:
        second = cli(*JOB, "-o", "out/")
    finally:
        job.send_signal(signal.SIGCONT)
    assert second.code == 1 and "another flux2-te job is writing to out" in second.err
    job.communicate()
    assert job.returncode == 0 and len(flux2_te.load("out")) == len(PROMPTS)


def test_a_killed_stacked_job_leaves_no_file_and_the_next_clears_up(cli, folder):
    job = started("all.npy", lambda: any(p.stat().st_size > 50_000 for p in folder.glob(".*")))
    job.kill()
    job.communicate()
    assert not Path("all.npy").exists()
    assert cli(*JOB, "-o", "all.npy").code == 0
    assert sorted(path.name for path in folder.iterdir()) == ["all.npy", "p.txt"]


def test_weights_that_are_replaced_midway_stop_the_job(own_qwen):
    job = started("out/", stored, "--model", own_qwen)
    job.send_signal(signal.SIGSTOP)
    shard = ref.shard_of(own_qwen, "model.layers.1.mlp.up_proj.weight")
    Path("copy").write_bytes(shard.read_bytes())
    Path("copy").replace(shard)
    job.send_signal(signal.SIGCONT)
    assert f"error: {shard} changed while it was in use" in job.communicate()[1]


def test_a_disk_that_fills_midway(cli):
    Path("out").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", "out"]
    if os.geteuid() or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a small tmpfs")
    try:
        job = started("out/", stored)
        job.send_signal(signal.SIGSTOP)
        Path("out/ballast").write_bytes(bytes(6 * 2**20))
        job.send_signal(signal.SIGCONT)
        errors = job.communicate()[1]
        assert job.returncode == 1 and "No space left" in errors and "Traceback" not in errors
        Path("out/ballast").unlink()
        assert_resumes(cli)
    finally:
        subprocess.run(["umount", "--lazy", "out"], check=True)


FAULT = """
import itertools, torch, flux2_te.cli
from flux2_te.runtime.engine import Engine
run, calls = Engine.run, itertools.count()
def faulty(self, prompts):
    if next(calls) == 20:
        torch._assert_async(torch.zeros((), device="cuda"))
    return run(self, prompts)
Engine.run = faulty
flux2_te.cli.run()
"""


@pytest.mark.gpu
def test_a_gpu_error_midway(cli):
    run = ref.run_python("-c", FAULT, *JOB, "-o", "out/", "--device", "cuda")
    assert "error: the GPU failed" in run.stderr and "Traceback" not in run.stderr, run.stderr
    assert run.returncode != 0
    assert_resumes(cli, "--device", "cuda")
