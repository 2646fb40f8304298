"""What only transformers' layers can do goes to them, for that call. Looking changes nothing."""

import copy
import functools
import gc
import io
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.models.qwen3 import modeling_qwen3

from flux2_te import TextEncoder
from flux2_te.hosts.transformers.stand_in import StandIn
from tests.hosts.transformers.conftest import DEVICE, assert_rows_agree, batch, state


def up(model):
    return model.model.layers[1].mlp.up_proj


def ids():
    return batch(device=DEVICE)["input_ids"]


def load_with_accelerate(model):
    from accelerate.utils import set_module_tensor_to_device

    name = "model.layers.1.mlp.up_proj.weight"
    set_module_tensor_to_device(model, name, DEVICE, 2 * up(model).weight)


def requantise(model):
    quanto = pytest.importorskip("optimum.quanto")
    other = type(model)(model.config).to(DEVICE)
    other.load_state_dict({name: 1.2 * value for name, value in model.state_dict().items()})
    quanto.quantize(other, weights=quanto.qint8)
    quanto.freeze(other)
    quanto.requantize(model, other.state_dict(), quanto.quantization_map(other))


def merge_in_a_module_named_quantize(model):
    code = "for m in model.modules():\n  if isinstance(m, nn.Linear): m.weight.data *= 1.1"
    exec(code, {"__name__": "trainer.quantize_and_merge", "model": model, "nn": nn})


def add_a_peft_lora(model):
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


def add_a_kohya_lora(model):
    plain = up(model).forward
    up(model).forward = lambda x: 1.5 * plain(x)


def write_through_a_state_dict(model):
    held = model.state_dict()
    view = held["model.layers.1.mlp.up_proj.weight"].t()[5:]
    state(model)
    view.data[3:].mul_(2)
    assert torch.equal(view, up(model).weight.t()[5:])


def write_by_a_name_that_hides_it(model):
    F.embedding(ids(), model.model.embed_tokens.weight, max_norm=0.1)


def write_through_numpy(model):
    if DEVICE != "cpu":
        pytest.skip("NumPy cannot see a card's memory")
    up(model).weight.detach().numpy()[:] *= 2


def write_through_another_parameter(model):
    other = nn.Parameter(torch.zeros(1, device=DEVICE))
    other.data = model.state_dict()["model.layers.1.mlp.up_proj.weight"]
    other.mul_(2)


def swap_restore_and_write(model):
    weight = up(model).weight
    own = weight.data
    weight.data = 3 * own
    weight.data = own
    weight.mul_(2)


def parametrise(model):
    torch.nn.utils.parametrize.register_parametrization(up(model), "weight", nn.Tanh())


CHANGES = {
    "+= on data": lambda model: setattr(up(model).weight, "data", up(model).weight.data.add_(0.1)),
    "new data": lambda model: setattr(up(model).weight, "data", up(model).weight * 2),
    "another's data": lambda model: setattr(
        up(model).weight, "data", model.model.layers[0].mlp.up_proj.weight.data
    ),
    "new parameter": lambda model: setattr(up(model), "weight", nn.Parameter(up(model).weight * 2)),
    "new bias": lambda model: setattr(up(model), "bias", nn.Parameter(up(model).weight[:, 0] + 1)),
    "a row": lambda model: up(model).weight.__setitem__(slice(9), 0.5),
    "out=": lambda model: torch.mul(up(model).weight, 2, out=up(model).weight),
    "init": lambda model: nn.init.constant_(up(model).weight, 0.1),
    "foreach": lambda model: torch._foreach_mul_(list(model.parameters()), 1.1),
    "vector": lambda model: nn.utils.vector_to_parameters(
        1.1 * nn.utils.parameters_to_vector(model.parameters()), model.parameters()
    ),
    "load_state_dict": lambda model: model.load_state_dict(
        {"model.layers.0.input_layernorm.weight": torch.ones(48)}, strict=False
    ),
    "more tokens": lambda model: (
        torch.manual_seed(0),
        model.resize_token_embeddings(300, mean_resizing=False).weight.data[:200].mul_(2),
    ),
    "a cast that rounds": lambda model: model.half().float(),
    "epsilon": lambda model: setattr(model.model.layers[0].input_layernorm, "variance_epsilon", 1),
    "scaling": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 1.0),
    "frequencies": lambda model: model.model.rotary_emb.inv_freq.data.mul_(0.5),
    "activation": lambda model: setattr(model.model.layers[0].mlp, "act_fn", nn.ReLU()),
    "fewer layers": lambda model: setattr(model.model, "layers", model.model.layers[:2]),
    "is_causal": lambda model: setattr(model.config, "is_causal", False),
    "a hook": lambda model: up(model).register_forward_hook(lambda _, x, y: 2 * y),
    "a hook on a layer": lambda model: model.model.layers[1].register_forward_hook(
        lambda _, x, y: 2 * y
    ),
    "a hook on the text model": lambda model: model.model.register_forward_pre_hook(
        lambda _, values, named: (values, named | {"attention_mask": None}), with_kwargs=True
    ),
} | {
    change.__name__: change
    for change in (
        *(load_with_accelerate, requantise, merge_in_a_module_named_quantize, add_a_peft_lora),
        *(add_a_kohya_lora, write_through_a_state_dict, write_by_a_name_that_hides_it),
        *(
            write_through_numpy,
            write_through_another_parameter,
            swap_restore_and_write,
            parametrise,
        ),
    )
}


@pytest.fixture(params=["before the call", "meanwhile, as on a card"])
def checked(request, monkeypatch):
    """When the model is compared with its files."""
    monkeypatch.setattr(StandIn, "_is_on_a_card", lambda _: request.param != "before the call")


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_change_counts_in_the_next_call_and_is_reported_once(any_pair, change, caplog, checked):
    if change == "is_causal" and transformers.__version__.startswith("4."):
        pytest.skip("transformers 4 ignores it")
    ours, theirs = any_pair
    before = state(ours)
    earlier_copy = copy.deepcopy(ours)
    for model in any_pair:
        CHANGES[change](model)
    for _ in range(2):
        assert_rows_agree(state(ours), state(theirs))
    assert not torch.allclose(state(ours), before, rtol=1e-5, atol=1e-5)
    assert caplog.text.count("transformers' own layers run") == 1
    if change != "write_by_a_name_that_hides_it":  # which is noticed only once it has happened
        assert_rows_agree(state(earlier_copy), before)


@pytest.mark.parametrize("is_before_loading", [False, True])
@pytest.mark.parametrize(
    ("holder", "name"),
    [
        (modeling_qwen3.Qwen3RMSNorm, "forward"),
        (modeling_qwen3, "rotate_half"),
        (nn.Linear, "forward"),
        (F, "scaled_dot_product_attention"),
    ],
)
@torch.no_grad()
def test_patched_code_runs_for_as_long_as_it_is_there(
    small, pair, holder, name, is_before_loading, fallbacks, checked
):
    ours, theirs = pair
    before, original = state(ours), getattr(holder, name)
    with pytest.MonkeyPatch.context() as patch:
        doubled = functools.wraps(original)(lambda *a, **k: 2 * original(*a, **k))
        patch.setattr(holder, name, doubled)
        if is_before_loading:
            ours = TextEncoder.from_pretrained(small)
        assert_rows_agree(state(ours), state(theirs))
    assert torch.equal(state(ours), before)
    assert len(fallbacks) == 1 and "has patched" in fallbacks[0]


@torch.no_grad()
def test_a_hook_for_every_module_sees_every_module(pair):
    called = []
    with nn.modules.module.register_module_forward_hook(lambda part, *_: called.append(part)):
        state(pair[0])
    assert up(pair[0]) in called


def with_a_cache(model, **named):
    out = model(ids(), **named)
    return model(ids()[:, :1], past_key_values=out.past_key_values).logits


def with_a_hook_for_a_while(model):
    with up(model).register_forward_hook(lambda _, x, y: 2 * y):
        return state(model)


def with_a_lora_for_a_while(model):
    wrapped = add_a_peft_lora(model)
    result = state(wrapped)
    wrapped.unload()
    return result


def with_gradients_that_are_never_used(model):
    with torch.enable_grad():
        result = state(model)
    assert result.requires_grad
    return result.detach()


def with_an_edited_generation_config(model):
    model.generation_config.max_new_tokens = 4
    model.generation_config.num_beams = 2
    return model.generate(ids()).float()


def in_inference_mode(model):
    with torch.inference_mode():
        return model(inputs_embeds=model.get_input_embeddings()(ids()), is_causal=False).logits


CALLS = {
    "labels": lambda model: model(ids(), labels=ids()).loss[None],
    "a cache": lambda model: with_a_cache(model, use_cache=True),
    "a cache by default": with_a_cache,
    "is_causal": lambda model: model(ids(), is_causal=False).logits,
    "right padding": lambda model: model.generate(
        ids(), attention_mask=batch(device=DEVICE)["attention_mask"], max_new_tokens=3
    ).float(),
    "two-way mask": lambda model: model(ids(), ids().new_ones(2, 1, 12, 12).bool()).logits,
    "packed prompts": lambda model: (
        model(
            ids(), position_ids=torch.arange(12, device=DEVICE).repeat(2, 1) % 6, use_cache=False
        ).logits
    ),
} | {
    call.__name__: call
    for call in (
        *(with_a_hook_for_a_while, with_a_lora_for_a_while, with_gradients_that_are_never_used),
        *(with_an_edited_generation_config, in_inference_mode),
    )
}


@pytest.mark.parametrize("call", CALLS)
@torch.no_grad()
def test_after_a_call_on_their_layers_the_next_plain_one_is_ours(
    any_pair, call, fallbacks, computed
):
    assert_rows_agree(*map(CALLS[call], any_pair))
    assert fallbacks
    fallbacks.clear()
    computed.clear()
    given = batch(seed=1, device=DEVICE)
    assert_rows_agree(*(model(**given).hidden_states[2] for model in any_pair))
    assert not fallbacks and len(computed) == 2


def through_each_layer(model):
    text = model.model
    x = text.embed_tokens(ids())
    angles = text.rotary_emb(x, torch.arange(12, device=DEVICE)[None])
    for layer in text.layers:
        x = layer(x, attention_mask=None, position_embeddings=angles)
    return x


def through_torch_save(model):
    torch.save(model.state_dict(), file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)["model.layers.1.mlp.up_proj.weight"]


def through_pickle(model):
    other = pickle.loads(pickle.dumps(model))
    assert type(other) is transformers.Qwen3ForCausalLM and type(up(other).weight) is nn.Parameter
    return state(other)


def through_a_copy_that_is_changed(model):
    other = copy.deepcopy(model)
    unchanged = state(other)
    up(other).weight.zero_()
    return unchanged


def through_another_tensors_data(model):
    other = torch.zeros(1, device=DEVICE)
    other.data = up(model).weight.data
    return other


def through_its_own_state_dict(model):
    model.load_state_dict(model.state_dict())
    return up(model).weight + 0


def through_bookkeeping(model):
    weight = up(model).weight
    facts = [model.num_parameters(), model.get_memory_footprint(), len(repr(model))]
    facts += [*weight.stride(), weight.element_size(), weight.nbytes, weight.get_device()]
    facts += [
        weight.is_cuda,
        weight.is_cpu,
        weight.is_contiguous(),
        isinstance(weight, nn.Parameter),
    ]
    facts += [isinstance(weight.data, nn.Parameter), weight.data.requires_grad, len(weight.type())]
    return weight.new_tensor(facts)[:, None] + 2


LOOKS = {
    "every parameter": lambda model: nn.utils.parameters_to_vector(model.parameters()),
    "views": lambda model: (
        torch.cat(up(model).weight.data.T.chunk(2)[::-1]).view(torch.int32) + 0.0
    ),
    "on the CPU": lambda model: up(model).weight.detach().cpu().double(),
    "frequencies": lambda model: model.model.rotary_emb.inv_freq + 0,
} | {
    look.__name__: look
    for look in (
        *(through_each_layer, through_torch_save, through_pickle, through_a_copy_that_is_changed),
        *(through_another_tensors_data, through_its_own_state_dict, through_bookkeeping),
    )
}


@pytest.mark.parametrize("look", LOOKS)
def test_looking_gives_true_values_and_changes_nothing(any_pair, look, no_fallback):
    assert_rows_agree(*map(LOOKS[look], any_pair))
    assert_rows_agree(*map(state, any_pair))


def test_it_is_saved_whole_and_under_transformers_name(any_pair, tmp_path, no_fallback):
    for model, name in zip(any_pair, ("ours", "theirs"), strict=True):
        model.save_pretrained(tmp_path / name)
    for file in ("config.json", "model.safetensors"):
        assert (tmp_path / "ours" / file).read_bytes() == (tmp_path / "theirs" / file).read_bytes()
    assert_rows_agree(*map(state, any_pair))


def test_text_after_a_call_with_an_image_forgets_its_positions(tmp_path, fallbacks):
    from tests.recipes.models import random_vl

    theirs = random_vl(num_hidden_layers=2).requires_grad_(False)
    theirs.config.image_token_id, theirs.config.vision_start_token_id = 9, 8
    theirs.save_pretrained(tmp_path)
    models = TextEncoder.from_pretrained(tmp_path).requires_grad_(False), theirs
    image = {"input_ids": torch.tensor([[20, 8, 9, 21]]), "pixel_values": torch.randn(4, 24)}
    image["image_grid_thw"] = torch.tensor([[1, 2, 2]])
    image["mm_token_type_ids"] = (image["input_ids"] == 9).long()
    image = {name: tensor.to(DEVICE) for name, tensor in image.items()}
    assert_rows_agree(*(model.to(DEVICE)(**image).logits for model in models))
    assert_rows_agree(*map(state, models))
    for model in models:
        model.generate(ids() + 9 * (ids() < 12), max_new_tokens=2)
    assert torch.equal(*(model.model.rope_deltas for model in models)) and not fallbacks


def by_position(model):
    for index, parameter in enumerate(model.parameters()):
        parameter.requires_grad = index >= 23
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def listed_while_frozen(model):
    parameters = list(model.requires_grad_(False).parameters())
    model.requires_grad_(True)
    return parameters


def with_checkpointing(model):
    model.gradient_checkpointing_enable()
    return model.parameters()


class ThroughPointers(torch.optim.SGD):
    """Writes as bitsandbytes' optimisers do, in a way that torch does not see."""

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                unseen = parameter.new_empty(0).set_(parameter.untyped_storage())
                unseen[: parameter.numel()] -= 0.1 * parameter.grad.flatten()


@pytest.mark.parametrize("optimiser", [torch.optim.SGD, ThroughPointers])
@pytest.mark.parametrize(
    "prepare",
    [
        by_position,
        listed_while_frozen,
        with_checkpointing,
        lambda model: [p for p in add_a_peft_lora(model).parameters() if p.requires_grad],
    ],
)
def test_a_job_that_trains_the_encoder_trains_it(any_pair, prepare, optimiser):
    def train(model):
        stepper = optimiser(prepare(model), lr=0.1)
        for _ in range(3):
            stepper.zero_grad()
            state(model.train()).square().mean().backward()
            stepper.step()
        with torch.no_grad():
            return state(model)

    with torch.no_grad():
        before = state(any_pair[0])
    ours, theirs = map(train, any_pair)
    assert_rows_agree(ours, theirs)
    assert not torch.allclose(ours, before, atol=1e-3)


def test_a_plain_call_between_a_forward_and_its_backward(any_pair):
    gradients = []
    for model in any_pair:
        loss = state(model).square().mean()
        with torch.no_grad():
            state(model)
        gradients += torch.autograd.grad(loss, [up(model).weight])
    assert_rows_agree(*gradients)


class FusedNorm(torch.autograd.Function):
    """Takes a weight as a library of fused kernels does."""

    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        return gradient * weight, (gradient * x).sum((0, 1))


def test_a_weight_trains_through_the_programs_own_autograd_function(any_pair):
    norms = [model.model.layers[0].input_layernorm for model in any_pair]
    for model, norm in zip(any_pair, norms, strict=True):
        norm.forward = lambda x, norm=norm: FusedNorm.apply(x, norm.weight)
        state(model).square().mean().backward()
    assert_rows_agree(*(norm.weight.grad for norm in norms))


def compile_a_layer(model):
    model.model.layers[1].compile(backend="eager", fullgraph=True)
    return model(ids(), use_cache=False).logits


def compile_code_that_calls_a_part(model):
    return torch.compile(lambda given: 2 * model.model.embed_tokens(given), backend="eager")(ids())


def compile_code_that_reads_the_output(model):
    def encode(given):
        return 2 * model(given, output_hidden_states=True).hidden_states[2]

    return torch.compile(encode, backend="eager")(ids())


def compile_code_that_uses_another_models_data(model):
    other = nn.Parameter(torch.ones(3, device=DEVICE), requires_grad=False)

    def double_and_add(x):
        other.data.mul_(2)
        return x + other.data

    return torch.compile(double_and_add, backend="aot_eager", fullgraph=True)(other + 1)


def trace_after_a_call(model):
    if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 17):
        pytest.skip("this transformers cannot be traced")

    def encode(given):
        return model(given, output_hidden_states=True, use_cache=False).hidden_states[2]

    model.requires_grad_(False)
    encode(ids())
    return torch.jit.trace(encode, ids(), check_trace=False)(ids().flip(1))


def cast_by_swapping(model):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        return state(model.double())
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


@pytest.mark.parametrize(
    "use",
    [
        *(compile_a_layer, compile_code_that_calls_a_part, compile_code_that_reads_the_output),
        *(compile_code_that_uses_another_models_data, trace_after_a_call, cast_by_swapping),
    ],
)
@torch.no_grad()
def test_torchs_compilers_and_its_swapping_work(any_pair, use):
    torch.compiler.reset()
    assert_rows_agree(*map(use, any_pair))


@torch.no_grad()
def test_logits_have_the_dtype_of_the_calls_autocast(any_pair):
    with torch.autocast(DEVICE, torch.bfloat16):
        outputs = [model(ids()) for model in any_pair]
    assert_rows_agree(*(out.logits for out in outputs), 0.1)


def test_a_head_trains_on_top_of_our_layers(any_pair, fallbacks):
    for model in any_pair:
        model.requires_grad_(False).model.norm.requires_grad_(True)
        model(ids()).logits.square().mean().backward()
    assert_rows_agree(*(model.model.norm.weight.grad for model in any_pair))
    assert not fallbacks


def test_data_parallel_training_gets_ordinary_parameters(any_pair, tmp_path):
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    rendezvous = (tmp_path / "rendezvous").as_uri()
    torch.distributed.init_process_group(backend, rendezvous, rank=0, world_size=1)
    try:
        for model in any_pair:
            nn.parallel.DistributedDataParallel(model)(ids(), labels=ids()).loss.backward()
    finally:
        torch.distributed.destroy_process_group()
    assert_rows_agree(*(up(model).weight.grad for model in any_pair))


def prepared(model):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    try:
        Accelerator(cpu=True, mixed_precision="bf16").prepare(model.bfloat16())
    finally:
        AcceleratorState._reset_state(True)


PASSING = [
    lambda model: model.gradient_checkpointing_enable(),
    prepared,
    lambda model: model.to("cpu", torch.float32).requires_grad_(False).train().eval(),
    lambda model: nn.Sequential(model).double().float().requires_grad_(False),
    lambda model: setattr(model.config, "use_cache", False),
    lambda model: setattr(model, "forward", torch.compile(model.forward, backend="eager")),
    lambda model: setattr(up(model), "forward", up(model).forward),
]


@pytest.mark.parametrize("use", PASSING)
def test_what_programs_do_to_a_frozen_encoder_passes(pair, use, no_fallback):
    use(pair[0])
    ours, theirs = (model(**batch()).hidden_states[-1] for model in pair)
    assert_rows_agree(ours, theirs, 0.02 if use is prepared else 1e-4)


def test_a_deleted_model_is_freed_without_a_collection(small, no_fallback):
    ours = TextEncoder.from_pretrained(small)
    state(ours)
    trunk = weakref.ref(ours._stand_in.memory.trunk)
    gc.collect()
    gc.disable()
    try:
        del ours
        assert trunk() is None
    finally:
        gc.enable()
