"""The short way against `tokenizers` itself."""

import hashlib
import json
import random
import tracemalloc
from array import array
from itertools import product

import pytest
from tokenizers import Tokenizer, normalizers, pre_tokenizers

from flux2_te.checkpoint.synthetic import byte_tokenizer
from flux2_te.config.recipes import KLEIN
from flux2_te.tokenizer.ascii_words import KLEINS, QWEN_SPLIT, AsciiWords
from flux2_te.tokenizer.definition import byte_level_bpe


@pytest.fixture
def tokenizer(data):
    return Tokenizer.from_file(str(data / "qwen3-tokenizer/tokenizer.json"))


def encoded(words, texts):
    return [words.encode(text).tolist() for text in texts]


def test_seeded_text_gets_the_same_ids(tokenizer):
    rng, words = random.Random(0), AsciiWords(tokenizer, KLEINS)
    awkward = [
        " ",
        "  ",
        "\n",
        "'s",
        "'LL",
        "'",
        "<think>",
        "<|im_end|>",
        "<|im_",
        "12",
        " fox",
        ".",
    ]
    pieces = [*map(chr, range(32, 127)), *awkward * 8]
    texts = ["".join(rng.choices(pieces, k=rng.randint(0, 24))) for _ in range(20_000)]
    texts += [KLEIN.render(text) for text in texts[:5000]]
    assert encoded(words, texts) == [e.ids for e in tokenizer.encode_batch(texts)]


def test_a_few_other_characters_get_the_same_ids(tokenizer):
    rng, words = random.Random(1), AsciiWords(tokenizer, KLEINS)
    others = [*"é’“—狐🦊\u017f\u0301\u0338\u212a\u0663½\u1100\u1161\u0958", "e\u0301"]  # noqa: RUF001
    pieces = [*others, *"ae1'.>\n", *[" "] * 6, "'s", "<think>", " fox"]
    texts = ["".join(rng.choices(pieces, k=rng.randint(1, 6))) for _ in range(20_000)]
    assert encoded(words, texts) == [e.ids for e in tokenizer.encode_batch(texts)]


def test_every_short_run_of_white_space_and_its_neighbours_gets_the_same_ids(tokenizer):
    pieces = [" ", "\n", "a", ".", "1", "<think>"]
    texts = ["".join(run) for count in range(7) for run in product(pieces, repeat=count)]
    assert encoded(AsciiWords(tokenizer), texts) == [e.ids for e in tokenizer.encode_batch(texts)]


def test_real_captions_get_the_same_ids(tokenizer, data):
    with (data / "prompts/dpg-bench.jsonl").open(encoding="utf-8") as file:
        texts = [json.loads(line)["prompt"] for line in file]
    texts += (data / "prompts/PartiPrompts.tsv").read_text("utf-8").replace("\t", " ").split("\n")
    texts = [KLEIN.render(text) for text in texts if text.isascii()]
    assert len(texts) > 2500
    ours = encoded(AsciiWords(tokenizer), texts)
    assert ours == [e.ids for e in tokenizer.encode_batch(texts)]


def test_kleins_merges_reach_every_token(tokenizer, data):
    definition = (data / "qwen3-tokenizer/tokenizer.json").read_bytes()
    assert hashlib.sha256(definition).hexdigest() == KLEINS
    model, vocabulary = tokenizer.model, tokenizer.get_vocab(False)
    assert all([t.id for t in model.tokenize(word)] == [i] for word, i in vocabulary.items())
    assert max(vocabulary.values()) == len(vocabulary) - 1


@pytest.mark.parametrize("added", ["<s>", "b a", "b", "b,", ","])
def test_another_tokenizers_words_are_merged_and_its_added_tokens_stay_whole(added):
    ids = {word: i for i, word in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"])}
    tokenizer = Tokenizer.from_buffer(byte_level_bpe(ids, [], [added], QWEN_SPLIT))
    expected = array("i", tokenizer.encode("a ab, b a").ids) if added == "<s>" else None
    assert AsciiWords(tokenizer).encode("a ab, b a") == expected


def test_other_text_and_other_tokenizers_are_declined(tokenizer):
    declined = "é" * 13, "a\tb", "\x7f", "a\xa0 b", "\0"
    assert [AsciiWords(tokenizer).encode(text) for text in declined] == [None] * 5
    tokenizer.normalizer = normalizers.Lowercase()
    assert AsciiWords(tokenizer).encode("A") is None
    assert AsciiWords(Tokenizer.from_buffer(byte_tokenizer())).encode("a") is None


@pytest.mark.parametrize("letters", ["abc", "abcdefgh "])
def test_what_is_kept_is_bounded_for_long_words_and_for_many(letters, monkeypatch):
    monkeypatch.setattr("flux2_te.tokenizer.ascii_words._KEPT_WORDS", 100)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    definition = byte_level_bpe({c: i for i, c in enumerate(alphabet)}, [], ["<s>"], QWEN_SPLIT)
    rng, words = random.Random(0), AsciiWords(Tokenizer.from_buffer(definition))
    texts = ["".join(rng.choices(letters, k=5000)) for _ in range(40)]
    tracemalloc.start()
    assert all(len(words.encode(text)) == 5000 for text in texts)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 100_000  # their ids alone take 1.6 MB
