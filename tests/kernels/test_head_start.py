"""The card is opened through a driver that the tests compile, which notes each call."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests import references as ref

DRIVER = """
#include <stdio.h>
#include <stdlib.h>
int cuInit(int flags) { fputs("<init>", stderr); return 0; }
int cuDeviceGet(int *device, int index) { *device = 10 + index; return index > 1; }
int cuDevicePrimaryCtxRetain(void **context, int device) {
  fprintf(stderr, "<open %d>", device);
  return getenv("FULL") != 0;
}
int cuDevicePrimaryCtxRelease_v2(int device) { fprintf(stderr, "<close %d>", device); return 0; }
"""
# Stands in for torch's side, which needs a whole driver.
PROGRAM = """
import sys, types, flux2_te.cli
def build_engine(*_):
    assert "torch" in sys.modules
    raise flux2_te.Flux2TEError("<built>")
sys.modules["flux2_te.runtime.build"] = types.SimpleNamespace(build_engine=build_engine)
sys.modules["triton"] = None
flux2_te.cli.run()
"""


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs Linux's gcc")
@pytest.mark.parametrize(
    ("flags", "full", "calls"),
    [
        ((), False, "<init><open 10><close 10>"),
        (("--device", "cuda:1"), False, "<init><open 11><close 11>"),
        (("--device", "cuda:2"), False, "<init>"),
        ((), True, "<init><open 10>"),
        (("--device", "cpu"), False, ""),
    ],
)
def test_only_the_chosen_card_is_opened_and_it_is_let_go(folder, flags, full, calls):
    build = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", "libcuda.so.1"]
    subprocess.run(build, input=DRIVER, text=True, check=True)
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    settings = {"LD_LIBRARY_PATH": path, **({"FULL": "1"} if full else {})}
    run = ref.run_python("-c", PROGRAM, "encode", "a", "--model", "tiny", *flags, **settings)
    assert "".join(re.findall("<.*?>", run.stderr)) == calls + "<built>", run.stderr
