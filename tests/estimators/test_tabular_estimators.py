"""Sampled tabular estimators against finite differences of exact values."""

import numpy as np
import pytest
import torch
from scipy import special

import dynpg_torch as dp
from dynpg_torch.estimators.tabular import Sampler
from dynpg_torch.kernels.sampled_ascent import _exp

RUNS, DISCOUNT = 400, 0.6
LOGITS = np.random.default_rng(3).normal(size=(5, 3))
MU = np.array([0.4, 0.3, 0.1, 0.1, 0.1])


class Recorder(torch.optim.SGD):
    """Keeps the gradients and never moves."""

    def __init__(self, parameters, seen):
        super().__init__(parameters, 0.0)
        self.seen = seen

    def step(self):
        self.seen.append(-self.param_groups[0]["params"][0].grad.numpy().copy())


def sampled_gradients(fit, name, mdp, **options):
    """One gradient a run and stage: [stages, runs, tables, S, A]."""
    seen = []
    options = {"preset": "paper", "steps": 1, "batch_size": 500, "runs": RUNS, **options}
    algorithm = getattr(dp, name)
    fit(
        algorithm(
            mdp, optimizer=lambda p: Recorder(p, seen), initial_logits=LOGITS, mu=MU, **options
        )
    )
    return Sampler(mdp).table(np.stack(seen), 0.0)


def softmax(mdp, logits):
    legal = True if mdp.legal is None else mdp.legal
    return special.softmax(np.where(legal, logits, -np.inf), -1)


def differences(mdp, entropy=0.0, at=0):
    """The gradient [T, S, A] of the mu-averaged value at time `at`."""
    logits = np.tile(LOGITS, (mdp.horizon or 1, 1, 1))
    gradient = np.zeros(logits.shape)
    for cell in np.ndindex(logits.shape):
        for sign in (1, -1):
            moved = logits.copy()
            moved[cell] += sign * 1e-5
            values = dp.exact.regularised_values(mdp, softmax(mdp, moved), entropy)[1]
            gradient[cell] += sign * (MU @ values[at]) / 2e-5
    return gradient


def agrees(samples, truth):
    error = samples.std(0) / len(samples) ** 0.5
    return bool((abs(samples.mean(0) - truth) <= 4.5 * error + 1e-8).all())


def rich_mdp(horizon=3):
    """Time-varying transitions, rewards and masks, with endings, noise and terminal rewards."""
    rng = np.random.default_rng(0)
    mask = rng.random((horizon, 5, 3)) < 0.7
    mask[..., 0] |= ~mask.any(-1)
    return dp.TabularMDP(
        rng.dirichlet(np.ones(5), (horizon, 5, 3)),
        rng.normal(size=(horizon, 5, 3, 5)),
        horizon,
        0.8,
        action_mask=mask,
        layout="SAS",
        terminal_rewards=3 * rng.normal(size=5),
        reward_noise=0.5,
        terminated=np.arange(5) == 4,
    )


def printed_gradients(mdp, geometric):
    """Equation (3.10) as printed, or (3.11) with times that start at 1: [runs, S, A]."""
    n, length, generator = 40_000, 40, torch.Generator().manual_seed(0)
    rng, policy = np.random.default_rng(0), softmax(mdp, LOGITS)
    state, scores, rewards = torch.from_numpy(rng.choice(5, n, p=MU)), [], []
    for _ in range(length):
        action = torch.multinomial(torch.from_numpy(policy)[state], 1, generator=generator)[:, 0]
        scores.append((state.numpy(), np.eye(3)[action] - policy[state]))
        state, reward, _ = mdp.step(state, action, 0, generator)
        rewards.append(reward.numpy())
    t, gradients = np.arange(length)[:, None], np.zeros((n, 5, 3))
    weights = DISCOUNT**t * (DISCOUNT**t * rewards).sum(0)
    if geometric:
        first, more = rng.geometric(1 - DISCOUNT, n), rng.geometric(1 - DISCOUNT**0.5, n)
        summed = (t >= first) & (t <= first + more)
        weights = (t == first) * (summed * DISCOUNT ** ((t - first) / 2) * rewards).sum(0)
        weights /= 1 - DISCOUNT
    for (states, score), weight in zip(scores, weights, strict=True):
        gradients[np.arange(n), states] += score * weight[:, None]
    return gradients


@pytest.mark.parametrize("estimator", ["truncated", "geometric"])
def test_pg_is_unbiased_where_its_printed_form_is_not(estimator, fit, random_mdp):
    plain = random_mdp(discount=DISCOUNT).at(0)
    # Centred rewards keep the noise well below either bias.
    cube, rewards = plain.transitions.matrix.reshape(5, 3, 5), plain.rewards - plain.rewards.mean()
    mdp = dp.TabularMDP(cube, rewards, discount=DISCOUNT, layout="SAS")
    options = {"truncation": 40} if estimator == "truncated" else {}
    truth = differences(mdp)[0]
    assert agrees(sampled_gradients(fit, "PG", mdp, estimator=estimator, **options)[0, :, 0], truth)
    assert not agrees(printed_gradients(mdp, estimator == "geometric"), truth)


@pytest.mark.parametrize("estimator", ["truncated", "geometric"])
def test_pg_with_entropy_is_unbiased(estimator, fit, random_mdp):
    mdp = random_mdp(discount=DISCOUNT, masked=True, reward_noise=0.3)
    samples = sampled_gradients(fit, "PG", mdp, estimator=estimator, entropy=0.5)[0]
    assert agrees(samples, differences(mdp, 0.5))
    assert not agrees(samples, differences(mdp))


def test_a_baseline_adds_no_bias_and_removes_the_noise_of_an_offset(fit, random_mdp):
    plain = random_mdp(discount=DISCOUNT)
    cube = plain.at(0).transitions.matrix.reshape(5, 3, 5)
    mdp = dp.TabularMDP(cube, plain.at(0).rewards + 1, discount=DISCOUNT, layout="SAS")
    options = {"steps": 2, "batch_size": 200, "truncation": 30}
    based = sampled_gradients(fit, "PG", mdp, preset=None, **options)[1]
    assert agrees(based, differences(mdp))
    assert based.std(0).sum() < sampled_gradients(fit, "PG", mdp, **options)[1].std(0).sum() / 4


def test_simpg_is_unbiased(fit):
    mdp = rich_mdp()
    assert agrees(sampled_gradients(fit, "SimPG", mdp)[0, :, ::-1], differences(mdp))


@pytest.mark.parametrize("name", ["DynPG", "DynAC"])
def test_each_stage_is_unbiased(name, fit):
    mdp = rich_mdp()
    for stage, samples in enumerate(sampled_gradients(fit, name, mdp)):
        assert agrees(samples[:, 0], differences(mdp, at=2 - stage)[2 - stage])


@pytest.mark.parametrize("name", ["NPG", "DynNPG"])
def test_a_natural_step_adds_the_advantage(name, fit, random_mdp):
    mdp = random_mdp(masked=True, **({"discount": 0.3} if name == "NPG" else {"horizon": 1}))
    options = {"lr": 0.7, "steps": 1, "batch_size": 20_000, "initial_logits": LOGITS}
    policy = fit(getattr(dp, name)(mdp, gradient="sampled", **options)).policy
    q = dp.exact.regularised_values(mdp, softmax(mdp, LOGITS)[None])[0][0]
    expected = softmax(mdp, LOGITS + 0.7 * q)
    assert dp.exact.policy_table(mdp, policy) == pytest.approx(expected, abs=1e-3)


def test_the_kernel_step_is_autograds(fit):
    rewards, logits = np.linspace(1, 2, 40)[None], np.sin(np.arange(40.0))[None]
    bandit = dp.TabularMDP(np.ones((1, 40, 1)), rewards, horizon=1, layout="SAS")
    model = fit(dp.DynPG(bandit, preset="paper", lr=0.3, steps=1, initial_logits=logits, runs=20))
    for policy in model.policies:
        theta, after = torch.tensor(logits[0], requires_grad=True), policy(0, 0).probs
        action = int((after.log() - theta).argmax())
        (theta.log_softmax(0)[action] * rewards[0, action]).backward()
        torch.testing.assert_close(after, (theta + 0.3 * theta.grad).softmax(0), rtol=1e-13, atol=0)


def test_the_kernels_exponential_is_exact_to_rounding():
    points = -np.geomspace(1e-12, 700, 500)
    assert [*map(_exp, points)] == pytest.approx(np.exp(points), rel=5e-16, abs=0)
    assert (_exp(0.0), _exp(-1e4), _exp(-np.inf)) == (1, 0, 0)


def test_monte_carlo_q_matches_the_exact_one():
    mdp = dp.catalogue.gridworld(3, discount=0.7)
    policy = np.random.default_rng(0).dirichlet(np.ones(4), 9)
    q, steps = Sampler(mdp).q(policy, 3000, 30, seed=1)
    assert q == pytest.approx(dp.exact.q_values(mdp, dp.exact.policy_values(mdp, policy)), abs=0.06)
    assert 36 * 3000 < steps < 36 * 3000 * 30


@pytest.mark.parametrize("name", ["DynPG", "DynAC", "SimPG"])
@pytest.mark.parametrize("options", [{}, {"batch_size": 16, "steps": 3000}])
def test_a_time_varying_model_is_learned_and_its_masks_hold(name, options, fit):
    mdp = rich_mdp()
    model = fit(getattr(dp, name)(mdp, gradient="sampled", **options))
    assert dp.evaluate(mdp, model.policy).gap < 0.02
    assert model.history[-1]["gap"] == pytest.approx(dp.evaluate(mdp, model.policy, False).gap)
    for t in range(3):
        assert not model.policy(torch.arange(5), t).probs[~torch.tensor(mdp.legal[t])].any()
