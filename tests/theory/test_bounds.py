"""The theorems' promises, on random MDPs."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dynpg_torch as dp
from dynpg_torch import exact, theory
from dynpg_torch.estimators.tabular import Sampler

seeds, discounts = st.integers(0, 999), st.floats(0.05, 0.6)


def chunks(model):
    """Train without a Trainer, which would take most of a property test's time."""
    while not model.done:
        model.learner.advance(torch.Generator().manual_seed(0))
        yield model


def trained(model):
    return list(chunks(model))[-1]


def loss(mdp, policy):
    return dp.solve(mdp, 1e-13).values - exact.policy_values(mdp, policy)


def signed(mdp):
    model = mdp.at(0)
    transitions = model.transitions.matrix.reshape(mdp.states, mdp.actions, -1)
    return dp.TabularMDP(transitions, 6 * model.rewards - 3, discount=mdp.discount)


@given(seeds, st.integers(1, 4), st.floats(0.05, 1), st.booleans())
def test_theorem_4_24(random_mdp, seed, horizon, epsilon, masked):
    mdp, mu = random_mdp(seed, horizon=horizon, masked=masked), [0.1, 0.1, 0.2, 0.2, 0.4]
    model = trained(dp.DynPG(mdp, preset="paper", epsilon=epsilon, mu=mu))
    assert model.gradient_steps == theory.dynpg_schedule(mdp, epsilon, mu).total
    assert loss(mdp, model.policy).max() <= model.error_bound <= epsilon


@given(seeds, discounts, st.floats(0.3, 2), st.booleans())
def test_theorems_5_18_5_22_and_5_27(random_mdp, seed, discount, epsilon, natural):
    mdp = signed(random_mdp(seed, discount=discount))
    plan = theory.dynpg_schedule(mdp, epsilon, natural=natural, stationary=False)
    effort = {"stages": len(plan.steps), "steps": plan.steps.__getitem__}
    model = trained((dp.DynNPG if natural else dp.DynPG)(mdp, preset="paper", **effort))
    values = np.zeros(mdp.states)
    for t, allowed in zip(reversed(range(len(plan.steps))), plan.errors, strict=True):
        q = exact.q_values(mdp, values)
        values = (exact.policy_table(mdp, model.stack, t) * q).sum(1)
        assert (q.max(1) - values).max() <= allowed
    assert np.abs(dp.solve(mdp).values - values).max() <= epsilon


@given(seeds, discounts, st.floats(1, 3), st.sampled_from(["DynPG", "DynNPG"]))
def test_theorem_5_24(random_mdp, seed, discount, epsilon, name):
    mdp = signed(random_mdp(seed, discount=discount))
    model = trained(getattr(dp, name)(mdp, preset="paper", epsilon=epsilon))
    assert loss(mdp, model.policy).max() <= epsilon


@given(seeds, st.floats(0.05, 0.9), st.integers(1, 30), st.integers(1, 3000))
def test_proposition_5_8(random_mdp, seed, discount, stages, steps):
    mdp = signed(random_mdp(seed, discount=discount))
    model = trained(dp.DynPG(mdp, stages=stages, steps=steps))
    terms, logged = theory.error_decomposition(mdp, model.stack), model.learner.report()
    assert loss(mdp, model.policy).max() <= terms.total
    for name, term in vars(terms).items():
        assert logged[f"error/{name}"] == pytest.approx(term, abs=1e-12)


@given(seeds, st.floats(0, 0.99))
def test_lemma_5_7(random_mdp, seed, discount):
    mdp, rng = random_mdp(seed, discount=discount), np.random.default_rng(seed)
    table, values = rng.dirichlet(np.ones(3), 5), rng.normal(size=5)
    backed_up = (table * exact.q_values(mdp, values)).sum(1)
    error = np.abs(values - exact.policy_values(mdp, table)).max()
    assert error <= theory.residual_bound(mdp, values, backed_up) + 1e-12


@given(seeds, st.floats(0.05, 0.9), st.integers(1, 40))
def test_the_bounds_of_pg_and_npg(random_mdp, seed, discount, steps):
    mdp = signed(random_mdp(seed, discount=discount))
    natural = trained(dp.NPG(mdp, preset="paper", steps=steps))
    assert loss(mdp, natural.policy).max() <= theory.npg_bound(mdp, steps)
    best, least = dp.solve(mdp).q_values.argmax(1), 1 / 3
    for model in chunks(dp.PG(mdp, preset="paper", steps=steps)):
        least = min(least, exact.policy_table(mdp, model.policy)[np.arange(5), best].min())
    assert loss(mdp, model.policy).mean() <= theory.pg_bound(mdp, steps, least)


@given(seeds, st.floats(0.1, 0.95), st.sampled_from([None, "paper"]))
def test_hpmd_obeys_its_linear_bound(random_mdp, seed, discount, preset):
    mdp = random_mdp(seed, discount=discount)
    chain = mdp.at(0).transitions.matrix[3 * np.arange(5) + dp.solve(mdp).q_values.argmax(1)]
    stationary = np.linalg.matrix_power(chain, 4096)[0]
    start = stationary @ loss(mdp, np.full((5, 3), 1 / 3))
    for model in chunks(dp.HPMD(mdp, preset=preset, steps=25)):
        gap = stationary @ loss(mdp, model.policy)
        assert gap <= theory.hpmd_bound(mdp, model.gradient_steps, start) + 1e-12


@pytest.mark.parametrize("k", [0, 4])
def test_the_sampled_rollouts_meet_the_error_condition(random_mdp, k):
    mdp, table = random_mdp(discount=0.6), np.full((5, 3), 1 / 3)
    length, count = theory.sampled_hpmd_rollouts(mdp, k)
    truth, short = exact.q_values(mdp, exact.policy_values(mdp, table)), np.zeros(5)
    for _ in range(length):
        q = exact.q_values(mdp, short)
        short = q.mean(1)
    assert np.abs(q - truth).max() <= 0.6 ** (3 * (k + 1) / 4)
    errors = [np.abs(Sampler(mdp).q(table, count, length, s)[0] - truth).max() for s in range(20)]
    assert np.mean(np.square(errors)) <= 0.6 ** (k + 1)
