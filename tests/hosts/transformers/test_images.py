"""Prompts with images on our layers, against transformers' own."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from flux2_te import TextEncoder
from flux2_te.engine.session import Session
from flux2_te.verify.accuracy import row_errors
from tests import references as ref
from tests.hosts.transformers import vision
from tests.hosts.transformers.conftest import DEVICE, assert_rows_agree, batch
from tests.kernels.devices import has_loops

ONE = [[20, 21, (1, 2, 3), 22, 23, 24]]
SEVERAL = [[20, (1, 3, 2), 25, 26, (1, 1, 2), 27], [30, 31, 32], [20, 33, (1, 2, 2), 34, 35]]
FRAMES = [[20, (2, 2, 3), 22, (1, 2, 2), 23], [21, (3, 1, 2), 24]]


@pytest.fixture(scope="module", params=vision.MODELS)
def family(request):
    import transformers

    if request.param == "ministral3" and not hasattr(transformers, "Ministral3Model"):
        pytest.skip("this transformers has no Ministral 3")
    if request.param == "qwen2_5_vl" and transformers.__version__.startswith("4."):
        pytest.skip("transformers 4 keeps Qwen2.5-VL to itself")
    return request.param


@pytest.fixture(scope="module")
def saved(family, tmp_path_factory):
    folder = tmp_path_factory.mktemp(family)
    return folder, vision.saved(family, folder).to(DEVICE)


@pytest.fixture
def models(saved):
    folder, theirs = saved
    ours = TextEncoder.from_pretrained(folder, dtype=torch.float32).to(DEVICE)
    assert isinstance(ours, TextEncoder)
    return ours.requires_grad_(False), theirs


def assert_outputs_agree(models, call):
    ours, theirs = (model(**call, output_hidden_states=True) for model in models)
    for a, b in zip(ours.hidden_states, theirs.hidden_states, strict=True):
        assert_rows_agree(a, b)
    assert_rows_agree(ours.logits, theirs.logits)


@pytest.mark.usefixtures("no_fallback")
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("prompts", [ONE, SEVERAL, FRAMES])
def test_every_row_of_every_state_is_transformers(models, family, prompts, side):
    if prompts is FRAMES and not family.startswith("qwen"):
        pytest.skip("it takes no video")
    assert_outputs_agree(models, vision.call_of(family, prompts, side, device=DEVICE))
    assert_outputs_agree(models, {"input_ids": batch(device=DEVICE)["input_ids"]})


@pytest.mark.usefixtures("no_fallback")
def test_a_remembered_result_depends_on_the_image(models, family, computed):
    for seed in (0, 1, 0):
        assert_outputs_agree(models, vision.call_of(family, ONE, seed=seed, device=DEVICE))
        if seed == 1:
            computed.clear()
    assert computed == []


@pytest.mark.usefixtures("no_fallback")
@pytest.mark.parametrize("penalty", [1.0, 3.0])
def test_text_after_an_image_is_transformers(models, family, penalty, monkeypatch):
    monkeypatch.setattr("flux2_te.engine.cached_model.ROWS_READ_AT_ONCE", 5)
    call = vision.call_of(family, SEVERAL if penalty == 1 else ONE, "left", device=DEVICE)
    call |= {"max_new_tokens": 12, "do_sample": False, "repetition_penalty": penalty}
    ours, theirs = (model.generate(**call, pad_token_id=vision.PAD) for model in models)
    assert torch.equal(ours, theirs)
    assert len(set(ours[0, -12:].tolist())) > 3


@has_loops
@pytest.mark.usefixtures("no_fallback")
def test_the_kernels_take_images_too(models, family, monkeypatch):
    configure = Session.configure
    monkeypatch.setattr(
        Session, "configure", lambda s, x: configure(s, replace(x, backend="triton"))
    )
    call = vision.call_of(family, ONE, device=DEVICE)
    ours, theirs = (model(**call, output_hidden_states=True).hidden_states for model in models)
    for depth in (4, 1):
        assert_rows_agree(ours[depth], theirs[depth])
    call |= {"max_new_tokens": 2, "do_sample": False, "pad_token_id": vision.PAD}
    assert torch.equal(*(model.generate(**call) for model in models))


def in_fp32(text_model):
    table = text_model.embed_tokens
    text_model.float().embed_tokens = table.bfloat16()

    def widened(_, given, named):
        return given, named | {"inputs_embeds": named["inputs_embeds"].float()}

    text_model.register_forward_pre_hook(widened, with_kwargs=True)
    return text_model


@pytest.mark.usefixtures("no_fallback")
@pytest.mark.parametrize("gpu_memory", ["all", "none"])
@pytest.mark.parametrize("precision", ["bf16", "int8", "fp8"])
def test_lower_precisions_keep_their_limits(saved, family, precision, gpu_memory):
    if DEVICE == "cpu" and gpu_memory == "none":
        pytest.skip("a CPU always reads its layers from their files")
    folder, theirs = saved
    how = {"precision": precision, "gpu_memory": gpu_memory, "dtype": torch.bfloat16}
    ours = TextEncoder.from_pretrained(folder, **how).to(DEVICE)
    truth, peer = (type(theirs).from_pretrained(folder, dtype=torch.bfloat16) for _ in range(2))
    in_fp32(truth.to(DEVICE).model.language_model)  # with the same rows from the tower
    if precision != "bf16":
        ref.emulate_qwen_fp8(SimpleNamespace(model=in_fp32(peer.model.language_model)))
    call = vision.call_of(family, [[20, 21, (1, 5, 6), *range(22, 50)]], device=DEVICE)
    call["pixel_values"] = call["pixel_values"].bfloat16()
    ours, peer, truth = (
        model.to(DEVICE).model(**call, output_hidden_states=True).hidden_states[4]
        for model in (ours, peer, truth)
    )
    limit = ref.times_the_peer(precision) * row_errors(peer, truth).mean()
    assert row_errors(ours, truth).mean() <= limit < 0.5


@pytest.mark.usefixtures("no_fallback")
def test_embeddings_of_the_programs_own_run_on_our_layers(pair):
    call = batch()
    embeddings = pair[1].get_input_embeddings()(call.pop("input_ids")) * 1.5
    assert_outputs_agree(
        pair, {"inputs_embeds": embeddings, "attention_mask": call["attention_mask"]}
    )


def test_a_tower_that_is_trained_gets_its_gradients(models, family, fallbacks):
    ours, _ = models
    tower = ours.model.visual if family.startswith("qwen") else ours.model.vision_tower
    tower.requires_grad_(True)
    ours(**vision.call_of(family, ONE, device=DEVICE)).logits.sum().backward()
    assert fallbacks == ["its vision tower needs gradients"]
    assert next(tower.parameters()).grad.any()


def test_ministral_hands_over_where_it_scales_its_queries(models, family, fallbacks):
    if family != "ministral3":
        pytest.skip("only it does")
    for rows, reasons in ((64, 0), (65, 1)):
        assert_outputs_agree(
            models, {"input_ids": torch.arange(20, 20 + rows, device=DEVICE)[None]}
        )
        assert len(fallbacks) == reasons


@pytest.mark.usefixtures("no_fallback")
def test_the_kv_cache_of_a_call_with_an_image_can_be_read_later(models, family):
    call = vision.call_of(family, ONE, device=DEVICE)
    ours, theirs = (model(**call).past_key_values.layers[3].keys for model in models)
    assert_rows_agree(ours, theirs)
