"""`--ray-address`, on a real two-node cluster.

Each node has a working folder of its own, so /proc/self/cwd is a path that is not shared.
"""

import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import references as ref
from tests.jobs.ray import running as run
from tests.jobs.ray.running import JOB

pytestmark = pytest.mark.usefixtures("prompts")


class Cluster(NamedTuple):
    process: subprocess.Popen
    address: str
    folders: list[Path]
    environment: dict[str, str]

    def start(self, *arguments):
        return run.start(*arguments, "--ray-address", self.address, **self.environment)

    def refusal(self, *arguments):
        job = self.start(*arguments)
        errors = job.communicate(timeout=300)[1]
        assert job.returncode == 1 and "Traceback" not in errors, errors
        return errors.partition("error: ")[2]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("node") for _ in range(2)]
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        environment = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_TMPDIR": scratch,
            "OMP_NUM_THREADS": "1",
        }
        with subprocess.Popen(
            [sys.executable, "-m", "tests.jobs.ray.two_nodes", *folders],
            env=ref.python_environment(**environment),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process:
            address = next(line.split()[1] for line in process.stdout if line.startswith("address"))
            yield Cluster(process, address, folders, environment)


def test_two_nodes_give_one_processs_folder(cluster, cli):
    job = cluster.start(*JOB, "-o", "out/")
    run.until(lambda: len(list(Path("out").glob(".flux2-te-job-*-*.partial"))) == 2, job)
    assert {Path(worker.cwd()) for worker in run.workers(cluster.process)} == set(cluster.folders)
    assert "starting Ray workers: 2" in run.finish(job)
    run.plain(cli)
    run.assert_same_folder("out", "plain")
    run.until(lambda: not run.workers(cluster.process))
    assert cluster.process.poll() is None


def test_a_node_that_does_not_see_the_folder_is_named(cluster, folder):
    (cluster.folders[0] / "out").symlink_to(folder / "out")
    (cluster.folders[1] / "out").mkdir()  # the same name, but not the same folder
    message = cluster.refusal(*JOB, "-o", "/proc/self/cwd/out/")
    assert "1 of 2 nodes" in message and "does not see the job's folder" in message
    assert not run.stored() and not list((cluster.folders[1] / "out").iterdir())


def test_a_node_with_other_weights_is_named(cluster, folder, tmp_path):
    model = ref.save_random_model(tmp_path / "model")
    for place in (folder, *cluster.folders):
        shutil.copytree(model, place / "m")
    tensors = load_file(model / "model.safetensors")
    tensors["model.layers.3.mlp.up_proj.weight"][17, 5] += torch.tensor(0.01)
    save_file(tensors, cluster.folders[1] / "m/model.safetensors")
    message = cluster.refusal(*JOB, "-o", "out/", "--model", "/proc/self/cwd/m/model.safetensors")
    assert re.search(r"1 of 2 nodes.*\n  the node 127.0.0.1 .*\(different weights\)", message)
    assert not run.stored()


def test_an_address_where_nothing_answers(refused):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        assert f"no Ray answers at {address}" in refused(*JOB, "-o", "o/", "--ray-address", address)


def test_the_docs_own_pipeline(cluster):
    page = Path(__file__).parents[3] / "docs/ray.md"
    (example,) = re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
    example = example.replace('"klein-4b"', '"tiny", "max_length": 48, "device": "cpu"')
    example = example.replace("num_gpus=1", "num_cpus=1").replace("size=8", "size=1")
    example = example.replace("/shared", str(Path.cwd()))
    Path("captions.csv").write_text("id,caption\n1,a fox\n2,a dog in the snow\n")
    check = """
from flux2_te import Encoder
rows = {row["id"]: row for row in embedded.take_all()}
expected = Encoder.load("tiny", max_length=48, device="cpu").encode(["a fox", "a dog in the snow"])
for id, embeds, mask in zip((1, 2), expected.prompt_embeds, expected.attention_mask):
    assert abs(rows[id]["prompt_embeds"] - embeds.numpy()).max() < 1e-4
    assert (rows[id]["attention_mask"] == mask.numpy()).all()
"""
    done = ref.run_python("-c", example + check, RAY_ADDRESS=cluster.address, **cluster.environment)
    assert done.returncode == 0, done.stderr
