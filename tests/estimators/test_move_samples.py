import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import dynpg_torch as dp
from dynpg_torch.estimators.move_samples import MoveSamples
from dynpg_torch.estimators.tabular import Sampler
from dynpg_torch.kernels.bulk_draws import binomial, gamma

KEYS = np.random.default_rng(0).integers(2**63, size=20_000).astype(np.uint64)


@pytest.mark.parametrize(
    ("n", "p"), [(1, 0.3), (40, 0.5), (60, 0.45), (1000, 0.97), (10**9, 1e-8), (4**15, 1 / 3)]
)
def test_binomials_have_scipys_law(n, p):
    draws = np.array([binomial(key, n, p) for key in KEYS])
    places = np.unique(draws)
    found = np.sort(draws).searchsorted(places, side="right") / len(draws)
    assert abs(found - stats.binom.cdf(places, n, p)).max() < 1.95 / len(draws) ** 0.5


@pytest.mark.parametrize("shape", [0.5, 1.0, 7.5, 1e9])
def test_gammas_have_scipys_law(shape):
    assert stats.kstest([gamma(key, shape) for key in KEYS], stats.gamma(shape).cdf).pvalue > 1e-3


def test_bulk_draws_have_the_moments_of_single_steps():
    transitions, payouts = np.full((2, 1, 2), [0.25, 0.75]), np.full((2, 1, 2), [4.0, 0.0])
    mdp = dp.TabularMDP(transitions, payouts, discount=0.5, layout="SAS", reward_noise=2.0)
    samples, runs = MoveSamples(Sampler(mdp), 4000), np.arange(4000)
    for _ in range(2):
        samples.draw(runs, 10, seed=0)
    counts, means, scatter = samples.stats
    # A reward has mean 1 and variance 3 + 4, and each move has had 10 steps.
    assert (counts.sum(1) == 20).all()
    assert counts[:, 0].var() == pytest.approx(10 * 0.25 * 0.75, rel=0.08)
    assert means.mean() == pytest.approx(1, rel=0.03)
    assert means.var() == pytest.approx(0.7, rel=0.06)
    assert scatter.mean() == pytest.approx(9 * 7, rel=0.03)


@given(st.integers(0, 99), st.lists(st.integers(0, 10**6), min_size=1, max_size=3))
def test_every_step_is_counted_and_estimates_tend_to_the_model(random_mdp, seed, rounds):
    sampler = Sampler(random_mdp(seed, masked=True, discount=0.5, reward_noise=1.0))
    samples, runs = MoveSamples(sampler, 2), np.arange(2)
    for steps in (*rounds, 10**10):
        samples.draw(runs, steps, seed)
    assert (samples.stats.counts.sum(1) == sum(rounds) + 10**10).all()
    chances, rewards = samples.estimates(runs, shrink=False)
    assert abs(chances - sampler.chances).max() < 3e-4
    assert abs(rewards - sampler.listed(sampler.mdp.at(0).rewards)).max() < 3e-4


@pytest.mark.parametrize(("spread", "gain"), [(0.0, 0.05), (1.0, 0.8), (100.0, 1.01)])
def test_shrinking_lowers_the_error_of_many_noisy_arms(spread, gain):
    rewards = np.linspace(-spread, spread, 50)[None]
    bandit = dp.TabularMDP(np.ones((1, 50, 1)), rewards, 1, layout="SAS", reward_noise=2.0)
    samples, runs = MoveSamples(Sampler(bandit), 500), np.arange(500)
    samples.draw(runs, 200, seed=0)
    plain, shrunk = (samples.estimates(runs, shrink)[1] for shrink in (False, True))
    assert ((shrunk - rewards) ** 2).mean() < gain * ((plain - rewards) ** 2).mean()
    assert (plain.argmax(1) == shrunk.argmax(1)).all()
