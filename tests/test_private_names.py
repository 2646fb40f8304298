"""The private names that we take from torch and uvicorn exist, and stand in one module each."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import flux2_te
from flux2_te import torch_private


@pytest.mark.parametrize(
    ("pattern", "home"),
    [
        (r"\btorch[\w.]*\._[a-zA-Z]", "torch_private.py"),
        (r"from uvicorn\.|\(uvicorn\.\w+\)", "uvicorn_private.py"),
        (r"\bray[\w.]*\._[a-z]", "cluster.py"),
    ],
)
def test_one_module_has_them(pattern, home):
    sources = Path(flux2_te.__file__).parent.rglob("*.py")
    assert {path.name for path in sources if re.search(pattern, path.read_text("utf-8"))} == {home}


def test_torch_has_them():
    flags = Path("/proc/cpuinfo").read_text().split() if Path("/proc/cpuinfo").exists() else None
    assert flags is None or torch_private.has_avx512_bf16() == ("avx512_bf16" in flags)
    if hasattr(torch.backends.mkldnn, "matmul"):
        assert flags is None or torch_private.has_cpu_tf32() <= ("amx_tile" in flags)
    stubs = Path(torch.__file__).with_name("_C").joinpath("__init__.pyi").read_text("utf-8")
    assert "def _cuda_releasePool(" in stubs  # a build for the CPU lacks the function itself


@pytest.mark.parametrize("name", ["ToPool", "CurrentStreamToPool"])
def test_a_failed_capture_is_ended_under_either_name(monkeypatch, name):
    calls = []
    names = {f"_cuda_endAllocate{name}": lambda *a: calls.append(a), "_cuda_releasePool": min}
    monkeypatch.setattr(torch_private, "torch", SimpleNamespace(_C=SimpleNamespace(**names)))
    torch_private.end_failed_capture(0, 7)
    assert calls == [(0, 7)]


@pytest.mark.gpu
def test_torch_has_them_on_a_card():
    torch.ones(16, 16, device="cuda").mm(torch.ones(16, 16, device="cuda"))
    before = torch.cuda.memory_allocated()
    torch_private.drop_cublas_workspaces()
    assert torch.cuda.memory_allocated() < before
    assert callable(torch._C._cuda_endAllocateToPool) and callable(torch._C._host_emptyCache)


def test_uvicorn_has_them():
    uvicorn = pytest.importorskip("uvicorn")
    from flux2_te.serve.uvicorn_private import HttpProtocol, Server

    config, told = uvicorn.Config(lambda *_: None), []
    config.load()
    assert config.http_protocol_class is HttpProtocol
    server = Server(config, lambda: told.append(True))
    server.handle_exit(15, None)
    assert told and server.should_exit
