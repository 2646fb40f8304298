"""What `auto` chooses on a CPU, and where the layers are then."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from flux2_te import Encoder, TextEncoder
from flux2_te.checkpoint.containers.synthetic import byte_tokenizer
from flux2_te.checkpoint.quant.base import Decoded
from flux2_te.config.options import Options
from flux2_te.config.recipes import KLEIN
from flux2_te.config.shapes import PUBLISHED
from flux2_te.engine import room
from flux2_te.engine.weights.mapped import MappedLayers
from flux2_te.planning import cpu
from flux2_te.planning.hardware import Int8Matmul, Machine
from flux2_te.planning.needs import Files, layer_bytes
from flux2_te.verify.accuracy import row_errors
from tests import references as ref
from tests.engine.test_agreement import peer_model
from tests.engine.test_decoder import assert_logits_within_the_limit, decoder_for, logits_and_tokens
from tests.planning.plans import plan_of
from tests.planning.test_machines import GIB, computer

PROMPTS = ["a red fox", "雪の森"]
TAPS = (1, 2, 4)
FLAGS = {"device": "cpu", "layers": TAPS, "max_length": 48}


def klein_plan(machine, files=None, prompts=None, tables=0, **options):
    config = PUBLISHED["klein-4b"]
    return plan_of(Options(**options), machine, config, KLEIN, prompts, files, tables)


@pytest.mark.parametrize(
    ("has_bf16", "options", "expected"),
    [
        (True, {}, "bf16 fp32"),
        (False, {}, "fp32 fp32"),
        (True, {"dtype": "bf16"}, "bf16 bf16"),
        (True, {"dtype": "fp32"}, "fp32 fp32"),
        (True, {"precision": "fp32"}, "fp32 fp32"),
        (False, {"precision": "bf16"}, "bf16 bf16"),
    ],
)
def test_the_precision_and_the_results_type(has_bf16, options, expected):
    made = klein_plan(Machine(cpu_has_bf16=has_bf16), **options)
    assert f"{made.precision} {made.dtype}" == expected


@pytest.mark.parametrize(
    ("options", "may_round"),
    [({}, True), ({"precision": "fp32"}, False), ({"dtype": "fp32"}, False)],
)
def test_a_token_is_rounded_unless_fp32_is_asked_for(options, may_round):
    assert klein_plan(Machine(), tables=1, **options).may_round_one_row == may_round


@pytest.mark.parametrize(
    ("ram", "prompts", "kept"),
    [(32, None, 27), (16, None, 21), (8, None, 0), (16, 99, 27), (64, 1, 0)],
)
def test_decoded_layers_are_kept_as_far_as_memory_allows(ram, prompts, kept):
    made = klein_plan(computer(ram, cpu_has_bf16=True), prompts=prompts)
    assert 27 - made.streamed_layers == kept


@pytest.mark.parametrize(
    ("way", "free", "packs"),
    [(Int8Matmul.VNNI, 12, True), (Int8Matmul.VNNI, 6, False), (Int8Matmul.AVX512_VNNI, 12, False)],
)
def test_int8_is_packed_for_tokens_where_that_helps_and_fits(way, free, packs):
    machine = Machine(cpu_int8=way, host_bytes=free * GIB)
    files = Files(are_int8=True, mapped_type="int8")
    assert klein_plan(machine, files, 1, tables=1, precision="int8").packs_int8 == packs
    assert not klein_plan(machine, files, precision="int8").packs_int8


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("has_bf16", [False, True])
def test_layers_of_any_type_are_multiplied_in_their_file(tmp_path, monkeypatch, stored, has_bf16):
    monkeypatch.setattr(cpu, "has_bf16", lambda: has_bf16)
    ref.save_random_model(tmp_path, dtype=stored, num_hidden_layers=5, attention_bias=True)
    encoder = Encoder.load(tmp_path, **FLAGS)
    out = encoder.encode(PROMPTS)
    assert isinstance(encoder.embedder.engine().weights.layers, MappedLayers)
    assert out.prompt_embeds.dtype == torch.float32
    tokenizer = ref.load_tokenizer(tmp_path)
    truth, peer = (
        ref.diffusers_embeds(ref.load_model(tmp_path, dtype), tokenizer, PROMPTS, TAPS, 48)
        for dtype in (torch.float32, torch.bfloat16)
    )
    if has_bf16:
        assert row_errors(out.prompt_embeds, truth).max() > 1e-3
        ref.assert_as_close_as(out, peer, truth)
    else:
        ref.assert_fp32_agrees(out, truth)


@pytest.mark.parametrize(
    ("dtype", "precision"), [(torch.float32, "fp32"), (torch.bfloat16, "bf16")]
)
def test_a_program_gets_the_arithmetic_of_its_dtype(
    qwen, cpu_with_bf16, monkeypatch, dtype, precision
):
    from flux2_te.engine.engine import Engine

    seen = []
    run = Engine.run
    monkeypatch.setattr(Engine, "run", lambda e, r: seen.append(e.plan.precision) or run(e, r))
    with torch.no_grad():
        model = TextEncoder.from_pretrained(qwen, dtype=dtype)
        state = model(torch.tensor([[1, 2, 3]]), output_hidden_states=True).hidden_states[2]
    assert state.float().abs().sum() > 0 and seen == [precision]


@pytest.fixture
def fp8_file(tmp_path):
    ref.save_random_model(tmp_path, num_hidden_layers=5)
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        tensors[name] = tensors[name].to(torch.float8_e4m3fn)
        tensors[name + "_scale"] = torch.tensor(0.5)
        marker = list(b'{"format": "float8_e4m3fn"}')
        tensors[name.replace(".weight", ".comfy_quant")] = torch.tensor(marker, dtype=torch.uint8)
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "tokenizer.json").write_bytes(byte_tokenizer())
    return tmp_path


@pytest.mark.parametrize("kept", [0, 3, 4])
def test_kept_layers_are_decoded_once_and_give_the_same_bits(fp8_file, monkeypatch, kept):
    expected = Encoder.load(fp8_file, **FLAGS)
    spare = kept * layer_bytes(expected.embedder.spec.config, "fp32")
    machine = replace(room.probe("cpu"), host_bytes=8 * GIB, host_total=12 * GIB + spare)
    monkeypatch.setattr(room, "probe", lambda _: machine)
    encoder = Encoder.load(fp8_file, **FLAGS)
    encoder.encode("first")
    wanted = expected.encode(PROMPTS).prompt_embeds

    decoded = []
    decode = Decoded.decode_into
    monkeypatch.setattr(Decoded, "decode_into", lambda *a: decoded.append(1) or decode(*a))
    assert torch.equal(encoder.encode(PROMPTS).prompt_embeds, wanted)
    assert len(decoded) == 7 * (4 - kept)


def test_writing_and_encoding_share_one_engine_and_the_values_stay(qwen):
    encoder = Encoder.load(qwen, **FLAGS)
    before = encoder.encode(PROMPTS).prompt_embeds
    encoder.upsample("a fox", system="", max_new_tokens=2)
    writing = encoder.embedder.session.loaded
    assert torch.equal(encoder.encode(PROMPTS).prompt_embeds, before)
    assert encoder.embedder.session.loaded is writing
    assert writing.weights.head.dtype == torch.bfloat16


def pass_for(monkeypatch, way):
    if not cpu.has_onednn():
        pytest.skip("INT8 needs an x86 CPU")
    if way is Int8Matmul.VNNI and cpu.int8_matmul() is Int8Matmul.AVX2:
        pytest.skip("this CPU has no VNNI")
    monkeypatch.setattr("flux2_te.planning.cpu.int8_matmul", lambda: way)
    monkeypatch.setattr("flux2_te.model.cpu_int8.int8_matmul", lambda: way)


def test_trained_weights_in_int8_with_avx2_alone(smollm2, data, monkeypatch):
    from tests.engine import test_agreement

    pass_for(monkeypatch, Int8Matmul.AVX2)
    test_agreement.assert_int8_on_unlike_text(smollm2, data, "cpu")


@pytest.mark.parametrize(
    ("precision", "way"), [("auto", None), ("int8", Int8Matmul.VNNI), ("int8", Int8Matmul.AVX2)]
)
def test_trained_logits_on_older_cpus(smollm2, monkeypatch, precision, way):
    if way:
        pass_for(monkeypatch, way)
    decoder = decoder_for(smollm2, precision=precision, device="cpu")
    assert decoder.engine.plan.packs_int8 == bool(way)
    prompt = ref.load_tokenizer(smollm2)("<|im_start|>user\nDescribe a fox.<|im_end|>\n").input_ids
    ours, ids = logits_and_tokens(decoder, prompt, 24, monkeypatch)
    limit = "int8" if way else "bf16"
    truth = ref.load_model(smollm2)
    assert_logits_within_the_limit(ours, ids.cpu(), truth, peer_model(smollm2, limit), limit)
