import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dynpg_torch as dp


def test_dice_has_the_published_values():
    assert dp.solve(dp.catalogue.dice()).values == pytest.approx(
        [4.94444] * 4 + [5, 6, 0], abs=1e-5
    )


def test_committal_values_and_actions():
    mdp = dp.catalogue.committal(discount=0.9)
    assert dp.solve(mdp).values == pytest.approx([0, -0.3, 0.9 * 2.375, 0, 2.375, 1.25, 0])
    assert mdp.legal.sum(1).tolist() == [1, 300, 3, 1, 5, 5, 1]


def test_without_slips_the_grid_costs_the_distance_and_has_ties():
    solution = dp.solve(dp.catalogue.tied_gridworld(4, horizon=10))
    assert solution.values.reshape(4, 4) == pytest.approx(np.indices((4, 4)).sum(0) - 6)
    assert solution.q_values[0].tolist() == [-7, -6, -6, -7]


def test_slips_go_sideways_and_walls_hold():
    matrix = dp.catalogue.gridworld(3, slip=0.2).at(0).transitions.matrix.toarray().reshape(9, 4, 9)
    assert matrix[4, 0, [1, 3, 5]] == pytest.approx([0.8, 0.1, 0.1])
    assert matrix[0, 0, [0, 1]] == pytest.approx([0.9, 0.1])


@given(st.integers(1, 60), st.integers(1, 4), st.floats(0, 1), st.integers(0, 99))
def test_each_garnet_move_has_its_number_of_successors(states, actions, share, seed):
    successors = max(1, round(share * states))
    mdp = dp.catalogue.garnet(states, actions, successors, seed=seed)
    matrix = mdp.at(0).transitions.listed.matrix.toarray()
    assert ((matrix > 0).sum(1) == successors).all()
    assert (
        mdp.signature() == dp.catalogue.garnet(states, actions, successors, seed=seed).signature()
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("dice", {"faces": 0}),
        ("gridworld", {"slip": 2}),
        ("gridworld", {"size": 10**6}),
        ("garnet", {"successors": 101}),
        ("garnet", {"states": 10**12}),
        ("stalling_chain", {"length": 0}),
    ],
)
def test_bad_sizes_are_refused(name, options):
    with pytest.raises(ValueError):
        getattr(dp.catalogue, name)(**options)


@pytest.mark.parametrize(("horizon", "discount"), [(None, 0.8), (9, 1.0), (9, 0.8)])
def test_the_chains_gamble_is_worth_a_growing_share_of_advancing(horizon, discount):
    q = dp.solve(dp.catalogue.stalling_chain(horizon, discount)).q_values
    times = np.arange(horizon or 500)
    assert q[1:, 0] == pytest.approx([(discount ** times[s:]).sum() for s in range(1, 6)])
    assert q[1:, 1] / q[1:, 0] == pytest.approx(np.arange(7, 12) / 12)
    assert not q[1:, 2:].any()
