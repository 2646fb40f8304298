"""What only transformers' model can do goes to it, and what can pass leaves the stand-in be."""

import copy
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn

from flux2_te import TextEncoder
from tests import references as ref
from tests.hosts.transformers.conftest import assert_rows_agree, batch


def state(model, **more):
    return model(**batch(), **more).hidden_states[-2]


def scaled_by_walking(model):
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.weight.data *= 1.1
    return state(model)


def scaled_by_parameters(model):
    for parameter in model.requires_grad_(False).parameters():
        parameter *= 1.1
    return state(model)


def with_a_peft_lora(model):
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    return state(peft.get_peft_model(model, config))


def with_loaded_weights(model):
    model.load_state_dict({"model.layers.0.input_layernorm.weight": torch.ones(48)}, strict=False)
    return state(model)


def with_a_hook_inside(model):
    model.model.register_forward_pre_hook(
        lambda _, values, named: (values, named | {"attention_mask": None}), with_kwargs=True
    )
    return state(model)


def with_fewer_layers(model):
    model.model.layers = model.model.layers[:2]
    return state(model)


def with_a_cache(model):
    out = model(batch()["input_ids"], use_cache=True)
    return model(torch.tensor([[5], [6]]), past_key_values=out.past_key_values).logits


USES = {
    "logits": lambda model: model(**batch()).logits,
    "labels": lambda model: model(**batch(), labels=batch()["input_ids"]).loss[None],
    "beams": lambda model: model.generate(
        batch()["input_ids"], max_new_tokens=3, num_beams=2
    ).float(),
    "right padding": lambda model: model.generate(
        batch()["input_ids"], attention_mask=batch()["attention_mask"], max_new_tokens=3
    ).float(),
    "embeddings": lambda model: model.get_input_embeddings()(batch()["input_ids"]),
    "state_dict": lambda model: model.state_dict()["model.layers.1.mlp.up_proj.weight"],
    "deepcopy": lambda model: state(copy.deepcopy(model)),
    "two-way mask": lambda model: model(
        batch()["input_ids"], torch.ones(2, 1, 12, 12, dtype=torch.bool), output_hidden_states=True
    ).hidden_states[2],
    "packed prompts": lambda model: model(
        batch()["input_ids"],
        position_ids=torch.arange(12).repeat(2, 1) % 6,
        output_hidden_states=True,
        use_cache=False,
    ).hidden_states[2],
} | {
    use.__name__: use
    for use in (
        *(scaled_by_walking, scaled_by_parameters, with_a_peft_lora, with_loaded_weights),
        *(with_a_hook_inside, with_fewer_layers, with_a_cache),
    )
}


@pytest.mark.parametrize("use", USES)
def test_transformers_takes_over_with_one_line(pair, use, caplog):
    with torch.no_grad():
        state(pair[0])
        assert_rows_agree(*map(USES[use], pair))
    assert type(pair[0]) is transformers.Qwen3ForCausalLM
    assert caplog.text.count("transformers' own model takes over") == 1


def test_images_go_to_transformers_and_dropping_the_vision_tower_does_not(tmp_path):
    from tests.recipes.models import random_vl

    theirs = random_vl(num_hidden_layers=2)
    theirs.config.image_token_id, theirs.config.vision_start_token_id = 9, 8
    theirs.save_pretrained(tmp_path)
    ours, blind = (TextEncoder.from_pretrained(tmp_path) for _ in range(2))
    if getattr(blind.model, "visual", None) is not None:
        blind.model.visual = None
    assert_rows_agree(state(blind), state(theirs))
    assert isinstance(blind, TextEncoder)
    ids = torch.tensor([[20, 8, 9, 21]])
    image = {"pixel_values": torch.randn(4, 24), "image_grid_thw": torch.tensor([[1, 2, 2]])}
    image |= {"mm_token_type_ids": (ids == 9).long(), "output_hidden_states": True}
    assert_rows_agree(*(model(ids, **image).hidden_states[-1] for model in (ours, theirs)))


def train(model, prepare):
    optimizer = torch.optim.SGD(prepare(model), lr=0.1)
    model.train()
    for _ in range(3):
        optimizer.zero_grad()
        state(model).square().mean().backward()
        optimizer.step()
    return state(model).detach()


def unfrozen_by_hand(model):
    model.requires_grad_(False)
    for parameter in model.parameters():
        parameter.requires_grad = True
    return model.parameters()


def listed_while_frozen(model):
    parameters = list(model.requires_grad_(False).parameters())
    model.requires_grad_(True)
    return parameters


@pytest.mark.parametrize(
    "prepare",
    [
        lambda model: model.parameters(),
        lambda model: [p for name, p in model.named_parameters() if "mlp" in name],
        lambda model: nn.ModuleList([model]).parameters(),
        unfrozen_by_hand,
        listed_while_frozen,
    ],
)
def test_a_job_that_trains_the_encoder_trains_it(pair, prepare):
    before = state(pair[1]).detach()
    ours, theirs = (train(model, prepare) for model in pair)
    assert_rows_agree(ours, theirs)
    assert not torch.allclose(ours, before, atol=1e-2)


def test_the_real_model_gets_the_checkpointing_that_was_asked_for(pair):
    pair[0].gradient_checkpointing_enable()
    assert pair[0].model.layers[0].gradient_checkpointing


def test_gradients_cost_nothing_until_they_are_asked_for(pair):
    losses = [state(model).square().mean() for model in pair]
    assert isinstance(pair[0], TextEncoder) and losses[0].requires_grad
    for loss in losses:
        loss.backward()
    assert_rows_agree(*(model.model.layers[0].mlp.up_proj.weight.grad for model in pair))


def frozen_by_hand(model):
    for parameter in model.parameters():
        parameter.requires_grad = False


def quantised(model):
    """Looks for linear layers from a module that is named as a quantiser's is."""
    code = "found = [m for m in model.modules() if isinstance(m, nn.Linear)]"
    exec(code, {"__name__": "optimum.quanto.quantize", "model": model, "nn": nn})
    assert model._stand_in.is_shrunk


def prepared(model):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    try:
        Accelerator(cpu=True, mixed_precision="bf16").prepare(model.bfloat16())
    finally:
        AcceleratorState._reset_state(True)


def offloaded(model):
    import accelerate

    accelerate.cpu_offload(model, "cpu")


PASSING = [
    frozen_by_hand,
    lambda model: model.gradient_checkpointing_enable(),
    quantised,
    prepared,
    offloaded,
    lambda model: model.to("cpu", torch.float32).requires_grad_(False).train().eval(),
    lambda model: nn.Sequential(model).float().requires_grad_(False),
    lambda model: (next(model.parameters()).device, model.device, model.dtype, repr(model)),
    lambda model: setattr(model.config, "use_cache", False),
    lambda model: setattr(model, "forward", torch.compile(model.forward, backend="eager")),
]


@pytest.mark.parametrize("use", PASSING)
def test_what_programs_do_to_a_frozen_encoder_passes(pair, use, caplog):
    ours, theirs = pair
    use(ours)
    with torch.no_grad():
        out = ours(**batch()).hidden_states[-1]
        assert_rows_agree(
            out, theirs(**batch()).hidden_states[-1], 0.02 if use is prepared else 1e-4
        )
    assert isinstance(ours, TextEncoder) and "takes over" not in caplog.text


def test_it_is_saved_whole_and_under_transformers_name(pair, tmp_path):
    pair[0].save_pretrained(tmp_path)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert saved.config.architectures == ["Qwen3ForCausalLM"]
    assert torch.equal(state(saved), state(pair[1]))


def test_an_output_that_is_read_after_the_hand_over_is_that_of_its_call(pair):
    with torch.no_grad():
        out, truth = (model(**batch()) for model in pair)
        scaled_by_walking(pair[0])
    assert_rows_agree(out.hidden_states[2], truth.hidden_states[2])


YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0}


@pytest.mark.parametrize(
    "case",
    [
        SimpleNamespace(file={"rope_parameters": YARN, "rope_scaling": YARN}, given={}),
        SimpleNamespace(file={}, given={"rms_norm_eps": 0.1}),
        SimpleNamespace(
            file={}, given={"num_hidden_layers": 3, "layer_types": ["full_attention"] * 3}
        ),
        SimpleNamespace(file={}, given={"ignore_mismatched_sizes": True}),
    ],
)
def test_what_we_cannot_load_exactly_is_loaded_by_transformers(small, tmp_path, case, caplog):
    folder = shutil.copytree(small, tmp_path / "model")
    ref.edit_json(folder / "config.json", **case.file)
    ours = TextEncoder.from_pretrained(folder, **case.given)
    theirs = transformers.Qwen3ForCausalLM.from_pretrained(folder, **case.given)
    assert type(ours) is type(theirs) and torch.equal(state(ours), state(theirs))
    assert caplog.text.count("transformers' own model is loaded") == 1


@pytest.mark.parametrize(
    ("settings", "given"),
    [({"sliding_window": 5}, {}), ({"sliding_window": None}, {"attn_implementation": "eager"})],
)
def test_a_window_and_eager_left_padding_count_only_where_they_matter(tmp_path, settings, given):
    ref.save_random_model(tmp_path, family="mistral", num_hidden_layers=2, **settings)
    given = given | {"dtype": torch.float32, "output_hidden_states": True}
    ours = TextEncoder.from_pretrained(tmp_path, **given)
    theirs = transformers.MistralForCausalLM.from_pretrained(tmp_path, **given)
    for mask, stays in (([1, 1, 1, 0], True), ([0, 0, 1, 1, 1, 1, 1, 1, 1], False)):
        ids, mask = torch.arange(len(mask))[None] + 20, torch.tensor([mask])
        assert_rows_agree(*(model(ids, mask).hidden_states[1] for model in (ours, theirs)))
        assert isinstance(ours, TextEncoder) == stays
