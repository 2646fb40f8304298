"""What a command does before torch is there, and what it leaves behind."""

import ctypes
import gc
import sys
import threading
from types import SimpleNamespace

import pytest

from flux2_te.kernels import head_start
from tests import references as ref


@pytest.fixture
def driver(monkeypatch):
    """It has the cards 0 and 1, and notes whose contexts are held."""
    cache = pytest.importorskip("triton.runtime.cache")
    held = []

    def device_get(device, number):
        device._obj.value = 100 + number
        return 0 if number < 2 else 101

    found = SimpleNamespace(
        held=held,
        cuInit=lambda _: 0,
        cuDeviceGet=device_get,
        cuDevicePrimaryCtxRetain=lambda _, device: held.append(device.value),
        cuDevicePrimaryCtxRelease_v2=lambda device: held.append(-device.value),
    )
    monkeypatch.setattr(ctypes, "CDLL", lambda _: found)
    monkeypatch.setattr(cache, "triton_key", int, raising=False)
    return found


@pytest.mark.parametrize(("card", "held"), [(1, [101, -101]), (None, []), (2, [])])
def test_only_the_card_that_is_named_is_opened_and_it_is_let_go_once(driver, card, held):
    head_start.begin(card)
    head_start.end()
    head_start.end()
    assert driver.held == held


def test_a_card_too_full_to_open_is_not_let_go(driver):
    driver.cuDevicePrimaryCtxRetain = lambda *_: 2
    head_start.begin(0)
    head_start.end()
    assert driver.held == []


def test_the_end_waits_for_tritons_hash(driver, monkeypatch):
    hashed = []
    monkeypatch.setattr(
        "triton.runtime.cache.triton_key", lambda: hashed.append(threading.Event().wait(0.2))
    )
    head_start.begin()
    head_start.end()
    assert hashed


COMMAND = """
import gc, sys, flux2_te.cli
from flux2_te.kernels import head_start
head_start.begin, head_start.end = print, lambda: print("end")
try:
    flux2_te.cli.main(sys.argv[1:])
finally:
    print(gc.isenabled())
"""


@pytest.mark.parametrize(("device", "cards"), [("auto", ["0"]), ("cuda:71", ["71"]), ("cpu", [])])
def test_a_command_opens_its_card_ahead_and_collects_garbage_again(folder, qwen, device, cards):
    run = ref.run_python("-c", COMMAND, "encode", "a", "--model", qwen, "--device", device)
    assert [line for line in run.stdout.split() if line != "a.safetensors"] == [
        *cards,
        "end",
        "True",
    ]


def test_a_process_that_already_has_torch_keeps_its_settings(cli, qwen):
    interval, frozen = sys.getswitchinterval(), gc.get_freeze_count()
    assert cli("encode", "a", "--model", qwen).code == 0
    assert sys.getswitchinterval() == interval and gc.get_freeze_count() <= frozen


OPEN = """
import ctypes, sys
from flux2_te.kernels import head_start
head_start.begin(0)
head_start._workers[0].shutdown()
def is_open():
    flags, active = ctypes.c_uint(), ctypes.c_int()
    ask = ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxGetState
    assert ask(0, ctypes.byref(flags), ctypes.byref(active)) == 0
    return active.value
assert is_open()
if sys.argv[1:]:
    import torch
    x = torch.ones(3, device="cuda")
head_start.end()
print(is_open(), *[x.sum().item() for _ in sys.argv[1:]])
"""


@pytest.mark.gpu
@pytest.mark.skipif(sys.platform != "linux", reason="the head start is for Linux's driver")
def test_a_real_card_stays_open_only_if_torch_took_it():
    assert ref.run_python("-c", OPEN).stdout.split() == ["0"]
    assert ref.run_python("-c", OPEN, "with torch").stdout.split() == ["1", "3.0"]
