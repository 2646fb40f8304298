"""`flux2-te upsample` and `Encoder.upsample`."""

import json
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from flux2_te import Encoder, Flux2TEError, Flux2TEWarning
from flux2_te.checkpoint.containers.synthetic import SHAPES, RandomCheckpoint, byte_tokenizer
from flux2_te.checkpoint.tensors import FileTensor
from flux2_te.checkpoint.trunk_weights import TrunkWeights
from flux2_te.commands import upsample
from flux2_te.config.chats import INSTRUCTION, Instruction
from flux2_te.config.options import Options
from flux2_te.config.sampling import Sampling
from flux2_te.planning.hardware import Gpu, Int8Matmul, Machine
from flux2_te.spec import resolve
from flux2_te.text.upsampling import Upsampling
from tests import references as ref

SHORT = ("--model", "tiny", "--max-new-tokens", 12, "--temperature", 30, "--top-k", 0)


def test_the_same_seed_gives_the_same_text_here_and_in_the_library(cli, monkeypatch):
    monkeypatch.setattr("secrets.randbelow", lambda _: 7)
    first = cli("upsample", "a red fox", *SHORT)
    seed = int(first.err.partition("--seed ")[2].split()[0])
    assert cli("upsample", "a red fox", *SHORT, "--seed", seed).out == first.out
    assert cli("upsample", "a red fox", *SHORT, "--seed", seed + 1).out != first.out
    flags = {"max_new_tokens": 12, "temperature": 30, "top_k": 0, "seed": seed}
    encoder = Encoder.load("tiny")
    assert encoder.upsample("a red fox", **flags) + "\n" == first.out
    warning = "unfinished, at the limit of 2 new tokens"
    with pytest.warns(Flux2TEWarning, match=warning) as seen:
        encoder.upsample("a red fox", temperature=0, max_new_tokens=2)
    assert {each.filename for each in seen} == {__file__}


def test_a_files_rewrites_keep_their_ids_and_feed_encode(cli, refused):
    Path("p.csv").write_text("id,prompt\nfox,a red fox\nowl,雪の梟\nsame,a red fox\n", "utf-8")
    job = ("upsample", "--file", "p.csv", *SHORT, "--seed", 1)
    printed = cli(*job, "--batch-size", 2).out
    assert cli(*job, "-o", "long.jsonl").out == "long.jsonl\n"
    assert Path("long.jsonl").read_text("utf-8") == printed
    records = [json.loads(line) for line in printed.split("\n")[:-1]]
    assert [record["id"] for record in records] == ["fox", "owl", "same"]
    assert records[1]["original"] == "雪の梟" and records[0]["prompt"] != records[2]["prompt"]
    assert "pass --overwrite" in refused(*job, "-o", "long.jsonl")
    assert cli("encode", "--file", "long.jsonl", "--model", "tiny", "-o", "e.safetensors").code == 0
    expected = Encoder.load("tiny", dtype="bf16").encode([r["prompt"] for r in records])
    assert torch.equal(load_file("e.safetensors")["prompt_embeds"], expected.prompt_embeds.cpu())


def test_a_terminal_gets_one_safe_line_as_it_is_written(cli, writes, monkeypatch):
    shown, text = [], " A fox,\n\n雪 [b]\x1b[2J "
    writes += [text, text, "", " \n"]
    assert cli("upsample", "a", "--model", "tiny").out == "A fox, 雪 [b]\x1b[2J\n"
    with monkeypatch.context() as patch:
        patch.setattr(type(sys.stdout), "isatty", lambda _: True, raising=False)
        patch.setattr(upsample, "print", lambda s="", **_: shown.append(s), raising=False)
        cli("upsample", "a", "--model", "tiny")
        cli("upsample", "!kept", "--model", "tiny")
    assert "".join(shown) == "A fox, 雪 [b]\\x1b[2J!kept" and shown[1:3] == ["A", ""]
    empty = cli("upsample", "a fox", "--model", "tiny")
    assert empty.out == "a fox\n" and "gave no answer" in empty.err


@pytest.mark.parametrize("thinks", [False, True])
def test_the_request_is_the_models_own_chat(data, thinks):
    source = data / "qwen3-tokenizer"
    spec = resolve(Options(tokenizer=str(source)), RandomCheckpoint("4b", SHAPES["klein-4b"]))
    request, theirs = (
        Upsampling(spec, ["a fox"], Instruction(thinks=thinks), Sampling(9)),
        ref.load_tokenizer(source),
    )
    turns = [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": "a fox"}]
    how = {"add_generation_prompt": True, "enable_thinking": thinks, "return_dict": True}
    assert list(request._prompts[0].ids) == theirs.apply_chat_template(turns, **how)["input_ids"]
    assert request._sampling.stops == (151645, 151643)
    for seed in range(200):
        ids = torch.randint(151936, (9,), generator=torch.Generator().manual_seed(seed)).tolist()
        ids.append(13)  # a full stop, so that the last character is whole
        plain = [id for id in ids if id < 151643]
        assert spec.tokenize.text_of(ids) == theirs.decode(
            plain, clean_up_tokenization_spaces=False
        )


def test_an_instruction_is_read_as_people_save_it(cli, monkeypatch):
    seen, begin = [], Upsampling.__init__
    monkeypatch.setattr(Upsampling, "__init__", lambda *a: seen.append(a[3].system) or begin(*a))
    Path("system.txt").write_bytes("Be vivid.\r\nWrite in 日本語.\r\n".encode("utf-16"))
    assert cli("upsample", "a", *SHORT, "--system", "system.txt").code == 0
    assert seen == ["Be vivid.\nWrite in 日本語."]


def test_what_cannot_write_text_is_refused_by_name(refused, tmp_path):
    source = ref.save_random_model(tmp_path / "m", max_position_embeddings=600)
    job = ("upsample", "a fox", "--model")
    assert re.search(r"'a fox' has 521 tokens .* past the 600", refused(*job, source))
    assert "is a folder" in refused(*job, "tiny", "--system", source)
    assert "use int8" in refused(*job, "tiny", "--precision", "fp8")
    assert "--top-p must be from 0 to 1" in refused(*job, "tiny", "--top-p", 95)
    assert "either one PROMPT" in refused("upsample", "--model", "tiny")
    file, damaged = source / "model.safetensors", shutil.copytree(source, tmp_path / "damaged")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["lm_head.weight"] *= torch.nan
    save_file(tensors, damaged / "model.safetensors")
    assert "may hold NaN" in refused(*job, damaged, "--max-new-tokens", 1)
    ref.drop_tensor(file, "lm_head.weight")
    assert "no output head" in refused(*job, source)
    ref.drop_tensor(file, "model.norm.weight")
    (source / "config.json").unlink()
    assert "it is pruned" in refused(*job, file)


def test_one_engine_encodes_and_rewrites_in_turn_and_reads_each_layer_once(qwen, monkeypatch):
    flags = {"layers": (1, 2), "max_length": 40, "precision": "fp32"}
    expected = Encoder.load(qwen, **flags).encode("a fox").prompt_embeds
    encoder = Encoder.load(qwen, **flags)
    first = encoder.upsample(["b", "c"], system="", max_new_tokens=9, seed=1)
    engine = encoder.embedder.session.loaded
    monkeypatch.setattr(FileTensor, "read_into", None)
    for _ in range(2):
        assert torch.equal(encoder.encode("a fox").prompt_embeds, expected)
        assert encoder.upsample(["b", "c"], system="", max_new_tokens=9, seed=1) == first
    assert encoder.embedder.session.loaded is engine


def plan_to_write(precision, free):
    checkpoint = RandomCheckpoint("4b", replace(SHAPES["klein-4b"], vocabulary=272))
    spec = resolve(Options(precision=precision), checkpoint)
    spec.checkpoint.config = SHAPES["klein-4b"]
    machine = Machine(Gpu("RTX 4060", 89, int(free)), gpu_count=1)
    upsampling = Upsampling(spec, ["a"], Instruction(""), Sampling(512))
    return upsampling.weights.plan(spec.options.run_settings(), machine, upsampling.workload)


def test_on_an_8_gb_card_int8_stays_and_bf16_says_its_cost():
    int8, bf16 = (plan_to_write(precision, 6.5 * 2**30) for precision in ("int8", "bf16"))
    assert int8.graphs and int8.slow_tokens is None
    assert "each new token copies 2." in bf16.slow_tokens and "in int8" in bf16.slow_tokens


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_the_room_that_is_borrowed_is_just_enough(precision):
    needed = plan_to_write(precision, 2**40).resident_bytes
    assert plan_to_write(precision, needed).graphs
    assert plan_to_write(precision, needed - 1).streamed_layers


def test_memory_is_planned_for_the_prompts_that_are_given():
    encoder, flags = Encoder.load("tiny", layers=(1,)), {"system": "", "max_new_tokens": 1}
    for prompts, size in (("a", 1), (["a", "b", "c"], 3), ("a", 3)):
        encoder.upsample(prompts, **flags)
        assert encoder.embedder.session.loaded.plan.sequences == size


def test_layers_that_are_passed_on_count_as_free_main_memory(monkeypatch):
    from flux2_te.engine import room

    encoder, seen = Encoder.load("tiny", device="cpu", precision="int8"), []
    held = sum(layer.storage.nbytes for layer in encoder.embedder.engine().weights.layers)
    plan = TrunkWeights.plan
    monkeypatch.setattr(
        room, "probe", lambda _: Machine(cpu_int8=Int8Matmul.AVX512_VNNI, host_bytes=2**33)
    )
    monkeypatch.setattr(TrunkWeights, "plan", lambda *a: seen.append(a[2].host_bytes) or plan(*a))
    encoder.upsample("a", system="", max_new_tokens=1)
    assert seen == [2**33 + held]


def test_a_gguf_file_writes_with_its_own_head(tmp_path):
    from tests.checkpoint import test_gguf_file as gguf

    sizes = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128}
    model = ref.load_model(source := ref.save_random_model(tmp_path, **sizes))

    def head(writer):
        writer.add_tensor("output.weight", model.lm_head.weight.numpy())

    parts = model, "qwen3", byte_tokenizer(), [gguf.Type.F32]
    files = (
        gguf.write(tmp_path / "m.gguf", *parts, extra=head),
        gguf.write(tmp_path / "t.gguf", *parts),
    )
    own, tied, expected = (
        Encoder.load(each, layers=(1,)).upsample("a", system="", temperature=0, max_new_tokens=20)
        for each in (*files, source)
    )
    assert own == expected != "a" and own != tied


def test_a_lora_on_the_head_is_refused(own_qwen):
    (own_qwen / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    factor = {"base_model.model.lm_head.lora_A.weight": torch.ones(2, 48)}
    save_file(factor, own_qwen / "adapter_model.safetensors")
    with pytest.raises(Flux2TEError, match="changes the output head"):
        Encoder.load(own_qwen).upsample("a")
