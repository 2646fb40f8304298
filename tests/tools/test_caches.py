"""The names, tensors and metadata that each tool looks for."""

import hashlib
import json
import re
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from flux2_te import Encoder
from tests import references as ref

SHORT = ("--max-length", 48, "--layers", "1,2", "--batch-size", 1)


@pytest.fixture(scope="module")
def expected(qwen):
    encoder = Encoder.load(qwen, max_length=48, layers=(1, 2), dtype="bf16")
    return lambda text: encoder.encode(text).prompt_embeds.cpu()


@pytest.fixture
def export(cli, own_qwen):
    return lambda tool, *flags: cli("encode", "--format", tool, "--model", own_qwen, *SHORT, *flags)


def dataset(**files):
    for name, text in files.items():
        path = Path("data", name.replace("__", "/").replace("_dot_", "."))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())


def visible(folder):
    files = (path for path in Path(folder).rglob("[!.]*") if path.suffix in (".safetensors", ".pt"))
    return sorted(path.relative_to(folder).as_posix() for path in files)


def written(result):
    assert result.code == 0, result.err
    return int(re.search(r"(\d+) written", result.err)[1])


MUSUBI = ("musubi", "--file", "data", "-o", "cache/", "--arch", "klein-9b")


def test_musubi(export, expected, cli, own_qwen):
    dataset(
        a_dot_1_dot_png="", a_dot_1_dot_txt=" a cat,\r\nred \n", bare_dot_jpg="", lone_dot_txt="x"
    )
    dataset(sub__b_dot_png="", sub__b_dot_txt="x", e_dot_webp="", e_dot_txt="")
    result = export(*MUSUBI)
    assert "bare.jpg" in result.err
    assert visible("cache") == ["a.1_f2k9b_te.safetensors", "e_f2k9b_te.safetensors"]
    with safe_open("cache/a.1_f2k9b_te.safetensors", "pt") as file:
        assert list(file.keys()) == ["ctx_vec_bfloat16"]
        assert torch.equal(file.get_tensor("ctx_vec_bfloat16"), expected("a cat,\nred")[0])
        theirs = {
            "architecture": "flux_2_klein_9b",
            "caption1": "a cat,\nred",
            "format_version": "1.0.1",
        }
        assert theirs.items() <= file.metadata().items()
    assert (
        cli("verify", "cache/a.1_f2k9b_te.safetensors", "--layers", "1,2", "--model", own_qwen).code
        == 0
    )


def test_musubi_from_its_own_json_lines(export):
    Path("d.jsonl").write_text(json.dumps({"image_path": "/x/../a.png", "caption": "a cat"}))
    flags = ("musubi", "--file", "d.jsonl", "-o", "cache/", "--arch", "dev")
    assert "--id-column image_path" in export(*flags).err
    assert written(export(*flags, "--id-column", "image_path")) == 1
    assert visible("cache") == ["a_f2d_te.safetensors"]


@pytest.mark.parametrize(
    ("sidecar", "trigger", "caption", "code", "dropout"),
    [
        ("a cat", None, "a cat", "lGB4F5q2GbeC01_zUPotkQ", "4mzcQAdxAVEc-lG2S4z_og"),
        (
            "a cat, red hat\r\n",
            None,
            "a cat,  red hat\n",
            "V0Uc3zgLj9qWYibSneHLqA",
            "4mzcQAdxAVEc-lG2S4z_og",
        ),
        ("", None, "", "4mzcQAdxAVEc-lG2S4z_og", "4mzcQAdxAVEc-lG2S4z_og"),
        ("a cat", "ohwx", "ohwx a cat", "0LATeQNAS_eSwC2bMAbxkg", "ENR_hD2NI4-erckkZi5Qmw"),
        (
            "[trigger] a cat",
            "ohwx",
            "ohwx a cat",
            "0LATeQNAS_eSwC2bMAbxkg",
            "ENR_hD2NI4-erckkZi5Qmw",
        ),
        ("", "ohwx", "ohwx ", "ENR_hD2NI4-erckkZi5Qmw", "ENR_hD2NI4-erckkZi5Qmw"),
    ],
)
def test_ai_toolkit(export, expected, sidecar, trigger, caption, code, dropout):
    """The codes are those that ai-toolkit's own classes give."""
    dataset(
        sub__a_dot_PNG="",
        _controls__c_dot_png="",
        sub__a_dot_txt=sidecar,
    )
    flags = ("--trigger", trigger) if trigger else ()
    assert export("ai-toolkit", "--file", "data", "--arch", "klein-4b", *flags).out == "data\n"
    texts = {code: caption, dropout: "ohwx " if trigger else ""}
    if "," in sidecar:  # as later releases ask for it
        texts["U6E-BOD2FdzFWvuCXemB_g"] = "a cat, red hat\n"
    assert visible("data") == sorted(f"sub/_t_e_cache/a_{each}.safetensors" for each in texts)
    for each, text in texts.items():
        with safe_open(f"data/sub/_t_e_cache/a_{each}.safetensors", "pt") as file:
            assert list(file.keys()) == ["text_embed"] and "class_name" not in file.metadata()
            assert torch.equal(file.get_tensor("text_embed"), expected(text))


def test_every_image_gets_its_own_dropout_file(export, expected):
    dataset(**{f"{n}_dot_png": "" for n in range(40)}, **{"0_dot_txt": ""})
    assert written(export("ai-toolkit", "--file", "data", "--arch", "dev")) == 40
    for path in Path("data/_t_e_cache").iterdir():
        assert path.stat().st_nlink == 1 and torch.equal(
            load_file(path)["text_embed"], expected("")
        )


def test_simpletuner(export, expected):
    dataset(a_dot_png="", a_dot_txt=" a cat \r\n\r\nné\n", s__b_dot_jpg="", s__b_dot_txt="a cat")
    assert written(export("simpletuner", "--file", "data", "-o", "cache/")) == 3
    for text in ("a cat", "né", ""):
        stored = torch.load(f"cache/{hashlib.md5(text.encode()).hexdigest()}-flux2.pt")
        assert list(stored) == ["prompt_embeds", "attention_mask"]
        assert torch.equal(stored["prompt_embeds"], expected(text))
        count = 25 + len(text.encode())
        assert stored["attention_mask"].tolist() == [[1] * count + [0] * (48 - count)]


def test_comfyui(export, expected):
    assert export("comfyui", "a cat").out == "a-cat.safetensors\n"
    Path("p.csv").write_text("id,prompt\n../up.png,a cat\n7,A cat!")
    assert "-o DIR/" in export("comfyui", "--file", "p.csv", "-o", "all.safetensors").err
    export("comfyui", "--file", "p.csv", "-o", "embeddings/")
    assert visible(".") == [
        "a-cat.safetensors",
        "embeddings/7-a-cat.safetensors",
        "embeddings/up.safetensors",
    ]
    for name in ("a-cat.safetensors", "embeddings/up.safetensors"):
        assert load_file(name).keys() == {"conditioning"}
        assert torch.equal(load_file(name)["conditioning"], expected("a cat"))


def test_a_file_is_written_again_when_its_name_would_hide_a_change(export, expected, own_qwen):
    dataset(a_dot_png="", a_dot_txt="a cat", b_dot_png="", b_dot_txt="a dog")
    assert [written(export(*MUSUBI)) for _ in range(2)] == [2, 0]
    dataset(a_dot_txt="a fox")
    assert written(export(*MUSUBI)) == 1
    stored = load_file("cache/a_f2k9b_te.safetensors")["ctx_vec_bfloat16"]
    assert torch.equal(stored, expected("a fox")[0])
    del stored  # Windows deletes no file that is mapped
    ref.edit_tensor(own_qwen, "model.layers.1.mlp.up_proj.weight", lambda w: w * 2)
    assert written(export(*MUSUBI)) == 2
    Path("data/b.png").unlink()
    assert "left the input (1)" in export(*MUSUBI).err and len(visible("cache")) == 1


def test_an_interrupted_job_leaves_nothing_stale_and_resumes(export, monkeypatch):
    from flux2_te.outputs.ledger import write_noted

    dataset(**{f"{n}_dot_{end}": f"old {n}" for n in range(6) for end in ("png", "txt")})
    export(*MUSUBI)
    dataset(**{f"{n}_dot_txt": f"new {n}" for n in range(6)})

    def fail_on_3(root, tool, name, *rest):
        if name.startswith("3"):
            raise KeyboardInterrupt
        write_noted(root, tool, name, *rest)

    with monkeypatch.context() as patch:
        patch.setattr("flux2_te.jobs.export.write_noted", fail_on_3)
        assert export(*MUSUBI).code != 0
    done = visible("cache")
    for name in done:
        with safe_open(f"cache/{name}", "pt") as file:
            assert file.metadata()["caption1"] == f"new {name[0]}"
    for path in Path("cache").glob(".flux2-te-musubi*.jsonl"):  # the journal and a page
        with path.open("a") as journal:
            journal.write('\n["cut by a k')
    assert 0 < len(done) < 6 and written(export(*MUSUBI)) == 6 - len(done)


def test_the_trainers_own_file_needs_overwrite(export):
    dataset(a_dot_png="", a_dot_txt="a cat", b_dot_png="", b_dot_txt="a dog")
    export(*MUSUBI)
    (theirs := Path("cache/a_f2k9b_te.safetensors")).write_text("written in place")
    result = export(*MUSUBI, "--prune")
    assert (
        result.code == 1
        and "--overwrite" in result.err
        and theirs.read_text() == "written in place"
    )
    assert written(export(*MUSUBI, "--overwrite")) == 1


@pytest.mark.parametrize(
    ("files", "flags", "message"),
    [
        ({"a_dot_jpg": ""}, MUSUBI, "would both be stored as a_f2k9b_te"),
        ({"a_dot_txt": b"ok\n\x93"}, MUSUBI, "a.txt, line 2: the trainer reads only UTF-8"),
        (
            {},
            (*MUSUBI, "--caption-ext", "tags"),
            "ends in .tags. The endings there are .png (1), .txt",
        ),
        ({}, ("ai-toolkit", "--file", "data", "--caption-ext", "tags"), "no caption file"),
        ({}, MUSUBI[:5], "name one with --arch"),
        ({}, MUSUBI[:3], "-o DIR/"),
        ({}, (*MUSUBI, "--dtype", "fp32"), "--dtype for musubi"),
        ({}, (*MUSUBI, "--trigger", "x"), "--trigger needs --format ai-toolkit"),
        ({}, ("ai-toolkit", "a cat"), "the folder of images"),
    ],
)
def test_errors_come_before_any_work(refused, files, flags, message):
    dataset(**{"a_dot_png": "", "a_dot_txt": "a cat", **files})
    assert message in refused("encode", "--model", "tiny", "--format", *flags)


def test_a_real_shape_names_itself_and_refuses_another_arch(cli, monkeypatch):
    from flux2_te.checkpoint.containers.synthetic import SHAPES
    from flux2_te.config.shapes import PUBLISHED

    monkeypatch.setitem(PUBLISHED, "klein-4b", SHAPES["tiny"])
    dataset(a_dot_png="", a_dot_txt="a cat")
    job = ("encode", "--model", "tiny", *SHORT, "--format")
    assert "has the shape of klein-4b" in cli(*job, *MUSUBI).err
    assert written(cli(*job, *MUSUBI[:5])) == 1 and visible("cache") == ["a_f2k4b_te.safetensors"]
