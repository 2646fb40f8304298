import pytest
import torch

from flux2_te import TextEncoder
from tests import references as ref

DEPTH = 4
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """A random Qwen3 of four layers, stored in fp32. Do not change it."""
    folder = tmp_path_factory.mktemp("small")
    return ref.save_random_model(folder, num_hidden_layers=DEPTH, dtype=torch.float32)


@pytest.fixture(scope="session")
def small_bf16(tmp_path_factory):
    """The same in bf16. Loaded in fp32, no parameter has its values under it, as on a card."""
    return ref.save_random_model(tmp_path_factory.mktemp("bf16"), num_hidden_layers=DEPTH)


@pytest.fixture
def pair(small):
    """Our model, and transformers' own of the same files. Neither is frozen."""
    from transformers import Qwen3ForCausalLM

    return TextEncoder.from_pretrained(small), Qwen3ForCausalLM.from_pretrained(small)


@pytest.fixture(params=["as stored", "cast"])
def any_pair(request, small, small_bf16):
    """The same in fp32, on the card if there is one, from files of that dtype and of another."""
    from transformers import Qwen3ForCausalLM

    folder = small if request.param == "as stored" else small_bf16
    kinds = TextEncoder, Qwen3ForCausalLM
    return [kind.from_pretrained(folder, dtype=torch.float32).to(DEVICE) for kind in kinds]


@pytest.fixture
def fallbacks(monkeypatch):
    """The reason for each call that has gone to transformers' own layers."""
    from flux2_te.hosts.transformers.stand_in import StandIn

    report, reasons = StandIn.report_fallback, []

    def note(stand_in, reason):
        reasons.append(str(reason))
        report(stand_in, reason)

    monkeypatch.setattr(StandIn, "report_fallback", note)
    return reasons


@pytest.fixture
def no_fallback(fallbacks):
    """Runs a test without gradients, and fails it if any call was not served by our layers."""
    with torch.no_grad():
        yield
    assert fallbacks == []


def batch(seed=0, rows=12, device="cpu"):
    """Two prompts, of which the second is padded on the right."""
    ids = torch.randint(3, 272, (2, rows), generator=torch.Generator().manual_seed(seed))
    mask = torch.ones_like(ids)
    ids[1, 7:], mask[1, 7:] = 2, 0
    ids, mask = ids.to(device), mask.to(device)
    return {"input_ids": ids, "attention_mask": mask, "output_hidden_states": True}


def state(model, **more):
    return model(**batch(device=model.device), **more).hidden_states[-2]


def assert_rows_agree(ours, theirs, limit=1e-4):
    assert (ours.shape, ours.dtype, ours.device) == (theirs.shape, theirs.dtype, theirs.device)
    errors = (ours - theirs).float().norm(dim=-1) / theirs.float().norm(dim=-1)
    assert errors.max() <= limit
