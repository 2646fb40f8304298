import random

import torch

from flux2_te.model.inputs import Embedder


def test_every_row_gets_its_tokens_vector_as_the_kept_ones_turn_over(monkeypatch):
    monkeypatch.setattr("flux2_te.model.inputs._KEPT_VECTORS", 1)
    rng, table = random.Random(0), torch.arange(300.0).view(100, 3)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    embedder = Embedder(table, pad_id=7, length=6, batch_size=3, device=device)
    for _ in range(200):
        prompts = [rng.choices(range(100), k=rng.randint(1, 6)) for _ in range(rng.randint(1, 3))]
        batch = embedder.pack(prompts)
        x, rows = embedder.unpack(batch, batch.packed.to(device))
        assert torch.equal(x.cpu(), table[[i for ids in prompts for i in [*ids, *[7] * 6][:6]]])
        assert rows.device_spans[2::3].tolist() == [len(ids) for ids in prompts]
