"""What only a card can show: the real shapes, graphs, memory, and the start."""

import gc
import shutil
from dataclasses import replace

import pytest
import torch

from flux2_te import Encoder, Flux2TEError
from flux2_te.checkpoint.containers.synthetic import SHAPES, RandomCheckpoint
from flux2_te.config.options import Options
from flux2_te.spec import resolve
from flux2_te.text.local import LocalEmbedder
from flux2_te.verify.accuracy import row_errors
from tests import mistral
from tests import references as ref

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def tidy():
    gc.collect()
    torch.cuda.empty_cache()


def need(gib=0, capability=(8, 0)):
    if torch.cuda.mem_get_info()[0] < gib * 2**30:
        pytest.skip(f"needs {gib} GiB of free GPU memory")
    if torch.cuda.get_device_capability() < capability:
        pytest.skip(f"needs compute capability {capability}")


def two_layers(data, **options):
    """An embedder with klein-4b's widths."""
    options = Options(tokenizer=str(data / "qwen3-tokenizer"), layers=(1, 2), **options)
    return LocalEmbedder.loaded(resolve(options, RandomCheckpoint("4b", SHAPES["klein-4b"])))


@pytest.mark.full_size
@pytest.mark.parametrize("name", ["klein-4b", "klein-9b"])
def test_real_shapes_agree_with_diffusers(data, tmp_path, name):
    from transformers import AutoConfig

    need(70, (8, 9))
    published = AutoConfig.from_pretrained(data / name).to_dict()
    model = ref.random_model(device="cuda", **{key: published[key] for key in ref.SMALL})
    model.model.save_pretrained(tmp_path / "model", max_shard_size="5GB")
    source = data / "qwen3-tokenizer"
    tokenizer = ref.load_tokenizer(source)
    prompts = [
        "",
        "a red fox",
        "a barn owl over a field, " * 14,
        *(" cat" * n for n in (499, 500, 600)),
    ]
    peers = {"bf16": ref.diffusers_embeds(model, tokenizer, prompts)}
    truth = ref.diffusers_embeds(model.float(), tokenizer, prompts)
    del model.model.layers[28:]
    peers["fp8"] = ref.diffusers_embeds(ref.emulate_qwen_fp8(model), tokenizer, prompts)
    peers["int8"] = peers["fp8"]
    peers["fp16"] = peers["bf16"]
    del model
    held = {}
    for precision, peer in peers.items():
        for batch_size in (1, 6):  # they take different matmuls
            gc.collect()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            options = {"tokenizer": source, "precision": precision, "batch_size": batch_size}
            backend = "torch" if precision == "fp16" else "triton"
            encoder = Encoder.load(tmp_path / "model", backend=backend, **options)
            held[precision] = (torch.cuda.memory_allocated() - before) / 2**30
            for _ in range(3):
                encoder.encode("a red fox")
            peak = (torch.cuda.max_memory_allocated() - before) / 2**30
            print(f"{name} {precision} by {batch_size}: {held[precision]:.2f} GiB, peak {peak:.2f}")
            if name == "klein-4b" and backend == "triton":
                assert peak <= (6.0 if encoder.embedder.engine().plan.whole_table else 5.7)
            ref.assert_as_close_as(encoder.encode(prompts), peer, truth, precision=precision)
            del encoder
    shutil.rmtree(tmp_path / "model")
    bf16_weights = 27 * SHAPES[name].layer_parameters * 2 / 2**30
    assert held["bf16"] - held["fp8"] >= 0.495 * bf16_weights


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16", None), ("fp8", None), ("int8", None), ("bf16", "fp16")]
)
def test_no_length_or_batch_compiles_anew_and_graphs_wait_for_a_repeat(
    data, precision, dtype, monkeypatch
):
    import triton

    need(10, (8, 9) if precision == "fp8" else (8, 0))
    encoder = Encoder(two_layers(data, precision=precision, dtype=dtype, backend="triton"))
    engine = encoder.embedder.engine()
    compiled = []
    hook = lambda **details: compiled.append(details["repr"])  # noqa: E731
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", hook)
    batches = [
        [" cat" * (37 * size), *(f"fox {n}" for n in range(1, size))]
        for size in (1, 2, 3, 4, 7, 16)
    ]
    eager = [encoder.encode(batch).prompt_embeds for batch in batches]
    assert len(engine.graphs) == 0
    for batch, expected in [*zip(batches, eager, strict=True)] * 2:
        hounds = ["a hound, " * (60 + n) for n in range(1, len(batch))]
        other = encoder.encode([*hounds, batch[-1]]).prompt_embeds
        assert torch.equal(other[-1], expected[-1])
        assert torch.equal(encoder.encode(batch).prompt_embeds, expected)
    assert len(engine.graphs) == 6
    assert compiled == []


def test_few_rows_give_the_same_bits_overlapped_or_not_and_compile_nothing(data, monkeypatch):
    import triton

    need(10)
    flags = {"recipe": "z-image", "batch_size": 2}
    resident = two_layers(data, **flags)
    streamed = two_layers(data, max_memory=650 * 2**20, **flags)
    engine = resident.engine()
    if not (thin := engine.ops.thin):
        pytest.skip("needs Hopper")
    assert streamed.engine().plan.streamed_layers
    batches = [[" cat" * n, *["a fox"] * (n % 3 == 0)] for n in range(0, 300, 2)]
    compiled = []
    hook = lambda **details: compiled.append(details["repr"])  # noqa: E731
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", hook)
    runs = [[Encoder(e).encode(b).prompt_embeds for b in batches] for e in (resident, streamed)]
    assert compiled == [] and len(engine.graphs) > 4
    engine.ops.thin, engine.graphs = replace(thin, overlaps=False), None
    for batch, *results in zip(batches, *runs, strict=True):
        expected = Encoder(resident).encode(batch).prompt_embeds
        assert all(torch.equal(result, expected) for result in results)


@pytest.mark.parametrize("precision", ["bf16", "fp8", "int8"])
@pytest.mark.parametrize("hopper", [True, False])
def test_offsets_past_32_bits(data, monkeypatch, precision, hopper):
    from flux2_te.kernels.card import Card

    need(70, (8, 9))
    if not hopper:
        monkeypatch.setattr("flux2_te.kernels.warmup.card_of", lambda _: Card(89, 99 * 1024, 128))
    count = 2**31 // (512 * 2560) + 2  # even the narrowest activation has over 2^31 elements
    count = count if hopper else 2**31 // (512 * 4096) + 2  # cuBLAS's gate/up product is too large
    embedder = two_layers(data, precision=precision, backend="triton", batch_size=count)
    prompts = embedder.spec.tokenize([f"{n} foxes" for n in range(count - 1)])
    first, *others = map(embedder.make_request, prompts)
    out = embedder.engine().run([first, *others, first])[0]
    assert ((out[-1].float() - out[0].float()).norm(dim=-1) <= 0.02 * out[0].norm(dim=-1)).all()


def test_a_graph_can_be_captured_by_a_thread_that_has_run_nothing():
    from concurrent.futures import ThreadPoolExecutor

    encoder = Encoder.load("tiny", max_length=48)
    first = encoder.encode("a fox").prompt_embeds
    assert len(encoder.embedder.engine().graphs) == 0
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(encoder.encode, "a fox").result().prompt_embeds, first)
    assert len(encoder.embedder.engine().graphs) == 1


@pytest.mark.parametrize("fault", ["a wait", "an error"])
def test_a_broken_capture_leaves_the_encoder_and_its_host_working(monkeypatch, caplog, fault):
    from flux2_te.engine import engine

    encoder, forward = Encoder.load("tiny", max_length=48), engine.forward
    stream, reference = torch.cuda.current_stream(), Encoder.load("tiny", max_length=48)
    expected = [reference.encode(f"fox {n}").prompt_embeds for n in range(4)]
    for _ in range(2):
        pair = encoder.encode(["a", "b"]).prompt_embeds

    def disturbed(*arguments):
        forward(*arguments)
        if torch.cuda.is_current_stream_capturing():
            if fault == "an error":
                raise RuntimeError("a kernel failed")
            torch.cuda.synchronize()

    monkeypatch.setattr(engine, "forward", disturbed)
    for n, embeds in enumerate(expected):
        assert torch.equal(encoder.encode(f"fox {n}").prompt_embeds, embeds)
    assert (
        caplog.text.count("could not be captured") == 1
        and len(encoder.embedder.engine().graphs) == 1
    )
    assert torch.equal(encoder.encode(["b", "a"]).prompt_embeds, pair.flip(0))
    # Larger than any segment that an earlier test left partly in use, which could not be freed.
    size = torch.cuda.memory_reserved() + 2**29
    assert torch.cuda.current_stream() == stream and torch.rand(size // 4, device="cuda").sum() > 0
    held = torch.cuda.memory_reserved()
    encoder.embedder.engine().release_scratch()
    assert torch.cuda.memory_reserved() <= held - size


def test_the_torch_backend_on_a_card(qwen):
    prompts = ["", "a red fox"]
    truth = ref.diffusers_embeds(ref.load_model(qwen), ref.load_tokenizer(qwen), prompts)
    ref.assert_fp32_agrees(
        Encoder.load(qwen, backend="torch", precision="fp32").encode(prompts), truth
    )


def test_calls_on_different_streams(qwen):
    prompts = [f"fox {'x' * n}" for n in range(12)]
    encoder, reference = Encoder.load(qwen), Encoder.load(qwen)
    expected = [reference.encode(prompt).prompt_embeds for prompt in prompts]
    for prompt, embeds in zip(prompts[:6], expected, strict=False):
        with torch.cuda.stream(torch.cuda.Stream()):
            assert torch.equal(encoder.encode(prompt).prompt_embeds, embeds)
    results = []
    for tokens in encoder.embedder.spec.tokenize(prompts[6:]):  # with no wait between them
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**7 * (len(results) % 2))
            results.append(
                encoder.embedder.engine().run([encoder.embedder.make_request(tokens)])[0]
            )
    torch.cuda.synchronize()
    assert torch.equal(torch.cat(results), torch.cat(expected[6:]))


def test_a_broken_compiler_falls_back_and_says_why(folder, tmp_path):
    need()
    broken = {"CC": "false", "TRITON_CACHE_DIR": str(tmp_path / "empty")}
    run = ref.run_python("-m", "flux2_te", "encode", "a", "--model", "tiny", **broken)
    assert run.returncode == 0, run.stderr
    assert "with torch ops: Triton failed to start" in run.stderr


def test_out_of_memory_halves_the_batches_of_a_job_and_of_a_call(data, caplog):
    need(10)
    embedder = two_layers(data, batch_size=32)
    written = {}
    prompts = [f"{n} foxes" + " and a cat" * n for n in range(50)]
    expected = Encoder(embedder).encode(prompts).prompt_embeds.cpu()
    embedder.engine().release_scratch()
    ballast, reserved = [], torch.cuda.memory_reserved()
    while torch.cuda.memory_reserved() == reserved:  # earlier tests leave gaps in what is reserved
        ballast.append(torch.empty(2**21, dtype=torch.uint8, device="cuda"))
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 4e8) / total)
    try:
        embedder.stream(prompts, lambda n, raw: written.update({n: bytearray(raw)}))
        assert "going on in batches" in caplog.text
        caplog.clear()
        called = Encoder(embedder).encode(prompts[:24]).prompt_embeds.cpu()
        assert "going on in batches" in caplog.text
        with pytest.raises(Flux2TEError, match="fewer prompts in one call"):
            Encoder(embedder).encode(prompts * 4)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    rows = torch.stack([torch.frombuffer(written[n], dtype=torch.bfloat16) for n in range(50)])
    assert row_errors(rows, expected.flatten(1)).max() < 0.01
    assert row_errors(called.flatten(1), expected[:24].flatten(1)).max() < 0.01
    assert row_errors(rows.roll(1, 0), expected.flatten(1)).min() > 0.05


@pytest.mark.full_size
def test_devs_real_widths_agree_with_diffusers(tmp_path):
    """With 12 of its layers, which fit beside their fp32 copy."""
    from flux2_te.bench import peers

    need(70)
    options = Options(layers=(4, 8, 11))
    config = replace(SHAPES["dev"], depth=12, vocabulary=272)
    spec = resolve(options, RandomCheckpoint("dev", config))
    out = Encoder(LocalEmbedder.loaded(spec)).encode(mistral.PROMPTS)
    (tmp_path / "t.json").write_bytes(spec.checkpoint.tokenizer(spec.recipe)[0])
    model = peers.transformers_model(spec, torch.device("cuda"), torch.bfloat16)
    peer = mistral.diffusers_embeds(model, tmp_path / "t.json", taps=spec.taps)
    truth = mistral.diffusers_embeds(model.float(), tmp_path / "t.json", taps=spec.taps)
    ref.assert_as_close_as(out, peer, truth)
