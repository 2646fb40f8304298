"""`--workers`, on a real private Ray."""

import re
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

import flux2_te
from tests.jobs.ray import running as run
from tests.jobs.ray.running import JOB

pytestmark = pytest.mark.usefixtures("prompts")


@pytest.fixture
def scratch(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short enough for Ray's sockets
        monkeypatch.setenv("RAY_TMPDIR", folder)
        yield Path(folder)


def kill_and_find_nothing_left(job, scratch):
    everyone = run.descendants(job)
    cleanup = next(p for p in run.alive(everyone) if "cleanup.py" in " ".join(p.cmdline()))
    job.kill()
    run.until(lambda: not run.alive([cleanup]))
    assert not run.alive(everyone) and not list(scratch.iterdir())
    job.communicate()


def test_two_workers_finish_the_same_folder_though_one_is_killed(scratch, cli):
    job = run.start(*JOB, "-o", "out/", "--workers", 2, OMP_NUM_THREADS="1")
    tallies = lambda: list(Path("out").glob(".flux2-te-job-*-*.partial"))  # noqa: E731
    run.until(lambda: len(tallies()) == 2 and len(run.stored()) > 10, job)
    everyone = run.descendants(job)
    for worker in (both := run.workers(job)):
        worker.suspend()
    assert len(both) == 2 and len(run.stored()) < 190
    Path("out/.flux2-te-job-0123456789abcdef.partial").write_text("what a kill can leave")
    both[0].kill()
    both[1].resume()
    assert "200 prompts: 190 encoded, 0 already there, 10 duplicates" in run.finish(job)
    assert not run.alive(everyone) and not list(scratch.iterdir())
    run.plain(cli)
    run.assert_same_folder("out", "plain")


def test_a_killed_driver_takes_ray_with_it_and_either_kind_of_job_resumes(scratch, cli):
    flags = ("--format", "simpletuner", "--arch", "klein-4b", "--batch-size", 1)
    job = run.start(*JOB, "-o", "out/", "--workers", 1, *flags, OMP_NUM_THREADS="1")
    run.until(lambda: len(run.stored()) > 10, job)
    kill_and_find_nothing_left(job, scratch)
    assert 10 < (done := len(run.stored())) < 191
    shutil.copytree("out", "copy")
    assert f"{191 - done} written, {done} already there" in cli(*JOB, "-o", "copy/", *flags).err

    job = run.start(*JOB, "-o", "out/", "--workers", 1, *flags, OMP_NUM_THREADS="1")
    assert f"{191 - done} written, {done} already there" in run.finish(job)
    run.plain(cli, *flags)
    run.assert_same_folder("out", "plain", but=[".flux2-te-simpletuner.jsonl"])  # it holds times
    assert "0 written, 191 already there" in cli(*JOB, "-o", "out/", *flags).err


def test_it_talks_only_over_loopback_and_ctrl_c_ends_every_process(scratch):
    """Traced in a network namespace of its own, so that a fault here could reach nothing."""
    alone = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    trace = ["strace", "-f", "--seccomp-bpf", "-s", "300", "-o", "trace"]
    trace += ["-e", "trace=bind,connect,sendto,sendmsg,sendmmsg,execve"]
    if not shutil.which("unshare") or subprocess.run([*alone, *trace, "true"]).returncode:
        pytest.skip("needs strace, ip, and the right to make a network namespace")
    job = run.start(*JOB, "-o", "out/", "--workers", 1, before=[*alone, *trace])
    run.until(run.stored, job)
    driver, *everyone = run.descendants(job)
    driver.send_signal(signal.SIGINT)
    run.until(lambda: not run.alive([driver]))
    assert not run.alive(everyone) and not list(scratch.iterdir())
    assert "Traceback" not in job.communicate()[1] and job.returncode != 0
    assert not list(Path("out").glob(".*partial"))

    calls = Path("trace").read_text()
    hosts = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', calls))
    assert hosts and hosts <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert "htons(53)" not in calls  # no name was looked up
    assert "default_worker.py" in calls and "dashboard.py" not in calls


def test_a_driver_that_is_killed_while_ray_starts_leaves_nothing(scratch):
    def with_an_agent():  # the driver's first grandchild
        return len(run.descendants(job)) > len(psutil.Process(job.pid).children())

    job = run.start(*JOB, "-o", "out/", "--workers", 1)
    run.until(with_an_agent, job)
    kill_and_find_nothing_left(job, scratch)


def test_nothing_to_do_and_a_dry_run_start_no_ray(cli, monkeypatch):
    monkeypatch.setattr("flux2_te.jobs.ray.cluster.private", None)
    assert "to encode: 190" in cli(*JOB, "-o", "out/", "--workers", 2, "--dry-run").out
    assert not Path("out").exists() and cli(*JOB, "-o", "out/").code == 0
    assert "0 encoded" in cli(*JOB, "-o", "out/", "--workers", 2).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("-o", "all.npy", "--workers", 2), "--workers needs a folder"),
        (("--ray-address", "auto"), "--ray-address needs a folder"),
        (("-o", "out/", "--workers", 1, "--backend", "triton"), "--backend triton cannot run"),
        (("-o", "out/", "--workers", 0), "--workers must be 1 or more"),
        (("-o", "out/", "--workers", 2, "--device", "cuda:1"), "CUDA_VISIBLE_DEVICES"),
        (("-o", "out/", "--ray-address", "ray://127.0.0.1:10001"), "HOST:PORT"),
        (("-o", "out/", "--ray-address", "local"), "HOST:PORT"),
        (("-o", "out/", "--ray-address", ""), "HOST:PORT"),
    ],
)
def test_refusals(refused, flags, message):
    assert message in refused(*JOB, *flags)


@pytest.mark.parametrize("flags", [("--workers", 2), ("--ray-address", "auto")])
def test_without_ray_the_flags_name_the_extra(refused, monkeypatch, flags):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert f'{flags[0]} needs ray: in a clone, pip install ".[ray]"' in refused(
        *JOB, "-o", "out/", *flags
    )


@pytest.mark.gpu
def test_a_gpu_worker_that_is_killed_gives_the_plain_jobs_files(scratch, cli):
    Path("p.txt").write_text("\n".join(f"fox {n}" for n in range(3000)))
    flags = ("--device", "cuda", "--layers", "9,18,27")
    job = run.start(*JOB, *flags, "-o", "out/", "--workers", 1)
    run.until(lambda: len(run.stored()) > 500, job)
    with suppress(psutil.NoSuchProcess):
        run.workers(job)[0].kill()
    errors = run.finish(job)
    assert "bf16 with Triton kernels" in errors and "died, and was started again" in errors
    run.plain(cli, *flags)
    run.assert_same_folder("out", "plain")
    assert flux2_te.load("out")[0]["prompt_embeds"].dtype == torch.bfloat16


def test_the_extra_admits_only_the_release_that_these_tests_run_on():
    import ray
    from packaging.requirements import Requirement
    from packaging.version import Version

    project = (Path(__file__).parents[3] / "pyproject.toml").read_text()
    admitted = Requirement(re.search(r'"(ray\[data].*?)"', project)[1]).specifier
    major, minor, *_ = Version(ray.__version__).release
    nearby = [f"{major}.{minor + step}.0" for step in (-1, 0, 1)]
    assert list(admitted.filter(nearby)) == nearby[1:2]
