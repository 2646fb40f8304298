"""Dataset folders: what they hold, and that a rerun is neither stale nor wasteful."""

import hashlib
import json
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

import flux2_te
from flux2_te import Encoder, Flux2TEError
from tests import references as ref

ROWS = {"../../up": "a fox", "/abs": "../x", "c": "a fox", "d": "", "long": "x" * 50}
SHORT = ("--max-length", 40, "--layers", "1,2", "--precision", "fp32")


def write_input(rows):
    Path("in.jsonl").write_text(
        "\n".join(json.dumps({"id": k, "text": v}) for k, v in rows.items())
    )


def manifest():
    return [json.loads(line) for line in Path("out/manifest.jsonl").read_text().splitlines()]


@pytest.fixture
def command(folder, own_qwen):
    write_input(ROWS)
    return ("encode", "--file", "in.jsonl", "-o", "out/", "--model", own_qwen, *SHORT)


@pytest.fixture
def encoded(cli, command):
    """Runs the job, and gives how many prompts it encoded."""

    def run(*flags):
        result = cli(*command, *flags)
        assert (result.code, result.out) == (0, "out\n"), result.err
        return int(re.search(r"(\d+) encoded", result.err)[1])

    return run


@pytest.mark.parametrize(("kind", "dtype"), [("safetensors", "bf16"), ("npy", "fp32")])
def test_the_folder_holds_each_prompts_own_embedding(encoded, qwen, folder, kind, dtype):
    assert encoded("--format", kind, "--batch-size", 1) == 4
    rows = manifest()
    assert [list(row) for row in rows] == [["id", "prompt", "file", "tokens", "truncated"]] * 5
    assert [(row["id"], row["prompt"]) for row in rows] == list(ROWS.items())
    assert [row["tokens"] for row in rows] == [30, 29, 30, 25, 75]
    assert [row["truncated"] for row in rows] == [False] * 4 + [True]
    assert set(folder.parent.glob(f"cwd/**/*.{kind}")) == {folder / "out" / r["file"] for r in rows}

    dataset = flux2_te.load("out")
    encoder = Encoder.load(qwen, max_length=40, layers=(1, 2), precision="fp32", dtype=dtype)
    for position, (id, prompt) in enumerate(ROWS.items()):
        expected = encoder.encode(prompt)
        for item in (dataset[position], dataset[id], dataset[position - 5], dataset[position:][0]):
            assert (item["id"], item["prompt"]) == (id, prompt)
            assert torch.equal(item["prompt_embeds"], expected.prompt_embeds[0].cpu())
            assert torch.equal(item["attention_mask"], expected.attention_mask[0].cpu())


def test_each_file_is_the_single_prompt_format(encoded, cli, own_qwen):
    encoded("--batch-size", 1)
    cli("encode", "a fox", "-o", "one.safetensors", "--model", own_qwen, *SHORT)
    headers, data = [], []
    for raw in map(Path.read_bytes, (Path("out", manifest()[0]["file"]), Path("one.safetensors"))):
        end = 8 + int.from_bytes(raw[:8], "little")
        headers.append(json.loads(raw[8:end]))
        data.append(raw[end:])
    del headers[1]["__metadata__"]["checksum"]  # a folder keeps those beside its files
    assert headers[0] == headers[1] and data[0] == data[1]
    with safe_open("one.safetensors", "pt") as file:
        assert file.get_slice("prompt_embeds").get_shape() == [1, 40, 96]


def test_a_dataloader_with_workers(encoded):
    encoded()
    loader = torch.utils.data.DataLoader(
        flux2_te.load("out"), batch_size=3, num_workers=1, multiprocessing_context="spawn"
    )
    batches = list(loader)
    assert [id for batch in batches for id in batch["id"]] == list(ROWS)
    assert batches[0]["prompt_embeds"].shape == (3, 40, 96)


def test_with_nothing_to_do_no_weights_are_loaded_or_read(encoded, monkeypatch):
    encoded()
    before = manifest()
    monkeypatch.setattr("flux2_te.jobs.writer.load_embedder", None)
    monkeypatch.setattr("flux2_te.checkpoint.tensors.FileTensor.digest", None)
    assert encoded() == 0 and manifest() == before


def test_only_changed_missing_and_cut_files_are_encoded(encoded):
    encoded()
    write_input({"new id": "a fox", **ROWS, "d": "changed"})
    assert encoded() == 1
    assert flux2_te.load("out")["d"]["prompt"] == "changed"
    first, second = (Path("out", manifest()[n]["file"]) for n in (0, 2))
    first.unlink()
    os.truncate(second, second.stat().st_size - 1)
    with pytest.raises(Flux2TEError, match="run its job again"):
        flux2_te.load("out")[2]
    assert encoded() == 2 and len(list(flux2_te.load("out"))) == 6


@pytest.mark.parametrize(
    "flags",
    [("--layers", "2,1"), ("--max-length", 41), ("--precision", "bf16"), ("--dtype", "fp16")],
)
def test_other_settings_encode_anew(encoded, flags):
    assert [encoded(), encoded(*flags), encoded(*flags), encoded()] == [4, 4, 0, 0]


def test_one_changed_weight_at_the_same_path_size_and_time(encoded, own_qwen):
    from flux2_te.checkpoint.containers.safetensors_header import read_shard

    encoded()
    shard = ref.shard_of(own_qwen, name := "model.layers.1.mlp.up_proj.weight")
    before, place = shard.stat(), read_shard(shard)[name].start + 2000  # in no sample
    with shard.open("r+b") as file:
        file.seek(place)
        file.write(b"\x00\x40")
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert encoded() == 4


def test_another_config_or_tokenizer_encodes_anew_and_a_copy_does_not(encoded, own_qwen, qwen):
    encoded()
    assert encoded("--model", qwen) == 0
    ref.edit_json(own_qwen / "config.json", rms_norm_eps=1e-5)
    assert encoded() == 4
    ref.edit_json(own_qwen / "tokenizer.json", normalizer={"type": "Lowercase"})
    assert encoded() == 4


def test_prune_deletes_only_our_own_unlisted_files(encoded, cli, command):
    encoded("--format", "npy")
    old = {Path("out", row["file"]) for row in manifest()}
    theirs = [Path("out", name) for name in ("notes.txt", "0" * 32 + ".npy")]
    for path in theirs:
        shutil.copy(next(iter(old)), path)
    assert "4 files of earlier jobs" in cli(*command).err and all(path.exists() for path in old)
    assert encoded("--prune") == 0
    assert not any(path.exists() for path in old) and all(path.exists() for path in theirs)
    assert len(list(flux2_te.load("out"))) == 5


@pytest.mark.parametrize("name", ["manifest.jsonl", "flux2-te.json", "embedding"])
def test_a_file_that_we_did_not_write_is_never_overwritten(encoded, cli, command, name):
    encoded()
    path = Path("out", manifest()[0]["file"] if name == "embedding" else name)
    path.write_text('{"mine": 1}\n')
    result = cli(*command)
    assert result.code == 1 and str(path) in result.err
    assert path.read_text() == '{"mine": 1}\n'


def test_a_dry_run_reports_and_writes_nothing(cli, command, folder):
    result = cli(*command, "--dry-run")
    *lines, cut, disk = result.out.splitlines()
    assert result.code == 0 and os.listdir(folder) == ["in.jsonl"]  # noqa: PTH208
    assert lines[:1] + lines[4:] == [
        "prompts: 5",
        "duplicates: 1",
        "to encode: 4",
        "tokens: 25 to 75, median 30",
        "cut: 1",
    ]
    assert "in.jsonl, line 5" in cut and "75 tokens" in cut
    needed = float(re.fullmatch(r"disk: (\S+) kB needed, .* free", disk)[1]) * 1000
    cli(*command)
    assert needed / 3 < sum(path.stat().st_size for path in Path("out").iterdir()) <= needed


@pytest.mark.parametrize("output", ["out/", "all.npy"])
def test_a_job_that_cannot_succeed_stops_before_it_loads(cli, command, monkeypatch, output):
    monkeypatch.setattr("flux2_te.engine.loader.build_engine", None)
    result = cli(*command, "-o", output, "--on-long", "error")
    assert result.code == 1 and "in.jsonl, line 5" in result.err
    usage = shutil.disk_usage(".")._replace(free=20_000)
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage)
    result = cli(*command, "-o", output)
    assert result.code == 1 and "has 20 kB free" in result.err


def test_load_refuses_what_it_cannot_trust(encoded):
    with pytest.raises(Flux2TEError, match="not a folder of embeddings"):
        flux2_te.load(".")
    encoded()
    Path("out/manifest.jsonl").write_text(json.dumps({**manifest()[0], "file": "../x.npy"}))
    digest = hashlib.sha256(Path("out/manifest.jsonl").read_bytes()).hexdigest()
    ref.edit_json(Path("out/flux2-te.json"), manifest_sha256=[digest])
    with pytest.raises(Flux2TEError, match="not a name that flux2-te gives"):
        flux2_te.load("out")
    ref.edit_json(Path("out/flux2-te.json"), format_version=3)
    with pytest.raises(Flux2TEError, match="later flux2-te"):
        flux2_te.load("out")


def test_file_names_stay_the_same_across_releases(cli):
    """If this changes, every user's folder is encoded again."""
    cli("encode", "a fox", "-o", "out/", "--model", "tiny", *SHORT)
    assert manifest()[0]["file"] == "bf65459a19f5eefba5acc6691f80caac.safetensors"


def test_another_jobs_partial_file_in_the_folder_is_left_alone(encoded):
    from flux2_te.outputs.atomic import open_output

    Path("out").mkdir()
    with open_output(Path("out/all.npy")) as pending:
        pending.file.write(b"whole")
        encoded()
    assert Path("out/all.npy").read_bytes() == b"whole"


def test_load_notices_another_prompts_file(encoded):
    encoded()
    shutil.copy(*(Path("out", manifest()[n]["file"]) for n in (1, 0)))
    with pytest.raises(Flux2TEError, match="holds another prompt"):
        flux2_te.load("out")[0]


@pytest.mark.parametrize("output", ["gone/a.npy", "in.jsonl/", "x" * 300 + ".npy"])
def test_a_dry_run_fails_on_an_output_that_cannot_be_written(refused, command, output):
    assert str(Path(output))[:8] in refused(*command, "--dry-run", "-o", output)
