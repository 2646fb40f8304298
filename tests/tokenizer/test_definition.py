import random

import pytest
import tokenizers
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

from flux2_te.tokenizer.definition import ALPHABET, QWEN_SPLIT, byte_level_bpe
from flux2_te.tokenizer.files import TEKKEN_SPLIT


@pytest.mark.skipif(not tokenizers.__version__.startswith("0."), reason="1.0 writes other bytes")
@pytest.mark.parametrize("seed", range(20))
def test_the_bytes_are_those_that_named_released_caches(seed):
    rng, split = random.Random(seed), (QWEN_SPLIT, TEKKEN_SPLIT)[seed % 2]
    words, merges = sorted(pre_tokenizers.ByteLevel.alphabet()), []
    assert words == ALPHABET
    for _ in range(200):
        merges.append(rng.choice([tuple(rng.choices(words, k=2)), *merges[:1]]))
        words.append("".join(merges[-1]))
    specials = ["<s>", '\x1f"\\\x7f\u2028🦊\t', "", "<s>", "<b>"]
    words += specials[: seed % 3]
    rng.shuffle(words)
    ids = {word: id for id, word in enumerate(dict.fromkeys(words))}
    theirs = Tokenizer(models.BPE(ids, merges, ignore_merges=split != QWEN_SPLIT))
    if split == QWEN_SPLIT:
        theirs.normalizer = normalizers.NFC()
    theirs.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(split), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    theirs.add_special_tokens([AddedToken(token, normalized=False) for token in specials])
    assert byte_level_bpe(ids, merges, specials, split) == theirs.to_str().encode()


def test_a_merge_outside_the_vocabulary_is_refused():
    with pytest.raises(ValueError, match="'a' and 'b'"):
        byte_level_bpe({"a": 0, "b": 1}, [("a", "b")], [], QWEN_SPLIT)
