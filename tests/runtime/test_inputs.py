import random
from types import SimpleNamespace

import pytest
import torch

from flux2_te.checkpoint.tensors import Table
from flux2_te.config.layouts import padded_right
from flux2_te.model.rows import FIRST_KNOWN, landing
from flux2_te.runtime.inputs import Embedder


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("prefix", [[], [1, 2, 3]])
def test_every_row_gets_its_tokens_vector_as_the_kept_ones_turn_over(prefix, fixed, whole):
    rng, table = random.Random(0), torch.arange(300.0).view(100, 3)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    plan = SimpleNamespace(kept_vectors=0, batch_size=3, arithmetic="fp32", device=device)
    spec = SimpleNamespace(
        tokenize=SimpleNamespace(pad_id=7, limit=6, prefix=prefix),
        usual_tokens=6,
        layout=lambda tokens: padded_right(tokens, 6),
        recipe=SimpleNamespace(has_fixed_rows=lambda _: fixed),
    )
    embedder = Embedder(table.to(device) if whole else Table.of(table), spec, plan)

    def prompt():
        """It may begin with any part of the prefix, or be no more than that."""
        ids = prefix[: rng.randint(0, 3)] + rng.choices(range(100), k=6)
        return ids[: rng.randint(1, 6)]

    for _ in range(200):
        prompts = [prompt() for _ in range(rng.randint(1, 3))]
        batch = embedder.pack(prompts)
        x, rows = embedder.unpack(batch, batch.packed.to(device))
        sources = landing(batch.spans, batch.layouts, len(prefix)).ravel() - FIRST_KNOWN
        x = torch.cat([embedder.look_up([7, *prefix])[1:], x])[sources.tolist()]
        assert torch.equal(x.cpu(), table[[i for ids in prompts for i in [*ids, *[7] * 6][:6]]])
        _, _, keys, shared, *_ = rows.device_spans.view(-1, 6)[-len(prompts) :].T
        assert (keys + shared).tolist() == list(map(len, prompts)) and keys.min() > 0
