import random
from array import array

import pytest
import torch

from flux2_te.checkpoint.tensors import Table
from flux2_te.config.layouts import padded_right
from flux2_te.engine.packing import pack
from flux2_te.engine.request import Request, SharedPrefix, States
from flux2_te.engine.token_vectors import TokenVectors
from flux2_te.model.rows import CONSTANT_ROWS, gather_indices

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("usual_rows", [6, 7])  # the first gives each prompt the same stride
@pytest.mark.parametrize("prefix", [[1], [1, 2, 3]])
def test_every_row_gets_its_tokens_vector_as_the_kept_ones_turn_over(prefix, usual_rows, whole):
    rng = random.Random(0)
    table = torch.arange(300.0).view(100, 3)
    vectors = TokenVectors(table.to(DEVICE) if whole else Table.of(table), 19, table.dtype, DEVICE)

    def request():
        """It may begin with any part of the prefix, or be no more than that."""
        ids = prefix[: rng.randint(0, 3)] + rng.choices(range(100), k=6)
        ids = array("i", ids[: rng.randint(1, 6)])
        return Request(ids, padded_right(len(ids), 6), SharedPrefix(tuple(prefix), 7), States((1,)))

    for _ in range(200):
        requests = [request() for _ in range(rng.randint(1, 3))]
        batch = pack(requests, vectors, usual_rows)
        x, rows = batch.unpack(batch.packed.to(DEVICE), vectors)
        layouts = [each.layout for each in requests]
        sources = gather_indices(batch.spans, layouts, len(prefix)).ravel() - CONSTANT_ROWS
        gathered = torch.cat([table[prefix], x.cpu()])[sources.tolist()]
        padded = [id for each in requests for id in [*each.ids, *[7] * 6][:6]]
        assert torch.equal(gathered, table[padded])
        _, _, keys, shared, *_ = rows.device_spans.view(-1, 8)[-len(requests) :].T
        assert (keys + shared).tolist() == [len(each.ids) for each in requests]
        assert keys.min() > 0
