import random

import pytest
import torch

from flux2_te.hosts.result_cache import ResultCache

RESULT = torch.zeros(10, dtype=torch.uint8)


def served(remembered, prompts):
    """Asks for each prompt as the trunk does, and returns the share that was found."""
    found = 0
    for prompt in prompts:
        key = str(prompt).encode()
        if remembered.get(key) is None:
            remembered.keep(key, RESULT)
        else:
            found += 1
    return found / len(prompts)


@pytest.mark.parametrize("captions", [200, 500, 1000])
def test_shuffled_epochs_are_served_as_far_as_their_results_fit(captions):
    remembered, order = ResultCache(2700), random.Random(0)
    shares = [served(remembered, order.sample(range(captions), captions)) for _ in range(6)]
    assert min(shares[1:]) >= min(269 / captions, 1)
    assert remembered.size <= 2700


def test_a_prompt_that_keeps_coming_gets_a_place_among_those_that_never_repeat():
    remembered = ResultCache(100)
    served(remembered, range(50))
    shares = [served(remembered, ["dropped out", 100 + step]) for step in range(6)]
    assert shares[3:] == [0.5] * 3


def test_a_new_dataset_takes_the_place_of_the_last():
    remembered = ResultCache(100)
    for _ in range(20):
        served(remembered, range(10))
    assert [served(remembered, range(50, 59)) for _ in range(4)][-1] == 1


def test_the_latest_is_kept_unless_it_is_larger_than_all():
    remembered = ResultCache(30)
    assert served(remembered, [1, 2, 3, 4, 4]) == 0.2
    remembered.keep(b"large", torch.zeros(31, dtype=torch.uint8))
    assert remembered.get(b"large") is None and remembered.size == 30
