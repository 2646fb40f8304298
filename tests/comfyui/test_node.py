"""The node, called as ComfyUI's own nodes call a CLIP, against diffusers."""

import copy
import json
import shutil
from importlib.resources import files

import pytest
import torch
from safetensors.torch import save_file

from flux2_te import Flux2TEError
from flux2_te.checkpoint.containers.synthetic import byte_tokenizer
from flux2_te.comfyui import NODE_CLASS_MAPPINGS
from flux2_te.tokenizer.files import from_tekken
from flux2_te.verify.accuracy import row_errors
from tests import mistral
from tests import references as ref
from tests.recipes import models
from tests.serve.running import service

Node = NODE_CLASS_MAPPINGS["Flux2TELoader"]
USED, UNUSED = (f"qwen3_4b.transformer.model.layers.{n}.mlp.up_proj.weight" for n in (26, 27))
TEMPLATE_TOKENS = 25


@torch.inference_mode()
def text_encode(clip, text):
    ((embeds, extras),) = clip.encode_from_tokens_scheduled(clip.tokenize(text))
    assert extras.keys() == {"pooled_output", "attention_mask"} and extras["pooled_output"] is None
    assert (embeds.dtype, embeds.device.type) == (torch.float32, "cpu")
    return embeds, extras["attention_mask"]


def load_lora(clip, keys, strength=1.0):
    """Gives the new CLIP and the keys that it took."""
    known = clip.cond_stage_model.state_dict().keys()
    patches = {key: "patch" for key in keys if key in known or key.startswith("diffusion_model")}
    patched = clip.clone()
    taken = patched.add_patches(patches, strength)
    patched.patcher.set_attachments("lora_metadata", {})
    return patched, taken


@pytest.fixture
def klein(weights, qwen):
    """Gives diffusers' embedding."""
    model = ref.load_model(qwen)
    tensors = {name: w.bfloat16() for name, w in model.model.state_dict(prefix="model.").items()}
    save_file(tensors, weights / "klein.safetensors")
    tokenizer = ref.load_tokenizer(qwen)
    return lambda text, length=512: ref.diffusers_embeds(model, tokenizer, text, length=length)


@pytest.mark.parametrize("gpu_memory", ["none", "all", "1GiB"])
def test_kleins_rows_with_no_cut(klein, load_clip, gpu_memory):
    clip = load_clip(precision="fp32", gpu_memory=gpu_memory)
    for text in ("a fox", "x" * 488, "", "ab" * 270, "x" * 487, "(狐:1.2)"):
        count = len(text.encode()) + TEMPLATE_TOKENS
        embeds, mask = text_encode(clip, text)
        assert mask.tolist() == [[1] * count + [0] * (512 - count)]
        assert row_errors(embeds, klein(text, max(count, 512))).max() < 1e-3


def test_escaped_brackets_lose_their_backslash(klein, load_clip):
    embeds, _ = text_encode(load_clip(precision="fp32"), r"fox \(animal\)")
    assert row_errors(embeds, klein("fox (animal)")).max() < 1e-3


def test_dev_has_no_pad_rows_and_reads_the_tokenizer_in_its_file(weights, load_clip, tmp_path):
    model = ref.random_model(
        dtype=torch.float32, **mistral.SETTINGS, vocab_size=1500, head_dim=128, hidden_size=64
    )
    tekken = mistral.small_tekken()
    inside = {"tekken_model": torch.frombuffer(bytearray(tekken), dtype=torch.uint8)}
    save_file(model.model.state_dict(prefix="model.") | inside, weights / "dev.safetensors")
    (tmp_path / "t.json").write_bytes(from_tekken(tekken, ""))
    clip = load_clip("dev.safetensors", precision="fp32")
    for text, longer in (("a fox", False), ("狐" * 200, True)):
        embeds, mask = text_encode(clip, text)
        count = embeds.shape[1]
        truth = mistral.diffusers_embeds(model, tmp_path / "t.json", [text], length=count + 1)
        assert mask.tolist() == [[1] * count] and (count > 512) == longer
        assert row_errors(embeds, truth[:, 1:]).max() < 1e-3
    assert text_encode(clip, "a [IMG]fox")[0].shape[1] > text_encode(clip, "a fox")[0].shape[1]


def test_devs_words_are_split_as_comfyui_splits_them(weights, load_clip):
    """The ids are those of ComfyUI 0.29 on the same tekken file. Its own pattern gives others."""
    model = ref.random_model(**mistral.SETTINGS, vocab_size=131072, head_dim=128, hidden_size=8)
    tekken = torch.frombuffer(bytearray(mistral.tekken_file().read_bytes()), dtype=torch.uint8)
    tensors = model.model.state_dict(prefix="model.") | {"tekken_model": tekken}
    save_file(tensors, weights / "dev.safetensors")
    (tokens,) = load_clip("dev.safetensors")._recent.holder.spec.tokenize(["'The End'"])
    assert list(tokens.ids[32:-1]) == [1039, 1084, 1268, 7114, 1039]


def test_gguf_files_are_listed_and_read(klein, weights, load_clip, qwen):
    from tests.checkpoint import test_gguf_file as gguf

    (weights / "sub").mkdir()
    (weights / "other.pt").touch()
    kinds = (gguf.Type.F32,)
    gguf.write(weights / "sub/q.GGUF", ref.load_model(qwen), "qwen3", byte_tokenizer(), kinds)
    inputs = Node.INPUT_TYPES()
    (names,) = inputs["required"].pop("clip_name")
    assert inputs["required"] == {} and Node.RETURN_TYPES == ("CLIP",)
    assert [name.replace("\\", "/") for name in names] == ["klein.safetensors", "sub/q.GGUF"]
    embeds, _ = text_encode(load_clip(names[1], precision="fp32"), "a fox")
    assert row_errors(embeds, klein("a fox")).max() < 1e-3


def test_a_lora_passes_unless_it_would_change_the_embedding(klein, load_clip):
    clip = load_clip()
    before, _ = text_encode(clip, "a fox")
    patched, taken = load_lora(clip, ["diffusion_model.img_in.weight", UNUSED])
    assert taken == [UNUSED] and torch.equal(text_encode(patched, "a fox")[0], before)
    assert load_lora(clip, [USED], strength=0)[1] == [USED]
    with pytest.raises(Flux2TEError, match=f"patches the text encoder.*{USED}.*strength_clip"):
        load_lora(clip, [USED, UNUSED], strength=-0.5)
    with pytest.raises(Flux2TEError, match="patches the text encoder"):
        clip.add_patches({(USED, (0, 0, 8)): "a patch of some rows"})


@pytest.mark.parametrize(
    ("use", "named"),
    [
        (lambda clip: clip.clone().clip_layer(-2), "clip_layer"),
        (lambda clip: clip.get_key_patches(), "get_key_patches"),
        (lambda clip: clip.patcher.add_hook_patches(), "add_hook_patches"),
        (lambda clip: clip.tokenize("a")["t5xxl"], "t5xxl"),
        (lambda clip: clip.tokenize("a").keys(), "keys"),
        (lambda clip: len(copy.copy(clip).tokenize("a")), "tokens cannot be read"),
        (lambda clip: getattr(clip.cond_stage_model, "qwen3_4b", None), "LoRA patches"),
        (lambda clip: clip.tokenize("a", llama_template="{}"), "llama_template"),
        (lambda clip: clip.tokenize("a", llama_template="<|vision_end|>{}"), "prompts with images"),
        (lambda clip: clip.tokenize("a embedding:style"), "embedding:"),
        (lambda clip: clip.encode_from_tokens({"l": []}), "own tokens"),
    ],
)
def test_what_it_cannot_do_says_what_to_use(klein, load_clip, use, named):
    with pytest.raises(Flux2TEError, match=f"{named}.*ComfyUI's Load CLIP"):
        use(load_clip())


def test_recent_prompts_are_remembered_and_cannot_be_spoilt(klein, load_clip, computed):
    clip = load_clip(precision="fp32")
    embeds, mask = text_encode(clip, "a fox")
    expected = embeds.clone(), mask.clone()
    with torch.inference_mode():
        embeds.zero_(), mask.zero_()
    assert all(map(torch.equal, text_encode(clip, "a fox"), expected)) and len(computed) == 1
    plain, pooled = clip.encode_from_tokens(clip.tokenize("a fox"), return_pooled=True)
    assert torch.equal(plain, expected[0]) and pooled is None


@pytest.mark.parametrize("name", ["klein.safetensors", None])  # None comes from another node
def test_a_replaced_file_is_a_change(klein, weights, name):
    before = Node.IS_CHANGED(clip_name=name, precision="auto")
    assert Node.IS_CHANGED(clip_name=name) == before
    shutil.copyfile(weights / "klein.safetensors", weights / "new")
    (weights / "new").replace(weights / "klein.safetensors")
    assert Node.IS_CHANGED(clip_name=name) != before


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"clip_name": "gone.safetensors"}, "not in ComfyUI's models/text_encoders"),
        ({"gpu_memory": "4"}, "a size with its unit"),
        ({"gpu_memory": "lots"}, "gpu_memory is none, all or a size"),
        ({"service_url": "localhost:8000"}, "must begin with http"),
    ],
)
def test_bad_inputs(klein, load_clip, inputs, message):
    with pytest.raises(Flux2TEError, match=message):
        load_clip(**inputs)


def test_a_service_in_place_of_a_file(klein, load_clip, qwen):
    with service("--model", qwen, "--max-length", 540, key="") as process:
        clip = load_clip("no such file", service_url=f" {process.url} ")
        for text, rows in (("a fox", 512), ("x" * 500, 525)):
            assert row_errors(text_encode(clip, text)[0], klein(text, rows)).max() < 1e-3
        with pytest.raises(Flux2TEError, match="needs --max-length 625"):
            text_encode(clip, "x" * 600)


def test_the_example_uses_the_node_as_it_is(weights):
    example = files("flux2_te.comfyui") / "example_workflows/flux2-te-klein.json"
    workflow = json.loads(example.read_bytes())
    kinds = {node["id"]: node["type"] for node in workflow["nodes"]}
    (ours,) = (node for node in workflow["nodes"] if node["type"] in NODE_CLASS_MAPPINGS)
    defaults = [about["default"] for _, about in Node.INPUT_TYPES()["optional"].values()]
    assert ours["widgets_values"][1:] == defaults
    fed = [kinds[link[3]] for link in workflow["links"] if link[1] == ours["id"]]
    assert fed == ["CLIPTextEncode"]


@pytest.mark.parametrize("recipe", ["z-image", "krea-2"])
def test_other_image_models_get_their_text_rows_uncut(weights, load_clip, recipe):
    model = models.random_vl() if recipe == "krea-2" else ref.random_model(**models.SIZES).float()
    save_file(model.model.state_dict(prefix="model."), weights / "m.safetensors")
    (weights.parent / "tokenizer.json").write_bytes(byte_tokenizer())
    tokenizer = ref.load_tokenizer(weights.parent)
    tokenizer.chat_template = models.TEMPLATE
    pipe = models.pipeline(recipe, tokenizer, model)
    clip = load_clip("m.safetensors", precision="fp32", recipe=recipe)
    for text in ("a fox", "x" * 520):
        ((embeds, extras),) = clip.encode_from_tokens_scheduled(clip.tokenize(text))
        theirs = models.their_rows(recipe, pipe, text, len(text) + 20)
        assert embeds.shape[1:] == theirs.shape and row_errors(embeds[0], theirs).max() < 1e-3
        assert ("attention_mask" in extras) == (recipe == "z-image")
