import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import dynpg_torch as dp
from dynpg_torch.problems.models import Outcomes


def arrays(seed=0, states=4, actions=3):
    rng = np.random.default_rng(seed)
    moves = rng.dirichlet(np.ones(states), (states, actions))
    return moves, rng.normal(size=(states, actions, states))


def values(*args, **options):
    return dp.solve(dp.TabularMDP(*args, **{"discount": 0.9, **options})).values


@given(st.integers(0, 999), st.integers(1, 5), st.integers(1, 5))
def test_every_layout_gives_the_same_answer(seed, states, actions):
    moves, pay = arrays(seed, states, actions)
    means = (moves * pay).sum(2)
    expected = np.zeros(states)
    for _ in range(400):
        expected = (means + 0.9 * moves @ expected).max(1)
    square = states == actions
    by_action = moves.swapaxes(0, 1)
    flat = sparse.csr_matrix(moves.reshape(-1, states))
    for transitions, rewards, layout in [
        (moves, means, "SAS" if square else None),
        (moves.tolist(), pay, "quantecon"),
        (torch.tensor(moves), torch.tensor(means), "sas"),
        (by_action, means, "ASS" if square else None),
        (by_action, pay.swapaxes(0, 1), "pymdptoolbox"),
        ([sparse.csr_matrix(m) for m in by_action], means, None),
        (
            [sparse.csr_array(m) for m in by_action],
            [*map(sparse.csr_array, pay.swapaxes(0, 1))],
            None,
        ),
        (flat, means.ravel(), None),
        (flat.tocoo(), sparse.csr_array(pay.reshape(-1, states)), None),
        (torch.tensor(moves.reshape(-1, states)).to_sparse(), means, None),
    ]:
        np.testing.assert_allclose(values(transitions, rewards, layout=layout), expected, atol=1e-8)


def test_a_cube_needs_its_layout():
    with pytest.raises(ValueError, match='layout="SAS"'):
        values(*arrays(states=3, actions=3))


@pytest.mark.parametrize("row", [np.full(9, 1 / 9), np.full(10, 0.1, np.float32)])
def test_rows_that_sum_to_one_but_for_rounding(row):
    n = len(row)
    np.testing.assert_allclose(values(np.tile(row, (n, 2, 1)), np.ones(n)), 10, atol=1e-12)


@pytest.mark.parametrize("store", [np.asarray, lambda m: sparse.csr_array(m.reshape(-1, 3))])
@pytest.mark.parametrize("row", [(0.45, 0.9, 0.45), (1.5, -0.5, 0), (np.nan, 1, 0), (0, 0, 0)])
def test_a_bad_row_is_named(store, row):
    moves = arrays(states=3, actions=2)[0]
    moves[2, 1] = row
    with pytest.raises(ValueError, match="state 2, action 1"):
        values(store(moves), np.zeros(3))


@pytest.mark.parametrize("shape", [(4,), (4, 3), (4, 3, 4)])
def test_zero_rewards_have_value_zero(shape, fit):
    mdp = dp.TabularMDP(arrays()[0], np.zeros(shape), discount=0.9)
    assert not dp.solve(mdp).values.any()
    assert dp.evaluate(mdp, fit(dp.DynPG(mdp)).policy).value == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"discount": 1.0}, "needs a horizon"),
        ({"discount": 1.5}, "from 0 to 1"),
        ({"horizon": 0}, "at least 1"),
        ({"horizon": 2.5}, "whole number"),
        ({"initial": [0.5, 0.5, 0.5, 0]}, "sum to 1"),
        ({"initial": 7}, "not one of the model's states"),
        ({"layout": "ssa"}, "layout is"),
        ({"terminal_rewards": np.ones(4)}, "give a horizon"),
        ({"reward_noise": -1}, "at least 0"),
        ({"action_mask": np.ones((3, 4))}, "action_mask must"),
        ({"action_mask": np.arange(12).reshape(4, 3) > 2}, "Every action is illegal in state 0"),
        ({"state_names": list("aabc")}, "4 different names"),
        ({"rewards": np.ones((3, 4))}, "4 states and 3 actions"),
        ({"rewards": [0, np.nan, 0, 0], "state_names": list("abcd")}, "state 'b', action 0"),
        ({"rewards": lambda t: np.ones(4)}, "needs a horizon"),
        ({"rewards": np.ones((6, 4, 3)), "horizon": 5}, "6 time steps"),
    ],
)
def test_bad_arguments_are_explained(options, message):
    with pytest.raises(ValueError, match=message):
        dp.TabularMDP(arrays()[0], **{"rewards": np.ones(4), "discount": 0.9, **options})


def test_inputs_are_copied_and_left_alone():
    moves, pay = arrays()
    moves = sparse.csr_array(moves.reshape(-1, 4) * (1 + 1e-7))
    before = moves.copy()
    mdp = dp.TabularMDP(moves, pay, discount=0.9)
    assert (moves != before).nnz == 0
    expected = dp.solve(mdp).values
    moves.data[:], pay[:] = 0, 0
    np.testing.assert_array_equal(dp.solve(mdp).values, expected)


def test_time_varying_model_with_terminal_rewards():
    rng = np.random.default_rng(0)
    moves = rng.dirichlet(np.ones(4), (5, 4, 3))
    rewards, mask, last = rng.normal(size=(5, 4, 3)), rng.random((5, 4, 3)) < 0.6, rng.random(4)
    mask[..., 0] = True
    expected = last
    for t in reversed(range(5)):
        expected = np.where(mask[t], rewards[t] + 0.9 * moves[t] @ expected, -np.inf).max(1)
    for form in (moves, moves.__getitem__, [sparse.csr_array(m.reshape(-1, 4)) for m in moves]):
        found = values(form, rewards, horizon=5, action_mask=mask, terminal_rewards=last)
        np.testing.assert_allclose(found, expected)


def test_the_simulator_agrees_with_the_model():
    moves, pay = arrays()
    mdp = dp.TabularMDP(
        moves,
        pay,
        horizon=3,
        discount=0.8,
        initial=[0.1, 0.2, 0.7, 0],
        terminal_rewards=[5, 0, -3, 1],
        reward_noise=0.5,
        terminated=[False, False, False, True],
        state_names=range(10, 14),
        action_names=range(2, 5),
    )
    solution, generator, n = dp.solve(mdp), torch.Generator().manual_seed(0), 100_000
    state, alive, total = mdp.reset(n, generator), torch.ones(n), torch.zeros(n)
    for t in range(3):
        state, reward, ended = mdp.step(state, solution.policy.act(state, t), t, generator)
        total, alive = total + 0.8**t * alive * reward, alive * ~ended
    assert abs(total.mean() - solution.value) < 4 * total.std() / n**0.5


def test_a_large_sparse_model_stays_sparse():
    states = 100_000
    rows = np.arange(2 * states)
    moves = sparse.csr_array((np.ones(len(rows)), (rows, (rows // 2 + rows % 2) % states)))
    tracemalloc.start()
    solution = dp.solve(dp.TabularMDP(moves, np.arange(states) % 2, discount=0.5))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(solution.values[:2], [1, 2], atol=1e-8)
    assert peak < 200e6


def test_a_model_past_the_memory_limit_is_refused():
    huge = np.broadcast_to(1e-6, (10**6, 2, 10**6))
    with pytest.raises(ValueError, match="GB of memory.*sparse"):
        dp.TabularMDP(huge, 0, discount=0.9)


def test_listed_outcomes_may_repeat_a_successor():
    outcomes = Outcomes(*np.array([[0, 0, 0, 0.5, 2], [0, 0, 0, 0.5, 4], [0, 2, 0, 1, 1]]).T)
    mdp = dp.TabularMDP(outcomes, None, discount=0.5)
    np.testing.assert_allclose(dp.solve(mdp).q_values, [[6, -np.inf, 4]])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "CartPole-v1", "no transition table"),
        (lambda: "Nowhere-v0", "cannot make"),
        (lambda: "CliffWalking-v1", "no time limit"),
        (lambda: gym.make("Taxi-v4", fickle_passenger=True), "fickle_passenger"),
        (lambda: gym.wrappers.ClipReward(gym.make("Taxi-v4"), -1, 1), "ClipReward"),
    ],
)
def test_an_environment_whose_table_would_mislead_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        dp.TabularMDP.from_gymnasium(make())
