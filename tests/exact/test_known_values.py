"""Published optima, reached both by `solve` and by training."""

import numpy as np
import pytest
from scipy.stats import poisson

import dynpg_torch as dp


def forest(**options):
    wait = [[0.1, 0.9, 0], [0.1, 0, 0.9], [0.1, 0, 0.9]]
    return dp.TabularMDP([wait, [[1, 0, 0]] * 3], [[0, 0], [0, 1], [4, 2]], discount=0.9, **options)


def puterman():
    moves = [[[0.5, 0.5], [0, 1]], [[0, 1], [0, 0]]]
    return dp.TabularMDP(moves, [[5, 10], [-1, -np.inf]], discount=0.95, layout="SAS")


def gambler():
    moves, legal = np.zeros((101, 51, 101)), np.zeros((101, 51), bool)
    for capital in range(101):
        for stake in range(min(capital, 100 - capital) + 1):
            legal[capital, stake] = True
            moves[capital, stake, capital + stake] += 0.4
            moves[capital, stake, capital - stake] += 0.6
    return dp.TabularMDP(moves, 0, 200, action_mask=legal, terminal_rewards=np.arange(101) == 100)


def car_rental():
    def site(requests, returns):
        chances, income = np.zeros((21, 21)), np.zeros(21)
        asked, back = poisson.pmf(range(60), requests), poisson.pmf(range(60), returns)
        for cars in range(21):
            rented = np.minimum(np.arange(60), cars)
            income[cars] = 10 * asked @ rented
            after = np.minimum(cars - rented[:, None] + np.arange(60), 20)
            np.add.at(chances[cars], after, np.outer(asked, back))
        return chances, income

    (first, earn_first), (second, earn_second) = site(3, 3), site(4, 2)
    moves, rewards = np.zeros((441, 11, 441)), np.full((441, 11), -np.inf)
    for state, action in np.ndindex(441, 11):
        (a, b), moved = divmod(state, 21), action - 5
        if -b <= moved <= a:
            a, b = min(a - moved, 20), min(b + moved, 20)
            moves[state, action] = np.outer(first[a], second[b]).ravel()
            rewards[state, action] = earn_first[a] + earn_second[b] - 2 * abs(moved)
    return dp.TabularMDP(moves, rewards, discount=0.9)


@pytest.mark.parametrize(
    ("make", "states", "expected", "digits"),
    [
        (forest, [0, 1, 2], [26.244, 29.484, 33.484], 3),
        (lambda: forest(horizon=3), [0, 1, 2], [2.6973, 5.9373, 9.9373], 4),
        (puterman, [0, 1], [-8.5714, -20], 4),
        (gambler, [25, 50, 75], [0.16, 0.4, 0.64], 8),
        (car_rental, [0, 440], [421.414, 636.990], 3),
    ],
)
def test_textbook_problems(make, states, expected, digits, fit):
    mdp = make()
    for found in (dp.solve(mdp).values, dp.exact.policy_values(mdp, fit(dp.DynPG(mdp)).policy)):
        np.testing.assert_allclose(found[states], expected, rtol=0, atol=0.5 * 10**-digits)


@pytest.mark.parametrize(
    ("name", "horizon", "expected"),
    [
        ("FrozenLake-v1", None, 0.744190),
        ("FrozenLake8x8-v1", None, 0.913220),
        ("CliffWalking-v1", 100, -13),
        ("Taxi-v4", None, 7.93),
        ("Taxi-v4", 5000, 7.93),
    ],
)
def test_gymnasium_problems(name, horizon, expected, fit):
    mdp = dp.TabularMDP.from_gymnasium(name, horizon)
    assert dp.solve(mdp).value == pytest.approx(expected, abs=1e-6)
    model = fit(dp.DynPG(mdp))
    for deterministic in (True, False):
        result = dp.evaluate(mdp, model.policy, deterministic)
        assert result.value == pytest.approx(expected, abs=1e-6)
        assert result.gap <= model.error_bound < 1e-6
