import random
from types import SimpleNamespace

import torch

from flux2_te.checkpoint.tensors import Table
from flux2_te.runtime.inputs import Embedder


def test_every_row_gets_its_tokens_vector_as_the_kept_ones_turn_over():
    rng, table = random.Random(0), torch.arange(300.0).view(100, 3)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    plan = SimpleNamespace(kept_vectors=0, batch_size=3, arithmetic="fp32", device=device)
    embedder = Embedder(Table.of(table), pad_id=7, length=6, pads_left=False, plan=plan)
    for _ in range(200):
        prompts = [rng.choices(range(100), k=rng.randint(1, 6)) for _ in range(rng.randint(1, 3))]
        batch = embedder.pack(prompts)
        x, rows = embedder.unpack(batch, batch.packed.to(device))
        assert torch.equal(x.cpu(), table[[i for ids in prompts for i in [*ids, *[7] * 6][:6]]])
        assert rows.device_spans[2::3].tolist() == [len(ids) for ids in prompts]
