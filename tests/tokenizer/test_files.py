import json
import random

import pytest
from tokenizers import Tokenizer

from flux2_te import Flux2TEError
from flux2_te.checkpoint.containers.synthetic import byte_tokenizer
from flux2_te.config.options import Options
from flux2_te.config.recipes import DEV
from flux2_te.spec import resolve
from flux2_te.tokenizer.files import TEKKEN_SPLIT, from_tekken, read_tokenizer, to_tekken
from tests import mistral
from tests import references as ref


def test_tekken_gives_mistral_commons_ids():
    from diffusers.pipelines.flux2.system_messages import SYSTEM_MESSAGE
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    data = mistral.tekken_file().read_bytes()
    ours, theirs = (
        Tokenizer.from_buffer(from_tekken(data, "")),
        Tekkenizer.from_file(str(mistral.tekken_file())),
    )
    rng = random.Random(0)
    pieces = [
        *"aeZÉé狐🦊 \n\t.,'/12\u0301\0",
        " the",
        "The",
        "ing",
        "HTTP",
        " photograph",
        "  ",
        "'s",
    ]
    for _ in range(3000):
        text = "".join(rng.choices(pieces, k=rng.randint(0, 20)))
        assert ours.encode(text).ids == theirs.encode(text, bos=False, eos=False), text
    empty = ours.encode(DEV.render("")).ids
    assert empty == [1, 17, *theirs.encode(SYSTEM_MESSAGE, bos=False, eos=False), 18, 3, 4]
    assert len(empty) == 33 and ours.token_to_id(DEV.pad_token) == 11
    assert json.loads(data)["config"]["pattern"] == TEKKEN_SPLIT


def test_vocab_and_merges_give_the_published_tokenizers_ids(data, tmp_path):
    published = (data / "qwen3-tokenizer/tokenizer.json").read_bytes()
    folder = ref.save_as_merges(json.loads(published), tmp_path / "old")
    ours, theirs = map(Tokenizer.from_buffer, (read_tokenizer(folder)[0], published))
    pieces = [*"aeZÉ狐🦊 \n\r.'12\u0301", " the", "'LL", "<think>", "<|im_end|>", "<tool_call>"]
    rng = random.Random(0)
    for _ in range(2000):
        text = "".join(rng.choices(pieces, k=rng.randint(0, 20)))
        assert ours.encode(text).ids == theirs.encode(text).ids, text


def test_another_familys_vocab_is_refused(tmp_path):
    folder = ref.save_as_merges(json.loads(byte_tokenizer()), tmp_path / "old")
    ref.edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    with pytest.raises(Flux2TEError, match="is a GPT2Tokenizer"):
        read_tokenizer(folder)


@pytest.mark.parametrize(("end", "kept"), [("\r", 3), (" \r\n\r\n", 3), ("\n", 2), ("", 0)])
def test_a_folders_merges_are_read_whole_or_refused(tmp_path, end, kept):
    definition = json.loads(byte_tokenizer())
    definition["model"]["vocab"] |= {"th": 261, "the": 262}
    ref.save_as_merges(definition, tmp_path / "tokenizer")
    (ref.save_random_model(tmp_path, num_hidden_layers=1) / "tokenizer.json").unlink()
    lines = ["#version: 0.2", "t h", "th e"][:kept]
    (tmp_path / "tokenizer/merges.txt").write_bytes(end.join(lines).encode())
    options = Options(str(tmp_path), layers=(1,))
    if kept == 3:
        assert 262 in resolve(options).tokenize(["the"])[0].ids
    else:
        with pytest.raises(Flux2TEError, match="cut short"):
            resolve(options)


def test_a_folder_with_only_a_tekken_file(tmp_path):
    folder = mistral.save(tmp_path, num_hidden_layers=1, vocab_size=1500)
    (folder / "tokenizer.json").unlink()
    (folder / "tekken.json").write_bytes(mistral.small_tekken())
    ids = list(resolve(Options(str(folder), layers=(1,))).tokenize(["a"])[0].ids)
    assert ids[:2] + ids[-3:] == [1, 17, 3, 1000 + ord("a"), 4]


def test_a_tekken_file_comes_back_from_its_tokenizer():
    whole = json.loads(mistral.small_tekken())
    back = json.loads(to_tekken(from_tekken(mistral.small_tekken(), "")))
    count = whole["config"]["default_vocab_size"] - 1000
    words = [[(t["rank"], t["token_bytes"]) for t in x["vocab"][:count]] for x in (whole, back)]
    assert words[0] == words[1] and back["config"].items() <= whole["config"].items()
    assert back["special_tokens"][11] == {"rank": 11, "token_str": "<pad>"}
    with pytest.raises(Flux2TEError, match="not Mistral's"):
        to_tekken(byte_tokenizer())
