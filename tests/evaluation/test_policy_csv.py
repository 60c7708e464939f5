import csv
from pathlib import Path

import numpy as np
import pytest

import dynpg_torch as dp
from dynpg_torch.policies import make_network, make_policy


def written(policy, mdp, **options):
    dp.policy_to_csv(policy, mdp, "p.csv", **options)
    with open("p.csv", encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def forest(**options):
    moves = [[[0.1, 0.9, 0], [0.1, 0, 0.9], [0.1, 0, 0.9]], [[1, 0, 0]] * 3]
    return dp.TabularMDP(moves, [[0, 0], [0, 1], [4, 2]], discount=0.9, **options)


def test_a_stationary_policy_has_a_row_for_each_state():
    mdp = forest(state_names=["young", 'so, "so"', "âgé"], action_names=["wait", "cut"])
    rows = written(dp.solve(mdp).policy, mdp)
    assert rows == [["state", "action"], *([name, "wait"] for name in mdp.state_names)]
    assert Path("p.csv").read_bytes().startswith(b"\xef\xbb\xbf")


def test_a_timed_policy_has_a_row_for_each_step_and_state():
    mdp = forest(horizon=2, state_names=range(-1, 2), action_names=range(1, 3))
    rows = written(dp.solve(mdp).policy, mdp)
    assert Path("p.csv").read_bytes().startswith(b"t,state,action\n")
    # The middle state is cut only at the last step.
    assert [",".join(row) for row in rows[1:]] == (
        ["0,-1,1", "0,0,1", "0,1,1", "1,-1,1", "1,0,2", "1,1,1"]
    )


def test_probabilities_leave_out_illegal_actions(random_mdp):
    mdp = random_mdp(masked=True, discount=0.9)
    rows = written(make_policy(mdp, make_network(mdp, "mlp")), mdp, deterministic=False)
    table = np.zeros((5, 3))
    for state, action, probability in rows[1:]:
        table[int(state), int(action)] = float(probability)
    assert len(rows) == 1 + mdp.legal.sum()
    np.testing.assert_allclose(table, mdp.legal / mdp.legal.sum(1, keepdims=True))


@pytest.mark.parametrize(
    ("name", "cell"),
    [(name, f"'{name}") for name in ("=A1", " +1+1", "-A1", "@SUM(1)", "\tx", "007", "1-2", "1e5")]
    + [("a;=A1", "a;'=A1"), ("-1", "-1"), ("0.5", "0.5"), ("a-b", "a-b")],
)
def test_names_stay_text_in_a_spreadsheet(name, cell):
    mdp = forest(state_names=[name, "b", "c"], action_names=[name, "cut"])
    assert written(dp.solve(mdp).policy, mdp)[1] == [cell, cell]


def test_another_problems_policy_is_refused(random_mdp):
    with pytest.raises(ValueError, match="other spaces"):
        written(dp.solve(forest()).policy, random_mdp(discount=0.9))
    assert not Path("p.csv").exists()
