import pytest
import torch

from flux2_te import TextEncoder
from tests import references as ref

DEPTH = 4


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """A random Qwen3 of four layers, stored in fp32. Do not change it."""
    folder = tmp_path_factory.mktemp("small")
    return ref.save_random_model(folder, num_hidden_layers=DEPTH, dtype=torch.float32)


@pytest.fixture
def pair(small):
    """The stand-in, and transformers' own model of the same files. Neither is frozen."""
    from transformers import Qwen3ForCausalLM

    return TextEncoder.from_pretrained(small), Qwen3ForCausalLM.from_pretrained(small)


def batch(seed=0, rows=12):
    """Two prompts, of which the second is padded on the right."""
    ids = torch.randint(3, 272, (2, rows), generator=torch.Generator().manual_seed(seed))
    mask = torch.ones_like(ids)
    ids[1, 7:], mask[1, 7:] = 2, 0
    return {"input_ids": ids, "attention_mask": mask, "output_hidden_states": True}


def assert_rows_agree(ours, theirs, limit=1e-4):
    assert (ours.shape, ours.dtype, ours.device) == (theirs.shape, theirs.dtype, theirs.device)
    errors = (ours - theirs).float().norm(dim=-1) / theirs.float().norm(dim=-1)
    assert errors.max() <= limit
