"""The sampler's distribution, against transformers' own processors."""

import pytest
import torch
from transformers import generation

from flux2_te import Flux2TEError
from flux2_te.config.sampling import Sampling
from flux2_te.model.sampler import NOT_FINITE, Sampler

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
THEIRS = {  # in the order in which `generate` applies them
    "repetition_penalty": (1.7, generation.RepetitionPenaltyLogitsProcessor),
    "temperature": (0.6, generation.TemperatureLogitsWarper),
    "top_k": (40, generation.TopKLogitsWarper),
    "top_p": (0.8, generation.TopPLogitsWarper),
    "min_p": (0.15, generation.MinPLogitsWarper),
}


def sampler_for(sampling, prompts, numbers, logits):
    sampler = Sampler(sampling, logits.shape[1], logits.device)
    sampler.add(prompts, numbers)
    return sampler


def random_logits(seed, rows=3, width=300):
    return 2 * torch.randn(rows, width, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def chances(sampler, logits):
    odds, ids = sampler.weights(logits)
    return torch.zeros_like(logits).scatter(1, ids, (odds / odds.sum(1, keepdim=True)).float())


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("names", [*([name] for name in THEIRS), list(THEIRS)], ids=" ".join)
def test_each_option_gives_transformers_distribution(names, seed):
    logits = random_logits(seed)
    ids = logits.argsort(1)[:, ::7]  # with high scores, and with negative ones
    sampling = Sampling(2, **{"temperature": 1.0} | {name: THEIRS[name][0] for name in names})
    sampler = sampler_for(sampling, ids.tolist(), range(len(ids)), logits)
    ids, scores = torch.cat([ids, sampler(logits)[:, None]], 1), logits.clone()
    for value, processor in map(THEIRS.get, names):
        scores = processor(value)(ids, scores)
    ours = chances(sampler, logits)
    assert torch.equal(ours > 0, scores.isfinite())
    assert torch.allclose(ours, scores.softmax(1), 1e-4, 0)


def test_top_k_keeps_ties_as_transformers_does():
    logits = random_logits(0).round()
    ours = chances(sampler_for(Sampling(1, 1.0, top_k=9), [[0]] * 3, range(3), logits), logits)
    assert torch.equal(ours > 0, generation.TopKLogitsWarper(9)(None, logits).isfinite())


def test_the_presence_penalty_counts_each_new_token_once_and_none_of_the_prompt():
    logits = torch.tensor([[3.0, 2.5, 0.0]], device=DEVICE)
    sampler = sampler_for(Sampling(4, presence_penalty=2), [[0]], [0], logits)
    assert [sampler(logits).item() for _ in range(4)] == [0, 1, 0, 0]


def test_comfyuis_rules():
    logits = torch.tensor([[0.4, 0.3, 0.2, 0.1]], device=DEVICE).log()

    in_comfyui = {"as_comfyui": True, "top_p_keeps_crossing": False}

    def kept(**options):
        sampling = Sampling(1, 1.0, repetition_penalty=9, **in_comfyui, **options)
        return (chances(sampler_for(sampling, [[0]], [0], logits), logits)[0] > 0).tolist()

    assert kept(top_p=0.75) == [True, True, False, False]
    assert kept(top_p=0.75, min_p=0.3) == kept(top_p=0.1) == [True, False, False, False]


def test_draws_follow_the_distribution_and_depend_on_the_seed_and_the_number_alone():
    count, row = 4000, random_logits(1, 1, 12)
    logits, sampling = row.repeat(count, 1), Sampling(1, 1.5, top_p=0.9, seed=5)
    sampler = sampler_for(sampling, [[]] * count, range(count), logits)
    expected, tokens = count * chances(sampler, logits)[0], sampler(logits)
    assert ((tokens.bincount(minlength=12) - expected).abs() <= 4 * expected.sqrt()).all()
    assert torch.equal(
        sampler_for(sampling, [[]] * 9, range(7, 16), logits[:9])(logits[:9]), tokens[7:16]
    )


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_give_no_token(temperature, bad):
    logits = random_logits(0, 2)
    logits[1, 5] = bad
    tokens = sampler_for(Sampling(1, temperature), [[], []], [0, 1], logits)(logits)
    assert tokens[0] >= 0 and tokens[1] == NOT_FINITE


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("temperature", bad) for bad in (-1, torch.nan, torch.inf, "1")),
        *(("top_k", 1.5), ("top_p", 95), ("repetition_penalty", 0), ("seed", -1)),
        ("max_new_tokens", 0),
    ],
)
def test_bad_values_are_named(name, value):
    with pytest.raises(Flux2TEError, match=f"--{name.replace('_', '-')} must be"):
        Sampling(**{"max_new_tokens": 1, name: value})
