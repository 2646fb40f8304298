"""Files that the `gguf` package writes, against transformers reading the same files."""

import json

import numpy as np
import pytest
import torch

from flux2_te import Encoder
from flux2_te.checkpoint.containers.gguf_file import GgufFile
from flux2_te.checkpoint.containers.synthetic import byte_tokenizer
from flux2_te.config.recipes import DEV, KLEIN
from flux2_te.tokenizer.files import from_tekken
from tests import mistral, quantized
from tests import references as ref

gguf = pytest.importorskip("gguf")
Type = gguf.GGMLQuantizationType
SIZES = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 3,
    "initializer_range": 0.04,
}
SIZES |= {"head_dim": 64, "tie_word_embeddings": True}


def quantize(values, kind):
    if kind.name.endswith("_K"):
        return quantized.gguf_blocks(kind.name, *values.shape)
    return gguf.quantize(values, kind)


def write(path, model, arch, definition, kinds=(Type.Q8_0,), extra=lambda writer: None):
    """Q and K are stored as they are. What their order means is for each reader to know."""
    config, writer = model.config, gguf.GGUFWriter(path, arch)
    writer.add_name("mistral" if arch == "llama" else arch)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    tokenizer = json.loads(definition)
    added = {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    words = {id: word for word, id in tokenizer["model"]["vocab"].items()} | added
    ids = range(config.vocab_size)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("tekken" if arch == "llama" else "qwen2")
    writer.add_token_list([words.get(id, f"[PAD{id}]") for id in ids])
    writer.add_token_types([3 if id in added else 1 if id in words else 5 for id in ids])
    if merges := tokenizer["model"]["merges"]:
        writer.add_token_merges([" ".join(merge) for merge in merges])
    extra(writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config.num_hidden_layers)
    for number, (name, weight) in enumerate(model.model.named_parameters(prefix="model")):
        kind = kinds[number % len(kinds)] if weight.ndim == 2 else Type.F32
        values = quantize(weight.float().numpy(), kind)
        writer.add_tensor(names.get_name(name, (".weight",)), values, raw_dtype=kind)
    return finish(writer, path)


def write_cow(path, model, tekken=None, arch="cow", prefix="model", **more):
    """As gguf-org's converter writes them. It leaves `model` holding the decoded values."""
    writer = gguf.GGUFWriter(path, arch)
    for name, weight in model.model.named_parameters(prefix=prefix):
        kind = Type.Q8_0 if weight.ndim == 2 else Type.F32
        writer.add_tensor(name, values := quantize(weight.float().numpy(), kind), raw_dtype=kind)
        weight.data = torch.tensor(gguf.dequantize(values, kind))
    if tekken:
        more["tekken_model"] = np.frombuffer(tekken, np.uint8).astype(np.float16)
    for name, values in more.items():
        writer.add_tensor(name, values)
    return finish(writer, path)


def finish(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("family", ["qwen3", "mistral"])
def test_mixed_quantisations(tmp_path, family):
    from transformers import AutoModelForCausalLM, LlamaConfig

    qwen = family == "qwen3"
    definition = byte_tokenizer(KLEIN if qwen else DEV)
    model = ref.random_model(**(SIZES if qwen else mistral.SETTINGS | SIZES))
    kinds = (Type.Q6_K, Type.Q8_0, Type.Q4_0, Type.F16, Type.BF16, Type.Q5_1, Type.F32)
    path = write(tmp_path / "m.gguf", model, "qwen3" if qwen else "llama", definition, kinds)
    prompts, taps = ["", "a red fox"], (0, 2, 3)
    out = Encoder.load(path, layers=taps, max_length=200, precision="fp32").encode(prompts)

    # It un-permutes Q and K by the file's architecture, and knows Mistral's as Llama.
    settings = {key: getattr(model.config, key) for key in (*ref.SMALL, *SIZES, "rms_norm_eps")}
    config = model.config if qwen else LlamaConfig(**settings)
    decoded = AutoModelForCausalLM.from_pretrained(
        tmp_path, gguf_file="m.gguf", config=config, dtype=torch.float32
    ).requires_grad_(False)
    (tmp_path / "tokenizer.json").write_bytes(definition)
    if qwen:
        truth = ref.diffusers_embeds(decoded, ref.load_tokenizer(tmp_path), prompts, taps, 200)
    else:
        truth = mistral.diffusers_embeds(decoded, tmp_path / "tokenizer.json", prompts, taps, 200)
    ref.assert_fp32_agrees(out, truth)


def test_the_qwen_tokenizer_inside_gives_kleins_ids(tmp_path, data):
    from flux2_te.config.options import Options
    from flux2_te.spec import resolve

    model = ref.random_model(vocab_size=151936, hidden_size=32, num_hidden_layers=1)
    definition = (data / "qwen3-tokenizer/tokenizer.json").read_bytes()
    path = write(tmp_path / "m.gguf", model, "qwen3", definition, [Type.F16])
    tokenize = resolve(Options(model=str(path), layers=(1,))).tokenize
    with (data / "klein-token-ids.jsonl").open(encoding="utf-8") as file:
        cases = [json.loads(line) for line in file]
    assert [list(t.ids) for t in tokenize([c["prompt"] for c in cases])] == [
        c["ids"] for c in cases
    ]
    assert tokenize.pad_id == 151643


def test_the_mistral_tokenizer_inside_is_tekken(tmp_path):
    definition = from_tekken(mistral.small_tekken(), "")
    model = ref.random_model(**mistral.SETTINGS | SIZES, vocab_size=1500)
    path = write(tmp_path / "m.gguf", model, "llama", definition)
    assert json.loads(GgufFile(path).tokenizer(DEV)[0]) == json.loads(definition)


@pytest.mark.parametrize(
    ("arch", "extra", "message"),
    [
        ("gemma3", lambda writer: None, "architecture 'gemma3'"),
        ("qwen3", lambda writer: writer.add_expert_count(8), "MoE"),
        (
            "qwen3",
            lambda writer: writer.add_rope_scaling_type(gguf.RopeScalingType.YARN),
            "rope scaling",
        ),
        (
            "qwen3",
            lambda w: w.add_tensor("blk.0.attn_q.scale", np.ones(1, np.float32)),
            "attn_q.scale",
        ),
    ],
)
def test_what_is_not_implemented(refused, tmp_path, arch, extra, message):
    path = write(
        tmp_path / "m.gguf", ref.random_model(**SIZES), arch, byte_tokenizer(), extra=extra
    )
    assert message in refused("encode", "a", "--model", path, "--layers", 3)


def test_damaged_files(refused, tmp_path):
    path = write(tmp_path / "m.gguf", ref.random_model(**SIZES), "qwen3", byte_tokenizer())
    raw = path.read_bytes()
    for size in (0, 3, 30, 2000, len(raw) // 2, len(raw) - 100):
        path.write_bytes(raw[:size])
        assert f"{path} is cut short" in refused("encode", "a", "--model", path, "--layers", 3)
    path.write_bytes(raw[: len(raw) // 2].ljust(len(raw), b"\0"))
    assert "attn_output.weight ends in zeros" in refused(
        "encode", "a", "--model", path, "--layers", 3
    )


def test_a_cow_file_has_safetensors_names_rows_in_order_and_tekken_inside(tmp_path, monkeypatch):
    from transformers.integrations.mistral import MistralConverter

    (tmp_path / "t.json").write_bytes(tekken := mistral.small_tekken())
    MistralConverter(str(tmp_path / "t.json")).converted().save(str(tmp_path / "theirs.json"))
    sizes = SIZES | {"head_dim": 128, "vocab_size": 1500, "hidden_size": 64}
    model = ref.random_model(dtype=torch.float32, **mistral.SETTINGS | sizes)
    mistral.make_known(monkeypatch, model)
    path = write_cow(tmp_path / "cow.gguf", model, tekken)
    out = Encoder.load(path, layers=(1, 2), precision="fp32").encode(mistral.PROMPTS)
    truth = mistral.diffusers_embeds(model, tmp_path / "theirs.json", taps=(1, 2))
    ref.assert_fp32_agrees(out, truth, taps=2)


def test_a_pig_file_is_a_text_encoder_or_is_named(tmp_path, refused):
    model = ref.random_model(dtype=torch.float32, **SIZES)
    (tmp_path / "tokenizer.json").write_bytes(byte_tokenizer())
    path = write_cow(tmp_path / "a.gguf", model, arch="pig", prefix="")
    out = Encoder.load(path, layers=(0, 1, 3), max_length=32, precision="fp32").encode(["a"])
    truth = ref.diffusers_embeds(model, ref.load_tokenizer(tmp_path), ["a"], (0, 1, 3), 32)
    ref.assert_fp32_agrees(out, truth)
    scale = {"model.layers.0.mlp.up_proj.scale_weight": np.ones(1, np.float32)}
    path = write_cow(tmp_path / "b.gguf", model, arch="pig", **scale)
    assert "does not account for" in refused("encode", "a", "--model", path, "--layers", 1)
    path = write_cow(tmp_path / "c.gguf", model, arch="pig", prefix="double_blocks")
    assert "is an image model" in refused("encode", "a", "--model", path)
