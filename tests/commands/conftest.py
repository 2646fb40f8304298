import pytest

from flux2_te.runtime.decoder import Decoder


@pytest.fixture
def writes(monkeypatch):
    """Makes the decoder write this list's texts in turn, up to their ends or to the limit."""
    texts = []

    def write(decoder, prompts, sampling, watch, numbers):
        for number in numbers:
            ids = decoder.engine.spec.tokenize.after_prefix(texts.pop(0))
            ids = ids[: ids.index(sampling.stops[0]) + 1][: sampling.max_new_tokens]
            for count in range(len(ids)):
                watch(number, ids[: count + 1])

    monkeypatch.setattr(Decoder, "write", write)
    return texts
