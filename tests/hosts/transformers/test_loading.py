"""`from_pretrained` gives transformers' model, and keeps its weights in their files."""

import shutil
import sys
from inspect import signature

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from flux2_te import Flux2TEError, TextEncoder
from tests import references as ref
from tests.hosts.transformers.conftest import DEVICE, assert_rows_agree, batch, state

KINDS = TextEncoder, transformers.Qwen3ForCausalLM
YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0}
ANONYMOUS_MEMORY = """
import sys, torch, transformers
from flux2_te import TextEncoder
def anonymous():
    return next(int(l.split()[1]) for l in open("/proc/self/status") if "RssAnon" in l) * 1024
TextEncoder.from_pretrained(sys.argv[1])
before = anonymous()
model = TextEncoder.from_pretrained(sys.argv[2], dtype=torch.float32)
held = model.state_dict(), [parameter.shape for parameter in model.parameters()]
print(anonymous() - before, 2 * model.num_parameters())
"""


@pytest.fixture
def own(small, tmp_path):
    return shutil.copytree(small, tmp_path / "model")


def doubled(folder):
    return {name: 2 * value for name, value in load_file(folder / "model.safetensors").items()}


def assert_same_parameters(ours, theirs):
    def described(model):
        return [(n, p.dtype, p.device, p.requires_grad) for n, p in model.named_parameters()]

    assert described(ours) == described(theirs)
    assert all(map(torch.equal, ours.parameters(), theirs.parameters()))


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"dtype": "auto"},
        {"torch_dtype": torch.float16},
        {"dtype": "bfloat16", "device_map": DEVICE},
        {"rms_norm_eps": 0.1},
        {"num_hidden_layers": 3, "layer_types": ["full_attention"] * 3},
        {"use_safetensors": False},
        {"variant": "other"},
    ],
)
def test_transformers_arguments_are_obeyed_on_our_layers(own, given, no_fallback):
    torch.save(doubled(own), own / "pytorch_model.bin")
    save_file(doubled(own), own / "model.other.safetensors", {"format": "pt"})
    ours, theirs = (kind.from_pretrained(own, **given) for kind in KINDS)
    assert isinstance(ours, TextEncoder) and ours.config.to_dict() == theirs.config.to_dict()
    assert_same_parameters(ours, theirs)
    assert_rows_agree(state(ours), state(theirs), 1e-4 if ours.dtype == torch.float32 else 0.03)


def test_weights_of_several_dtypes_are_not_rounded(own, no_fallback):
    weights = load_file(own / "model.safetensors")
    mixed = {
        name: value.bfloat16() if value.ndim == 2 else value for name, value in weights.items()
    }
    save_file(mixed, own / "model.safetensors", {"format": "pt"})
    assert_same_parameters(*(kind.from_pretrained(own, dtype=torch.float32) for kind in KINDS))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_weights_take_no_memory_even_in_another_dtype(small, tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 4096, "num_hidden_layers": 4}
    ref.save_random_model(tmp_path, **sizes)
    result = ref.run_python("-c", ANONYMOUS_MEMORY, small, tmp_path)
    taken, stored = map(int, result.stdout.split())
    assert taken < 0.1 * stored


@pytest.mark.skipif(sys.platform == "win32", reason="there a mapped file cannot be changed")
@torch.no_grad()
def test_no_later_call_reads_other_weights_from_the_disk(own, small, tmp_path):
    theirs = transformers.Qwen3ForCausalLM.from_pretrained(small)
    save_file(doubled(own), other := tmp_path / "other.safetensors", {"format": "pt"})
    ours = TextEncoder.from_pretrained(own)
    shutil.copy(other, tmp_path / "copy").replace(own / "model.safetensors")
    assert_rows_agree(state(ours), state(theirs))
    assert_rows_agree(state(ours, use_cache=True), state(theirs))

    ours = TextEncoder.from_pretrained(own)
    shutil.copy(small / "model.safetensors", own)  # which writes over the mapped file itself
    for use_cache in (False, True):
        with pytest.raises(Flux2TEError, match="changed while it was in use"):
            state(ours, use_cache=use_cache)


@pytest.mark.parametrize(
    ("in_file", "given", "reason"),
    [
        ({"rope_parameters": YARN, "rope_scaling": YARN}, {}, "scales attention"),
        ({}, {"attn_implementation": "flex_attention"}, "flex_attention"),
        ({}, {"disable_mmap": True}, "disable_mmap"),
    ],
)
def test_a_model_that_we_do_not_serve_is_reported_as_it_loads(own, in_file, given, reason, caplog):
    if (
        "disable_mmap" in given
        and "disable_mmap" not in signature(KINDS[1].from_pretrained).parameters
    ):
        pytest.skip("this transformers has no such argument")
    ref.edit_json(own / "config.json", **in_file)
    ours, theirs = (kind.from_pretrained(own, dtype=torch.float16, **given) for kind in KINDS)
    assert type(ours) is type(theirs)
    assert_same_parameters(ours, theirs)
    (line,) = (record.getMessage() for record in caplog.records if record.name == "flux2_te")
    assert "transformers' own model is loaded" in line and reason in line


def test_a_class_that_was_swapped_before_loading_is_not_served(small, monkeypatch, caplog):
    class Norm(transformers.models.qwen3.modeling_qwen3.Qwen3RMSNorm):
        pass

    monkeypatch.setattr("transformers.models.qwen3.modeling_qwen3.Qwen3RMSNorm", Norm)
    assert not isinstance(TextEncoder.from_pretrained(small), TextEncoder)
    assert "is a Norm" in caplog.text


@pytest.mark.parametrize(
    ("settings", "given"),
    [({"sliding_window": 5}, {}), ({"sliding_window": None}, {"attn_implementation": "eager"})],
)
@torch.no_grad()
def test_a_window_and_eager_left_padding_count_only_where_they_matter(
    tmp_path, settings, given, fallbacks
):
    ref.save_random_model(tmp_path, family="mistral", num_hidden_layers=2, **settings)
    given = given | {"dtype": torch.float32, "output_hidden_states": True}
    ours = TextEncoder.from_pretrained(tmp_path, **given)
    theirs = transformers.MistralForCausalLM.from_pretrained(tmp_path, **given)
    for mask, count in (([1, 1, 1, 0], 0), ([0, 0, 1, 1, 1, 1, 1, 1, 1], 1)):
        ids, mask = torch.arange(len(mask))[None] + 20, torch.tensor([mask])
        assert_rows_agree(*(model(ids, mask).hidden_states[1] for model in (ours, theirs)))
        assert len(fallbacks) == count


@torch.no_grad()
def test_one_file_is_a_whole_text_model_too(small, tmp_path, fallbacks):
    file = shutil.copy(small / "model.safetensors", tmp_path / "qwen.safetensors")
    ours = TextEncoder.from_pretrained(file, dtype=torch.float32).to(DEVICE)
    theirs = transformers.Qwen3Model.from_pretrained(small, dtype=torch.float32).to(DEVICE)
    assert_same_parameters(ours, theirs)
    under_it = torch.zeros(1)
    under_it.data = ours.norm.weight.detach()  # which torch does without asking us
    assert torch.equal(under_it, theirs.norm.weight.cpu())
    ids, mask, _ = batch(device=DEVICE).values()
    outputs = (m(inputs_embeds=m.embed_tokens(ids), attention_mask=mask) for m in (ours, theirs))
    assert_rows_agree(*(out.last_hidden_state for out in outputs))
    assert_rows_agree(state(ours.model), state(theirs))
    outputs = (model(ids, is_causal=False) for model in (ours, theirs))
    assert_rows_agree(*(out.last_hidden_state for out in outputs))
    assert len(fallbacks) == 1
