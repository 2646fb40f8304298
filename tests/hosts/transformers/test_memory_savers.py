"""Quantisers and offloaders: known ones are skipped, and a fallback never takes their savings."""

import pickle
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from optimum.quanto import QLinear, freeze, qint8, quantization_map, quantize

from flux2_te import TextEncoder
from flux2_te.hosts.transformers.weights import streamed_ops
from flux2_te.hosts.transformers.weights.memory import ModelMemory
from flux2_te.hosts.transformers.weights.weight import Weight
from tests import references as ref
from tests.hosts.transformers import vision
from tests.hosts.transformers.conftest import DEVICE, assert_rows_agree, batch, state
from tests.hosts.transformers.test_falling_back import add_a_peft_lora, through_each_layer, up

# The parts of ai-toolkit that we know, with its names and its first arguments.
TOOLKIT = {
    "toolkit/util/quantize.py": "def quantize(model, weights=None):\n    model.was_given = True",
    "toolkit/memory_management/manager.py": (
        "class MemoryManager:\n"
        "    @classmethod\n"
        "    def attach(cls, module, device, offload_percent=1.0):\n"
        "        module.was_given = True"
    ),
}
IN_A_TRAINER = """
import sys, torch
from toolkit.util.quantize import quantize as imported_early
from flux2_te import TextEncoder
model, other = TextEncoder.from_pretrained(sys.argv[1]), torch.nn.Linear(2, 2)
from toolkit.memory_management.manager import MemoryManager
for each in (model, other):
    imported_early(each, weights="qfloat8")
    print(vars(each).pop("was_given", False))
    MemoryManager.attach(module=each, device="cpu")
    print(vars(each).pop("was_given", False))
"""


def with_quanto(model):
    quantize(model, weights=qint8, exclude="*.2.mlp.*")
    freeze(model)


def with_quanto_on_the_text_model(model):
    quantize(model.model, weights=qint8, include="layers.1.*")
    freeze(model.model)


def with_torchao(model):
    torchao = pytest.importorskip("torchao.quantization")
    torchao.quantize_(model, torchao.Int8WeightOnlyConfig())


def with_sdnq(model):
    sdnq = pytest.importorskip("sdnq")
    sizes = {"minimum_allowed_numel": 1, "minimum_allowed_channel_size": 1}
    assert sdnq.sdnq_post_load_quant(model, modules_to_not_convert=["lm_head"], **sizes) is model


def offloaded_by_accelerate(model):
    import accelerate

    assert accelerate.cpu_offload(model.cpu(), DEVICE) is model


def offloaded_in_groups(model):
    from diffusers.hooks import apply_group_offloading

    apply_group_offloading(model.cpu(), torch.device(DEVICE), offload_type="leaf_level")


QUANTISERS = [with_quanto, with_quanto_on_the_text_model, with_torchao, with_sdnq]


@pytest.fixture
def copies(monkeypatch):
    """Gives the bytes of the matrices' copies that are alive now."""

    alive, new_copy = weakref.WeakValueDictionary(), Weight.new_copy

    def noted(weight, device):
        values = new_copy(weight, device)
        if values.ndim == 2:
            alive[id(values)] = values.untyped_storage()
        return values

    monkeypatch.setattr(Weight, "new_copy", noted)
    return lambda: sum(storage.nbytes() for storage in alive.values())


@pytest.mark.parametrize("save", [*QUANTISERS, offloaded_by_accelerate, offloaded_in_groups])
@torch.no_grad()
def test_a_known_one_is_skipped_with_one_line(any_pair, save, fallbacks, caplog, copies):
    ours, theirs = any_pair
    save(ours)
    assert_rows_agree(state(ours), state(theirs))
    assert not fallbacks and caplog.text.count("is skipped") == 1
    assert_rows_agree(state(ours, use_cache=True), state(theirs))
    assert copies() == 0
    state(ours)
    assert len(fallbacks) == 1


def test_ai_toolkits_are_known_by_their_argument_whenever_they_are_imported(folder, small):
    for name, code in TOOLKIT.items():
        Path(name).parent.mkdir(parents=True)
        Path(name).write_text(code)
    result = ref.run_python("-c", IN_A_TRAINER, small)
    assert result.stdout.split() == ["False", "False", "True", "True"], result.stderr


@pytest.mark.parametrize("save", QUANTISERS)
@torch.no_grad()
def test_a_skipped_quantiser_runs_for_a_program_that_keeps_calling_the_layers(
    any_pair, save, caplog, copies
):
    ours, theirs = any_pair
    unquantised = through_each_layer(theirs)
    for model in any_pair:
        save(model)
        model.requires_grad_(False)
    for _ in range(2):
        assert_rows_agree(through_each_layer(ours), unquantised)
    assert torch.equal(through_each_layer(ours), through_each_layer(theirs))
    assert not torch.allclose(through_each_layer(ours), unquantised, atol=1e-4)
    assert list(map(type, ours.model.layers.modules())) == list(
        map(type, theirs.model.layers.modules())
    )
    assert caplog.text.count("the skipped quantiser now runs") == 1
    assert copies() == 0 and not any(p.requires_grad for p in ours.parameters())


def test_a_lora_trains_on_the_quantised_layers_that_the_program_asked_for(any_pair):
    gradients = []
    for model in any_pair:
        with_quanto(model)
        add_a_peft_lora(model)
        state(model).square().mean().backward()
        gradients.append(model.model.layers[0].self_attn.q_proj.lora_A.default.weight.grad)
    assert_rows_agree(*gradients)
    assert isinstance(any_pair[0].model.layers[0].self_attn.q_proj.base_layer, QLinear)


def test_an_unfrozen_model_gets_its_quantiser_before_it_takes_memory_for_gradients(any_pair):
    for model in any_pair:
        with_quanto(model)
    assert torch.equal(*map(state, any_pair)) and isinstance(up(any_pair[0]), QLinear)


def test_training_that_is_aware_of_the_quantiser_steps_the_listed_parameters(any_pair):
    for model in any_pair:
        quantize(model, weights=qint8)
        optimiser = torch.optim.SGD(model.parameters(), lr=1.0)
        state(model).square().mean().backward()
        optimiser.step()
    assert_rows_agree(*(up(model).weight.detach() for model in any_pair))


@torch.no_grad()
def test_a_quantised_state_dict_is_saved_and_loaded_as_such(small):
    kinds = TextEncoder, TextEncoder, TextEncoder, transformers.Qwen3ForCausalLM
    saving, mapping, loading, theirs = (kind.from_pretrained(small) for kind in kinds)
    for model in (saving, mapping, loading, theirs):
        with_quanto(model)
    assert saving.state_dict().keys() == theirs.state_dict().keys()
    assert quantization_map(mapping) == quantization_map(theirs)
    other = {k: 2 * v if k.endswith("._scale") else v for k, v in theirs.state_dict().items()}
    for model in (loading, theirs):
        model.load_state_dict(dict(other), strict=False)
    assert torch.equal(state(loading), state(theirs))


@torch.no_grad()
def test_a_model_that_may_not_fill_the_card_is_pickled_from_main_memory(small_bf16, copies):
    ours = TextEncoder.from_pretrained(small_bf16, dtype=torch.float32, gpu_memory="none")
    weights = ours.to(DEVICE).state_dict()
    loaded = pickle.loads(pickle.dumps(weights))
    assert copies() == 0
    assert all(torch.equal(loaded[name], weights[name].cpu()) for name in weights)


def test_max_memory_counts_as_offloading(small, caplog):
    ours = TextEncoder.from_pretrained(small, device_map="auto", max_memory={"cpu": "1GiB"})
    assert ours._stand_in.memory.is_limited and "offloading is skipped" in caplog.text


def test_checkpointing_outlives_a_change_of_the_free_memory(any_pair, monkeypatch):
    gradients = []
    for model in any_pair:
        add_a_peft_lora(model.train())
        model.gradient_checkpointing_enable({"use_reentrant": False})
        with monkeypatch.context() as patch:
            patch.setattr(ModelMemory, "_may_keep", lambda *_: False)
            loss = state(model).square().mean()
        loss.backward()
        gradients.append(model.model.layers[0].self_attn.q_proj.lora_A.default.weight.grad)
    assert_rows_agree(*gradients)


def test_a_streamed_matrix_is_not_kept_for_the_backward_pass(any_pair, copies, monkeypatch):
    monkeypatch.setattr(streamed_ops, "LARGEST_PIECE_BYTES", 5000)
    offloaded_by_accelerate(any_pair[0])
    gradients = []
    for model in any_pair:
        add_a_peft_lora(model)
        loss = model(**batch(device=DEVICE)).logits.square().mean()
        assert copies() == 0
        loss.backward()
        gradients.append(model.model.layers[0].self_attn.q_proj.lora_A.default.weight.grad)
    assert_rows_agree(*gradients)


@torch.no_grad()
def test_a_model_that_was_changed_and_an_unknown_quantiser_are_left_alone(any_pair, caplog):
    for model in any_pair:
        up(model).weight.data = (64 * up(model).weight.data).round() / 64
        with_quanto(model)
    assert torch.equal(*map(state, any_pair))
    assert isinstance(up(any_pair[0]), QLinear) and "is skipped" not in caplog.text


@pytest.fixture
def nf4(tmp_path):
    """Saves a model in `tmp_path`, and gives the arguments that quantise it as it loads."""
    pytest.importorskip("bitsandbytes")
    ref.save_random_model(tmp_path, num_hidden_layers=2, hidden_size=64, intermediate_size=128)
    settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.float32}
    return {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True, **settings)}


def test_qlora_trains_merges_and_saves_as_it_would_have(tmp_path, nf4):
    import peft

    results = []
    for kind in (TextEncoder, transformers.Qwen3ForCausalLM):
        model = kind.from_pretrained(tmp_path, **nf4)
        trainable = [name for name, p in model.named_parameters() if p.requires_grad]
        wrapped = add_a_peft_lora(peft.prepare_model_for_kbit_training(model))
        state(wrapped.train()).square().mean().backward()
        merged = wrapped.merge_and_unload().eval()
        merged.save_pretrained(saved := tmp_path / kind.__name__)
        files = [(saved / name).read_bytes() for name in ("config.json", "model.safetensors")]
        results.append((trainable, merged.is_gradient_checkpointing, files))
    assert results[0] == results[1]


@pytest.mark.parametrize("is_stored_so", [False, True])
@torch.no_grad()
def test_bitsandbytes_at_loading(tmp_path, nf4, is_stored_so, fallbacks, caplog):
    how = nf4
    theirs = transformers.Qwen3ForCausalLM.from_pretrained(tmp_path, dtype=torch.float32, **how)
    truth = ref.load_model(tmp_path).to(DEVICE)
    if is_stored_so:
        theirs.save_pretrained(tmp_path := tmp_path / "nf4")
        how, truth = {}, theirs
    ours = TextEncoder.from_pretrained(tmp_path, dtype=torch.float32, **how)
    assert_rows_agree(state(ours), state(truth), 0.02)
    assert not fallbacks and caplog.text.count("is skipped") == 1
    for _ in range(3):
        result = through_each_layer(ours)
    assert torch.equal(result, through_each_layer(theirs)) and ours.is_quantized


MEASURES = """
import sys, torch, transformers
from flux2_te import TextEncoder
from tests.hosts.transformers.test_falling_back import state, through_each_layer
torch.set_grad_enabled(False)
model = TextEncoder.from_pretrained(sys.argv[1], gpu_memory=sys.argv[2]).cuda()
def merge(model):
    for layer in model.model.layers:
        layer.mlp.up_proj.weight.data += 0.01
def save(model):
    model.save_pretrained(sys.argv[1] + "/saved")
def logits(model):
    model(torch.ones(1, 9, dtype=torch.long).cuda(), use_cache=True)
for use in (through_each_layer, state, logits, state, save, merge, state, logits):
    use(model)
print(torch.cuda.max_memory_allocated(), 2 * model.num_parameters())
"""


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    return ref.save_random_model(tmp_path_factory.mktemp("large"), **sizes)


@pytest.mark.gpu
@pytest.mark.parametrize(("gpu_memory", "share"), [("none", 0.25), ("800MiB", 0.52), ("all", 1.1)])
def test_their_layers_and_ours_keep_within_the_gpu_memory(large, gpu_memory, share):
    result = ref.run_python("-c", MEASURES, large, gpu_memory)
    assert result.returncode == 0, result.stderr
    peak, weights = map(int, result.stdout.split())
    print(gpu_memory, peak / 2**20, weights / 2**20)
    assert peak <= share * weights


@pytest.mark.parametrize(
    ("save", "gpu_memory", "tower_stays"),
    [
        (with_quanto, "auto", True),
        (offloaded_by_accelerate, "auto", False),
        pytest.param(with_quanto, "none", False, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.usefixtures("no_fallback")
def test_only_the_vision_tower_stays_after_a_skipped_quantiser(
    tmp_path, copies, save, gpu_memory, tower_stays
):
    theirs = vision.saved("qwen3_vl", tmp_path).bfloat16()
    theirs.save_pretrained(tmp_path)  # so that on a CPU too, each use of a matrix takes a copy
    ours = TextEncoder.from_pretrained(tmp_path, dtype=torch.float32, gpu_memory=gpu_memory)
    save(ours.to(DEVICE))
    call = vision.call_of("qwen3_vl", [[20, (1, 2, 3), 22]], "right", device=DEVICE)
    theirs = type(theirs).from_pretrained(tmp_path, dtype=torch.float32).to(DEVICE)
    for _ in range(2):
        assert_rows_agree(ours(**call).logits, theirs(**call).logits)
    for model in (ours, theirs):  # on a card, a head that was written must not pass for the tower
        model.lm_head.weight.mul_(2)
    assert_rows_agree(ours(**call).logits, theirs(**call).logits)
    linears = [part for part in theirs.model.visual.modules() if isinstance(part, torch.nn.Linear)]
    assert copies() == (sum(4 * part.weight.numel() for part in linears) if tower_stays else 0)
