"""The node in a stand-in for ComfyUI, against that one's own encoder and against diffusers."""

import gc
import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from flux2_te import Flux2TEError
from flux2_te.checkpoint.containers.synthetic import byte_tokenizer
from flux2_te.comfyui import NODE_CLASS_MAPPINGS
from flux2_te.verify.accuracy import row_errors
from tests import references as ref
from tests.serve.running import service

Node, ROOT = NODE_CLASS_MAPPINGS["Flux2TELoader"], Path(__file__).parents[2]
FELL_BACK = "ComfyUI's own encoder is used"


@torch.inference_mode()
def encode(clip, text="a fox"):
    return clip.encode_from_tokens(clip.tokenize(text))


def assert_same(ours, theirs):
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert row_errors(ours, theirs).max() < 1e-3


@pytest.mark.parametrize("gpu_memory", ["none", "all", "1GiB"])
def test_kleins_rows_are_diffusers_and_comfyuis_weights_stay_unused(
    load_clip, comfy, qwen, gpu_memory
):
    clip, model = load_clip(recipe="flux2", gpu_memory=gpu_memory), ref.load_model(qwen)
    for text, rows in (("a fox", 512), ("", 512), ("ab" * 270, 565)):
        truth = ref.diffusers_embeds(model, ref.load_tokenizer(qwen), text, length=rows)
        assert_same(encode(clip, text), truth)
    assert comfy.loaded == []


@pytest.mark.parametrize("layer", [-2, -5, 3, -1, None])
def test_a_clone_with_another_last_layer_stays_on_our_trunk(load_clip, their_clip, comfy, layer):
    ours, theirs = load_clip(recipe="z-image").clone(), their_clip("LUMINA2")
    ours.layer = theirs.layer = layer
    assert_same(encode(ours), encode(theirs))
    assert comfy.loaded == [theirs]


def test_the_weights_stay_in_their_file(load_clip, monkeypatch):
    files = []
    monkeypatch.setattr(
        "comfy.sd.load_file", lambda path: files.append(load_file(path)) or files[0]
    )
    weight = load_clip().cond_stage_model.qwen.transformer.layers[3].mlp.up_proj.weight
    assert weight.data_ptr() == files[0]["model.layers.3.mlp.up_proj.weight"].data_ptr()


def test_edited_tokens_and_object_patches_count(load_clip, their_clip, comfy):
    ours, theirs = load_clip().clone(), their_clip()
    tokens, own = ours.tokenize("a fox"), ours.cond_stage_model.qwen.encode_token_weights
    tokens["qwen"][0][4] = (99, 1.0)
    ours.patcher.object_patches = {"qwen.encode_token_weights": lambda *a: 2 * own(*a), "new": 1}
    assert_same(ours.encode_from_tokens(tokens), 2 * theirs.encode_from_tokens(tokens))
    assert comfy.loaded == [theirs] and ours.cond_stage_model.qwen.encode_token_weights == own


def test_the_object_patch_of_a_clone_that_comfyui_has_loaded_does_not_count(load_clip, their_clip):
    ours = load_clip()
    encoder = ours.cond_stage_model.qwen
    ours.patcher.object_patches_backup["qwen.encode_token_weights"] = encoder.encode_token_weights
    encoder.encode_token_weights = lambda *_: None
    assert_same(encode(ours), encode(their_clip()))


def with_token(token):
    def change(clip, tokens):
        tokens["qwen"][0][0] = (token, 1.0)

    return change


def with_patch(field, key, value):
    return lambda clip, _: getattr(clip.patcher, field).update({key: value})


def with_scaled_embeddings(clip, _):
    encoder = clip.cond_stage_model.qwen
    encoder.embed = lambda ids: 1.5 * encoder.transformer.embed_tokens(ids)


def with_a_hook(clip, _):
    layer = clip.cond_stage_model.qwen.transformer.layers[2]
    layer.register_forward_hook(lambda _, given, result: 2 * result)


def with_positions(clip, _):
    encoder = clip.cond_stage_model.qwen
    encoder.encode_token_weights = lambda *_: encoder.transformer(
        None, torch.ones(1, 1), encoder.embed(torch.tensor([[7]])), position_ids=torch.ones(1, 1)
    )[0]


REQUESTS = {
    "an image": with_token({"type": "image"}),
    "an embedding": with_token(torch.ones(48)),
    "padded on the left": with_token(256),
    "a LoRA": with_patch("patches", "w", [(0.5, None, 1.0)]),
    "or a merge": with_patch("injections", "bypass_lora", ["hook"]),
    "a hook patches": with_patch("hook_patches", "hook", {"w": []}),
    "a part of its trunk": with_patch("object_patches", "qwen.transformer.x", None),
    "embeddings are changed": with_scaled_embeddings,
    "hooked its layers": with_a_hook,
    "given position_ids": with_positions,
}


@pytest.mark.parametrize("request_", REQUESTS)
def test_comfyuis_own_encoder_does_the_rest(load_clip, their_clip, comfy, caplog, request_):
    clips = load_clip(), their_clip()
    tokens = clips[0].tokenize("a fox")
    for clip in clips:
        REQUESTS[request_](clip, tokens)
    for _ in range(2):
        assert_same(*(clip.encode_from_tokens(tokens) for clip in clips))
    (line,) = (text for text in caplog.messages if FELL_BACK in text)
    assert request_ in line and comfy.loaded == [*clips] * 2


def test_text_is_generated_on_our_trunk_with_progress(load_clip, their_clip, comfy, caplog):
    ours, theirs = load_clip(recipe="z-image"), their_clip("LUMINA2")
    tokens = ours.tokenize("a fox")
    with torch.inference_mode():
        written = ours.generate(tokens)
        assert not comfy.loaded and sys.modules["comfy.utils"].bars[-1].done == 6
        assert written == theirs.generate(tokens) and "reached its limit" in caplog.text
        assert ours.generate(tokens, stop_tokens=written[:1]) == written[:1]
        drawn = [ours.generate(tokens, True, temperature=9, seed=seed) for seed in (1, 2, 1)]
        assert drawn[0] == drawn[2] != drawn[1]
    assert_same(encode(ours), encode(theirs))


def test_cancelling_stops_the_text_and_frees_the_model_at_once(load_clip, comfy, monkeypatch):
    from flux2_te.runtime.decoder import Decoder

    cancelled = sys.modules["comfy.model_management"].InterruptProcessingException
    clip = load_clip(recipe="z-image")
    monkeypatch.setattr("comfy.utils.ProgressBar.update", Mock(side_effect=[None, cancelled]))
    with pytest.raises(cancelled) as caught:
        clip.generate(clip.tokenize("a fox"), max_length=32768)  # the most that ComfyUI offers
    assert caught.tb and not comfy.loaded
    assert not any(type(each) is Decoder for each in gc.get_objects())


def test_our_trunk_serves_again_after_text_for_an_image_and_a_lora_at_zero(
    load_clip, comfy, caplog
):
    clip = load_clip()
    assert clip.generate({"qwen": [[({"type": "image"}, 1.0)]]}) and "has an image" in caplog.text
    clip.patcher.patches["w"] = [(0.0, None, 1.0)]
    encode(clip)
    assert comfy.loaded == [clip]


@pytest.mark.parametrize("change", ["activation", "meaning of a layer", "signature", "trunk"])
def test_another_comfyui_or_trunk_gets_comfyuis_own_clip(
    load_clip, their_clip, comfy, weights, monkeypatch, caplog, change
):
    own = comfy.Trunk.forward

    def from_zero(
        self,
        ids,
        attention_mask=None,
        embeds=None,
        intermediate_output=None,
        final_layer_norm_intermediate=True,
    ):
        asked = intermediate_output
        asked = asked - 1 if isinstance(asked, int) else asked
        return own(self, ids, attention_mask, embeds, asked, final_layer_norm_intermediate)

    if change == "activation":
        monkeypatch.setattr(comfy, "settings", replace(comfy.settings, hidden_act="gelu"))
    elif change == "trunk":
        tensors = load_file(file := weights / "klein.safetensors")
        tensors["model.layers.0.post_feedforward_layernorm.weight"] = torch.ones(48)
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, file)
    else:
        other = from_zero if change != "signature" else lambda *a, **k: own(*a, **k)
        monkeypatch.setattr(comfy.Trunk, "forward", other)
    clip = load_clip(recipe="z-image")
    assert type(clip) is comfy.CLIP and caplog.text.count(FELL_BACK) == 1
    assert torch.equal(encode(clip), encode(their_clip("LUMINA2")))


def test_comfyuis_theta_goes_before_the_files(load_clip, their_clip, comfy, monkeypatch):
    monkeypatch.setattr(comfy, "settings", replace(comfy.settings, rope_theta=500.0))
    ours, theirs = load_clip(), their_clip()
    assert_same(encode(ours), encode(theirs))
    assert comfy.loaded == [theirs]


@pytest.mark.parametrize("name", ["sub/q.GGUF", "all-in-one.safetensors"])
def test_files_that_comfyui_cannot_read_work_or_say_what_to_do(
    weights, load_clip, their_clip, qwen, name
):
    from tests.checkpoint import test_gguf_file as gguf

    (weights / "sub").mkdir()
    (weights / "other.pt").touch()
    model = ref.load_model(qwen)
    if name.endswith("GGUF"):
        gguf.write(weights / name, model, "qwen3", byte_tokenizer(), (gguf.Type.F32,))
    else:
        prefix = "text_encoders.qwen3_4b.transformer.model."
        save_file(model.model.state_dict(prefix=prefix), weights / name)
    (names,) = Node.INPUT_TYPES()["required"]["clip_name"]
    assert {each.replace("\\", "/") for each in names} == {"klein.safetensors", name}
    clip = load_clip(name)
    assert_same(encode(clip), encode(their_clip()))
    with pytest.raises(
        Flux2TEError, match=r"has an image, and it cannot read .*\.safetensors file"
    ):
        clip.generate({"qwen": [[({"type": "image"}, 1.0)]]})


def test_a_format_that_is_newer_than_comfyui_runs_on_our_trunk(
    load_clip, their_clip, comfy, monkeypatch, caplog
):
    expected = encode(their_clip())
    monkeypatch.setattr(comfy, "load_clip", Mock(side_effect=KeyError("asym_w4a8_int8")))
    assert_same(encode(load_clip()), expected)
    assert FELL_BACK not in caplog.text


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
    assert recipes[1:] == ["flux2", "z-image", "krea2", "lumina2", "wan"]
    with pytest.raises(Flux2TEError, match=r"^choose .* z-image for Z-Image"):
        load_clip(recipe=about["default"])


@pytest.mark.parametrize(("recipe", "width"), [("auto", 144), ("z-image", 48), ("krea-2", 48)])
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
        ({"recipe": "flux3"}, "has no type 'flux3'"),
    ],
)
def test_bad_inputs(load_clip, inputs, message):
    with pytest.raises(Flux2TEError, match=message):
        load_clip(**inputs)


def test_a_service_in_place_of_a_file(load_clip, their_clip, qwen):
    with service("--model", qwen, "--max-length", 540, key="") as process:
        clip = load_clip("no such file", service_url=f" {process.url} ", recipe="(choose)")
        for text in ("a fox", "x" * 500):
            assert_same(encode(clip, text), encode(their_clip(), text))
        with pytest.raises(Flux2TEError, match="needs --max-length 625"):
            encode(clip, "x" * 600)
        tokens = clip.tokenize("a fox")
        tokens["qwen"][0][1] = (99, 1.0)
        with pytest.raises(Flux2TEError, match="not those of the template"):
            clip.encode_from_tokens(tokens)
        clip = load_clip(service_url=process.url, recipe="z-image")
        clip.layer = 3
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
