import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

import dynpg_torch as dp
from dynpg_torch import exact


def test_one_state_has_a_closed_form():
    rewards = np.array([[1.0, 0.0, -np.inf]])
    mdp = dp.TabularMDP(np.ones((1, 3, 1)), rewards, discount=0.9)
    solution = exact.solve_regularised(mdp, 0.5)
    assert solution.value == pytest.approx(0.5 * np.log(np.exp(2) + 1) / 0.1, abs=1e-12)
    np.testing.assert_allclose(solution.policy(0).probs, special.softmax(2 * rewards[0]))


@given(st.integers(0, 99), st.sampled_from([1e-4, 0.1, 30]), st.sampled_from([None, 1, 4]))
def test_the_optimum_matches_soft_value_iteration(random_mdp, seed, entropy, horizon):
    mdp = random_mdp(seed, masked=True, discount=0.7, horizon=horizon)
    values = np.zeros(mdp.states)
    for _ in range(horizon or 120):
        q = exact.q_values(mdp, values)
        values = entropy * special.logsumexp(q / entropy, 1)
    solution = exact.solve_regularised(mdp, entropy)
    np.testing.assert_allclose(solution.values, values, rtol=1e-12)
    np.testing.assert_allclose(solution.q_values, q, rtol=1e-12)
    tables = np.stack([exact.policy_table(mdp, solution.policy, t) for t in range(horizon or 1)])
    np.testing.assert_allclose(exact.regularised_values(mdp, tables, entropy)[1][0], values)
    assert solution.error_bound < 1e-10


def test_a_weight_of_zero_is_refused(random_mdp):
    with pytest.raises(ValueError, match="use solve"):
        exact.solve_regularised(random_mdp(discount=0.5), 0)
