"""`flux2-te run` and the ai-toolkit extension, each in processes of its own."""

import json
import os
import shutil
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch

import flux2_te
from tests import references as ref
from tests.hosts.transformers import vision
from tests.hosts.transformers.conftest import assert_rows_agree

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
@pytest.mark.parametrize("program", ["wait.py", "wait.sh"])
def test_a_signal_reaches_the_program(folder, number, program):
    Path("wait.sh").write_text(f'exec "{sys.executable}" wait.py')
    handler = f"signal.signal({int(number)}, lambda *_: sys.exit(9))"
    Path("wait.py").write_text(
        f"import signal, sys, time\n{handler}\nprint(flush=True)\ntime.sleep(99)"
    )
    command = [sys.executable, "-m", "flux2_te", "run", program]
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


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a POSIX shell")
@pytest.mark.parametrize("first_line", ["#!/usr/bin/env bash", "#!/bin/sh -e", ""])
def test_a_shell_script_runs_with_one_report_for_all_its_pythons(folder, first_line):
    Path("echo.py").write_text(ECHO)
    trainer = "import os; print('FLUX2_TE_RUN_OWNER' in os.environ)"
    lines = [first_line, f'"$1" -c "{trainer}"', "yes | head -1", '"$1" echo.py "$2"']
    Path("train.sh").write_text("\n".join(lines))
    result = run("train.sh", sys.executable, "a b")
    assert result.stdout.splitlines() == ["True", "y", '["__main__", "a b"]']
    # With SIGPIPE ignored, `yes` would complain of a broken pipe.
    assert result.returncode == 7 and "Broken pipe" not in result.stderr
    assert result.stderr.count("nothing was replaced") == 1


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such signal")
def test_a_command_does_not_inherit_an_ignored_sigpipe(folder):
    result = run("sh", "-c", "yes | head -1")
    assert (result.stdout, result.stderr) == ("y\n", "")


def test_a_script_that_would_hide_our_encoder_is_refused(refused):
    Path("train.sh").write_text("# PYTHONPATH=old\nexport PYTHONPATH=.\npython train.py")
    assert "line 2, replaces PYTHONPATH" in refused("run", "train.sh")


@pytest.mark.skipif(sys.platform != "win32", reason="these are Windows' own")
def test_a_batch_file_and_an_exit_code_with_its_highest_bit_set(folder):
    Path("crash.py").write_text("import ctypes; ctypes.windll.kernel32.ExitProcess(0xC0000005)")
    assert run("crash.py").returncode == 0xC0000005
    Path("echo.py").write_text(ECHO)
    Path("train.bat").write_text(f'@"{sys.executable}" echo.py %1\r\n@exit /b %errorlevel%')
    result = run("train.bat", "first")
    assert (result.returncode, json.loads(result.stdout)) == (7, ["__main__", "first"])


@pytest.fixture
def embedded_python(folder):
    """A Python with a ._pth file, which gives it this one's packages and hides PYTHONPATH."""
    if sys.version_info < (3, 11) and sys.platform != "win32":
        pytest.skip("before 3.11, only Windows reads such a file")
    original = Path(sys._base_executable).resolve()
    python = folder / ("python.exe" if sys.platform == "win32" else "python")
    shutil.copy(original, python)
    for library in [*original.parent.glob("*.dll"), *original.parent.glob("Library/bin/*.dll")]:
        shutil.copy(library, folder)
    paths = [str(Path(flux2_te.__file__).parents[1]), ".", *filter(None, sys.path)]
    (folder / "python._pth").write_text("\n".join([*paths, "import site"]))

    def run_there(*arguments):
        command = [python, "-m", "flux2_te", "run", *arguments]
        return subprocess.run(command, input="", capture_output=True, text=True)

    return run_there


def test_an_embedded_python_gets_the_stand_in_or_stops(embedded_python, small):
    Path("train.py").write_text(LOADS)
    result = embedded_python("train.py", small)
    assert result.stdout.startswith("True"), result.stderr
    Path("echo.py").write_text(ECHO)
    result = embedded_python("-m", "echo", "-m")
    assert (result.returncode, json.loads(result.stdout)) == (7, ["__main__", "-m"])
    Path("train.sh").write_text("echo started")
    result = embedded_python("train.sh")
    assert (result.returncode, result.stdout) == (1, "") and "embedded Python" in result.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a POSIX shell")
def test_a_python_without_flux2_te_stops_before_the_program_starts(folder, tmp_path):
    venv.create(tmp_path / "other")
    python = tmp_path / "other/bin/python"
    (next(tmp_path.glob("other/lib/*/site-packages")) / "transformers.py").touch()
    Path("work.py").write_text("print('started')")
    Path("train.sh").write_text(f"PYTHONPATH=${{PYTHONPATH%%:*}} {python} work.py")
    result = run("train.sh")
    assert (result.returncode, result.stdout) == (1, "")
    assert f"flux2-te is not installed in {python}" in result.stderr

    Path("trainer.py").write_text("import subprocess; subprocess.run(['sh', 'train.sh'])")
    result = run("trainer.py")  # for which the other Python is only a helper
    assert result.stdout == "started\n" and "nothing is replaced in a process" in result.stderr


def test_a_model_that_is_not_served_is_reported_as_it_loads(folder):
    ref.save_random_model(folder, family="qwen2", num_hidden_layers=1)
    load = "transformers.AutoModel.from_pretrained('.'); print('loaded', file=sys.stderr)"
    Path("train.py").write_text(f"import sys, transformers; {load}")
    before, after = run("train.py").stderr.split("loaded\n")
    assert "the Qwen2Model of . stays transformers' own" in before and "flux2-te" not in after


def test_an_extension_that_9647a3a_installed(folder, small):
    extension = Path(__file__).parents[2] / "released/9647a3a/ai_toolkit_extension.txt"
    Path("run.py").write_text(extension.read_text() + LOADS)
    is_replaced, error = ref.run_python("run.py", small).stdout.split()
    assert is_replaced == "True" and 1e-4 < float(error) < 3e-2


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
        (["--cache-memory", "4", "gone.py"], "--cache-memory is auto, none or a size"),
        (["--model", "gone.safetensors", "-m", "this"], "gone.safetensors does not exist"),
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


# It loads a model of which only the config is there, and saves what it makes of an image.
ENCODES_AN_IMAGE = """
import sys, torch, transformers
from tests.hosts.transformers import vision
model = transformers.AutoModelForImageTextToText.from_pretrained("config only", dtype=torch.float32)
with torch.no_grad():
    call = vision.call_of(sys.argv[1], [[20, (1, 2, 3), 21, 22]])
    torch.save(model(**call, output_hidden_states=True).hidden_states[-1], "states.pt")
"""


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl"])
def test_a_weight_file_takes_the_place_of_the_download(folder, family):
    theirs = vision.saved(family, "whole")
    theirs.config.save_pretrained("config only")
    Path("train.py").write_text(ENCODES_AN_IMAGE)
    result = run("--model", "whole/model.safetensors", "train.py", family)
    assert result.stderr.count(f"with the weights in {Path('whole').absolute()}") == 1
    assert "own layers" not in result.stderr
    call = vision.call_of(family, [[20, (1, 2, 3), 21, 22]])
    expected = theirs(**call, output_hidden_states=True).hidden_states[-1]
    assert_rows_agree(torch.load("states.pt"), expected)


def test_a_weight_file_of_another_shape_stops_run_and_not_the_extension(folder, cli, small):
    other = ref.save_random_model(folder / "it's é", num_hidden_layers=3) / "model.safetensors"
    Path("train.py").write_text(LOADS)
    result = run("--model", other, "train.py", small)
    assert result.returncode == 1 and "is a qwen3 of 3 layers" in result.stderr

    for name in ("toolkit", "extensions"):
        Path(name).mkdir()
    Path("run.py").write_text("import extensions.flux2_te_encoder" + LOADS)
    assert cli("install-ai-toolkit", ".", "--model", other).code == 0
    result = ref.run_python("run.py", small)
    assert "--model is not used for this job" in result.stderr
    assert float(result.stdout.split()[1]) < 1e-5
