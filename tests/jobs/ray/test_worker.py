"""A worker's own logic, in this process."""

import logging
import pickle
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from flux2_te.config.options import Options
from flux2_te.jobs.ray.worker import MOST_STARTS, Worker, run_pickled
from flux2_te.jobs.writer import Destination, Task, settings_of
from flux2_te.spec import resolve
from flux2_te.version import VERSION
from tests import references as ref

CHUNK = {"tasks": [pickle.dumps([Task("a fox", 30, ["a"]), Task("a dog", 30, ["b"])])]}


def store(root, task, contents, data):
    (root / task.names[0]).write_bytes(data)


@pytest.fixture
def start(folder, own_qwen, monkeypatch):
    monkeypatch.setattr("ray.util.get_node_ip_address", lambda: "10.0.0.7")
    monkeypatch.setattr("ray.get_runtime_context", lambda: SimpleNamespace(get_actor_id=str))
    monkeypatch.setattr(logging.getLogger("flux2_te"), "handlers", [])
    options = Options(str(own_qwen), layers=(2,), max_length=40, precision="fp32", dtype="fp16")
    destination = Destination(folder, store, settings_of(resolve(options), {}), {})
    Path("marker.partial").touch()
    return partial(Worker, options, destination, folder / "marker.partial", 2, None)


def report(worker):
    return pickle.loads(worker(CHUNK)["report"][0])


def test_a_worker_that_keeps_dying_stops_the_job(start):
    for _ in range(2):  # a finished chunk clears the count
        worker = [start() for _ in range(MOST_STARTS)][-1]
        done = report(worker)
        assert (done.done, done.error) == (2, "") and Path("b").stat().st_size > 0
        assert (logging.WARNING, "a worker on 10.0.0.7 died, and was started again") in done.notes
    worker = [start() for _ in range(MOST_STARTS + 1)][-1]
    assert "the worker on 10.0.0.7: it died 3 times in a row" in report(worker).error


def test_a_worker_checks_the_weights_itself(start, own_qwen):
    ref.edit_tensor(own_qwen, "model.layers.1.mlp.up_proj.weight", lambda w: w * 2)
    assert "(different weights)" in report(start()).error and not Path("a").exists()


def test_a_failed_write_is_reported(start):
    Path("b").mkdir()
    assert "Is a directory" in report(start()).error


def test_another_release_is_refused_before_its_call_is_read():
    assert run_pickled(VERSION, pickle.dumps(partial(abs, -3))) == (3, None)
    assert "the driver has 0.0.0" in run_pickled("0.0.0", b"no pickle")[1]
