import math

import numpy as np
import pytest

import dynpg_torch as dp
from dynpg_torch import theory
from dynpg_torch.cli.plan import describe


def arms(rewards=(1.0, 0.0), **criterion):
    return dp.TabularMDP(np.ones((1, len(rewards), 1)), np.array([rewards]), **criterion)


def test_the_discounted_formulas_by_hand():
    mdp = arms(discount=0.5)
    assert theory.pg_step_size(mdp) == pytest.approx(0.25 / 1.5)
    assert theory.pg_steps(mdp, 1.0) == 16 * 1.5 * 4 * 16
    assert theory.npg_step_size(mdp) == pytest.approx(0.5 * math.log(2))
    assert theory.npg_steps(mdp, 0.5) == 24
    assert theory.hpmd_bound(mdp, 3, 1.0) == pytest.approx((1 + 8 * math.log(2)) / 8)
    assert theory.hpmd_bound(mdp, theory.hpmd_steps(mdp, 1e-3)) == pytest.approx(7.5e-4, rel=0.33)
    assert theory.hpmd_local_rate(mdp, 1) == pytest.approx(math.exp(-4))
    assert theory.sampled_hpmd_rollouts(mdp, 1) == (4, math.ceil(32 * (1 + math.log(4))))
    steps = theory.sampled_hpmd_steps(mdp, 0.1)
    assert theory.sampled_hpmd_bound(mdp, steps) <= 0.1 < theory.sampled_hpmd_bound(mdp, steps - 1)


def test_the_discounted_horizons_and_step_sizes():
    mdp = arms(discount=0.9)
    stack, last = (theory.dynpg_schedule(mdp, 0.1, stationary=s) for s in (False, True))
    assert len(stack.steps) == math.ceil(math.log(0.1 * 0.1 / 2, 0.9))
    assert len(last.steps) == math.ceil(math.log(0.01 * 0.1 / 6, 0.9)) + 1
    assert stack.errors @ 0.9 ** np.arange(len(stack.steps))[::-1] == pytest.approx(0.05)
    assert stack.step_sizes[:2] == pytest.approx([1 / 2, 1 / 3.8])


def test_the_finite_formulas_by_hand():
    mdp = arms(horizon=2)
    assert theory.simpg_step_size(mdp) == 1 / 20
    assert theory.simpg_steps(mdp, 0.5) == 10 * 32 * 4 * 2
    simultaneous = theory.sampled_simpg_schedule(mdp, 0.5, 0.5)
    root = 21 * 32 * 16
    assert (simultaneous.steps, simultaneous.step_sizes) == ([root**2], [1 / (20 * root)])
    assert simultaneous.batch_sizes == pytest.approx([160.0 * root**6])
    dynamic, roots = theory.sampled_dynpg_schedule(mdp, 0.5, 0.5), np.array([768.0, 1536.0])
    assert dynamic.steps == pytest.approx(roots**2)
    assert dynamic.step_sizes == pytest.approx(1 / (np.array([2, 4]) * roots))
    assert dynamic.trajectories == pytest.approx((320 * roots**8).sum())


def test_the_action_gap_ignores_ties_and_illegal_actions():
    mdp = arms((0.3, 0.1 + 0.2, 0.05, -np.inf), discount=0.999)
    assert theory.action_gap(mdp) == pytest.approx(0.25)
    assert theory.uniform_optimal_policy(mdp).tolist() == [[0.5, 0.5, 0, 0]]
    assert theory.action_gap(arms((1.0, 1.0), horizon=3)) == math.inf
    assert theory.action_gap(dp.catalogue.dice()) == pytest.approx(5 - 4.944444, abs=1e-6)


def test_the_mismatch_of_a_sink():
    sink = dp.TabularMDP(np.tile([0.0, 1.0], (2, 3, 1)), np.zeros((2, 3)), discount=0.9)
    assert theory.mismatch(sink) == pytest.approx(1.9)
    assert theory.mismatch(sink, mu=0) == math.inf


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: theory.pg_step_size(arms(horizon=2)), "a discount and no horizon"),
        (lambda: theory.simpg_step_size(arms(discount=0.5)), "with a horizon"),
        (lambda: theory.dynpg_schedule(arms(horizon=2), 0), "above 0"),
        (lambda: theory.dynpg_schedule(dp.catalogue.dice(), 1, mu=np.eye(7)[0]), "every state"),
        (lambda: theory.sampled_dynpg_schedule(arms(horizon=2), 1, 2), "delta"),
    ],
)
def test_a_theorem_refuses_what_it_does_not_cover(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_plan_prints_each_theorem():
    finite = describe(dp.catalogue.dice(), 0.12)
    assert "420,000" in finite and all(n in finite for n in ("4.15", "4.24", "4.30", "4.36"))
    for discount in (0.0, 0.999):
        discounted = describe(arms(discount=discount), 1e-3)
        assert all(n in discounted for n in ("3.21", "5.22", "5.24", "5.27", "HPMD"))
