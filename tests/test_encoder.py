"""The library's promises, on the best device that this machine has."""

import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from flux2_te import Encoder, Flux2TEError, Flux2TEWarning
from tests import references as ref

SHORT = {"max_length": 96, "layers": (1, 3)}


def tensors(result):
    return {name: getattr(result, name) for name in ("prompt_embeds", "attention_mask", "text_ids")}


@pytest.fixture(scope="module", params=["fp32", "bf16", "fp8"])
def encoder(request, qwen):
    old_card = torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9)
    if request.param == "fp8" and old_card:
        pytest.skip("FP8 needs sm_89")
    return Encoder.load(qwen, precision=request.param, batch_size=3, **SHORT)


def test_a_then_b_then_a_gives_the_same_bits_and_overwrites_nothing(encoder):
    results, copies = [], []
    for prompt in ["a fox", "a much longer prompt about a hound", "a fox", "", "a fox"]:
        results.append(encoder.encode(prompt))
        copies.append({name: value.clone() for name, value in tensors(results[-1]).items()})
    for result, copy in zip(results, copies, strict=True):
        assert all(torch.equal(value, copy[name]) for name, value in tensors(result).items())
    a, b, again, _, once_more = (result.prompt_embeds for result in results)
    assert torch.equal(a, again) and torch.equal(a, once_more) and not torch.equal(a, b)


def test_neighbours_do_not_leak(encoder):
    first = encoder.encode(["", "a fox", "x" * 200]).prompt_embeds
    second = encoder.encode(["y" * 70, "a fox", "z"]).prompt_embeds
    assert torch.equal(first[1], second[1])


def test_more_prompts_than_a_batch_stay_in_order(encoder):
    prompts = [f"prompt {'x' * n}" for n in range(8)]
    whole = encoder.encode(iter(prompts))
    parts = [encoder.encode(prompts[first : first + 3]) for first in (0, 3, 6)]
    for name, value in tensors(whole).items():
        assert torch.equal(value, torch.cat([getattr(part, name) for part in parts]))


def test_threads_can_share_an_encoder(encoder):
    prompts = [f"prompt {n}" for n in range(12)]
    expected = [encoder.encode(prompt).prompt_embeds for prompt in prompts]
    with ThreadPoolExecutor(4) as pool:
        for result, embeds in zip(pool.map(encoder.encode, prompts), expected, strict=True):
            assert torch.equal(result.prompt_embeds, embeds)


def test_text_ids_are_diffusers_own(encoder):
    from diffusers import Flux2KleinPipeline

    out = encoder.encode(["a", "b"])
    expected = Flux2KleinPipeline._prepare_text_ids(out.prompt_embeds)
    torch.testing.assert_close(out.text_ids.cpu(), expected, rtol=0, atol=0)
    assert {value.device for value in tensors(out).values()} == {encoder.device}


def test_a_trainers_global_settings_change_nothing(qwen):
    expected = Encoder.load(qwen, precision="fp32", **SHORT).encode("a fox").prompt_embeds
    torch.set_float32_matmul_precision("medium")
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast(expected.device.type, torch.bfloat16), torch.inference_mode():
            encoder = Encoder.load(qwen, precision="fp32", **SHORT)
            inside = [encoder.encode("a fox").prompt_embeds for _ in range(2)]
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.set_default_dtype(torch.float32)
    outside = encoder.encode("a fox").prompt_embeds
    assert all(torch.equal(embeds, expected) for embeds in [*inside, outside])
    weight = torch.ones((), requires_grad=True, device=outside.device)
    (outside * weight).sum().backward()  # autograd refuses tensors made in inference mode
    assert weight.grad is not None


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({"precision": "fp32"}, torch.float32),
        ({"precision": "bf16"}, torch.bfloat16),
        ({"precision": "fp32", "dtype": "fp16"}, torch.float16),
    ],
)
def test_the_results_type(qwen, options, dtype):
    assert Encoder.load(qwen, **options, **SHORT).encode("a").prompt_embeds.dtype == dtype


def test_warnings(qwen):
    with warnings.catch_warnings():
        warnings.simplefilter("error", Flux2TEWarning)
        encoder = Encoder.load(qwen, layers="9,18,27", max_length=30)
        encoder.encode("x" * 5)  # exactly 30 tokens
    with pytest.warns(Flux2TEWarning, match=r"prompt 2 has 31 tokens .* cut to 30"):
        encoder.encode(["", "x" * 6])
    with pytest.warns(Flux2TEWarning, match="layers 10,20,27 are not the 9,18,27"):
        Encoder.load(qwen, layers=[10, 20, 27])


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ([], "no prompts"),
        (None, "prompt 1 is NoneType"),
        ({"prompt": "a"}, "prompt 1 is dict"),
        ({"a", "b"}, "a set has no order"),
        (torch.tensor(1), "prompt 1 is Tensor"),
        (b"fox", "prompt 1 is bytes"),
        (["a", 3], "prompt 2 is int"),
        ("a\udc80", "not valid Unicode at character 2"),
    ],
)
def test_what_is_not_text_is_refused(qwen, prompts, message):
    with pytest.raises(Flux2TEError, match=message):
        Encoder.load(qwen, **SHORT).encode(prompts)


@pytest.mark.parametrize("name", ["self_attn.k_proj", "mlp.up_proj", "mlp.down_proj"])
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_one_nan_weight_is_an_error(own_qwen, name, precision):
    ref.edit_tensor(
        own_qwen,
        f"model.layers.2.{name}.weight",
        lambda w: w.put(torch.tensor(5), w.new_tensor(torch.nan)),
    )
    with pytest.raises(Flux2TEError, match=r"'a fox' is not finite|needs sm_89"):
        Encoder.load(own_qwen, precision=precision, **SHORT).encode("a fox")


def test_tiny_is_the_same_model_everywhere():
    with pytest.warns(Flux2TEWarning, match="no use for images"):
        encoder = Encoder.load("tiny", precision="fp32")
    from flux2_te.bench import peers

    spec = encoder.embedder.spec
    model = peers.transformers_model(spec, torch.device("cpu"), torch.float32)
    truth = ref.diffusers_embeds(model, peers.transformers_tokenizer(spec), ["a fox"])
    ref.assert_fp32_agrees(encoder.encode("a fox"), truth)
    assert spec.config.depth >= 28
    assert truth[0, 511, :2].tolist() == pytest.approx([0.7743, 3.6719], abs=1e-3)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cuts no file that is mapped")
def test_weights_that_are_rewritten_under_an_encoder_are_an_error(own_qwen):
    encoder = Encoder.load(own_qwen, max_memory="1GiB", **SHORT)  # so the table stays in its file
    ref.shard_of(own_qwen, "model.embed_tokens.weight").write_bytes(b"")  # how a copy begins
    with pytest.raises(Flux2TEError, match="changed while it was in use"):
        encoder.encode("a fox")


def test_a_table_is_refused_and_its_column_is_taken(qwen):
    frame = pytest.importorskip("pandas").DataFrame({"prompt": ["a", "b"]}, index=[7, 0])
    encoder = Encoder.load(qwen, **SHORT)
    for table in (frame, pytest.importorskip("pyarrow").Table.from_pandas(frame)):
        with pytest.raises(Flux2TEError, match="is a table; pass one column"):
            encoder.encode(table)
    found, expected = (encoder.encode(p).prompt_embeds for p in (frame["prompt"], ["a", "b"]))
    assert torch.equal(found, expected)
