import numpy as np
import pytest

from flux2_te import BatchEncoder, Encoder, Flux2TEError, Flux2TEWarning

FLAGS = {"max_length": 40, "layers": (1, 2), "batch_size": 2}
PROMPTS = ["a fox", "", "x" * 50, " a dog ", "雪"]


@pytest.mark.parametrize(("dtype", "kind"), [("fp32", object), ("fp16", str)])
def test_a_batch_keeps_its_columns_and_gains_the_encoders_result(qwen, dtype, kind):
    encode = BatchEncoder(qwen, column="caption", dtype=dtype, **FLAGS)
    with pytest.warns(Flux2TEWarning, match="row 3"):
        out = encode({"id": np.arange(5), "caption": np.array(PROMPTS, kind)})
    expected = Encoder.load(qwen, dtype=dtype, **FLAGS).encode(PROMPTS)
    assert list(out) == ["id", "caption", "prompt_embeds", "attention_mask"]
    for name in ("prompt_embeds", "attention_mask"):
        np.testing.assert_array_equal(out[name], getattr(expected, name).cpu().numpy(), strict=True)
    empty = encode({"caption": []})
    assert empty["prompt_embeds"].shape[:2] == empty["attention_mask"].shape == (0, 40)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"text": ["a"]}, r"no column 'prompt', only \['text'\]"),
        ({"prompt": ["a", None]}, "row 2 of the column 'prompt'"),
        ({"prompt": "a fox"}, "use map_batches"),
        (["a fox"], "dict of columns"),
    ],
)
def test_bad_batches(batch, message):
    with pytest.raises(Flux2TEError, match=message):
        BatchEncoder("tiny", **FLAGS)(batch)


def test_numpy_has_no_bf16():
    with pytest.raises(Flux2TEError, match="fp32 or fp16"):
        BatchEncoder("tiny", dtype="bf16")
