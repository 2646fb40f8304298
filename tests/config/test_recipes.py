import json
import warnings

import pytest
import torch
from safetensors.torch import save_file

from flux2_te import Encoder, Flux2TEError, Flux2TEWarning
from flux2_te.config.recipe_choice import Clue, choose_recipe
from tests import references as ref


@pytest.fixture
def pipeline(own_qwen, tmp_path):
    """Makes the model a part of a diffusers folder, and gives the recipe that it then gets."""
    own_qwen.rename(tmp_path / "text_encoder")

    def recipe(index, **flags):
        (tmp_path / "model_index.json").write_text(index)
        return Encoder.load(tmp_path, **flags).embedder.spec.recipe.name

    return recipe


def named(name):
    return json.dumps({"_class_name": name})


def test_the_pipeline_chooses_among_a_familys_recipes(pipeline):
    assert pipeline(named("ZImagePipeline")) == "z-image"
    assert pipeline(named("Flux2KleinPipeline")) == pipeline("{}") == "klein"
    assert pipeline(named("ZImagePipeline"), recipe="klein") == "klein"


def test_another_models_folder_is_an_error_until_the_recipe_is_named(pipeline):
    with pytest.raises(Flux2TEError, match=r"names OvisImagePipeline.*--recipe klein or z-image"):
        pipeline(named("OvisImagePipeline"))
    with pytest.raises(Flux2TEError, match=r"model_index\.json is not valid JSON"):
        pipeline("{")
    with warnings.catch_warnings():
        warnings.simplefilter("error", Flux2TEWarning)
        assert pipeline("{", recipe="klein") == "klein"


@pytest.mark.filterwarnings("error::flux2_te.Flux2TEWarning")
def test_every_flux2_pipeline_of_diffusers_is_known():
    import diffusers

    names = [name for name in dir(diffusers) if name[:5] + name[-8:] == "Flux2Pipeline"]
    assert len(names) > 4
    for name in names:
        family, recipe = ("qwen3", "klein") if "Klein" in name else ("mistral", "dev")
        assert choose_recipe(family, Clue(name, "")).name == recipe


def recipe_of(cli, model):
    result = cli("inspect", model, "--json")
    assert result.code == 0, result.err
    return json.loads(result.out)["recipe"]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("model_index.json", "ZImagePipeline"),
        ("transformer/config.json", "ZImageTransformer2DModel"),
    ],
)
def test_every_path_into_a_pipeline_gets_its_recipe(cli, own_qwen, tmp_path, name, kind):
    encoder = own_qwen.rename(tmp_path / "text_encoder")
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(named(kind))
    for path in (tmp_path, encoder, min(encoder.glob("*.safetensors"))):
        assert recipe_of(cli, path) == "z-image"


def test_a_link_to_another_pipelines_encoder_and_a_presets_name(cli, qwen, folder, symlinks):
    (folder / "turbo").mkdir()
    (folder / "turbo/model_index.json").write_text(named("ZImagePipeline"))
    for name in ("turbo/text_encoder", "z-image"):
        (folder / name).symlink_to(qwen)
        assert recipe_of(cli, name) == "z-image"


@pytest.mark.parametrize(
    ("tensor", "recipe"),
    [
        ("model.diffusion_model.cap_embedder.1.weight", "z-image"),
        ("model.diffusion_model.double_stream_modulation_img.lin.weight", "klein"),
        ("vae.decoder.conv_in.weight", "klein"),
        ("model.diffusion_model.llm_adapter.weight", None),
    ],
)
def test_an_all_in_one_file_gets_its_image_models_recipe(cli, refused, tensor, recipe):
    tensors = ref.random_model().model.state_dict(
        prefix="text_encoders.qwen3_4b.transformer.model."
    )
    save_file(tensors | {tensor: torch.ones(1)}, "all.safetensors")
    if recipe:
        assert recipe_of(cli, "all.safetensors") == recipe
    else:
        assert "--recipe" in refused("inspect", "all.safetensors")


def test_a_renamed_encoder_and_a_link_to_its_file(cli, folder, symlinks):
    encoder = ref.save_random_model(folder / "turbo/qwen")
    (folder / "turbo/model_index.json").write_text(named("ZImagePipeline"))
    (folder / "q.safetensors").symlink_to(encoder / "model.safetensors")
    assert recipe_of(cli, encoder) == recipe_of(cli, "q.safetensors") == "z-image"


def test_the_default_models_name_is_no_clue_for_a_shape_that_bench_is_given():
    from dataclasses import replace

    from flux2_te.checkpoint.containers.synthetic import SHAPES, RandomCheckpoint
    from flux2_te.config.options import Options
    from flux2_te.spec import settle_recipe

    shape = RandomCheckpoint("dev shape", replace(SHAPES["dev"], vocabulary=272))
    assert settle_recipe(Options(), shape).name == "dev"
