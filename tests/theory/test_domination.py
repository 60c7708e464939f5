"""The corrected inequalities hold, and each printed one has a counterexample."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dynpg_torch as dp
from dynpg_torch import exact, theory

seeds, spreads = st.integers(0, 999), st.floats(0, 4)


def value(mdp, logits, entropy=0.0):
    """The value from a uniform start, written for autograd."""
    model, pi = mdp.at(0), logits.softmax(-1)
    moves = torch.tensor(model.transitions.listed.matrix.toarray()).view(*model.rewards.shape, -1)
    paid = (pi * (torch.tensor(model.rewards) - entropy * pi.log())).sum(-1)
    chains = mdp.discount * torch.einsum("...sa,san->...sn", pi, moves)
    if mdp.horizon is None:
        return torch.linalg.solve(torch.eye(mdp.states) - chains, paid).mean()
    values = torch.zeros(mdp.states, dtype=torch.float64)
    for t in reversed(range(mdp.horizon)):
        values = paid[t] + chains[t] @ values
    return values.mean()


def norm_and_gap(mdp, probabilities, entropy=0.0):
    logits = torch.tensor(probabilities).log().requires_grad_()
    reached = value(mdp, logits, entropy)
    best = (exact.solve_regularised(mdp, entropy) if entropy else dp.solve(mdp, 1e-13)).values
    norm = torch.autograd.grad(reached, logits)[0].norm()
    return float(norm), best.mean() - reached.item()


def random_policy(seed, spread, *shape):
    return torch.tensor(spread * np.random.default_rng(seed).normal(size=shape)).softmax(-1).numpy()


@given(seeds, spreads)
def test_lemmas_4_19_and_5_14(random_mdp, seed, spread):
    bandit, pi = random_mdp(seed, discount=0.0), random_policy(seed, spread, 5, 3)
    norm, gap = norm_and_gap(bandit, pi)
    assert norm >= theory.stage_domination(pi, bandit.at(0).rewards) * gap


def test_lemma_4_19_needs_the_root_of_the_states():
    q, pi = np.tile([1.0, 0.0], (3, 1)), np.full((3, 2), 0.5)
    norm, gap = norm_and_gap(dp.TabularMDP(np.full((3, 2, 3), 1 / 3), q, discount=0.0), pi)
    assert (norm, 0.5 * gap) == pytest.approx((0.204, 0.25), abs=1e-3)
    assert norm >= theory.stage_domination(pi, q) * gap


@given(seeds, spreads, st.floats(0, 0.99))
def test_lemma_3_19(random_mdp, seed, spread, discount):
    mdp, pi = random_mdp(seed, discount=discount), random_policy(seed, spread, 5, 3)
    norm, gap = norm_and_gap(mdp, pi)
    assert norm >= theory.pg_domination(mdp, pi) * gap


def test_lemma_3_19_fails_as_printed():
    mdp, pi = dp.TabularMDP(np.ones((1, 2, 1)), [[1.0, 0.0]], discount=0.9), np.full((1, 2), 0.5)
    norm, gap = norm_and_gap(mdp, pi)
    assert (norm, 0.5 * gap / math.sqrt(0.1)) == pytest.approx((3.54, 7.91), abs=0.01)
    assert norm >= theory.pg_domination(mdp, pi) * gap


@given(seeds, spreads, st.integers(1, 4))
def test_lemma_4_11(random_mdp, seed, spread, horizon):
    mdp, pi = random_mdp(seed, horizon=horizon), random_policy(seed, spread, horizon, 5, 3)
    norm, gap = norm_and_gap(mdp, pi)
    assert norm >= theory.simpg_domination(mdp, pi) * gap


def test_remark_4_13_is_false():
    # Action 0 advances from state 0 to 1 and then pays; action 1 leads to the dead state 2.
    moves = np.eye(3)[[[1, 2], [2, 2], [2, 2]]]
    mdp = dp.TabularMDP(moves, [[0.0, 0.0], [1.0, 0.0], [0.0, 0.0]], horizon=2)
    pi = np.tile([0.01, 0.99], (2, 3, 1))
    pi[0, 1] = (1 - 1e-9, 1e-9)
    assert exact.occupancy(mdp, pi)[1, 0] == 0
    norm, gap = norm_and_gap(mdp, pi)
    printed = 0.01 / (2 * math.sqrt(3 * 2) * theory.mismatch(mdp))
    assert theory.simpg_domination(mdp, pi) * gap <= norm < printed * gap


@given(seeds, spreads, st.floats(0, 0.95), st.floats(0.05, 3))
def test_the_regularised_inequality(random_mdp, seed, spread, discount, entropy):
    mdp, pi = random_mdp(seed, discount=discount), random_policy(seed, spread, 5, 3)
    norm, gap = norm_and_gap(mdp, pi, entropy)
    assert norm**2 >= theory.entropy_domination(mdp, pi, entropy) * gap


def test_the_regularised_inequality_fails_as_printed():
    moves, pi = np.tile([0.0, 1.0], (2, 2, 1)), np.full((2, 2), 0.5)
    mdp = dp.TabularMDP(moves, [[1.0, 0.0], [0.0, 0.0]], discount=0.9, layout="SAS")
    norm, gap = norm_and_gap(mdp, pi, 1.0)
    corrected = theory.entropy_domination(mdp, pi, 1.0) * gap
    assert (norm**2, corrected / 0.1**2) == pytest.approx((0.031, 0.040), abs=1e-3)
    assert norm**2 >= corrected


@given(seeds, spreads, st.sampled_from([None, 3]), st.sampled_from([0.0, 0.5]))
def test_the_smoothness_constants(random_mdp, seed, spread, horizon, entropy):
    mdp = random_mdp(seed, states=3, actions=2, horizon=horizon, discount=1.0 if horizon else 0.7)
    logits = torch.tensor(random_policy(seed, spread, *[3] * bool(horizon), 3, 2)).log()
    hessian = torch.autograd.functional.hessian(lambda x: value(mdp, x, entropy), logits)
    curvature = torch.linalg.matrix_norm(hessian.view(logits.numel(), -1), 2)
    assert curvature <= theory.smoothness(mdp, entropy)


@given(seeds, st.floats(0.05, 0.95), st.floats(0, 1))
def test_lemmas_6_22_and_6_26(random_mdp, seed, share, discount_share):
    for discount in (0.0, 0.9 * discount_share):
        mdp, pi = random_mdp(seed, discount=discount), random_policy(seed, 2, 5, 3)
        q = dp.solve(mdp).q_values
        radius, constant = theory.pg_local_domination(mdp, share)
        if not discount:
            local = theory.stage_local_domination(q, share, np.full(5, 0.2))
            assert local == pytest.approx((radius, constant))
        best = np.eye(3)[q.argmax(1)]
        while norm_and_gap(mdp, pi)[1] > radius:
            pi = (pi + best) / 2
        norm, gap = norm_and_gap(mdp, pi)
        assert pi[best > 0].min() >= share and norm >= constant * gap


def test_lemma_6_24_needs_the_smaller_radius():
    mdp = dp.TabularMDP(np.ones((1, 10, 1)), np.ones((1, 10)), discount=0.0)

    def gap(least):
        return norm_and_gap(mdp, np.array([[least, *[(1 - least) / 9] * 9]]), 1.0)[1]

    # The lemma concludes that no probability is below (1 - 0.9) / 10.
    printed = 0.9**2 * math.exp(-1) / (2 * math.log(2))
    assert gap(1e-6) <= printed
    assert gap(0.01) > theory.entropy_radius(mdp, 1.0, 0.9) > 0
