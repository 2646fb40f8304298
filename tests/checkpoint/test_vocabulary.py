import json
import random

from tokenizers import Tokenizer

from flux2_te.checkpoint.vocabulary import TEKKEN_SPLIT, from_tekken
from flux2_te.config.recipes import DEV
from tests import mistral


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
