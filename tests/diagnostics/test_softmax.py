import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dynpg_torch as dp
from dynpg_torch.diagnostics import softmax_domination


def bandit(rewards, **options):
    return dp.TabularMDP(
        np.ones((1, len(rewards), 1)), np.array([rewards]), layout="SAS", **options
    )


def test_one_state_by_hand():
    found = softmax_domination(bandit([1.0, 0.0], discount=0.9), np.array([[0.8, 0.2]]))
    assert (found.gap, found.least_optimal_probability) == pytest.approx((2, 0.8))
    assert (found.constant, found.radius, found.local_constant) == pytest.approx((0.08, 0.5, 0.05))
    assert not found.inside


@given(st.integers(0, 1000), st.sampled_from([0, 1.0]), st.floats(0, 12), st.booleans())
def test_the_bounds_hold_against_autograd(seed, entropy, closeness, tied):
    random = np.random.default_rng(seed)
    transitions, rewards = random.dirichlet(np.ones(3), (3, 2)), random.random((3, 2)) - 0.5
    if tied:
        transitions[0, 1], rewards[0, 1] = transitions[0, 0], rewards[0, 0]
    mdp = dp.TabularMDP(transitions, rewards, discount=0.6, layout="SAS")
    logits = random.normal(size=(3, 2))
    if entropy:
        logits = dp.exact.solve_regularised(mdp, entropy).q_values + logits / (1 + closeness)
    else:
        logits += closeness * np.eye(2)[dp.solve(mdp).q_values.argmax(1)]
    logits = torch.tensor(logits, requires_grad=True)
    table = logits.softmax(1)
    chain = torch.einsum("sa,saz->sz", table, torch.tensor(transitions))
    paid = (table * (torch.tensor(rewards) - entropy * table.log())).sum(1)
    torch.linalg.solve(torch.eye(3) - 0.6 * chain, paid).mean().backward()

    found = softmax_domination(mdp, table.detach().numpy(), entropy=entropy)
    assert found.beta == (0.5 if entropy else 1)
    assert logits.grad.norm() >= found.constant * found.gap**found.beta > 0
    assert not found.inside or found.constant >= found.local_constant


def test_the_regularised_region_of_equal_arms_keeps_every_probability_up():
    mdp = bandit([0.0] * 10, discount=0.0)
    nearly = np.array([[0.04] + [0.96 / 9] * 9])  # just below half of 1/10
    found = softmax_domination(mdp, nearly, entropy=1.0)
    assert found.radius == pytest.approx(2 * 0.05**2)
    assert not found.inside
    assert softmax_domination(mdp, np.array([[0.09] + [0.91 / 9] * 9]), entropy=1.0).inside


def test_a_stage_is_judged_against_its_own_future_and_ties_lower_the_constant():
    tables = np.array([[[0.2, 0.7, 0.1]], [[0.0, 0.0, 1.0]]])
    found = softmax_domination(bandit([1.0, 1.0, 0.0], horizon=2), tables, t=0)
    assert (found.gap, found.constant, found.radius) == pytest.approx((0.1, 0.7, 0.5))
    assert found.inside
    assert found.local_constant == 0.25


def test_a_run_enters_the_region_as_it_trains(fit):
    mdp = dp.catalogue.dice(horizon=2)
    short, long = (fit(dp.DynPG(mdp, preset="paper", steps=n)).policy for n in (5, 5000))
    assert not softmax_domination(mdp, short, t=0).inside
    found = softmax_domination(mdp, long, t=0)
    assert found.inside
    assert found.constant > found.local_constant


@pytest.mark.parametrize(
    ("options", "message"), [({"t": 0}, "leave out t"), ({"share": 1}, "share"), ({"mu": 0}, "mu")]
)
def test_refuses_bad_input(random_mdp, options, message):
    with pytest.raises(ValueError, match=message):
        softmax_domination(random_mdp(discount=0.9), np.full((5, 3), 1 / 3), **options)
