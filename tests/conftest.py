import gc
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from flux2_te.cli import main
from tests import references

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
os.environ.pop("FLUX2_TE_MODEL", None)
# So that `auto` is fp32 on every CPU, here and in what the tests start. See `cpu_with_bf16`.
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX512_CORE_VNNI")
if "PYTEST_XDIST_WORKER" in os.environ:  # each worker, and what it starts, keeps to one core
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))


def lacking(reason):
    """Skips a test that lacks its data. In CI, which must have the data, the test fails."""
    if os.environ.get("FLUX2_TE_REQUIRE_DATA"):
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than the cores, to use the time that Ray's and the service's tests spend waiting."""
    return min((os.cpu_count() or 1) + 1, 8)


def pytest_configure(config):
    if getattr(config.option, "dist", "no") == "load":  # a file's tests share slow fixtures
        config.option.dist, config.option.loadscopereorder = "loadfile", False


def pytest_collection_modifyitems(items):
    """The longest files first, so that parallel processes end together."""
    longest = ("test_compile.py", "test_private.py", "test_agreement.py", "test_cluster.py")
    items.sort(key=lambda item: (*longest, item.path.name).index(item.path.name))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Keeps the imported libraries' objects out of later collections, which they slow."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("FLUX2_TE_TEST_DATA"):
        lacking("FLUX2_TE_TEST_DATA does not name the folder of reference data")
    return Path(os.environ["FLUX2_TE_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def smollm2():
    from huggingface_hub import hf_hub_download

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"  # file by file, since mirrors may list no files
    files = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
    try:
        return Path([hf_hub_download(name, file) for file in files][-1]).parent
    except Exception as error:
        lacking(f"{name} could not be downloaded: {type(error).__name__}")


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    """A random 28-layer Qwen3 in the transformers layout, in several shards. Do not change it."""
    return references.save_random_model(tmp_path_factory.mktemp("qwen"), shard_size="300KB")


@pytest.fixture
def own_qwen(qwen, tmp_path):
    return shutil.copytree(qwen, tmp_path / "model")


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty working folder."""
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    return tmp_path / "cwd"


@pytest.fixture(scope="session")
def symlinks(tmp_path_factory):
    link = tmp_path_factory.mktemp("links") / "link"
    with suppress(OSError):
        link.symlink_to(link.parent)
    if not link.is_symlink():
        pytest.skip("this system makes no symbolic links")


@pytest.fixture
def cli(folder, capsys):
    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Result(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def refused(cli, folder):
    """Runs a command that must fail with one error and write nothing, and gives that error."""

    def files():  # on Windows, letting go of a folder's lock deletes the lock's file
        return sorted(path for path in folder.rglob("*") if path.suffix != ".lock")

    def run(*arguments):
        before = files()
        result = cli(*arguments)
        assert (result.code, result.out) == (1, "")
        assert files() == before
        (_, message) = ("\n" + result.err).split("\nerror: ")
        return message

    return run


@pytest.fixture
def computed(monkeypatch):
    """The token ids of each prompt that an engine has run."""
    from flux2_te.engine.engine import Engine

    seen = []
    run = Engine.run

    def noted(engine, requests):
        seen.extend(request.ids for request in requests)
        return run(engine, requests)

    monkeypatch.setattr(Engine, "run", noted)
    return seen


@pytest.fixture
def cpu_with_bf16(monkeypatch):
    """Lets any CPU pass for one with bf16 instructions. Its values are right, only slower."""
    monkeypatch.setattr("flux2_te.planning.cpu.has_bf16", lambda: True)
