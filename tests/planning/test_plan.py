from dataclasses import replace

import pytest

from flux2_te import Flux2TEError
from flux2_te.checkpoint.containers.synthetic import SHAPES
from flux2_te.config.options import Options
from flux2_te.config.recipes import DEV, KLEIN
from flux2_te.planning.hardware import Gpu, Machine
from flux2_te.planning.machine import probe
from flux2_te.planning.needs import Files
from tests.planning.plans import plan_of

H100 = Machine(Gpu("H100", 90, 80 * 2**30), gpu_count=1)
RTX_3060 = Machine(Gpu("RTX 3060", 86, 6 * 2**30), gpu_count=1)
T4 = Machine(Gpu("T4", 75, 15 * 2**30), gpu_count=1)
NO_COMPILER = replace(H100, triton_problem="no C compiler")


def plan(machine, config=SHAPES["klein-4b"], offloads=False, **options):
    return plan_of(Options(**options), machine, config, KLEIN, offloads=offloads)


@pytest.mark.parametrize(
    ("machine", "expected", "why"),
    [
        (H100, ("cuda:0", "triton", "bf16", True), None),
        (T4, ("cuda:0", "torch", "fp16", False), "T4 is sm_75"),
        (NO_COMPILER, ("cuda:0", "torch", "bf16", False), "no C compiler"),
        (replace(H100, interpreter=True), ("cuda:0", "torch", "bf16", False), "TRITON_INTERPRET"),
        (Machine(mps=True), ("mps", "torch", "bf16", False), "no CUDA GPU"),
        (Machine(interpreter=True), ("cpu", "torch", "fp32", False), "no CUDA GPU"),
    ],
)
def test_auto_falls_back_and_says_why(machine, expected, why):
    made = plan(machine)
    assert (made.device, made.backend, made.precision, made.graphs) == expected
    assert made.fallback is None if why is None else why in made.describe()


@pytest.mark.parametrize(
    ("machine", "options", "message"),
    [
        (Machine(), {"device": "cuda"}, "--device cuda: torch sees no CUDA"),
        (Machine(None, 3, 2), {"device": "cuda:3"}, "--device cuda:3: torch sees 2"),
        (H100, {"device": "mps"}, "--device mps"),
        (H100, {"device": "cpu", "backend": "triton"}, "--backend triton.*CUDA GPU"),
        (T4, {"backend": "triton"}, "--backend triton.*sm_75"),
        (NO_COMPILER, {"backend": "triton"}, "no C compiler"),
        (Machine(interpreter=True), {"backend": "triton", "precision": "bf16"}, "only fp32"),
        (RTX_3060, {"precision": "fp8"}, "needs sm_89.*RTX 3060 is sm_86"),
        (H100, {"precision": "fp8", "config": replace(SHAPES["tiny"], hidden=72)}, "16 divides"),
    ],
)
def test_an_explicit_option_that_cannot_be_met_is_an_error(machine, options, message):
    with pytest.raises(Flux2TEError, match=message):
        plan(machine, **options)


def test_batches_follow_free_memory_unless_given():
    assert plan(H100).batch_size == 16
    assert 1 <= plan(RTX_3060).batch_size < 16
    assert plan(RTX_3060, batch_size=40).batch_size == 40


def test_a_missing_compiler_is_seen(monkeypatch, tmp_path):
    pytest.importorskip("triton")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert "C compiler" in probe("cpu").triton_problem


@pytest.mark.parametrize(
    ("name", "taps", "gib"), [("klein-4b", 27, 2), ("klein-9b", 27, 3), ("dev", 30, 6)]
)
def test_what_does_not_fit_is_streamed_in_batches_that_hide_the_copy(name, taps, gib):
    def made(host, prompt_count=None):
        machine, recipe = replace(H100, host_bytes=host * 2**30), replace(KLEIN, taps=(1, 2, taps))
        return plan_of(Options(max_memory=gib * 2**30), machine, SHAPES[name], recipe, prompt_count)

    assert made(128).streamed_layers == taps and made(128).batch_size >= 30
    assert made(128).pinned_layers == taps and not made(128).graphs
    assert made(4).pinned_layers == 2**31 // (2 * SHAPES[name].layer_parameters)  # half of it
    assert not made(128, prompt_count=1).pinned_layers
    assert made(128, prompt_count=1).streamed_layers < taps


@pytest.mark.parametrize(
    ("gib", "bits", "packed", "resident"),
    [
        (79, 8, False, True),
        (23, 8, True, True),
        (15, 4.9, True, True),
        (15, 8, True, False),
        (15, 15, False, False),
        (2.9, 14, False, False),
    ],  # too little is saved; no room to decode
)
def test_a_quantised_dev_is_decoded_once_or_stays_packed_or_streams(gib, bits, packed, resident):
    card, config = Machine(Gpu("card", 89, int(gib * 2**30)), gpu_count=1), SHAPES["dev"]
    sizes = [int(config.layer_parameters * bits / 8)] * 30
    files = Files(lambda _: sizes, are_sixteen_bits=False)

    def made(**options):
        return plan_of(Options(batch_size=1, **options), card, config, DEV, None, files)

    assert (made().packed, not made().streamed_layers, made().graphs) == (packed, *[resident] * 2)
    assert gib < 5 or made(backend="torch").packed == packed


def quantised_8b(
    gib, bits=8, prompts=None, tables=0, machine=(), have_kernels=True, offloads=False, **options
):
    config = SHAPES["qwen3-vl-8b"]
    card = Gpu("RTX 4070", 89, int(gib * 2**30))
    machine = Machine(card, gpu_count=1, **{"host_bytes": 2**35} | dict(machine))
    sizes = [int(config.layer_parameters * bits / 8)] * 36
    files = Files(lambda _: sizes, have_kernels, are_sixteen_bits=False)
    recipe = replace(KLEIN, taps=(36,))
    return plan_of(Options(**options), machine, config, recipe, prompts, files, tables, offloads)


@pytest.mark.parametrize("gib", [11.2, 79])
def test_an_8b_model_writes_straight_from_its_8_bits_on_12_gb_and_on_more(gib):
    made = quantised_8b(gib, prompts=1, tables=2)
    assert made.multiplies_packed and made.graphs
    assert (made.streamed_layers, made.slow_tokens) == (0, None)
    assert made.resident_bytes < 10 * 2**30


def test_layers_are_decoded_once_for_many_rewrites_or_where_an_engine_has_left_them():
    assert not quantised_8b(79, prompts=99, tables=2).packed
    assert not quantised_8b(79, prompts=1, tables=2, machine={"has_plain_layers": True}).packed
    short = quantised_8b(11.2, prompts=1, tables=2, machine={"has_plain_layers": True})
    assert short.multiplies_packed and not short.slow_tokens


@pytest.mark.parametrize("how", [{"backend": "torch"}, {"have_kernels": False}])
def test_where_torch_decodes_spare_room_holds_decoded_layers(how):
    small, large = (quantised_8b(gib, prompts=1, tables=2, **how) for gib in (11.2, 15.2))
    assert 0 < small.unpacked_layers < large.unpacked_layers < 36
    assert not (small.streamed_layers or small.graphs or small.multiplies_packed)
    assert f"decode {36 - large.unpacked_layers} of them anew" in large.slow_tokens
    weights = (36 + large.unpacked_layers + 2) * 193e6 + 2.49e9
    assert 15.2 * 2**30 - weights > 1.25 * 2**30  # 1 GiB beside them is too little in ComfyUI


def test_packed_layers_stream_in_a_graph_if_all_are_pinned():
    assert quantised_8b(2, 4.5).graphs and quantised_8b(2, 4.5).streamed_layers
    assert not quantised_8b(2, 4.5, machine={"host_bytes": 2**31}).graphs
    assert not quantised_8b(2, 4.5, prompts=1).graphs


def in_comfyui(gib, **machine):
    flags = {"offloads": True, "batch_size": 1}
    return quantised_8b(gib, machine={"is_interactive": True, **machine}, **flags)


def test_comfyuis_prompts_need_triton_only_to_decode():
    made = in_comfyui(15)
    assert (made.backend, made.unpacks_in_triton, made.fallback) == ("torch", True, None)
    assert in_comfyui(15, triton_problem="none").fallback == "none"
    machine = replace(H100, triton_problem="none", is_interactive=True)
    assert plan(machine, offloads=True, batch_size=1).fallback is None
    assert quantised_8b(15, offloads=True, batch_size=1).backend == "triton"  # a trainer


def test_they_take_tritons_ops_where_only_those_fit():
    assert in_comfyui(0.96).backend == "triton"


def test_no_room_is_kept_for_a_graph_that_cannot_be():
    def batch_size(host_bytes):
        return quantised_8b(1.04, 4.5, machine={"host_bytes": host_bytes}).batch_size

    assert batch_size(2**30) == batch_size(2**35) + 1


def test_what_a_host_and_earlier_engines_have_pinned_counts():
    def pinned(**machine):
        return quantised_8b(15, machine=machine, offloads=True).pinned_layers

    assert (pinned(), pinned(hosts_pinnable=2e9), pinned(hosts_pinnable=0)) == (36, 10, 0)
    assert pinned(hosts_pinnable=1e9, pinned_bytes=10**9) == 10
    assert pinned(host_bytes=3 * 10**9, pinned_bytes=10**9) == 10


def test_the_whole_table_goes_only_where_room_is_spare_and_prompts_keep_coming():
    assert plan(H100).whole_table and not plan(H100, max_memory=2**36).whole_table
    assert not plan(Machine(Gpu("RTX 4070", 89, 11 * 2**30), gpu_count=1)).whole_table
    assert not plan_of(Options(), H100, SHAPES["klein-4b"], KLEIN, 1).whole_table


def test_only_bf16_on_a_cpu_that_has_it_gets_its_layout():
    new = Machine(cpu_has_bf16=True)
    assert plan(new).lean_cpu_ops
    assert not plan(Machine(), precision="bf16").lean_cpu_ops
    assert not any(plan(new, precision=other).lean_cpu_ops for other in ("fp32", "fp8"))
    assert not plan(replace(H100, cpu_has_bf16=True), precision="bf16").lean_cpu_ops


def test_too_little_memory_is_an_error():
    with pytest.raises(Flux2TEError, match=r"needs 6\d\d MB.*--max-memory"):
        plan(H100, max_memory=2**28)


def test_a_spare_sequence_is_planned_only_where_a_second_kv_cache_fits():
    def one_text(free):
        machine = Machine(Gpu("RTX 4090", 89, free), gpu_count=1)
        options = Options(max_length=4096, layers=(36,))
        return plan_of(options, machine, SHAPES["klein-4b"], KLEIN, prompts=1, tables=1)

    least = one_text(24 * 2**30).resident_bytes
    kv_cache = 4096 * 36 * 2 * 1024 * 2
    assert not one_text(least + kv_cache // 2).has_spare_sequence
    assert one_text(least + 2 * kv_cache).has_spare_sequence
