import math

import pytest
import torch

from dynpg_torch.diagnostics import estimate_stay_probability

X = torch.zeros(1, requires_grad=True)


def full_loss():
    return X @ X / 2


def stay(**options):
    options = {"lr": 0.5, "exponent": 0.75} | options
    return estimate_stay_probability(lambda: full_loss() + torch.randn(1) @ X, X, **options)


def test_one_step_matches_the_normal_distribution_for_both_kinds_of_region():
    state = torch.get_rng_state()
    ball = stay(max_distance=0.5, steps=1, runs=400)
    assert ball.interval[0] < math.erf(1 / math.sqrt(2)) < ball.interval[1]
    assert stay(max_loss=0.125, full_loss_fn=full_loss, steps=1, runs=400) == ball
    assert (X.item(), X.grad) == (0, None)
    assert torch.get_rng_state().equal(state)


def test_a_smaller_first_step_keeps_more_runs_inside():
    small, large = (stay(lr=lr, max_distance=0.4, steps=30, runs=30) for lr in (0.05, 0.8))
    assert small.probability == 1
    assert large.interval[1] < small.interval[0]
    assert len(large.exits) == round(30 * (1 - large.probability))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Give the region"),
        ({"max_loss": 1}, "together"),
        ({"max_loss": -1, "full_loss_fn": full_loss}, "starts above"),
        ({"max_distance": 1, "runs": 0}, "positive"),
    ],
)
def test_refuses_a_region_it_cannot_use(options, message):
    with pytest.raises(ValueError, match=message):
        stay(**options)
