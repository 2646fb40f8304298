"""Results of varying length, through every way out."""

import hashlib
import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import flux2_te
from flux2_te import BatchEncoder, Encoder
from flux2_te.bench import peers
from flux2_te.config.options import Options
from flux2_te.config.recipes import Recipe
from flux2_te.errors import size_text
from flux2_te.jobs.run import FILE_OVERHEAD
from flux2_te.spec import resolve
from flux2_te.text.local import LocalEmbedder
from flux2_te.verify.accuracy import row_errors
from tests.serve.running import KEY, call, service

PROMPTS = ["a fox", "x" * 70, "", "a fox"]
FLAGS = {"layers": "1,2", "precision": "fp32", "batch_size": 1}


def model_flags(recipe):
    model = "tiny" if recipe == "z-image" else "tiny-vl"
    return "--model", model, "--recipe", recipe, "--layers", "1,2", "--precision", "fp32"


def expected(recipe, prompts=PROMPTS, **more):
    encoder = Encoder.load(model_flags(recipe)[1], recipe=recipe, device="cpu", **FLAGS | more)
    out = encoder.encode(prompts)
    return out, [rows[:n] for rows, n in zip(out.prompt_embeds, out.row_counts, strict=True)]


@pytest.fixture
def encode(cli, recipe):
    Path("p.json").write_text(json.dumps({f"{n}.png": text for n, text in enumerate(PROMPTS)}))

    def run(*flags):
        result = cli("encode", "--file", "p.json", *model_flags(recipe), "--batch-size", 1, *flags)
        assert result.code == 0, result.err
        return result

    return run


def test_folders_and_stacked_files(encode, cli, recipe):
    out, rows = expected(recipe)
    assert len(set(out.row_counts)) > 1
    for kind in ("npy", "safetensors"):
        flags = ("--format", kind, "--dtype", "fp32", "--device", "cpu")
        encode("-o", f"{kind}/", *flags)
        for item, own, mask in zip(flux2_te.load(kind), rows, out.attention_mask, strict=True):
            assert torch.equal(item["prompt_embeds"], own)
            assert torch.equal(item["attention_mask"], mask[: len(own)])
        cut = max(Path(kind).glob(f"*.{kind}"), key=lambda path: path.stat().st_size)
        cut.write_bytes(cut.read_bytes()[:-512])
        assert "1 encoded, 2 already there" in encode("-o", f"{kind}/", *flags).err
        for _ in range(2):  # the second replaces it
            encode("-o", f"all.{kind}", *flags)
    assert torch.equal(torch.from_numpy(np.load("all.npy")), out.prompt_embeds)
    stacked = load_file("all.safetensors")
    assert torch.equal(stacked["prompt_embeds"], out.prompt_embeds)
    assert torch.equal(stacked["attention_mask"], out.attention_mask)
    about = json.loads(cli("inspect", "all.safetensors", "--json").out)
    assert about["row_counts"] == list(out.row_counts)
    assert cli("verify", "all.safetensors", "--layers", "1,2").code == 0


def test_verify_passes_and_sees_a_wrong_template_or_row(cli, made, recipe, monkeypatch):
    command = ("verify", "--model", made(recipe).folder, "--precision", "fp32", "--max-length", 170)
    command += ("--backend", "torch")
    result = cli(*command)
    assert result.code == 0, result
    render = Recipe.render
    monkeypatch.setattr(Recipe, "render", lambda *a: render(*a).replace("user", "User"))
    assert "FAILED" in cli(*command, "--layers", 2).out


@pytest.mark.parametrize("recipe", ["krea-2"])
def test_the_service_its_client_and_ray_datas_callable(recipe, cli, monkeypatch):
    out, rows = expected(recipe)
    monkeypatch.setenv("FLUX2_TE_API_KEY", KEY)
    flags = ("--dtype", "fp32", "--batch-size", 1, "--device", "cpu")
    with service(*model_flags(recipe), *flags) as process:
        reply = call(process.port, {"prompt": PROMPTS})
        served = Encoder.load(process.url).encode(PROMPTS)
        Path("p.json").write_text(json.dumps(PROMPTS))
        cli("encode", "--file", "p.json", "--model", process.url, "-o", "out/", "--dtype", "fp32")
        images = {"instance_data_dir": ".", "caption_strategy": "instanceprompt"}
        texts = {"dataset_type": "text_embeds", "cache_dir": "{model_family}"}
        Path("c.json").write_text(json.dumps([images | {"instance_prompt": "a fox"}, texts]))
        cli("encode", "--trainer-config", "c.json", "--model", process.url, "--dtype", "fp32")
    cached = torch.load(f"krea2/{hashlib.md5(b'a fox').hexdigest()}-krea2.pt")
    torch.testing.assert_close(cached["prompt_embeds"][0, -1].flatten(), rows[0][-1])
    assert reply.headers["X-Row-Counts"] == ",".join(map(str, out.row_counts))
    torch.testing.assert_close(torch.load(io.BytesIO(reply.body)), out.prompt_embeds)
    torch.testing.assert_close(vars(served), vars(out))
    torch.testing.assert_close([item["prompt_embeds"] for item in flux2_te.load("out")], rows)
    batch = BatchEncoder("tiny-vl", recipe=recipe, device="cpu", **FLAGS)({"prompt": PROMPTS})
    assert batch["row_count"].tolist() == list(out.row_counts)
    assert torch.equal(torch.from_numpy(batch["prompt_embeds"]), out.prompt_embeds)


@pytest.mark.parametrize(
    ("recipe", "file", "name", "axes"),
    [
        ("z-image", "1_zi_te.safetensors", "varlen_llm_embed_bfloat16", 2),
        ("krea-2", "1_kr2_te.safetensors", "varlen_krea2_vl_embed_bfloat16", 3),
    ],
)
def test_musubis_files(encode, cli, recipe, file, name, axes):
    encode("--format", "musubi", "-o", "cache/", "--device", "cpu")
    (stored,) = (found := load_file(f"cache/{file}")).values()
    assert list(found) == [name] and stored.ndim == axes
    assert torch.equal(stored.flatten(1), expected(recipe, dtype="bf16")[1][1])
    assert cli("verify", f"cache/{file}", "--layers", "1,2").code == 0


@pytest.mark.parametrize(
    ("recipe", "arch", "name", "length"),
    [("z-image", "zimage", "text_embed_0", 512), ("krea-2", "krea2", "text_embeds", 517)],
)
def test_ai_toolkits_config_picks_the_recipe(cli, recipe, arch, name, length):
    Path("set").mkdir()
    Path("set/a.png").touch()
    Path("set/a.txt").write_text(caption := "x" * 600)
    process = {"model": {"arch": arch}, "datasets": [{"folder_path": "set"}]}
    Path("c.json").write_text(json.dumps({"config": {"name": "n", "process": [process]}}))
    flags = ("--model", model_flags(recipe)[1], *model_flags(recipe)[4:], "--device", "cpu")
    assert cli("encode", "--trainer-config", "c.json", *flags).code == 0
    (path,) = Path("set/_t_e_cache").glob("a_*.safetensors")
    with safe_open(path, "pt") as file:
        assert (file.metadata().get("class_name") == "AdvancedPromptEmbeds") == (arch == "krea2")
        (own,) = expected(recipe, [caption], max_length=length, dtype="bf16")[1]
        assert len(own) == length and torch.equal(file.get_tensor(name), own)


@pytest.mark.parametrize(
    ("recipe", "family", "mask_name"),
    [("z-image", "z_image", "attention_mask"), ("krea-2", "krea2", "attention_masks")],
)
def test_simpletuners_files(cli, made, recipe, family, mask_name):
    """It stores whole what diffusers' function computes. The model alone names the folder."""
    case, captions = made(recipe), ["a fox", "x" * 600]
    images = {"instance_data_dir": ".", "caption_strategy": "instanceprompt"}
    texts = {"dataset_type": "text_embeds", "cache_dir": "text/{model_family}"}
    Path("c.json").write_text(json.dumps([images | {"instance_prompt": captions}, texts]))
    job = ("encode", "--trainer-config", "c.json", "--model", case.folder, "--device", "cpu")
    job += ("--precision", "fp32", "--dtype", "fp32")
    planned = cli(*job, "--dry-run").out
    assert cli(*job).code == 0
    files = {
        Path("text", family, f"{hashlib.md5(text.encode()).hexdigest()}-{family}.pt"): text
        for text in [*captions, ""]
    }
    assert set(Path().rglob("*.pt")) == set(files)
    for path, text in files.items():
        if recipe == "krea-2":
            truth, mask = case.pipe.get_text_hidden_states(text)
        else:
            (rows,) = case.pipe._encode_prompt(text)
            mask = torch.arange(512)[None] < len(rows)
            truth = rows.new_zeros(1, 512, rows.shape[1]).index_put_((mask,), rows)
        stored = torch.load(path)
        assert list(stored) == ["prompt_embeds", mask_name]
        torch.testing.assert_close(stored[mask_name], mask)
        ours = stored["prompt_embeds"]
        assert ours.shape == truth.shape and not ours[~mask].any()
        assert row_errors(ours[mask], truth[mask]).max() <= 1e-3
    assert size_text(3 * (truth.nbytes + 8 * 512 + FILE_OVERHEAD)) in planned
    assert "0 written" in cli(*job).err


@pytest.mark.parametrize(
    ("recipe", "tool"),
    [("flux3", "musubi"), ("qwen-image-2.1", "simpletuner")],
)
def test_a_cache_that_is_not_implemented_is_refused(refused, recipe, tool):
    command = ("encode", "a", "--format", tool, "-o", "out/", *model_flags(recipe))
    assert f"{tool}'s files for {recipe} are not implemented" in refused(*command)


def test_bench_holds_each_against_diffusers(recipe):
    flags = Options("tiny" if recipe == "z-image" else "tiny-vl", recipe=recipe, device="cpu")
    spec = resolve(flags)
    model = peers.transformers_model(spec, torch.device("cpu"), torch.float32)
    theirs = peers.diffusers_peer(spec, model, peers.transformers_tokenizer(spec))(PROMPTS[:2])
    ours = Encoder(LocalEmbedder.loaded(spec)).encode(PROMPTS[:2]).prompt_embeds
    assert row_errors(ours, theirs).max() < 1e-3
