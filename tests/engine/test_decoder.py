"""Written tokens and their logits, against transformers'."""

import random
from dataclasses import replace
from itertools import product

import pytest
import torch

from flux2_te import Encoder
from flux2_te.checkpoint.containers.synthetic import SHAPES, RandomCheckpoint, byte_tokenizer
from flux2_te.checkpoint.whole_model import whole_model
from flux2_te.config.chats import Instruction
from flux2_te.config.options import Options
from flux2_te.config.sampling import Sampling
from flux2_te.engine.cached_model import CachedModel, Running
from flux2_te.engine.session import Session
from flux2_te.model.row_inputs import RowInputs
from flux2_te.model.sampler import Sampler
from flux2_te.spec import resolve
from flux2_te.text.upsampling import Upsampling
from flux2_te.verify.accuracy import row_errors
from tests import references as ref
from tests.engine import pretend
from tests.kernels.devices import has_loops

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROMPTS = [[257, 9, 40, 41], [257], [3, *range(20, 90)]]  # 257 is the template's first token


def decoder_for(model, checkpoint=None, new_tokens=1, **options):
    options = Options(str(model), recipe="klein", layers=(1,), **options)
    spec = resolve(options, checkpoint)
    upsampling = Upsampling(spec, ["a"] * 20, Instruction(""), Sampling(new_tokens))
    return upsampling.load(Session(spec.weights, options.run_settings()))


def greedy(model, prompts, count, **named):
    longest = max(map(len, prompts))
    ids = torch.tensor([[-1] * (longest - len(p)) + p for p in prompts], device=model.device)
    named |= {"max_new_tokens": count, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    return model.generate(ids.clamp_min(0), attention_mask=ids >= 0, **named)[:, longest:].tolist()


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("family", ["qwen3", "qwen3_vl"])
def test_greedy_tokens_are_transformers_in_fp32(tmp_path, family, is_tied):
    if family == "qwen3":
        model = ref.random_model(num_hidden_layers=4, tie_word_embeddings=is_tied)
    else:
        from tests.recipes.models import random_vl

        model = random_vl(num_hidden_layers=4)
        if not is_tied:
            model.config.tie_word_embeddings = model.config.text_config.tie_word_embeddings = False
            model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    model.save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_bytes(byte_tokenizer())
    decoder = decoder_for(tmp_path, precision="fp32", batch_size=2)
    weights = decoder.engine.weights
    assert (weights.head is weights.embedding) == is_tied
    # A random model soon repeats one token, and the penalty keeps it from that.
    for penalty, prompt in product((1.0, 3.0), PROMPTS):
        (theirs,) = greedy(model.float(), [prompt], 40, repetition_penalty=penalty)
        assert decoder.generate([prompt], Sampling(40, repetition_penalty=penalty)) == [theirs]
    assert decoder.generate(PROMPTS, Sampling(40)) == greedy(model, PROMPTS, 40)


@has_loops
def test_the_kernels_write_transformers_tokens(tmp_path):
    ref.save_random_model(tmp_path, num_hidden_layers=2)
    decoder = decoder_for(tmp_path, precision="fp32", backend="triton")
    assert decoder.generate(PROMPTS, Sampling(4)) == greedy(ref.load_model(tmp_path), PROMPTS, 4)


def test_trained_weights_write_transformers_text_in_fp32(smollm2):
    things = ["a red fox", "two old boats", "a city at night", "雪の森", "a bowl of soup"]
    asks = ["Describe {} in detail.", "Write a long story about {}.", "{}", "List facts on {}."]
    tokenizer = ref.load_tokenizer(smollm2)
    chats = [[{"role": "user", "content": ask.format(it)}] for ask, it in product(asks, things)]
    prompts = tokenizer.apply_chat_template(chats, return_dict=True)["input_ids"]
    ours = decoder_for(smollm2, precision="fp32", batch_size=20).generate(prompts, Sampling(100))
    assert ours == greedy(ref.load_model(smollm2, device=DEVICE), prompts, 100)


def logits_and_tokens(decoder, prompt, count, monkeypatch):
    seen, choose = [], Sampler.__call__
    with monkeypatch.context() as patch:
        patch.setattr(Sampler, "__call__", lambda s, x: seen.append(x[0].clone()) or choose(s, x))
        (tokens,) = decoder.generate([prompt], Sampling(count, temperature=1))
    return torch.stack(seen), torch.tensor([prompt + tokens[:-1]], device=DEVICE)


def assert_logits_within_the_limit(ours, ids, truth, peer, precision):
    truth, peer = (model(ids).logits[0, -len(ours) :] for model in (truth, peer))
    a, b = (row_errors(each, truth).mean().item() for each in (ours, peer))
    print(f"{precision} logits, ours/peer: {a:.4f}/{b:.4f}")
    assert a <= ref.times_the_peer(precision) * b < 0.5


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_trained_logits_in_low_precision(smollm2, precision, monkeypatch):
    from tests.engine.test_agreement import peer_model

    prompt = ref.load_tokenizer(smollm2)("<|im_start|>user\nDescribe a fox.<|im_end|>\n").input_ids
    ours, ids = logits_and_tokens(
        decoder_for(smollm2, precision=precision), prompt, 24, monkeypatch
    )
    truth, peer = ref.load_model(smollm2, device=DEVICE), peer_model(smollm2, precision, DEVICE)
    assert_logits_within_the_limit(ours, ids, truth, peer, precision)


@pytest.mark.gpu
@pytest.mark.full_size
def test_logits_at_the_real_shape(monkeypatch):
    from flux2_te.bench.peers import transformers_model

    checkpoint = RandomCheckpoint("4b", replace(SHAPES["klein-4b"], vocabulary=272))
    for precision in ("bf16", "int8"):
        decoder = decoder_for("4b", checkpoint, precision=precision)
        ours, ids = logits_and_tokens(decoder, [257, *range(200)], 100, monkeypatch)
        spec = resolve(Options(layers=(36,)), checkpoint)
        card = torch.device("cuda")
        peer = transformers_model(spec, card, torch.bfloat16)
        peer = peer if precision == "bf16" else ref.emulate_qwen_fp8(peer.float())
        truth = transformers_model(spec, card, torch.float32)
        assert_logits_within_the_limit(ours, ids, truth, peer, precision)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_graphs_and_streaming_change_no_token_and_nothing_compiles(precision, monkeypatch, caplog):
    import triton

    config = replace(SHAPES["klein-4b"], mlp_width=1024, depth=3, vocabulary=272)
    checkpoint, sampling = RandomCheckpoint("4b", config), Sampling(50, temperature=9, seed=3)
    decoder = decoder_for("4b", checkpoint, precision=precision, batch_size=3)
    pretend.streaming_every_layer(monkeypatch)
    streamed = decoder_for("4b", checkpoint, precision=precision, batch_size=3)
    assert decoder.engine.plan.graphs and "each new token copies" in caplog.text
    compiled = []
    hook = lambda **details: compiled.append(details["repr"])  # noqa: E731
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", hook)
    prompts = [*PROMPTS, [257] + [5] * 900]
    assert decoder.generate(prompts, sampling) == streamed.generate(prompts, sampling)
    assert compiled == [] and "could not be captured" not in caplog.text


def test_a_stop_token_ends_its_own_prompt_alone(qwen):
    decoder, sampling = decoder_for(qwen), Sampling(12, temperature=5, seed=1)
    whole = decoder.generate(PROMPTS, sampling)
    stopped = decoder.generate(PROMPTS, replace(sampling, stops=(stop := whole[0][3],)))
    assert stopped == [ids[: ids.index(stop) + 1] if stop in ids else ids for ids in whole]
    assert len(stopped[0]) <= 4 and max(map(len, stopped)) == 12


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=has_loops)])
def test_a_finished_prompts_slot_goes_to_the_next_and_changes_no_token(
    tmp_path, monkeypatch, backend
):
    ref.save_random_model(tmp_path, num_hidden_layers=2)
    rng = random.Random(0)
    instruction = [257, *rng.choices(range(256), k=70)]
    count = 40 if DEVICE == "cuda" or backend == "torch" else 5
    prompts = [instruction + rng.choices(range(256), k=rng.randrange(9)) for _ in range(count)]
    sampling = Sampling(8, 5, top_k=99, repetition_penalty=2, stops=tuple(range(0, 272, 5)))
    alone = decoder_for(tmp_path, precision="fp32", backend="torch", batch_size=1)
    expected = [alone.generate([ids], sampling, numbers=[n])[0] for n, ids in enumerate(prompts)]
    assert len(set(map(len, expected))) > 2

    passes = []
    last_states = CachedModel._last_states

    def noting(model, x, rows, *rest):
        passes.append((len(x), rows.longest))
        return last_states(model, x, rows, *rest)

    monkeypatch.setattr(CachedModel, "_last_states", noting)
    monkeypatch.setattr("flux2_te.engine.cached_model._GRAPH_ROWS", (4,))
    decoder = decoder_for(tmp_path, precision="fp32", backend=backend, batch_size=count // 2)
    assert decoder.generate(prompts, sampling) == expected
    read = [rows for rows, longest in passes if longest > 1]
    assert sum(read) < len(instruction) + 10 * count and len(read) > 2


def test_shorter_sequences_than_planned_get_more_slots(qwen, monkeypatch):
    decoder = decoder_for(qwen)
    decoder.engine.plan = replace(decoder.engine.plan, sequences=2)
    sequences = [Running([257, 3, number], number, RowInputs()) for number in range(20)]
    context = decoder.engine.plan.workload.context
    slots = [CachedModel(decoder.engine, sequences, new).slots for new in (context - 3, 200)]
    assert slots[0] == 2 and 8 <= slots[1] <= 2 * context // 200


def test_the_published_heads(data):
    """klein-4b's is its table, and klein-9b's is in a shard that encoding does not need."""
    from flux2_te import Flux2TEError
    from flux2_te.checkpoint.opening import open_checkpoint

    with pytest.raises(Flux2TEError, match=r"model-00004-of-00004\.safetensors is missing"):
        open_checkpoint(str(data / "klein-9b")).head()
    assert open_checkpoint(str(data / "klein-4b")).head() is None
    with pytest.raises(Flux2TEError, match="no output head"):
        whole_model(RandomCheckpoint("9b", SHAPES["klein-9b"]))


def test_a_long_prompt_is_read_in_pieces(qwen, monkeypatch):
    decoder = decoder_for(qwen, precision="fp32")
    monkeypatch.setattr("flux2_te.engine.cached_model.ROWS_READ_AT_ONCE", 32)
    assert decoder.generate(PROMPTS[2:], Sampling(9)) == greedy(
        ref.load_model(qwen), PROMPTS[2:], 9
    )


@pytest.mark.gpu
def test_a_later_text_takes_the_same_graph_while_its_buffers_last(qwen):
    decoder = decoder_for(qwen, new_tokens=1300, precision="fp32")
    engine = decoder.engine
    model = ref.load_model(qwen)

    def graph_after(prompts):
        written = decoder.generate(prompts, Sampling(9, repetition_penalty=3.0))
        assert written == [greedy(model, [p], 9, repetition_penalty=3.0)[0] for p in prompts]
        return (engine.kept_graphs.inputs() or [None])[0]

    with torch.inference_mode():
        first = graph_after(PROMPTS[2:])
    for length in (1, 2, 40, 127, 128, 129, 200, 128, 3):
        assert graph_after([[257, *range(20, 19 + length)]]) is first
    assert len(engine.kept_graphs) == 3  # a step's, and those of two lengths of prompt
    assert graph_after([[257, *[20, 21, 22] * 400]]) is first
    assert graph_after(PROMPTS[2:]) is first
    assert graph_after(PROMPTS) is first
    engine.release_scratch()
    assert engine.kept_slot is None
    assert graph_after(PROMPTS[2:]) is not first


@pytest.mark.parametrize("context", [150, 4096])
def test_the_pads_after_a_prompt_change_no_token(tmp_path, monkeypatch, context):
    pretend.graphs(monkeypatch)
    ref.save_random_model(tmp_path, num_hidden_layers=2, max_position_embeddings=context)
    model = ref.load_model(tmp_path)
    decoder = decoder_for(tmp_path, precision="fp32", device="cpu")
    for first, length in product((257, 3), (140, 1, 2, 127, 128, 129)):
        prompt = [first, *range(20, 19 + length)]
        written = decoder.generate([prompt], Sampling(9, repetition_penalty=3.0))
        assert written == greedy(model, [prompt], 9, repetition_penalty=3.0)
        assert decoder.engine.kept_slot is not None


@pytest.mark.parametrize("has_room", [False, True])
def test_a_long_text_leaves_the_kept_cache_only_with_room_to_spare(tmp_path, monkeypatch, has_room):
    pretend.graphs(monkeypatch)
    pretend.planned(monkeypatch, has_spare_sequence=has_room)
    ref.save_random_model(tmp_path, num_hidden_layers=2, max_position_embeddings=4096)
    model = ref.load_model(tmp_path)
    decoder = decoder_for(tmp_path, new_tokens=1300, precision="fp32", device="cpu")
    slots = []
    for prompt in ([257, 20], [257, *[20, 21, 22] * 400], [257, 21]):
        written = decoder.generate([prompt], Sampling(9, repetition_penalty=3.0))
        assert written == greedy(model, [prompt], 9, repetition_penalty=3.0)
        slots.append(decoder.engine.kept_slot)
    assert (slots[1] is None) != has_room
    assert (slots[2] is slots[0]) == has_room


def test_longer_rotary_tables_drop_the_kept_text_graph(monkeypatch):
    pretend.graphs(monkeypatch)
    encoder = Encoder.load("tiny", device="cpu", layers=(1,), max_length=64)
    encoder.upsample("a", system="", max_new_tokens=2)
    engine = encoder.embedder.session.loaded
    assert engine.kept_slot is not None
    engine.rotaries = [table.take(slice(8)) for table in engine.rotaries]
    encoder.encode("a fox")
    assert encoder.embedder.session.loaded is engine and engine.kept_slot is None


@pytest.mark.gpu
def test_graphs_are_captured_under_comfyuis_allocator():
    code = """
from flux2_te import Encoder
from flux2_te.engine.capture import allocates_late
for precision in ("bf16", "int8"):
    encoder = Encoder.load("tiny", precision=precision)
    how = {"temperature": 30, "top_k": 0, "seed": 1, "max_new_tokens": 9, "system": "Go on."}
    texts = [encoder.upsample(prompt, **how) for prompt in ("a", "a fox", "a")]
    graphs = encoder.embedder.session.loaded.kept_graphs
    assert texts[0] == texts[2] and len(graphs) == (1 if allocates_late() else 2)
    print(ascii(texts))
"""
    runs = [
        ref.run_python("-c", code, PYTORCH_CUDA_ALLOC_CONF=f"backend:{allocator}")
        for allocator in ("native", "cudaMallocAsync")
    ]
    assert [run.returncode for run in runs] == [0, 0], runs[1].stderr
    assert runs[0].stdout == runs[1].stdout
