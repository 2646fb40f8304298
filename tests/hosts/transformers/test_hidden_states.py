"""The values of our layers, against those of transformers' own."""

import gc
import json
import pickle
import shutil
import weakref
from dataclasses import replace

import pytest
import torch
import transformers

from flux2_te import Flux2TEError, TextEncoder
from flux2_te.engine.session import Session
from flux2_te.engine.weights import placement
from flux2_te.verify.accuracy import group_errors
from tests import references as ref
from tests.engine import pretend
from tests.hosts.transformers.conftest import DEPTH, DEVICE, assert_rows_agree, batch

pytestmark = pytest.mark.usefixtures("no_fallback")
MASKS = {
    "right": [[1] * 9 + [0] * 5, [1] * 14],
    "left": [[0] * 5 + [1] * 9, [0] * 13 + [1]],
    "middle": [[1] * 4 + [0] * 7 + [1] * 3, [1] * 10 + [0] + [1] * 3],
    "everywhere": [[0, 0, 1, 1, 0, 1, 0, 0, 1, 1, 1, 0, 0, 0], [0] * 14],
}
POSITIONS = {
    "unsaid": lambda mask: None,
    "counted": lambda mask: (mask.cumsum(1) - 1).clamp(min=0),
    "pads at one": lambda mask: (mask.cumsum(1) - 1).masked_fill(mask == 0, 1),
    "scattered": lambda mask: torch.randint(600, mask.shape),
}


@pytest.fixture(scope="module", params=["qwen3", "qwen3_vl", "mistral3"])
def family(request, small, tmp_path_factory):
    folder, theirs = small, transformers.Qwen3Model
    if request.param == "qwen3_vl":
        from tests.recipes.models import random_vl

        model = random_vl(num_hidden_layers=DEPTH)
    elif request.param == "mistral3":
        text = ref.random_model("mistral", torch.float32, num_hidden_layers=DEPTH)
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
        vision |= {"num_attention_heads": 2, "model_type": "pixtral"}
        config = transformers.Mistral3Config(vision_config=vision, text_config=text.config)
        model = transformers.Mistral3ForConditionalGeneration(config)
        model.model.language_model = text.model
    if request.param != "qwen3":
        model.save_pretrained(folder := tmp_path_factory.mktemp(request.param))
        theirs = type(model)
    return TextEncoder.from_pretrained(folder).to(DEVICE), theirs.from_pretrained(folder).to(DEVICE)


def compare(ours, theirs, **arguments):
    arguments = {k: v if v is None else v.to(DEVICE) for k, v in arguments.items()}
    a, b = (model(**arguments, output_hidden_states=True).hidden_states for model in (ours, theirs))
    assert len(a) == len(b) == DEPTH + 1
    for k in range(-1, DEPTH + 1):
        assert_rows_agree(a[k], b[k])


@pytest.mark.parametrize("positions", POSITIONS)
@pytest.mark.parametrize("padding", MASKS)
def test_every_state_agrees_for_any_padding_and_positions(family, padding, positions):
    torch.manual_seed(0)
    mask = torch.tensor(MASKS[padding])
    ids = torch.randint(12, 272, mask.shape).masked_fill(mask == 0, 2)
    compare(*family, input_ids=ids, attention_mask=mask, position_ids=POSITIONS[positions](mask))


@pytest.mark.parametrize("kind", [torch.bool, torch.float32, torch.bfloat16, torch.int32, None])
def test_masks_of_each_type(family, kind):
    ids, mask, _ = batch().values()
    compare(*family, input_ids=ids + 9 * (ids < 12), attention_mask=kind and mask.to(kind))


@pytest.mark.parametrize("seed", range(12))
def test_random_masks_over_random_tokens(pair, seed):
    torch.manual_seed(seed)
    shape = 1 + seed % 3, int(torch.randint(1, 24, ()))
    ids, mask = torch.randint(4, shape) + 20, (torch.rand(shape) < seed / 11).long()
    positions = list(POSITIONS.values())[seed % 4](mask)
    models = (model.to(DEVICE) for model in pair)
    compare(*models, input_ids=ids, attention_mask=mask, position_ids=positions)


def test_later_calls_of_one_shape_agree_whatever_their_masks(family):
    for keys in (5, 9, 14, 1, -4, 0):
        mask = torch.arange(14)[None] < keys if keys >= 0 else torch.arange(14)[None] >= -keys
        ids = torch.arange(14)[None] + 30 + keys
        compare(*family, input_ids=ids, attention_mask=mask.long())


def test_a_change_of_the_config_counts_in_the_next_call(pair):
    ids, mask, _ = batch().values()
    assert pair[0](ids, mask).hidden_states is None
    pair[0].config.output_hidden_states = True
    assert len(pair[0](ids, mask).hidden_states) == DEPTH + 1


def test_a_result_is_freed_without_a_collection(pair):
    gc.disable()
    try:
        result = weakref.ref(pair[0](**batch()).hidden_states[2])
        assert result() is None
    finally:
        gc.enable()


def test_a_prompt_longer_than_the_first_engines(pair):
    models = [model.to(DEVICE) for model in pair]
    for rows in (256, 700, 30):
        ids, mask, _ = batch(rows=rows).values()
        compare(*models, input_ids=ids, attention_mask=mask)


@pytest.mark.parametrize("padding", MASKS)
def test_the_kernels_take_every_layout(small, padding, monkeypatch):
    if DEVICE == "cpu":
        configure = Session.configure

        def on_triton(session, settings):
            configure(session, replace(settings, backend="triton"))

        monkeypatch.setattr(Session, "configure", on_triton)
    ours, theirs = TextEncoder.from_pretrained(small).to(DEVICE), ref.load_model(small).to(DEVICE)
    mask = torch.tensor(MASKS[padding][:1], device=DEVICE)
    ids = (torch.arange(14, device=DEVICE) + 20) * mask
    a, b = (model(ids, mask, output_hidden_states=True) for model in (ours, theirs))
    assert_rows_agree(a.hidden_states[1], b.hidden_states[1])
    assert ours._stand_in.memory.trunk.session.loaded.plan.backend == "triton"


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
@pytest.mark.parametrize("side", ["right", "left"])
def test_on_trained_weights_the_error_is_within_the_peers(smollm2, precision, side):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2, padding_side=side)
    texts = ["<|im_start|>user\nA lighthouse on a cliff at dusk, oil painting", "Two red foxes"]
    how = {"padding": "max_length", "max_length": 48, "return_tensors": "pt"}
    given = {**tokenizer(texts, **how).to(DEVICE), "output_hidden_states": True}
    ours = TextEncoder.from_pretrained(smollm2, precision=precision, dtype=torch.bfloat16)
    peer = ref.load_model(smollm2)
    peer = ref.emulate_qwen_fp8(peer) if precision == "fp8" else ref.load_model(smollm2, ours.dtype)

    def taps(model):
        states = model.to(DEVICE)(**given).hidden_states
        return torch.cat([states[12], states[6]], -1)

    truth = taps(ref.load_model(smollm2))
    a, b = (group_errors(taps(m), truth, given["attention_mask"], 2) for m in (ours, peer))
    print(*(f"{x.rows} {x.mean:.4f}/{y.mean:.4f}" for x, y in zip(a, b, strict=True)))
    assert all(x.mean <= 1.25 * y.mean for x, y in zip(a, b, strict=True))


def test_outputs_read_as_transformers_do(small):
    ours = TextEncoder.from_pretrained(small).model
    theirs = transformers.Qwen3Model.from_pretrained(small)
    a, b = (model(**batch(), use_cache=False) for model in (ours, theirs))
    assert list(a.keys()) == list(b.keys()) and a.attentions is None and "hidden_states" in a
    readings = [
        lambda out: out.last_hidden_state,
        lambda out: out[0],
        lambda out: out["hidden_states"][-2],
        lambda out: out[1][2],
        lambda out: torch.stack(out.hidden_states),
        lambda out: torch.cat(tensors=out.hidden_states[1::2], dim=-1),
        lambda out: sum(out.hidden_states),
        lambda out: torch.stack((out[0],) + out.hidden_states + (out[0],)),  # noqa: RUF005
        lambda out: next(reversed(out.hidden_states)),
        lambda out: out.hidden_states[1].view(-1, 48),
        lambda out: pickle.loads(pickle.dumps(out)).hidden_states[3],
    ]
    for read in readings:
        assert_rows_agree(read(a), read(b))
    a, b = (model(**batch(), use_cache=False, return_dict=False) for model in (ours, theirs))
    assert isinstance(a, tuple) and len(a) == len(b)
    assert_rows_agree(a[1][2], b[1][2])
    assert ours(batch()["input_ids"]).hidden_states is None and isinstance(ours, TextEncoder)


def test_a_hook_on_the_final_norm_counts_though_it_is_removed_before_the_reading(pair):
    outputs = []
    for model in pair:
        with model.model.norm.register_forward_hook(lambda _, given, result: given[0]):
            outputs.append(model(**batch()))
    assert_rows_agree(*(out.hidden_states[-1] for out in outputs))
    assert_rows_agree(*(out.logits for out in outputs))


@pytest.mark.parametrize("has_run_before", [False, True])
def test_hooks_on_the_last_layer_see_and_change_its_output(pair, has_run_before):
    seen, outputs = [], []

    def double(_, given, result):
        seen.append(torch.cat([given[0], result]))
        return 2 * result + 1

    for model in pair:
        if has_run_before:  # transformers' own hook, which records the state, then comes first
            model(**batch())
        model.config.tie_last_hidden_states = False
        with model.model.layers[-1].register_forward_hook(double):
            outputs.append(model(**batch()))
    assert_rows_agree(*seen)
    assert_rows_agree(*(out.hidden_states[-1] for out in outputs))
    assert_rows_agree(*(out.logits for out in outputs))


def test_fewer_layers_with_no_final_norm_and_no_vision_tower(tmp_path):
    from tests.recipes.models import random_vl

    (whole := random_vl(num_hidden_layers=DEPTH)).save_pretrained(tmp_path)
    states = []
    for kind in (TextEncoder, type(whole)):
        config = transformers.AutoConfig.from_pretrained(tmp_path)
        config.text_config.num_hidden_layers = 2
        model = kind.from_pretrained(tmp_path, config=config)
        model.model.language_model.norm = torch.nn.Identity()
        model.model.visual = None
        model.lm_head = None
        states.append(model.model(**batch()).last_hidden_state)
        assert isinstance(model, kind)
    assert_rows_agree(*states)
    assert_rows_agree(states[0], whole(**batch()).hidden_states[2])


@pytest.mark.parametrize("rows", [0, 3])
def test_logits_come_from_our_last_state(any_pair, rows):
    given = batch(device=DEVICE)
    assert_rows_agree(*(model(**given, logits_to_keep=rows).logits for model in any_pair))


def test_outputs_are_those_of_their_call_whatever_happens_before_they_are_read(any_pair):
    outputs = []
    for model in any_pair:
        given = batch(device=DEVICE)
        outputs.append(model(**given))
        given["input_ids"].fill_(7)
        given["attention_mask"].fill_(1)
        for parameter in model.parameters():
            parameter.mul_(1.5)
        del model.model.layers[1:]
    assert_rows_agree(*(out.hidden_states[3] for out in outputs))
    assert_rows_agree(*(out.logits for out in outputs))
    assert_rows_agree(*(out.past_key_values.layers[3].keys for out in outputs))


def test_no_layer_past_the_deepest_state_is_read_and_none_twice(pair, monkeypatch):
    pretend.card(monkeypatch, 2**33)
    monkeypatch.setattr("flux2_te.planning.compute._device", lambda *_: "cuda:0")
    monkeypatch.setattr("flux2_te.planning.compute.triton_obstacle", lambda *_: "none here")
    filled, fill = [], placement.fill_layer
    monkeypatch.setattr(placement, "fill_layer", lambda *a: filled.append(a[2]) or fill(*a))
    out, truth = (model(**batch()).hidden_states for model in pair)
    assert filled == []
    for k in (1, 3, 2):
        assert_rows_agree(out[k], truth[k])
    assert filled == [0, 1, 2]


@pytest.mark.parametrize(
    ("depth", "taps", "passes"), [(28, (9, 18, 27), 1), (28, (8, 9), 2), (20, (9, 18), 2)]
)
def test_the_first_call_for_kleins_states_is_one_pass(tmp_path, computed, depth, taps, passes):
    folder = ref.save_random_model(tmp_path, num_hidden_layers=depth, dtype=torch.float32)
    out = TextEncoder.from_pretrained(folder)(**batch()).hidden_states
    truth = ref.load_model(folder)(**batch()).hidden_states
    for k in taps:
        assert_rows_agree(out[k], truth[k])
    assert len(computed) == 2 * passes


@pytest.mark.parametrize("read", [slice(None), slice(2, 5)])
def test_states_that_are_read_in_a_row_take_three_passes_and_then_one(tmp_path, computed, read):
    folder = ref.save_random_model(tmp_path, num_hidden_layers=9, dtype=torch.float32)
    ours, theirs = TextEncoder.from_pretrained(folder), ref.load_model(folder)
    for seed, passes in ((0, 3), (1, 4)):
        out, truth = (model(**batch(seed)).hidden_states[read] for model in (ours, theirs))
        assert_rows_agree(torch.stack(out), torch.stack(truth))
        assert len(computed) == 2 * passes
    assert ours._stand_in.memory.trunk.taps == tuple(range(10))[read]


def test_a_prompt_that_comes_again_is_not_computed_and_its_result_is_the_callers(pair, computed):
    ours, theirs = pair
    ours(**batch()).hidden_states[2].zero_()
    assert len(computed) == 2
    given = {k: v.flip(0) if torch.is_tensor(v) else v for k, v in batch().items()}
    ours(**given).hidden_states[2].zero_()
    assert_rows_agree(ours(**given).hidden_states[2], theirs(**given).hidden_states[2])
    assert len(computed) == 2
    given["attention_mask"][0, 7] = 1
    assert_rows_agree(ours(**given).hidden_states[2], theirs(**given).hidden_states[2])
    assert len(computed) == 3


def test_a_setting_of_no_cache_memory_computes_every_prompt(small, computed):
    ours = TextEncoder.from_pretrained(small, cache_memory="none")
    for _ in range(2):
        ours(**batch()).hidden_states[2]
    assert len(computed) == 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_results_have_the_type_that_the_model_was_moved_to(pair, dtype):
    ours, theirs = pair
    ours(**batch()).hidden_states[2]
    out = ours.to(dtype)(**batch())
    assert ours.dtype == out.hidden_states[2].dtype == out.last_hidden_state.dtype == dtype
    assert_rows_agree(out.hidden_states[-1].float(), theirs(**batch()).hidden_states[-1], 1e-2)


def test_one_file_and_a_pipelines_folder_load(small, tmp_path):
    theirs = transformers.Qwen3Model.from_pretrained(small)
    file = shutil.copy(small / "model.safetensors", tmp_path / "qwen.safetensors")
    shutil.copytree(small, tmp_path / "pipe/text_encoder")
    truth = theirs(**batch()).last_hidden_state
    for name in (tmp_path / "pipe", file):
        ours = TextEncoder.from_pretrained(name, dtype=torch.float32)
        assert_rows_agree(ours(**batch()).last_hidden_state, truth)
        assert isinstance(ours, TextEncoder)


def test_a_file_with_no_last_norm_refuses_only_the_last_state(small, tmp_path):
    file = shutil.copy(small / "model.safetensors", tmp_path / "qwen.safetensors")
    ref.drop_tensor(file, "model.norm.weight")
    out = TextEncoder.from_pretrained(file, dtype="float32")(**batch())
    assert_rows_agree(out.hidden_states[3], ref.load_model(small)(**batch()).hidden_states[3])
    with pytest.raises(Flux2TEError, match="is pruned"):
        out.hidden_states[-1]


def test_bad_ids_and_settings_are_errors(pair, small):
    with pytest.raises(IndexError, match="outside the 272"):
        pair[0](torch.tensor([[5, 272]]))
    with pytest.raises(Flux2TEError, match="gpu_memory is none, all or a size"):
        TextEncoder.from_pretrained(small, gpu_memory="some")
    with pytest.raises(Flux2TEError, match="cache_memory is auto, none or a size"):
        TextEncoder.from_pretrained(small, cache_memory="4")
    with pytest.raises(Flux2TEError, match="precision must be"):
        TextEncoder.from_pretrained(small, precision="int3")


@pytest.mark.gpu
@pytest.mark.parametrize("gpu_memory", ["all", "none"])
def test_on_the_cpu_it_holds_no_gpu_memory(small, gpu_memory):
    ours = TextEncoder.from_pretrained(small, gpu_memory=gpu_memory, dtype=torch.bfloat16)
    ours.cuda()(batch()["input_ids"].cuda()).last_hidden_state.sum().item()  # cuBLAS's workspace
    ours.cpu()
    before = torch.cuda.memory_allocated()
    for seed in (1, 2, 3):
        ours.cuda()(batch(seed)["input_ids"].cuda()).last_hidden_state.sum().item()
    assert (torch.cuda.memory_allocated() > before + 2**16) or gpu_memory == "none"
    ours.cpu()
    assert torch.cuda.memory_allocated() <= before


@pytest.mark.skipif(transformers.__version__ >= "5", reason="transformers 5 reads the theta")
def test_a_theta_that_transformers_4_overlooks_is_obeyed(small, tmp_path):
    path = shutil.copytree(small, tmp_path / "m") / "config.json"
    config = json.loads(path.read_text())
    config["rope_parameters"] = {"rope_type": "default", "rope_theta": config.pop("rope_theta")}
    path.write_text(json.dumps(config))
    ours = TextEncoder.from_pretrained(path.parent, use_cache=False)
    truth = transformers.Qwen3ForCausalLM.from_pretrained(small)(**batch()).hidden_states
    assert_rows_agree(ours(**batch()).hidden_states[2], truth[2])
    assert isinstance(ours, TextEncoder) and not ours.config.use_cache


def test_new_first_tokens_share_one_graph(small, monkeypatch):
    if DEVICE == "cpu":
        pretend.graphs(monkeypatch)
    ours = TextEncoder.from_pretrained(small, cache_memory="none").to(DEVICE)
    theirs = transformers.Qwen3ForCausalLM.from_pretrained(small).to(DEVICE)

    def states(model, first):
        ids = torch.tensor([[first, 20, 21]], device=DEVICE)
        return model(input_ids=ids, output_hidden_states=True).hidden_states[3]

    for first in (3, 4, 5, 6, 3, 7, 5):
        assert_rows_agree(states(ours, first), states(theirs, first))
    graphs = ours._stand_in.memory.trunk.session.loaded.graphs
    assert len(graphs) == 2  # and one for the prompts' own rows
