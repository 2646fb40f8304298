"""`flux2-te run` and the ai-toolkit extension, each in processes of its own."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests import references as ref

ECHO = "import json, sys; print(json.dumps([__name__, *sys.argv[1:]])); sys.exit(7)"
# It loads its model twice, and prints what it got and how far that is from transformers' own.
LOADS = """
import logging, sys, torch, transformers
logging.disable(logging.WARNING)
for _ in range(2):
    model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
from flux2_te.hosts.transformers.real_loading import real_loading
with real_loading():
    real = transformers.Qwen3ForCausalLM.from_pretrained(sys.argv[1])
ids = torch.arange(20, 30)[None]
torch.set_grad_enabled(False)
a, b = (m(ids, output_hidden_states=True).hidden_states[-2] for m in (model, real))
print(type(model) is not type(real), f"{((a - b).norm() / b.norm()).item():.0e}")
"""


def run(*arguments, **environment):
    return ref.run_python("-m", "flux2_te", "run", *arguments, **environment)


@pytest.mark.parametrize("program", [["echo.py"], ["-m", "echo"]])
def test_arguments_and_the_exit_code_pass_through(folder, program):
    Path("echo.py").write_text(ECHO)
    arguments = ["--precision", "a b", "-m", "--help", "--", "", "é*", "%PATH%", "~"]
    result = run("--gpu-memory", "none", *program, *arguments)
    assert (result.returncode, json.loads(result.stdout)) == (7, ["__main__", *arguments])
    assert result.stderr.count("flux2-te: nothing was replaced") == 1


@pytest.mark.skipif(sys.platform == "win32", reason="there the console sends signals to both")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_the_program(folder, number):
    handler = f"signal.signal({int(number)}, lambda *_: sys.exit(9))"
    Path("wait.py").write_text(
        f"import signal, sys, time\n{handler}\nprint(flush=True)\ntime.sleep(99)"
    )
    command = [sys.executable, "-m", "flux2_te", "run", "wait.py"]
    with subprocess.Popen(command, env=ref.python_environment(), stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(60) == 9


def test_a_program_that_a_launcher_starts_gets_the_stand_in(folder, small):
    pytest.importorskip("accelerate")
    Path("train.py").write_text(LOADS)
    result = run("--precision", "bf16", "accelerate", "launch", "--cpu", "train.py", small)
    is_replaced, error = result.stdout.split()
    assert is_replaced == "True" and 1e-4 < float(error) < 3e-2
    assert result.stderr.count("flux2-te: standing in for") == 1
    assert "nothing was replaced" not in result.stderr


def test_the_program_starts_as_it_would_have(folder):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("MINE = True")
    check = "import sys, sitecustomize; print(sitecustomize.MINE, 'torch' in sys.modules)"
    Path("check.py").write_text(check)
    paths = f"site{os.pathsep}{ref.python_environment()['PYTHONPATH']}"
    assert run("check.py", PYTHONPATH=paths).stdout.split() == ["True", "False"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gone.py"], "neither a script nor an installed command"),
        (["--gpu-memory", "4", "gone.py"], "4GiB"),
        (["--precision", "int3", "gone.py"], "precision must be"),
    ],
)
def test_what_is_refused(refused, arguments, message):
    assert message in refused("run", *arguments)


def test_the_extension_replaces_the_encoder_and_no_file_of_anothers(cli, refused, small):
    assert "is not ai-toolkit's folder" in refused("install-ai-toolkit", ".")
    for name in ("toolkit", "extensions"):
        Path(name).mkdir()
    Path("run.py").write_text(
        "import transformers.modeling_utils, extensions.flux2_te_encoder" + LOADS
    )
    assert cli("install-ai-toolkit", ".", "--precision", "fp8").code == 0
    file = Path(cli("install-ai-toolkit", ".").out.strip(), "__init__.py")
    is_replaced, error = ref.run_python("run.py", small).stdout.split()
    assert is_replaced == "True" and float(error) < 1e-5
    file.write_text("mine")
    assert "is not replaced" in refused("install-ai-toolkit", ".") and file.read_text() == "mine"
