"""The node in the real ComfyUI, against that one's own encoder and against diffusers."""

import gc
import json
import shutil
from functools import partial, wraps
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from flux2_te import Flux2TEError
from flux2_te.checkpoint.containers.synthetic import byte_tokenizer
from flux2_te.comfyui import NODE_CLASS_MAPPINGS
from flux2_te.hosts.trunk.prompt import Prompt
from flux2_te.hosts.trunk.trunk import Trunk
from flux2_te.verify.accuracy import row_errors
from tests import references as ref
from tests.serve.running import service

Node, ROOT = NODE_CLASS_MAPPINGS["Flux2TELoader"], Path(__file__).parents[2]
FELL_BACK = "ComfyUI's own encoder is used"
KEY, PAD = "qwen3_4b", 151643
WEIGHT = f"{KEY}.transformer.model.layers.2.mlp.up_proj.weight"


@torch.inference_mode()
def encode(clip, text="a fox"):
    return clip.encode_from_tokens(clip.tokenize(text) if isinstance(text, str) else text)


@torch.inference_mode()
def generate(clip, tokens, do_sample=False, max_length=6, **how):
    return clip.generate(tokens, do_sample, max_length, **how)


def encoder_of(clip):
    return getattr(clip.cond_stage_model, KEY)


def trunk_of(clip):
    return encoder_of(clip).transformer.model


def assert_same(ours, theirs):
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert row_errors(ours, theirs).max() < 1e-3


@pytest.mark.parametrize("gpu_memory", ["none", "all", "1GiB"])
def test_kleins_rows_are_diffusers_and_comfyuis_layers_stay_unused(
    load_clip, their_runs, klein, gpu_memory
):
    clip, model = load_clip(recipe="flux2", gpu_memory=gpu_memory), ref.load_model(klein)
    tokenizer = ref.load_tokenizer(klein)
    for text, rows in (("a fox", 512), ("", 512), ("7" * 540, 552)):
        assert_same(encode(clip, text), ref.diffusers_embeds(model, tokenizer, text, length=rows))
    assert their_runs == []


@pytest.mark.parametrize("layer", [-2, -5, 3, -1, None])
def test_a_clone_with_another_last_layer_stays_on_our_trunk(
    load_clip, their_clip, their_runs, layer
):
    ours, theirs = load_clip(recipe="z-image").clone(), their_clip("lumina2")
    for clip in (ours, theirs):
        clip.clip_layer(layer)
    assert_same(encode(ours), encode(theirs))
    assert their_runs == [trunk_of(theirs)]


def test_the_weights_stay_in_their_file(load_clip, comfy, monkeypatch):
    load, addresses = comfy.utils.load_torch_file, {}

    def noting(*arguments, **named):
        tensors, metadata = load(*arguments, **named)
        addresses.update({name: tensor.data_ptr() for name, tensor in tensors.items()})
        return tensors, metadata

    monkeypatch.setattr(comfy.utils, "load_torch_file", noting)
    weight = trunk_of(load_clip()).layers[3].mlp.up_proj.weight
    assert weight.data_ptr() == addresses["model.layers.3.mlp.up_proj.weight"]


def test_edited_tokens_their_weights_and_object_patches_count(load_clip, their_clip, their_runs):
    ours, theirs = load_clip().clone(), their_clip()
    tokens, own = ours.tokenize("a fox"), encoder_of(ours).encode_token_weights
    tokens[KEY][0][4] = (99, 1.5)

    def doubled(*arguments):
        rows, *rest = own(*arguments)
        return 2 * rows, *rest

    ours.patcher.add_object_patch(f"{KEY}.encode_token_weights", doubled)
    ours.patcher.add_object_patch("new", 1)
    assert_same(encode(ours, tokens), 2 * encode(theirs, tokens))
    assert their_runs == [trunk_of(theirs)] and encoder_of(ours).encode_token_weights == own


def test_the_object_patch_of_a_clone_that_comfyui_has_loaded_does_not_count(load_clip, their_clip):
    ours = load_clip()
    other = ours.clone()
    other.patcher.add_object_patch(f"{KEY}.encode_token_weights", lambda *_: None)
    with torch.inference_mode():
        other.load_model()
    assert_same(encode(ours), encode(their_clip()))


def with_token(token):
    def change(clip, tokens):
        tokens[KEY][0][0] = (token, 1.0)

    return change


def with_lora(clip, _, strength=0.5):
    assert clip.add_patches({WEIGHT: ("diff", (torch.full((112, 48), 0.1),))}, strength)


def with_injection(clip, _):
    from comfy.patcher_extension import PatcherInjection

    clip.patcher.set_injections("bypass_lora", [PatcherInjection(lambda _: None, lambda _: None)])


def with_hook_patch(clip, _):
    from comfy.hooks import WeightHook

    clip.patcher.add_hook_patches(WeightHook(), {WEIGHT: ("diff", (torch.ones(112, 48),))})


def with_another_mlp(clip, _):
    clip.patcher.add_object_patch(f"{KEY}.transformer.model.layers.1.mlp", torch.nn.Tanh())


def with_scaled_embeddings(clip, _):
    own = encoder_of(clip).process_tokens

    def scaled(*arguments):
        embeds, *rest = own(*arguments)
        return 1.5 * embeds, *rest

    encoder_of(clip).process_tokens = scaled


def with_a_hook(clip, _):
    trunk_of(clip).layers[2].mlp.register_forward_hook(lambda _, given, result: 2 * result)


def with_positions(clip, _):
    model = encoder_of(clip).transformer
    positions = 2 * torch.arange(512)[None]
    model.forward = lambda *given, **named: model.model(*given, position_ids=positions, **named)


REQUESTS = {
    "padded on the left": with_token(PAD),
    "a LoRA": with_lora,
    "or a merge": with_injection,
    "a hook patches": with_hook_patch,
    "a part of its trunk": with_another_mlp,
    "embeddings are changed": with_scaled_embeddings,
    "hooked its layers": with_a_hook,
}


def with_pads_at_position_1(clip, _):
    """As FLUX.3's encoder has them."""
    model = encoder_of(clip).transformer

    def forward(ids, attention_mask, **named):
        positions = (attention_mask.cumsum(-1) - 1).masked_fill(attention_mask == 0, 1)
        return model.model(ids, attention_mask, position_ids=positions, **named)

    model.forward = forward


@pytest.mark.parametrize(
    "change", [with_positions, with_pads_at_position_1, with_token(torch.ones(3, 48))]
)
def test_positions_and_textual_inversions_run_on_our_trunk(
    load_clip, their_clip, their_runs, change
):
    ours = load_clip()
    theirs = their_clip()
    tokens = ours.tokenize("a fox")
    plain = encode(ours, tokens)
    change(ours, tokens)
    change(theirs, tokens)
    changed = encode(ours, tokens)
    assert_same(changed, encode(theirs, tokens))
    assert their_runs == [trunk_of(theirs)] and not torch.equal(changed, plain)


@pytest.mark.parametrize("request_", REQUESTS)
def test_comfyuis_own_encoder_does_the_rest(load_clip, their_clip, their_runs, caplog, request_):
    clips = load_clip().clone(), their_clip().clone()
    tokens = clips[0].tokenize("a fox")
    for clip in clips:
        REQUESTS[request_](clip, tokens)
    for _ in range(2):
        assert_same(*(encode(clip, tokens) for clip in clips))
    (line,) = (text for text in caplog.messages if FELL_BACK in text)
    assert request_ in line and their_runs == list(map(trunk_of, clips)) * 2


def test_text_is_generated_on_our_trunk_with_progress(
    load_clip, their_clip, comfy, their_runs, monkeypatch, caplog
):
    ours = load_clip(recipe="z-image", precision="fp32")  # as Load CLIP's is on a CPU
    theirs, shown = their_clip("lumina2"), []
    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", lambda *given, **_: shown.append(given))
    tokens = ours.tokenize("a fox")
    written = generate(ours, tokens)
    assert not their_runs and shown[-1][:2] == (6, 6)
    assert written == generate(theirs, tokens) and "reached its limit" in caplog.text
    drawn = [generate(ours, tokens, True, temperature=2, seed=seed) for seed in (1, 2, 1)]
    assert drawn[0] == drawn[2] != drawn[1]
    assert_same(encode(ours), encode(theirs))
    monkeypatch.setattr(trunk_of(ours).config, "stop_tokens", written[:1])
    assert generate(ours, tokens) == written[:1]


def test_cancelling_stops_the_text_and_frees_the_model_at_once(
    load_clip, comfy, their_runs, monkeypatch
):
    from flux2_te.engine.decoder import Decoder

    def as_the_server_does(*_, **__):
        comfy.model_management.throw_exception_if_processing_interrupted()

    clip = load_clip(recipe="z-image")
    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", as_the_server_does)
    comfy.model_management.interrupt_current_processing()
    with pytest.raises(comfy.model_management.InterruptProcessingException) as caught:
        generate(clip, clip.tokenize("a fox"), max_length=32768)  # the most that ComfyUI offers
    assert caught.tb and not their_runs
    assert not any(type(each) is Decoder for each in gc.get_objects())


def test_our_trunk_serves_again_after_a_fallback_and_with_a_lora_at_zero(
    load_clip, their_runs, caplog
):
    clip = load_clip(recipe="z-image")
    encode(clip, {KEY: [[(PAD, 1.0), (7, 1.0)]]})
    assert "padded on the left" in caplog.text
    with_lora(clip, None, strength=0.0)
    encode(clip)
    assert their_runs == [trunk_of(clip)]


@pytest.mark.parametrize("change", ["activation", "meaning of a layer", "signature", "trunk"])
def test_another_comfyui_or_trunk_gets_comfyuis_own_clip(
    load_clip, their_clip, comfy, weights, monkeypatch, caplog, change
):
    llama = comfy.text_encoders.llama
    own = llama.Llama2_.forward

    @wraps(own)
    def from_zero(*given, intermediate_output=None, **named):
        asked = intermediate_output
        asked = asked - 1 if isinstance(asked, int) else asked
        return own(*given, intermediate_output=asked, **named)

    if change == "activation":
        monkeypatch.setattr(llama.Qwen3_4BConfig, "mlp_activation", "gelu_pytorch_tanh")
    elif change == "trunk":
        tensors = load_file(file := weights / "klein.safetensors")
        tensors["model.layers.0.post_feedforward_layernorm.weight"] = torch.ones(48)
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, file)
    else:
        other = from_zero if change != "signature" else lambda *a, **k: own(*a, **k)
        monkeypatch.setattr(llama.Llama2_, "forward", other)
    clip = load_clip(recipe="z-image")
    assert clip.stand_in is None and caplog.text.count(FELL_BACK) == 1
    assert torch.equal(encode(clip), encode(their_clip("lumina2")))


def test_a_comfyui_whose_layers_write_over_their_input_is_served(load_clip, comfy, monkeypatch):
    block = comfy.text_encoders.llama.TransformerBlock
    own = block.forward

    def in_place(layer, x, **named):
        result, cache = own(layer, x, **named)
        return x.copy_(result), cache

    monkeypatch.setattr(block, "forward", in_place)
    assert load_clip().stand_in._trunk.image_arguments


@pytest.mark.parametrize("keeps_it", [False, True])
def test_the_token_that_crosses_top_p_is_treated_as_this_comfyui_does(
    load_clip, comfy, monkeypatch, keeps_it
):
    def later_release(_, logits, *__, **___):
        return torch.multinomial(logits.softmax(-1), 1)

    if keeps_it:
        monkeypatch.setattr(comfy.text_encoders.llama.BaseGenerate, "sample_token", later_release)
    asked = []
    monkeypatch.setattr(Trunk, "generate", lambda *given: asked.append(given[3]) or [[1]])
    clip = load_clip(recipe="z-image")
    generate(clip, clip.tokenize("a fox"), True)
    assert [sampling.top_p_keeps_crossing for sampling in asked] == [keeps_it]


def test_comfyuis_theta_goes_before_the_files(
    load_clip, their_clip, comfy, their_runs, monkeypatch
):
    llama = comfy.text_encoders.llama
    monkeypatch.setattr(llama, "Qwen3_4BConfig", partial(llama.Qwen3_4BConfig, rope_theta=500.0))
    ours, theirs = load_clip(), their_clip()
    assert_same(encode(ours), encode(theirs))
    assert their_runs == [trunk_of(theirs)]


@pytest.mark.parametrize("name", ["sub/q.GGUF", "all-in-one.safetensors"])
def test_files_that_comfyui_cannot_read_work_or_say_what_to_do(
    weights, load_clip, their_clip, klein, name
):
    from tests.checkpoint import test_gguf_file as gguf

    (weights / "sub").mkdir()
    (weights / "other.pt").touch()
    model = ref.load_model(klein)
    if name.endswith("GGUF"):
        gguf.write(weights / name, model, "qwen3", byte_tokenizer(), (gguf.Type.F32,))
    else:
        prefix = "text_encoders.qwen3_4b.transformer.model."
        save_file(model.model.state_dict(prefix=prefix), weights / name)
    (names,) = Node.INPUT_TYPES()["required"]["clip_name"]
    assert {each.replace("\\", "/") for each in names} == {"klein.safetensors", name}
    clip = load_clip(name)
    assert_same(encode(clip), encode(their_clip()))
    with pytest.raises(Flux2TEError, match=r"on the left, and it cannot read .*\.safetensors file"):
        encode(clip, {KEY: [[(PAD, 1.0), (7, 1.0)]]})


def quantise(file, model, kind, has_plain_table=True):
    """Returns the model with the weights that comfy-kitchen decodes from the file."""
    from tests.checkpoint.test_single import comfy_tensors

    table = "model.embed_tokens"
    tensors, metadata = comfy_tensors(model, [kind], "tensor")
    if has_plain_table:
        tensors = {name: tensor for name, tensor in tensors.items() if table not in name}
        tensors[f"{table}.weight"] = model.model.embed_tokens.weight.bfloat16()
        model.model.embed_tokens.weight.copy_(tensors[f"{table}.weight"])
    save_file(tensors, file, metadata)
    return model


@pytest.mark.parametrize("kind", ["float8_e4m3fn", "int8 convrot", "nvfp4"])
def test_quantised_files_give_load_clips_rows(
    weights, load_clip, their_clip, their_runs, klein, kind
):
    quantise(weights / "klein.safetensors", ref.load_model(klein), kind)
    ours, theirs = load_clip(), their_clip()
    assert_same(encode(ours), encode(theirs))
    assert their_runs == [trunk_of(theirs)]


@pytest.mark.parametrize("lack", ["the format", "a table in NVFP4"])
def test_a_file_that_this_comfyui_cannot_load_runs_on_our_trunk(
    weights, load_clip, their_clip, comfy, klein, monkeypatch, caplog, lack
):
    file = weights / "klein.safetensors"
    model = quantise(file, ref.load_model(klein), "nvfp4", lack == "the format")
    if lack == "the format":
        monkeypatch.delitem(comfy.quant_ops.QUANT_ALGOS, "nvfp4")
    with pytest.raises((KeyError, RuntimeError)):
        their_clip()
    expected = ref.diffusers_embeds(model, ref.load_tokenizer(klein), "a fox")
    assert_same(encode(load_clip()), expected)
    assert FELL_BACK not in caplog.text


def test_what_we_pin_counts_towards_comfyuis_limit(comfy, monkeypatch):
    from flux2_te.comfyui.host import ComfyUI

    management, memory = comfy.model_management, ComfyUI()
    assert management.MAX_PINNED_MEMORY < 0 == memory.pinnable_bytes()  # as with its flag
    monkeypatch.setattr(management, "MAX_PINNED_MEMORY", 100)
    monkeypatch.setattr(management, "TOTAL_PINNED_MEMORY", 30)
    memory.count_pinned(50)
    assert memory.pinnable_bytes() == 20
    monkeypatch.setattr(management, "REGISTERABLE_PIN_HYSTERESIS", 0)
    assert management.ensure_pin_registerable(20) and not management.ensure_pin_registerable(21)


def test_a_recent_prompt_is_remembered_and_cannot_be_spoilt(load_clip, computed):
    clip = load_clip(recipe="z-image")
    computed.clear()
    with torch.inference_mode():
        expected = (first := encode(clip)).clone()
        first.zero_()
    assert torch.equal(encode(clip), expected) and len(computed) == 1


@pytest.mark.parametrize("name", ["klein.safetensors", None])  # None comes from another node
def test_a_replaced_file_is_a_change(weights, name):
    before = Node.IS_CHANGED(clip_name=name, precision="auto")
    assert Node.IS_CHANGED(clip_name=name) == before
    shutil.copyfile(weights / "klein.safetensors", weights / "new")
    (weights / "new").replace(weights / "klein.safetensors")
    assert Node.IS_CHANGED(clip_name=name) != before


def test_a_new_node_has_no_recipe_until_one_is_chosen(load_clip):
    recipes, about = Node.INPUT_TYPES()["optional"]["recipe"]
    assert recipes[1:3] == ["flux2", "z-image"] and {"krea2", "lumina2"} < set(recipes)
    with pytest.raises(Flux2TEError, match=r"^choose .* z-image for Z-Image"):
        load_clip(recipe=about["default"])


@pytest.mark.parametrize(("recipe", "width"), [("auto", 144), ("z-image", 48), ("lumina2", 48)])
def test_the_recipes_of_saved_workflows(load_clip, recipe, width):
    assert list(Node.INPUT_TYPES()["optional"])[:4] == [
        "precision",
        "gpu_memory",
        "service_url",
        "recipe",
    ]
    assert encode(load_clip(recipe=recipe)).shape[-1] == width


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"clip_name": "gone.safetensors"}, "not in ComfyUI's models/text_encoders"),
        ({"gpu_memory": "4"}, "a size with its unit"),
        ({"gpu_memory": "lots"}, "gpu_memory is none, all or a size"),
        ({"service_url": "localhost:8000"}, "must begin with http"),
        ({"recipe": "flux99"}, "has no type 'flux99'"),
    ],
)
def test_bad_inputs(load_clip, inputs, message):
    with pytest.raises(Flux2TEError, match=message):
        load_clip(**inputs)


def test_a_service_in_place_of_a_file(load_clip, their_clip, klein):
    with service("--model", klein, "--max-length", 540, key="") as process:
        clip = load_clip("no such file", service_url=f" {process.url} ", recipe="(choose)")
        for text in ("a fox", "7" * 520):
            assert_same(encode(clip, text), encode(their_clip(), text))
        with pytest.raises(Flux2TEError, match="needs --max-length 612"):
            encode(clip, "7" * 600)
        tokens = clip.tokenize("a fox")
        tokens[KEY][0][1] = (99, 1.0)
        with pytest.raises(Flux2TEError, match="not those of the template"):
            clip.encode_from_tokens(tokens)
        clip = load_clip(service_url=process.url, recipe="z-image")
        clip.clip_layer(3)
        with pytest.raises(Flux2TEError, match=r"layers 4, and .* serves 9,18,27"):
            encode(clip)


@pytest.mark.parametrize(
    ("name", "recipe"), [("klein", "flux2"), ("z-image", "z-image"), ("krea-2", "krea2")]
)
def test_the_examples_use_the_node_as_it_is(weights, name, recipe):
    workflow = json.loads((ROOT / f"example_workflows/flux2-te-{name}.json").read_bytes())
    kinds = {node["id"]: node["type"] for node in workflow["nodes"]}
    (ours,) = (node for node in workflow["nodes"] if node["type"] in NODE_CLASS_MAPPINGS)
    inputs = {name: about["default"] for name, (_, about) in Node.INPUT_TYPES()["optional"].items()}
    assert ours["widgets_values"][1:] == list((inputs | {"recipe": recipe}).values())
    fed = [kinds[link[3]] for link in workflow["links"] if link[1] == ours["id"]]
    assert fed == ["CLIPTextEncode"]


def test_a_clone_is_a_node_that_brings_its_own_package(tmp_path):
    clone = tmp_path / "flux2-te"
    shutil.copytree(ROOT / "flux2_te", clone / "flux2_te")
    shutil.copy(ROOT / "__init__.py", clone)
    code = f"""
import runpy, sys
(node,) = runpy.run_path({str(clone / "__init__.py")!r})["NODE_CLASS_MAPPINGS"].values()
print(sys.modules[node.__module__].__file__)"""
    assert Path(ref.run_python("-c", code).stdout.strip()).is_relative_to(clone)


def test_an_intel_card_is_left_to_comfyui(load_clip, comfy, monkeypatch, reports):
    clip = load_clip()
    monkeypatch.setattr(clip.patcher, "load_device", torch.device("xpu", 0))
    monkeypatch.setattr(comfy.sd.CLIP, "encode_from_tokens", lambda clip, _: clip._is_on_ours)
    assert encode(clip) is False
    assert "it runs on xpu" in reports[-1]


def test_a_macs_gpu_is_used_where_comfyui_uses_it(load_clip, monkeypatch):
    clip = load_clip()
    monkeypatch.setattr(clip.patcher, "load_device", torch.device("mps"))
    monkeypatch.setattr(Trunk, "states", lambda trunk, prompts, taps, settings: settings.device)
    provider = clip.stand_in._source.provider(clip.patcher.load_device)
    assert provider.states([Prompt(np.array([1]), np.array([True]), np.array([0]))], [1]) == "mps"
