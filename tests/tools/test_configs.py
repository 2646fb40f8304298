"""What is expected here is what each trainer's own code asked for, given these configs."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from flux2_te.engine import loader
from tests import mistral
from tests import references as ref

SHORT = ("--model", "tiny", "--layers", 1, "--max-length", 64)
CAPTIONS = {
    "dogs/a.caption": "a dog, brown\r\n",
    "dogs/b.caption": " \n",
    "dogs/c": None,
    "dogs/sub/d.caption": "[trigger] é runs",
    "dogs/_controls/z.caption": "x",
    "reg/a.txt": "a [trigger] dog",
    "reg/b.txt": "two\r\n\r\nlines \n",
    "cats/a.txt": "a cat",
    "cats/red_hat.txt": "one\ntwo, three\n",
    "plain/a": None,
    "away/q.caption": "linked",
}
MUSUBI = """
[general]
caption_extension = ".txt"
[[datasets]]
image_directory = "dogs"
caption_extension = ".caption"
cache_directory = "mc/dogs"
[[datasets]]
image_directory = "reg"
[[datasets]]
image_jsonl_file = "d.jsonl"
cache_directory = "mc"
"""
AI_TOOLKIT = """
job: extension
config:
  name: rex
  process:
    - trigger_word: ohwx
      model: {arch: "flux2_klein_9b:x"}
      train: {cache_text_embeddings: true}
      datasets:
        - {folder_path: dogs, caption_ext: caption, default_caption: "[name], asleep"}
        - {folder_path: "${REG}", is_reg: true, caption_dropout_rate: 5e-2}
        - {folder_path: cats, trigger_word: tabby, token_dropout_rate: 0.5}
        - {folder_path: dogs/sub, caption_ext: .caption, trigger_word: ""}
        - folder_path: plain
          default_caption: a thing
          caption_dropout_rate: 0.1
          diff_output_preservation: true
          diff_output_preservation_class: dog
"""


def backend(id, folder, strategy, **more):
    return {"id": id, "instance_data_dir": folder, "caption_strategy": strategy, **more}


SIMPLETUNER = json.dumps(
    [
        backend("r", "reg", "textfile", prepend_instance_prompt=True, instance_prompt="ohwx {id}"),
        backend("c", "cats", "textfile", disable_multiline_split=True, text_embeds="alt"),
        backend("f", "cats", "filename"),
        backend("i", "plain", "instanceprompt", instance_prompt=[" a toy ", "a robot"]),
        backend("o", "plain", "filename", only_instance_prompt=True, instance_prompt="only"),
        backend("off", "gone", "textfile", disabled=True),
        {"id": "alt", "dataset_type": "text_embeds", "cache_dir": "sc/{id}"},
        {
            "id": "t",
            "dataset_type": "text_embeds",
            "default": True,
            "cache_dir": "sc/{model_family}",
        },
    ]
)


@pytest.fixture(autouse=True)
def datasets(folder, monkeypatch):
    for name, text in CAPTIONS.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).with_suffix(".png").touch()
        if text is not None:
            Path(name).write_bytes(text.encode())
    with suppress(OSError):  # on Windows, few may make one
        Path("dogs/link").symlink_to("../away", target_is_directory=True)
    Path("d.jsonl").write_text(json.dumps({"image_path_0": "x/a.png", "caption": " as is\n"}))
    for name, text in {"m.toml": MUSUBI, "a.yaml": AI_TOOLKIT, "s.json": SIMPLETUNER}.items():
        Path(name).write_text(text, "utf-8-sig", newline="\r\n")
    monkeypatch.setenv("REG", "reg")


def stored():
    def caption(path):
        with safe_open(path, "pt") as file:
            return json.loads(file.metadata()["prompts"])[0]

    return {path.as_posix(): caption(path) for path in Path().rglob("*.safetensors")}


def test_musubi_with_one_load_and_a_caption_that_has_gone(cli, monkeypatch):
    loads, build_engine = [], loader.build_engine
    monkeypatch.setattr(loader, "build_engine", lambda *a: loads.append(1) or build_engine(*a))
    job = ("encode", "--trainer-config", "m.toml", "--arch", "klein-4b", *SHORT)
    assert cli(*job).out.split() == [str(Path("mc/dogs")), "reg", "mc"]
    expected = {
        "mc/dogs/a_f2k4b_te.safetensors": "a dog, brown",
        "mc/dogs/b_f2k4b_te.safetensors": "",
        "reg/a_f2k4b_te.safetensors": "a [trigger] dog",
        "reg/b_f2k4b_te.safetensors": "two\n\nlines",
        "mc/a_f2k4b_te.safetensors": " as is\n",
    }
    assert stored() == expected
    Path("reg/b.txt").unlink()
    assert "b_f2k4b_te" in cli(*job, "--dry-run").out and stored() == expected
    del expected["reg/b_f2k4b_te.safetensors"]
    error = cli(*job).err
    assert "0 written" in error and "b_f2k4b_te.safetensors, since musubi would go on" in error
    assert stored() == expected and loads == [1]


def test_ai_toolkit(cli):
    assert cli("encode", "--trainer-config", "a.yaml", *SHORT).code == 0
    found = {name.replace("_t_e_cache/", "")[:-12]: text for name, text in stored().items()}
    as_written = ["ohwx a dog, brown\n", *["ohwx rex, asleep"] * 2, "tabby one\ntwo, three\n"]
    later = {name: text for name, text in found.items() if text in as_written}
    assert sorted(later.values()) == sorted(as_written)
    assert "dogs/a_yuQ4Hd5HjOKcb_PtRMinWA" in later
    assert found == later | {
        "dogs/a_qbCE65peg-NVVAr4ofKMzg": "ohwx a dog,  brown\n",
        "dogs/b_yxVSzYrAuFKNvLRNEhaKZA": "ohwx rex,  asleep",
        "dogs/c_yxVSzYrAuFKNvLRNEhaKZA": "ohwx rex,  asleep",
        "dogs/sub/d_L1FWkw0HL00bcNN6R-xf_Q": "ohwx é runs",
        "dogs/sub/d_MJdN9FRHKvNrGxGfu_d_eQ": " é runs",
        "reg/a_yncHp6J1yi8FZb0fEDh1aA": "a ohwx dog",
        "reg/a_q1qjTciRiaumiaBz1vr3Uw": "",
        "reg/b_b4DneJNWVXt8RFYTOqYNbQ": "two\n\nlines \n",
        "reg/b_q1qjTciRiaumiaBz1vr3Uw": "",
        "cats/a_xIUtcxBebBG8CdycCSeMmQ": "tabby a cat",
        "cats/red_hat_5LbqsaS18fGxSxfQHJVVDQ": "tabby one\ntwo,  three\n",
        "plain/a_z0FM2pcizTa89UNxQZHMuQ": "ohwx a thing",
        "plain/a_DfQn1g62GKudCMcdRkn2vQ": "dog a thing",
        "plain/a_Hzi4lwA5IEi-shUpTGqkug": "ohwx ",
        "plain/a_QIYkVxwc287ulpr6K0mfhA": "dog ",
    }
    assert "19 files: 0 written" in cli("encode", "--trainer-config", "a.yaml", *SHORT).err


@pytest.mark.parametrize("folders", [("dogs", "dogs/sub"), ("dogs/sub", "dogs")])
def test_a_folders_files_stay_ours_from_within_or_around_it(cli, folders):
    flags = ("--format", "ai-toolkit", "--caption-ext", "caption", "--arch", "dev", *SHORT)
    results = [cli("encode", "--file", folder, *flags) for folder in folders]
    assert "written, 2 already there" in results[1].err


def pickle_name(text):
    return f"{hashlib.md5(text.encode()).hexdigest()}-flux2.pt"


def test_simpletuner(cli):
    assert cli("encode", "--trainer-config", "s.json", *SHORT).code == 0
    prepended = ["ohwx r a [trigger] dog", "ohwx r two", "ohwx r", "ohwx r lines"]
    caches = {
        "flux2": ["", *prepended, "a", "red hat", "a toy", "a robot", "only"],
        "alt": ["a cat", "one\ntwo, three"],
    }
    expected = {Path("sc", name, pickle_name(t)) for name, texts in caches.items() for t in texts}
    assert set(Path().rglob("*.pt")) == expected


def test_simpletuners_folder_may_be_left_to_its_main_config(cli, refused):
    Path("s.json").write_text(json.dumps([backend("c", "cats", "filename")]))
    assert "name it with -o" in refused("encode", "--trainer-config", "s.json", *SHORT)
    assert cli("encode", "--trainer-config", "s.json", "-o", "text", *SHORT).out == "text\n"


def main_config(**settings):
    Path("config.json").write_text(json.dumps({"data_backend_config": "s.json", **settings}))
    return "config.json"


@pytest.mark.parametrize(
    ("trains", "encoder"),
    [
        ("flux2_klein_4b", "Qwen/Qwen3-4B"),
        ("flux2_klein_9b", "Qwen/Qwen3-8B"),
        ("flux2", "mistralai/Mistral-Small-3.1-24B-Instruct-2503"),
        ("krea2", "Qwen/Qwen3-VL-4B-Instruct"),
        (("flux2", None), "black-forest-labs/FLUX.2-klein-base-9B"),
        (("flux2", "klein-4b"), "black-forest-labs/FLUX.2-klein-base-4B"),
        (("z_image", "base"), "TONGYI-MAI/Z-Image"),
        (("z_image", None), "TONGYI-MAI/Z-Image-Turbo"),
        (("krea2", "turbo"), "krea/Krea-2-Turbo"),
    ],
)
def test_the_model_is_the_one_that_the_trainer_downloads(refused, monkeypatch, trains, encoder):
    def stop(job, export):
        raise OSError(job.options.model)

    monkeypatch.setattr("flux2_te.commands.encode.encode_export", stop)
    if isinstance(trains, str):
        Path(config := "a.yaml").write_text(AI_TOOLKIT.replace("flux2_klein_9b", trains))
    else:
        config = main_config(model_family=trains[0], model_flavour=trains[1])
    assert refused("encode", "--trainer-config", config) == f"{encoder}\n"
    assert refused("encode", "--trainer-config", config, "--model", "mine") == "mine\n"


def test_musubis_model_is_never_assumed(refused):
    assert "names no model" in refused("encode", "--trainer-config", "m.toml")


def test_simpletuners_backends_take_their_captions_settings_from_its_main_config(cli):
    embeds = {"id": "t", "dataset_type": "text_embeds", "cache_dir": "sc"}
    Path("s.json").write_text(json.dumps([{"id": "c", "instance_data_dir": "cats"}, embeds]))
    captions = {"caption_strategy": "filename", "prepend_instance_prompt": True}
    config = main_config(model_family="flux2", instance_prompt="ohwx", **captions)
    assert cli("encode", "--trainer-config", config, *SHORT).code == 0
    names = {path.name for path in Path("sc").glob("*.pt")}
    assert names == set(map(pickle_name, ["", "ohwx a", "ohwx red hat"]))


def test_a_shipped_example_of_simpletuners_finds_its_backends(cli):
    Path("examples/one").mkdir(parents=True)
    Path("s.json").rename("examples/s.json")
    main = {"data_backend_config": "config/examples/s.json", "model_family": "flux2"}
    Path("examples/one/config.json").write_text(json.dumps(main))
    assert "12 written" in cli("encode", "--trainer-config", "examples/one/config.json", *SHORT).err


@pytest.mark.parametrize(
    ("config", "old", "new"),
    [
        ("a.yaml", "{arch:", "{te_name_or_path: mine, arch:"),
        ("a.yaml", "{arch:", "{model_kwargs: {system: x}, arch:"),
        ("a.yaml", "is_reg: true", "replacements: [a|b]"),
        ("a.yaml", "is_reg: true", "shuffle_tokens: true"),
        ("a.yaml", "- trigger_word: ohwx", "- embedding: {trigger: x}"),
        ("a.yaml", "{cache_text", "{train_text_encoder: true, cache_text"),
        ("a.yaml", "{cache_text", "{short_and_long_captions: true, cache_text"),
        ("s.json", '"default"', '"caption_prefix": "a", "default"'),
        ("s.json", '"default"', '"text_cache_disable": true, "default"'),
        ("config.json", '"seed"', '"text_cache_disable"'),
        ("config.json", '"seed"', '"--text_encoder_revision"'),
        ("config.json", '"seed"', '"krea2_reference_latents"'),
    ],
)
def test_a_key_that_may_change_the_files_points_to_the_live_way(refused, config, old, new):
    main_config(model_family="flux2", seed=1)
    Path(config).write_text(Path(config).read_text("utf-8-sig").replace(old, new))
    assert "`flux2-te run`" in refused("encode", "--trainer-config", config, *SHORT)


def test_an_unknown_key_that_is_off_is_harmless(cli):
    Path("a.yaml").write_text(AI_TOOLKIT.replace("is_reg: true", "replacements: [], new: false"))
    assert cli("encode", "--trainer-config", "a.yaml", "--dry-run", *SHORT).code == 0


@pytest.mark.parametrize("config", ["m.toml", "a.yaml", "s.json"])
def test_only_the_missing_files_of_a_cache_that_the_trainer_began_are_written(cli, config):
    job = ("encode", "--trainer-config", config, "--arch", "klein-9b", *SHORT)
    cli(*job)
    captions = stored()
    theirs, *missing = sorted([*Path().rglob("*.pt"), *map(Path, captions)])
    for path in [*missing, *Path().rglob(".flux2-te-*.jsonl")]:
        path.unlink()
    if captions:
        assert "no note of writing them" in cli(*job).err  # ours, of unknown weights
        save_file({"x": torch.ones(1)}, theirs, {"caption1": captions[theirs.as_posix()]})
    else:
        torch.save({"x": torch.ones(1)}, theirs)
    whole = theirs.read_bytes()
    error = cli(*job).err
    assert f"{len(missing)} written, 1 already there" in error and "wrote 1 of those" in error
    assert theirs.read_bytes() == whole and all(path.exists() for path in missing)
    theirs.write_bytes(whole[:-3])
    assert "stale or damaged" in cli(*job).err
    if config == "m.toml":
        save_file({"x": torch.ones(1)}, theirs, {"caption1": "an older caption"})
        assert "stale or damaged" in cli(*job).err
    assert " 1 written" in cli(*job, "--overwrite").err


@pytest.mark.parametrize(
    ("config", "old", "new", "flags", "message"),
    [
        ("m.toml", "", "", ("--format", "simpletuner"), "--format contradicts"),
        ("m.toml", "", "", ("-o", "mc/"), "-o contradicts"),
        ("m.toml", "", "", ("--file", "dogs"), "--file contradicts"),
        ("m.toml", "", "", ("--caption-ext", "txt"), "--caption-ext contradicts"),
        ("m.toml", "", "", ("--column", "x"), "--column does not apply"),
        ("a.yaml", "", "", ("--trigger", "ohwx"), "--trigger contradicts"),
        ("a.yaml", "", "", ("--arch", "dev"), "--arch contradicts"),
        ("m.toml", '"reg"', '"gone"', (), "datasets[1]: image_directory 'gone' does not exist"),
        ("m.toml", '".txt"', '"txt"', (), "caption_extension such as"),
        ("m.toml", '"reg"', '"cats"\ncaption_extension = ".cap"', (), ".png (2), .txt (2)"),
        ("m.toml", '"mc"', '"./reg"', (), "a cache_directory for each dataset"),
        ("m.toml", "image_directory", "video_directory", (), "videos"),
        (
            "m.toml",
            "[general]",
            "[general]\ncaption_prefix = 'a'",
            (),
            "caption_prefix is not known",
        ),
        ("m.toml", "[general]", "[general", (), "cannot read m.toml"),
        ("a.yaml", "is_reg", "shuffle_tokens", (), "datasets[1]: shuffle_tokens makes"),
        ("a.yaml", "is_reg: true", "random_triggers: [a]", (), "random_triggers makes"),
        ("a.yaml", "caption_ext: caption", "caption_ext: txt", (), "dogs has no caption file"),
        ("a.yaml", "default_caption: a thing", "", (), "plain has no caption file"),
        ("a.yaml", "flux2_klein_9b", "flux", (), "'flux' is none of FLUX.2's"),
        ("a.yaml", "tabby", "7", (), "trigger_word must be text"),
        ("a.yaml", "REG", "NOT_SET_ANYWHERE", (), "NOT_SET_ANYWHERE, which is not set"),
        ("s.json", '"filename"', '"parquet"', (), "'parquet' is not supported"),
        ("s.json", '"caption_strategy"', '"x"', (), "caption_strategy is left to"),
        ("s.json", '"text_embeds": "alt"', '"caption_shuffle": {"enable": true}', (), "shuffle"),
        ("s.json", '"text_embeds": "alt"', '"text_embeds": "x"', (), "has the id 'x'"),
        ("s.json", '"default"', '"caption_filter_list": "f.txt", "default"', (), "filter_list"),
        ("s.json", '"default"', '"type": "aws", "default"', (), "only 'local'"),
    ],
)
def test_errors_come_before_any_work(refused, config, old, new, flags, message):
    Path(config).write_text(Path(config).read_text("utf-8-sig").replace(old, new))
    assert message in refused("encode", "--trainer-config", config, *flags, *SHORT)


def test_flags_that_agree_are_taken_and_an_unused_cache_is_warned_of(cli):
    Path("a.yaml").write_text(
        AI_TOOLKIT.partition("      train:")[0] + "      datasets: [{folder_path: cats}]"
    )
    flags = ("--format", "ai-toolkit", "--file", "./cats", "-o", "cats/", "--trigger", "ohwx")
    result = cli("encode", "--trainer-config", "a.yaml", *flags, "--caption-ext", "txt", *SHORT)
    assert result.code == 0 and "until cache_text_embeddings is true" in result.err


def test_dev_gets_simpletuners_template_whatever_the_cache_has(cli, tmp_path):
    from diffusers import Flux2Pipeline
    from diffusers.pipelines.flux2.system_messages import SYSTEM_MESSAGE

    model = mistral.save(tmp_path / "dev", num_hidden_layers=2)
    job = ("encode", "a", "--format", "simpletuner", "--model", model, "--layers", 1)
    job += ("--max-length", 200, "--dtype", "fp32", "--precision", "fp32")
    assert "Mistral-Small-3.1" in cli(*job, "-o", "new/").err
    truth = Flux2Pipeline._get_mistral_3_small_prompt_embeds(
        ref.load_model(model),
        mistral.load_tokenizer(model / "tokenizer.json"),
        "a",
        max_sequence_length=200,
        system_message=SYSTEM_MESSAGE.replace("\n", " "),
        hidden_states_layers=[1],
    )
    ours = torch.load(Path("new", pickle_name("a")))["prompt_embeds"]
    torch.testing.assert_close(ours, truth, rtol=1e-4, atol=1e-4)
    assert "0 written" in cli(*job, "-o", "new/").err
    cli(*job, "-o", "old/", "--recipe", "dev")
    assert not torch.equal(torch.load(Path("old", pickle_name("a")))["prompt_embeds"], ours)
    assert cli(*job, "-o", "old/").code == 0
    assert torch.equal(torch.load(Path("old", pickle_name("a")))["prompt_embeds"], ours)
