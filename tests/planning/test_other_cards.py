"""Radeons and Windows, as torch shows them."""

import sys
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch

from flux2_te import Flux2TEError
from flux2_te.planning import machine as probing
from flux2_te.planning import triton_install
from flux2_te.planning.advice import int8_advice
from tests.planning.test_machines import plan


@pytest.fixture
def radeon(monkeypatch):
    """Gives what `probe` finds under ROCm. The major and minor are the architecture's digits."""

    def probe(architecture, gigabytes=16):
        digits = architecture.removeprefix("gfx").partition(":")[0]
        card = SimpleNamespace(
            name="AMD Radeon",
            major=int(digits[:-2]),
            minor=int(digits[-2]),
            gcnArchName=architecture,
            total_memory=gigabytes * 2**30,
        )
        monkeypatch.setattr(torch.version, "hip", "6.4")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
        monkeypatch.setattr(probing, "find_spec", lambda _: None)
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
        return probing.probe("cuda:0", idle=True)

    return probe


@pytest.mark.parametrize(
    ("architecture", "precision"),
    [
        ("gfx906:sramecc+:xnack-", "fp32"),
        ("gfx1030", "fp32"),
        ("gfx90a:sramecc+:xnack-", "bf16"),
        ("gfx1100", "bf16"),
        ("gfx1201", "bf16"),
    ],
)
def test_a_radeon_gets_bf16_only_if_it_has_the_units(radeon, architecture, precision):
    machine = radeon(architecture)
    made = plan(machine)
    assert machine.gpu.architecture == architecture.partition(":")[0]
    assert (made.precision, made.backend) == (precision, "torch")
    assert made.fallback == "the kernels are written for NVIDIA cards"


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_an_old_radeon_is_refused_8_bits_under_its_own_name(radeon, precision):
    with pytest.raises(Flux2TEError, match=r"RX 7000.*AMD Radeon is gfx1030$"):
        plan(radeon("gfx1030"), precision=precision)


def test_int8_is_not_recommended_on_a_radeon(radeon):
    machine = radeon("gfx1102", gigabytes=8)
    usual = plan(machine, "klein-9b")
    in_int8 = plan(machine, "klein-9b", precision="int8")
    assert usual.streamed_layers
    assert int8_advice(usual, in_int8, machine) is None


@pytest.mark.parametrize(
    ("platform", "version", "advice"),
    [
        ("win32", "2.8.0+cu128", 'pip install "triton-windows==3.4.*"'),
        ("win32", "2.10.0+cu130", 'pip install "triton-windows==3.6.*"'),
        ("linux", "2.5.1", 'pip install "triton==3.1.*"'),
        ("win32", "2.99.0", "the release of triton-windows that is made for torch 2.99"),
    ],
)
def test_the_triton_that_is_advised_suits_the_torch(monkeypatch, platform, version, advice):
    system = SimpleNamespace(platform=platform, executable=sys.executable)
    monkeypatch.setattr(triton_install, "sys", system)
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setattr(probing, "find_spec", lambda _: None)
    assert probing.probe("cpu").triton_problem.endswith(advice)


def test_the_installed_torch_pins_the_triton_that_we_name():
    pins = [line for line in metadata.requires("torch") if line.startswith("triton")]
    minor = ".".join(torch.__version__.split(".")[:2])
    if not pins or minor not in triton_install.TRITON_FOR_TORCH:
        pytest.skip("this build of torch pins no Triton that we know")
    assert f"={triton_install.TRITON_FOR_TORCH[minor]}." in pins[0]
