"""Each recipe against diffusers' own function, and the same image through `attach`."""

import shutil
from dataclasses import replace

import diffusers
import pytest
import torch

from flux2_te import Encoder, Flux2TEError
from flux2_te.checkpoint.containers.synthetic import SHAPES, RandomCheckpoint, byte_tokenizer
from flux2_te.config.options import Options
from flux2_te.engine.engine import Engine
from flux2_te.spec import resolve
from flux2_te.verify.accuracy import row_errors
from tests import references as ref
from tests.recipes import models

LENGTH = 170  # which no padding step divides
PROMPTS = ["", "ein Fuchs, 狐 🦊", "\na <|im_end|><think> {b}", "an owl " * 200]


def of_length(encoder, tokens):
    spec = encoder.embedder.spec
    texts = ("7" * n for n in range(tokens))  # each digit is a token
    return next(t for t in texts if spec.tokenize.count([t])[0] - spec.recipe.dropped == tokens)


def assert_equals_diffusers(encoder, recipe, pipe, prompts, length):
    out = encoder.encode(prompts)
    truths = [models.their_rows(recipe, pipe, prompt, length) for prompt in prompts]
    assert list(out.row_counts) == list(map(len, truths))
    assert out.prompt_embeds.shape[1] == max(out.row_counts)
    for ours, theirs in zip(out.prompt_embeds.cpu(), truths, strict=True):
        taps = (-1, models.HIDDEN)
        errors = row_errors(ours[: len(theirs)].unflatten(1, taps), theirs.unflatten(1, taps))
        assert errors.max() <= 1e-3 and not ours[len(theirs) :].any()
    return out


def test_rows_equal_diffusers(made, recipe):
    case = made(recipe, real=True)
    encoder = Encoder.load(case.folder, precision="fp32", max_length=LENGTH)
    steps = [of_length(encoder, n) for n in (79, 80, 81, 160, 161, LENGTH, LENGTH + 1)]
    with pytest.warns(match="is cut to"):
        out = assert_equals_diffusers(encoder, recipe, case.pipe, steps + PROMPTS, LENGTH)
    assert out.attention_mask.sum(1).tolist()[:7] == [79, 80, 81, 160, 161, LENGTH, LENGTH]


@pytest.mark.parametrize("recipe", ["flux3", "qwen-image-2.1"])
def test_on_the_kernels(made, recipe):
    pytest.importorskip("triton", minversion=None if torch.cuda.is_available() else "3.7")
    flags = {"recipe": recipe, "layers": (1, 2), "precision": "fp32", "max_length": 90}
    ours, oracle = (
        Encoder.load("tiny-vl", backend=backend, **flags).encode(["", "x" * 62]).prompt_embeds
        for backend in ("triton", "torch")
    )
    assert row_errors(ours, oracle).max() <= 1e-3


def test_long_prompts_go_in_smaller_batches_and_are_not_cut(made, monkeypatch):
    case, run, batches = made("flux3"), Engine.run, []
    monkeypatch.setattr(Engine, "run", lambda e, ids: batches.append(len(ids)) or run(e, ids))
    encoder = Encoder.load(case.folder, precision="fp32", batch_size=3)
    prompts = ["a", "b", "x" * 600, "c", "d", "e", "f"]
    assert_equals_diffusers(encoder, "flux3", case.pipe, prompts, 8192)
    assert batches == [2, 2, 3]


def images(pipe, prompt, **arguments):
    arguments |= {"height": 32, "width": 32, "num_inference_steps": 2, "output_type": "pt"}
    arguments |= {"prompt": prompt, "generator": torch.Generator().manual_seed(0)}
    if isinstance(pipe, diffusers.ModularPipeline):
        return pipe(**arguments, output="images")
    return pipe(**arguments).images


def test_attach_makes_the_same_image(made, recipe):
    case = made(recipe)
    ours = Encoder.load(case.folder, precision="fp32").attach(
        models.pipeline(recipe, case.tokenizer)
    )
    prompt, more = "a red fox", {"num_images_per_prompt": 2}
    if recipe != "flux3":
        scale = "true_cfg_scale" if recipe == "qwen-image-2.1" else "guidance_scale"
        prompt, more = [prompt, "an owl"], more | {"negative_prompt": ["", "blur"], scale: 3.0}
    if recipe in ("z-image", "krea-2"):
        more["max_sequence_length"] = 64
    found = images(ours, prompt, **more)
    other = "a hound, " * 3 if recipe == "flux3" else ["a hound, " * 3] * 2
    moved = (images(ours, other, **more) - found).abs().max()
    assert (images(case.pipe, prompt, **more) - found).abs().max() < min(1e-5, moved / 10)


def test_krea_2_gets_each_row_in_its_place(made):
    """Its image does not depend on their order, but a user's own code may."""
    case, prompts = made("krea-2"), ["a fox", "x" * 99]
    encoder = Encoder.load(case.folder, precision="fp32")
    pipes = encoder.attach(models.pipeline("krea-2", case.tokenizer)), case.pipe
    (ours, mask), (theirs, same) = (p.encode_prompt(prompts, max_sequence_length=64) for p in pipes)
    assert torch.equal(mask, same) and row_errors(ours[mask], theirs[mask]).max() <= 1e-3


def test_images_and_the_wrong_pipeline_are_refused(made):
    case = made("qwen-image-2.1")
    encoder = Encoder.load(case.folder)
    pipe = encoder.attach(models.pipeline("qwen-image-2.1", case.tokenizer))
    with pytest.raises(Flux2TEError, match="prompts with images"):
        pipe.encode_prompt("a", image=[object()])
    with pytest.raises(Flux2TEError, match=r"holds <\|image_pad\|>"):
        encoder.encode("a <|image_pad|>")
    with pytest.raises(Flux2TEError, match="needs an encoder for krea-2"):
        encoder.attach(models.pipeline("krea-2", case.tokenizer))
    with pytest.raises(Flux2TEError, match=r"384 wide.*gives 768"):
        Encoder.load("tiny-vl", recipe="krea-2").attach(models.pipeline("krea-2", case.tokenizer))


def test_krea_2s_index_may_name_its_taps(made, tmp_path):
    folder = shutil.copytree(made("krea-2").folder, tmp_path / "m")
    ref.edit_json(folder / "model_index.json", text_encoder_select_layers=[1, 3])
    assert resolve(Options(str(folder))).taps == (1, 3)


def test_bare_files(made, tmp_path, refused):
    from safetensors.torch import save_file

    from tests.checkpoint import test_gguf_file as gguf_file

    case, path = made("krea-2"), tmp_path / "vl.safetensors"
    shutil.copy(case.folder / "tokenizer/tokenizer.json", tmp_path)
    weights = case.model.model.state_dict(prefix="model.")
    save_file({n.replace("language_model.", ""): w for n, w in weights.items()}, path)  # ComfyUI's
    text = case.model.model.language_model
    wrapped = type("Model", (), {"config": text.config, "model": text})
    definition, exact = (tmp_path / "tokenizer.json").read_bytes(), [gguf_file.Type.F32]
    for file in (
        path,
        gguf_file.write(tmp_path / "vl.gguf", wrapped, "qwen3vl", definition, exact),
    ):
        assert "flux3 or krea-2 or qwen-image-2.1" in refused("encode", "a", "--model", file)
        encoder = Encoder.load(file, recipe="krea-2", precision="fp32")
        assert_equals_diffusers(encoder, "krea-2", case.pipe, ["a fox"], 512)


@pytest.mark.parametrize(
    ("shape", "recipe", "message"),
    [
        ("klein-4b", "flux3", "no vision tower needs its config.json"),
        ("klein-9b", "z-image", "needs the trunk of klein-4b, and m is klein-9b"),
        ("dev", "z-image", "m is dev"),
        ("qwen3-vl-4b", "dev", "needs the trunk of dev"),
        ("qwen3-vl-4b", "z-image", "needs the trunk of klein-4b"),
        ("qwen3-vl-4b", "qwen-image-2.1", "needs the trunk of qwen3-vl-8b"),
    ],
)
def test_the_wrong_trunk_is_refused(shape, recipe, message):
    with pytest.raises(Flux2TEError, match=message):
        resolve(Options(recipe=recipe), RandomCheckpoint("m", SHAPES[shape]))


def test_a_pruned_file_does_not_move_z_images_tap():
    pruned = RandomCheckpoint("m", replace(SHAPES["klein-4b"], depth=28))
    with pytest.raises(Flux2TEError, match="35 is out of range"):
        resolve(Options(recipe="z-image"), pruned)


def test_klein_runs_on_qwen3_vl_where_it_is_asked_for(tmp_path):
    (model := models.random_vl()).save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_bytes(byte_tokenizer())
    ours = Encoder.load(tmp_path, recipe="klein", precision="fp32", max_length=40).encode("a fox")
    tokenizer = ref.load_tokenizer(tmp_path)
    inputs = tokenizer.apply_chat_template([{"role": "user", "content": "a fox"}], tokenize=False)
    given = tokenizer(inputs, padding="max_length", max_length=40, return_tensors="pt")
    text = model.model.language_model
    states = text(given.input_ids, given.attention_mask, output_hidden_states=True).hidden_states
    ref.assert_fp32_agrees(ours, torch.cat([states[tap] for tap in (9, 18, 27)], -1))
