import pytest

from flux2_te.config.options import Options
from flux2_te.engine.decoder import Decoder
from flux2_te.spec import resolve


@pytest.fixture
def writes(monkeypatch):
    """Makes the decoder write this list's texts in turn, up to their ends or to the limit."""
    texts = []

    tokenize = resolve(Options("tiny")).tokenize

    def write(decoder, prompts, sampling, watch, numbers):
        for number in numbers:
            ids = tokenize.after_prefix(texts.pop(0))
            ids = ids[: ids.index(sampling.stops[0]) + 1][: sampling.max_new_tokens]
            for count in range(len(ids)):
                watch(number, ids[: count + 1])

    monkeypatch.setattr(Decoder, "generate", write)
    return texts
