import json
from dataclasses import replace
from itertools import chain, islice, repeat
from pathlib import Path

import pytest
import torch

from flux2_te.bench.cases import Case
from flux2_te.bench.choices import Choice
from flux2_te.bench.kernels import Ceilings, KernelRow, measure_kernel
from flux2_te.bench.library import Part, measure_part
from flux2_te.bench.prompts import unseen
from flux2_te.bench.report import advice_lines, print_report
from flux2_te.bench.run import Report
from flux2_te.checkpoint.containers.synthetic import SHAPES
from flux2_te.config.options import Options
from flux2_te.config.recipes import KLEIN
from flux2_te.planning.hardware import Machine
from tests.planning.plans import plan_of


def test_without_a_gpu_it_times_the_torch_backend_and_says_so(cli):
    flags = ["--peers", "--json", "b.json", "--plot", "b.png", "--max-length", 48]
    result = cli("bench", "--device", "cpu", *flags)
    assert result.code == 0 and "timing the torch backend on the small shape" in result.err
    report = json.loads(Path("b.json").read_text())
    assert report["backend"] == "torch" and report["versions"]["torch"]
    assert all(
        row["seconds"] > 0 and row["name"] in result.out for row in report["kernels"]["fp32"]
    )
    library = report["library"]["fp32"]
    assert all(row["seconds"] > 0 and row["name"] in result.out for row in library)
    for name in ("rotary_embedding interleaved", "rotary_tables", "feed_forward gelu_tanh"):
        assert name in result.out
    whole = {row["name"]: row for row in report["whole_prompts"]}
    assert whole.keys() == {"bare matmuls", "weight read", "flux2-te fp32", "diffusers"}
    assert whole["diffusers"]["difference"] < 1e-4  # the peer does the same job
    advice, *_, ours, theirs = result.out.partition("\n\n")[0].splitlines()
    assert (
        "times as fast as diffusers" in ours and "diffusers: " in theirs and "too small" in advice
    )
    for stage in ("one prompt: fp32", "each kernel in fp32", "whole prompts", "flux2_te.kernels"):
        assert stage in result.err
    for column in ("us", "compiled us", "rate", "ceiling", "error", "x matmuls", "differs by"):
        assert f"\n  {column}  " in result.out
    assert Path("b.png").read_bytes().startswith(b"\x89PNG")


def test_a_slow_machines_long_figures_keep_each_row_on_one_line(capsys):
    row = KernelRow(
        "rotary_embedding interleaved BSHD", None, 1e-7, 2.0, 3.0, 4.0, 0.01, "TFLOP/s", 1.5
    )
    print_report(Report("tiny", "cpu", "torch", "made up", 9, {}, {}, {}, [], {"fp32": [row]}))
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert f"{row.name} 2,000,000.0 3,000,000.0 4,000,000.0 0.01 TFLOP/s 150% 1.0e-07" in lines


@pytest.mark.parametrize("factor", [1.001, float("nan")])
def test_a_wrong_kernel_gets_no_time(factor):
    plan = replace(plan_of(Options(), Machine(), SHAPES["tiny"], KLEIN), backend="triton")
    right = Case("copy", torch.ones(4, 4), lambda x, _: x + 0, lambda x, _: x + 0, moved_bytes=128)
    wrong = replace(right, ours=lambda x, _: x * factor)
    rows = [measure_kernel(case, [None], 1, plan, Ceilings(1, 1)) for case in (right, wrong)]
    assert [row.seconds is None for row in rows] == [False, True]
    parts = [Part("copy", lambda x, f=f: x * f, torch.clone, (right.input,)) for f in (1, factor)]
    rows = [measure_part(part, "fp32", Ceilings(1, 1), False) for part in parts]
    assert [row.seconds is None for row in rows] == [False, True]


def test_the_interpreter_is_never_timed(refused, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert "no timings" in refused("bench", "--backend", "triton", "--device", "cpu")


def test_no_encoder_is_timed_on_a_prompt_twice(cli, computed):
    Path("p.txt").write_text("a\n1. a\na")
    flags = ("--max-length", 40, "--max-memory", "1GiB", "--file", "p.txt")
    result = cli("bench", "--device", "cpu", "--precision", "fp32", *flags)
    assert result.code == 0 and result.err.count("has random weights") == 1
    assert len(set(map(tuple, computed))) == len(computed) > 20


def test_the_bare_matmuls_have_the_mean_batchs_rows_without_the_prefix(monkeypatch):
    from flux2_te import Encoder
    from flux2_te.bench import prompts

    embedder = Encoder.load("tiny", recipe="z-image", layers=(1,), device="cpu").embedder
    rows = []
    monkeypatch.setattr(prompts, "_bare_matmuls", lambda _, count: rows.append(count))
    monkeypatch.setattr(prompts, "_race", lambda *_: [])
    counts = [len(embedder.spec.tokenize.prefix) + own for own in (20, 20, 20, 21)]
    prompts.measure_prompts([embedder], ["a"], counts, [1, 32], False)
    assert rows == [20, 8 * 81]


def test_new_prompts_keep_their_lengths_while_they_can():
    prompts = list(islice(unseen(["a red fox", "an old owl"]), 50))
    assert [len(prompt) for prompt in prompts[:6]] == [9, 10] * 3 and len(set(prompts)) == 50


def test_a_cpu_with_bf16_is_timed_on_the_ops_that_its_forward_runs(cpu_with_bf16):
    from flux2_te import Encoder
    from flux2_te.bench.cases import make_cases

    embedder = Encoder.load("tiny", device="cpu", precision="bf16", layers=(1,)).embedder
    engine = embedder.engine()
    cases = make_cases(embedder, layer := next(engine.layers()), [20])
    assert cases[0].ours.args[0] == engine.ops.for_rows(512)
    for case in cases:
        ours, theirs = (call(case.input.clone(), layer) for call in (case.ours, case.theirs))
        assert torch.allclose(ours, theirs, 0.02, 0.05)
    matrices = layer.qkv, layer.attention_out, layer.gate_up, layer.down
    values = sum(matrix.weight.numel() for matrix in matrices)
    pad_keys = (512 - 20) * 2 * engine.config.kv_width * engine.config.hidden
    assert sum(case.flops for case in cases) == 2 * (512 * values - pad_keys)


def test_a_jobs_time_includes_its_slow_first_calls_and_a_lone_prompt_waits(monkeypatch):
    from flux2_te.bench import prompts, timing

    clock, pauses = [0.0], []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(timing.time, "sleep", pauses.append)
    monkeypatch.setattr(timing, "synchronize", lambda _: None)

    def measured(size):
        costs = chain([0, 65], repeat(1))  # the first call only compares the results

        def encode(texts):
            clock[0] += next(costs)
            return torch.ones(len(texts), 1, 1)

        def floor():
            clock[0] += 1

        floors = {prompts.MATMULS: floor, prompts.WEIGHT_READ: floor}
        streams = {"ours": unseen(["a"])}
        return prompts._race({"ours": encode}, floors, streams, size, torch.device("cuda"))[-1]

    assert measured(16).seconds_per_prompt == (65 + 63) / 1024 and not any(pauses)
    pauses.clear()
    lone = measured(1)
    assert (lone.seconds_per_prompt, lone.slowest_call_seconds) == (1, 65) and all(pauses)


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ({"bf16": 100, "int8": 40, "fp8": 20}, "int8"),
        ({"bf16": 6.0, "int8": 5.5, "fp8": 4.7}, "bf16"),
        ({"fp32": 9, "bf16": 3, "int8": 2.9, "diffusers": 1}, "bf16"),
        ({"fp8": 1, "bf16": None}, "fp8"),
    ],
)
def test_the_first_lines_say_which_precision_to_use(times, expected):
    choices = [Choice(name, seconds, 3 * 2**30, False, "full") for name, seconds in times.items()]
    lines = list(advice_lines(Report("4b", "RTX", "triton", "", 9, {}, {}, {}, [], {}, choices)))
    assert lines[0].startswith(f"Use --precision {expected}:") and "3.0 GiB" in lines[2]
    assert len(lines) == len(times) + 2


def test_int8_is_timed_where_the_cpu_has_it(cli):
    flags = ("--device", "cpu", "--max-length", 40, "--max-memory", "1GiB")
    assert "\n  int8: " in cli("bench", *flags).out
    assert "flux2-te int8" in cli("bench", *flags, "--precision", "int8").out
