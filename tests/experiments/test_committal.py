import math

import numpy as np
import pytest
from scipy import special


def dynpg_by_hand(discount, runs=10_000):
    """Both measures for the published DynPG. Only the logits of state 2 bear on the gap."""
    rng, spent = np.random.default_rng(0), np.zeros(runs)
    ever, held = np.zeros((2, runs), bool)
    worth = discount * np.array([-0.3, 0, 1.25 * (1 + discount)])
    for h in range(8):
        reach, logits = (1 - discount ** (h + 1)) / (1 - discount), np.zeros((runs, 3))
        policy = special.softmax(logits, 1)
        for _ in range(math.ceil(45 * reach) if spent.min() < 1200 else 0):
            start = rng.integers(4, size=runs)  # states 1, 2, 4 and 5
            action = (rng.random((runs, 1)) > policy.cumsum(1)[:, :2]).sum(1)
            length = np.where(start == 1, np.array([2, 1, 3])[action], 1 + (start == 2))
            spent += np.minimum(length, h + 1)
            rows = np.flatnonzero((start == 1) & (spent <= 1200))
            z, taken = rng.normal(size=(2, len(rows))), action[rows]
            good = 1.25 * (1 + z[0]) + (h > 1) * discount * 1.25 * (1 + z[1])
            gain = (h > 0) * discount * np.choose(taken, [10 * z[0] - 0.3, 0, good])
            logits[rows] += 2 / reach * gain[:, None] * (np.eye(3)[taken] - policy[rows])
            policy[rows] = special.softmax(logits[rows], 1)
            solved = (worth[2] - policy @ worth) / 4 < 0.01
            ever |= solved
        held = np.where(spent < 1200, solved, held)
    return {"published": ever.mean(), "in_hand": held.mean()}


def test_quick_form(quick):
    results = quick("committal")

    def near(share):
        return pytest.approx(share, abs=3 * (share * (1 - share) / results["runs"]) ** 0.5)

    for discount, found in results["success"].items():
        expected = dynpg_by_hand(float(discount))
        assert found["DynPG"] == {measure: near(share) for measure, share in expected.items()}
        assert found["PG"] == {"published": near(0.78), "in_hand": near(0.75)}
        assert found["DynPG"]["published"] > 0.95 and found["DynPG"]["in_hand"] == near(0.64)
        assert found["default DynPG"]["in_hand"] > 0.98
