import json
import random
from dataclasses import replace

import pytest
from tokenizers import Tokenizer

from flux2_te import Flux2TEError
from flux2_te.checkpoint.containers.synthetic import SHAPES, byte_tokenizer
from flux2_te.config.options import Options
from flux2_te.config.recipes import KLEIN, KREA_2, QWEN_IMAGE
from flux2_te.spec import resolve
from flux2_te.tokenizer.tokens import Cut, PromptTokenizer


def make(definition, config=SHAPES["tiny"]):
    return PromptTokenizer(definition, "the.json", KLEIN, config, 512)


def test_ids_equal_those_of_transformers(data):
    tokenize = make((data / "qwen3-tokenizer/tokenizer.json").read_bytes(), SHAPES["klein-4b"])
    with (data / "klein-token-ids.jsonl").open(encoding="utf-8") as file:
        cases = [json.loads(line) for line in file]
    assert len(cases) == 31
    assert [list(t.ids) for t in tokenize([c["prompt"] for c in cases])] == [
        c["ids"] for c in cases
    ]
    assert tokenize.pad_id == 151643


def whole_ids(definition, texts):
    tokenizer = Tokenizer.from_str(definition.decode())
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    return [tokenizer.encode(text, add_special_tokens=False).ids for text in texts]


@pytest.mark.parametrize("recipe", [KREA_2, QWEN_IMAGE], ids=lambda recipe: recipe.name)
def test_a_prompt_is_tokenized_as_one_text_with_its_system_message(data, recipe):
    definition, rng = (data / "qwen3-tokenizer/tokenizer.json").read_bytes(), random.Random(0)
    pieces = ["\n", " ", "user", "<|im_start|>", "<|im_", "\u0301", "狐", "'s", "a fox", "."]
    prompts = ["".join(rng.choices(pieces, k=rng.randint(0, 6))) for _ in range(500)]
    tokenize = PromptTokenizer(definition, "the.json", recipe, SHAPES["klein-4b"], 512)
    assert [list(t.ids) for t in tokenize(prompts)] == whole_ids(
        definition, map(recipe.render, prompts)
    )


def test_a_marker_that_takes_the_space_before_it_keeps_the_template_whole():
    saved = json.loads(byte_tokenizer())
    for token in saved["added_tokens"]:
        token["lstrip"] = True
    definition = json.dumps(saved).encode()
    (tokens,) = PromptTokenizer(definition, "the.json", KREA_2, SHAPES["tiny"], 512)(["a fox"])
    assert [list(tokens.ids)] == whole_ids(definition, [KREA_2.render("a fox")])


def test_padding_and_truncation_saved_in_the_file_are_ignored():
    saved = json.loads(byte_tokenizer())
    saved["padding"] = {"strategy": {"Fixed": 64}, "direction": "Right", "pad_to_multiple_of": None}
    saved["padding"] |= {"pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]"}
    saved["truncation"] = {"max_length": 8, "strategy": "LongestFirst", "stride": 0}
    assert make(json.dumps(saved).encode())(["a fox"]) == make(byte_tokenizer())(["a fox"])


@pytest.mark.parametrize("marker", ["<think>", "<|im_start|>", "<|endoftext|>"])
def test_a_tokenizer_without_a_marker_is_refused(marker):
    with pytest.raises(Flux2TEError, match=r"the\.json does not fit.*--tokenizer") as error:
        make(byte_tokenizer().replace(marker.encode(), b"<other>"))
    assert marker in str(error.value)


@pytest.mark.parametrize(("vocabulary", "why"), [(260, "ids reach 260"), (151936, "261 tokens")])
def test_a_tokenizer_of_another_size_is_refused(vocabulary, why):
    with pytest.raises(Flux2TEError, match=why):
        make(byte_tokenizer(), replace(SHAPES["tiny"], vocabulary=vocabulary))


def test_an_id_past_a_gap_in_the_vocabulary_is_refused():
    definition = json.loads(byte_tokenizer())
    definition["model"]["vocab"]["Z"] = 9000
    with pytest.raises(Flux2TEError, match="ids reach"):
        make(json.dumps(definition).encode())(["Z"])


@pytest.mark.parametrize(
    ("recipe", "prompt", "lost"),
    [
        ("klein", "a red fox in the deep snow of a long winter night", "long winter night"),
        ("klein", "狐" * 13, "狐狐"),
        ("klein", "a" * 30, ""),
        ("krea-2", "a red fox in the deep snow of a long winter", "of a long winter"),
    ],
)
def test_a_cut_names_the_words_that_are_lost(recipe, prompt, lost):
    """The tokens are bytes. klein keeps 34 of a prompt's in 40 rows, and Krea 2 keeps 27."""
    model = "tiny" if recipe == "klein" else "tiny-vl"
    tokenize = resolve(Options(model, recipe=recipe, max_length=40)).tokenize
    ending = repr(lost) if lost else "the end of the template"
    (message,) = tokenize.describe_cuts([Cut(prompt, "it", 99)])
    assert message.endswith(f"It loses {ending}")


def test_each_of_many_cuts_names_its_own_words(monkeypatch):
    monkeypatch.setattr("flux2_te.tokenizer.tokens._CHARACTERS_AT_ONCE", 100)  # two at a time
    tokenize = resolve(Options("tiny", max_length=40)).tokenize
    prompts = ["a", *(f"{'a' * 34} word{number}" for number in range(2, 7))]
    with pytest.warns(match="is cut to 40") as warned:
        tokenize.warn_of_cuts(zip(prompts, tokenize.count(prompts), strict=True), "row")
    for number, warning in zip(range(2, 7), warned, strict=True):
        assert str(warning.message).startswith(f"row {number} has")
        assert str(warning.message).endswith(f"It loses 'word{number}'")


def test_what_is_lost_is_an_end_of_the_prompt_at_any_length():
    rng, tokenize = random.Random(0), make(byte_tokenizer())
    for length in range(1, 60):
        for prompt in ("", "".join(rng.choices("ab 狐🦊\n", k=12))):
            (lost,) = tokenize.variant(length, KLEIN).lost([prompt])
            kept = prompt.removesuffix(lost).rstrip()
            assert prompt.endswith(lost)
            assert not kept or len((KLEIN.before + kept).encode()) - len("<|im_start|>") < length
