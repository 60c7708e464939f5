import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

import dynpg_torch as dp
from dynpg_torch.kernels.ascent import ascend
from dynpg_torch.policies import Table, make_policy
from dynpg_torch.updates.batch import Batch, objective


@given(st.integers(0, 999), st.sampled_from([1, 7, 70]), st.sampled_from([0.01, 0.2, 3.0]))
def test_the_kernel_matches_autograd(seed, states, rate):
    rng = np.random.default_rng(seed)
    q, logits, rates = rng.random((states, 4)), rng.normal(size=(states, 4)), rng.random(states)
    q[:, 1:][rng.random((states, 3)) < 0.3] = -np.inf
    theta, legal = torch.tensor(logits, requires_grad=True), torch.tensor(q > -np.inf)
    weighted = torch.tensor(rate * rates[:, None] * q).where(legal, 0)
    for _ in range(140):
        value = (theta.masked_fill(~legal, -np.inf).softmax(1) * weighted).sum()
        theta.data += torch.autograd.grad(value, theta)[0]
    ascend(0, states, logits, q, rate * rates, 140)
    np.testing.assert_allclose(logits, theta.detach(), rtol=0, atol=1e-12)


@given(st.integers(0, 999))
def test_a_stage_gradient_matches_finite_differences(random_mdp, seed):
    mdp, rng = random_mdp(seed, masked=True, horizon=3, discount=0.9), np.random.default_rng(seed)
    policy = make_policy(mdp, Table(5, 3, horizon=3))
    logits = policy.network.logits.copy_(torch.tensor(rng.normal(size=(3, 5, 3))))
    values = np.zeros(5)
    for t in (2, 1, 0):
        q = dp.exact.q_values(mdp, values, t)
        values = dp.exact.expectation(dp.exact.policy_table(mdp, policy, t), q)
    batch = Batch(torch.arange(5), torch.tensor(q), 0, torch.tensor(mdp.initial))
    (gradient,) = torch.autograd.grad(objective(policy, batch), policy.network.weight)

    direction, ends = torch.tensor(rng.normal(size=(5, 3))), []
    for step in (1e-6, -2e-6):
        logits[0] += step * direction
        ends.append(dp.evaluate(mdp, policy, deterministic=False).value)
    assert abs((ends[0] - ends[1]) / 2e-6 - (gradient[:5] * direction).sum()) < 1e-8


def test_results_do_not_depend_on_the_number_of_threads(fit):
    mdp, found = dp.catalogue.garnet(states=20_000, horizon=3), []
    for threads in (2, 1):
        torch.set_num_threads(threads)
        model = fit(dp.DynPG(mdp, preset="paper", steps=5))
        found.append((model.policy.network.weight, dp.solve(mdp).values))
    assert torch.equal(found[0][0], found[1][0])
    np.testing.assert_array_equal(found[0][1], found[1][1])
