"""Encodes texts into one tensor on the device."""

from collections.abc import Sequence
from itertools import tee

from torch import Tensor

from flux2_te.engine.engine import Engine
from flux2_te.engine.gpu_errors import as_out_of_memory
from flux2_te.engine.loop import run_batches
from flux2_te.errors import OutOfMemory
from flux2_te.spec import Spec
from flux2_te.text.embedder import Encoded, mask_and_text_ids
from flux2_te.text.requests import RequestMaker
from flux2_te.tokenizer.tokens import places_of


def encode_to_tensor(
    engine: Engine, spec: Spec, make_request: RequestMaker, texts: Sequence[str]
) -> Encoded:
    """The card idles until the first batch is launched, so all that can come after that does."""
    places = places_of(texts)  # a text that comes twice is encoded once
    to_count, to_run = tee(spec.tokenize.in_steps(list(places), engine.plan.batch_size))
    batches = run_batches(engine, map(make_request, to_run))
    places_in_turn = iter(places.values())

    def scatter(results: Tensor, out: Tensor) -> None:
        for rows in results:
            for place in next(places_in_turn):
                out[place, : len(rows)] = rows

    try:
        embeds, check = next(batches)
        checks = [check]
        counts = {prompt.text: prompt.uncut for prompt in to_count}
        token_counts = [counts[text] for text in texts]
        mask, text_ids = map(engine.send, mask_and_text_ids(spec, token_counts))
        if len(embeds) < len(texts):
            first = embeds
            embeds = first.new_zeros(*mask.shape, spec.width)
            scatter(first, embeds)
            del first  # so that later batches can have its memory
        for batch in batches:
            scatter(batch.embeds, embeds)
            checks.append(batch.check)
    except (RuntimeError, MemoryError) as error:
        shortage = as_out_of_memory(error, "")
        if shortage is None:
            raise
        advice = "the results do not fit: encode fewer prompts in one call"
        raise OutOfMemory(advice, shortage.holder) from None
    for check in checks:
        check.of_all()
    return Encoded(token_counts, embeds, mask, text_ids)
