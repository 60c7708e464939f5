import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import dynpg_torch as dp
from dynpg_torch import exact


def dense(mdp):
    matrix = mdp.at(0).transitions.matrix
    matrix = matrix.toarray() if sparse.issparse(matrix) else matrix
    return matrix.reshape(mdp.states, mdp.actions, -1), mdp.at(0).rewards


def linear_values(mdp, actions):
    moves, rewards = dense(mdp)
    rows = np.arange(mdp.states), actions
    return np.linalg.solve(np.eye(mdp.states) - mdp.discount * moves[rows], rewards[rows])


def policy_iteration(mdp):
    moves, rewards = dense(mdp)
    values = linear_values(mdp, rewards.argmax(1))
    while True:
        better = linear_values(mdp, (rewards + mdp.discount * moves @ values).argmax(1))
        if (better - values).max() < 1e-13 * (1 + np.abs(values).max()) / (1 - mdp.discount):
            return better
        values = better


def model(kind, discount, seed, states=300):
    rng, rows = np.random.default_rng(seed), np.arange(states * 3)
    rewards = rng.normal(size=(states, 3))
    if kind == "dense":
        return dp.TabularMDP(rng.dirichlet(np.ones(states), (states, 3)), rewards, None, discount)
    if kind == "ring":
        to = (rows[:, None] // 3 + rows[:, None] % 3 + [-1, 0]) % states
    else:
        to = rng.integers(states, size=(len(rows), 1 if kind == "cycles" else 4))
    chances = rng.dirichlet(np.ones(to.shape[1]), len(rows))
    moves = sparse.coo_array(
        (chances.ravel(), (rows.repeat(to.shape[1]), to.ravel())), (len(rows), states)
    )
    ends = rng.random(states) < 0.02 if kind == "ending" else None
    return dp.TabularMDP(moves, rewards, None, discount, terminated=ends)


@pytest.mark.parametrize("kind", ["dense", "random", "ending", "ring", "cycles"])
@pytest.mark.parametrize(("discount", "tol"), [(0, 1e-8), (0.9, 1), (0.99, 1e-3), (0.9999, 1e-6)])
def test_the_error_bound_is_true_and_met(kind, discount, tol):
    mdp = model(kind, discount, seed=len(kind))
    solution, truth = dp.solve(mdp, tol), policy_iteration(mdp)
    moves, rewards = dense(mdp)
    slack = solution.error_bound + 1e-14 / (1 - discount) ** 2
    assert solution.error_bound <= tol
    assert np.abs(solution.values - truth).max() <= slack
    assert np.abs(solution.q_values - rewards - discount * moves @ truth).max() <= slack
    assert (truth - linear_values(mdp, solution.policy.act(np.arange(300)))).max() <= slack


def test_a_tolerance_below_rounding_ends_with_an_honest_bound():
    solution = dp.solve(model("ring", 0.999, 0), 1e-30)
    assert 1e-13 < solution.error_bound < 1e-7


@given(st.integers(0, 999))
def test_backward_induction_finds_the_best_of_all_policies(random_mdp, seed):
    mdp = random_mdp(seed, states=3, actions=2, horizon=2, discount=0.7)
    every = (np.reshape(choice, (2, 3)) for choice in itertools.product((0, 1), repeat=6))
    best = np.max([exact.policy_values(mdp, actions) for actions in every], axis=0)
    np.testing.assert_allclose(dp.solve(mdp).values, best)


@pytest.mark.parametrize("kind", ["dense", "random", "ending", "ring", "cycles"])
def test_values_and_occupancy_match_a_dense_solve(kind):
    mdp = model(kind, 0.999, 1)
    moves, rewards = dense(mdp)
    policy = np.random.default_rng(0).dirichlet(np.full(3, 0.1), 300)
    inverse = np.linalg.inv(np.eye(300) - 0.999 * np.einsum("sa,sat->st", policy, moves))
    expected = inverse @ (policy * rewards).sum(1)
    np.testing.assert_allclose(exact.policy_values(mdp, policy), expected, atol=1e-8)
    np.testing.assert_allclose(exact.occupancy(mdp, policy, initial=0), inverse[0], atol=1e-8)


@given(st.integers(0, 999))
def test_occupancy_weighs_rewards_to_the_value(random_mdp, seed):
    mdp = random_mdp(seed, horizon=4, discount=0.8)
    policy = np.random.default_rng(seed).dirichlet(np.ones(3), (4, 5))
    total = (exact.occupancy(mdp, policy)[..., None] * policy * mdp.at(0).rewards).sum()
    assert total == pytest.approx(dp.evaluate(mdp, policy).value)


def test_policies_that_do_not_fit_are_refused(random_mdp):
    mdp = random_mdp(horizon=3, action_mask=np.tile([True, True, False], (5, 1)))
    for policy, message in [
        (np.full(5, 2), "illegal action in state 0"),
        (np.full(5, 3), "from 0 to 2"),
        (np.ones((5, 3)), "sum to 1"),
        (dp.solve(random_mdp(horizon=2)).policy, "acts for 2 steps"),
        (dp.solve(random_mdp(states=6, horizon=3)).policy, "other spaces"),
    ]:
        with pytest.raises(ValueError, match=message):
            dp.evaluate(mdp, policy)


@given(st.integers(0, 999), st.sampled_from([0.02, 0.6]))
def test_skipping_actions_misses_none_with_masks_and_uneven_rows(seed, density):
    rng = np.random.default_rng(seed)
    moves = rng.random((210, 6, 210)) * (rng.random((210, 6, 210)) < density)
    moves[:, :, 0] += 0.01
    moves /= moves.sum(2, keepdims=True)
    rewards = np.where(rng.random((210, 6)) < 0.3, -np.inf, rng.normal(size=(210, 6)))
    rewards[:, 0] = 0
    solution = dp.solve(dp.TabularMDP(moves, rewards, discount=0.95), 1e-9)
    backed_up = (rewards + 0.95 * moves @ solution.values).max(1)
    np.testing.assert_allclose(backed_up, solution.values, rtol=0, atol=2e-9)


@pytest.mark.parametrize("density", [0.2, 1])
@pytest.mark.parametrize("discount", [0.9, 1])
def test_skipping_actions_leaves_backward_induction_exact(density, discount):
    rng = np.random.default_rng(0)
    moves = rng.random((300, 8, 300)) ** 9 * (rng.random((300, 8, 300)) < density)
    moves /= moves.sum(2, keepdims=True)
    rewards, values = rng.normal(size=(300, 8)) - 3, 9 * rng.normal(size=300)
    rewards[::3, 2] = -np.inf
    mdp = dp.TabularMDP(moves, rewards, 25, discount, terminal_rewards=values)
    solution = dp.solve(mdp)
    for t in reversed(range(25)):
        q = rewards + discount * moves @ values
        values = q.max(1)
        assert (solution.policy.act(np.arange(300), t) == q.argmax(1)).all()
    np.testing.assert_allclose(solution.values, values, rtol=0, atol=1e-11)
    np.testing.assert_allclose(solution.q_values, q, rtol=0, atol=1e-11)
