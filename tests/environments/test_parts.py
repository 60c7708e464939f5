"""The regressions, the counted model, the replay and the contest, against direct computation."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dynpg_torch as dp
from dynpg_torch.algorithms.learners.contest import Contest, Entry
from dynpg_torch.estimators import replay, ridge
from dynpg_torch.estimators.counted_model import CountedModel
from dynpg_torch.estimators.counts import Counts
from dynpg_torch.estimators.episodes import Environments
from dynpg_torch.runtime.seeds import seeded
from tests.environments.toy_envs import Dice


def random_episodes(make, count, seed=0):
    rng = np.random.default_rng(seed)
    environments = Environments(dp.GymnasiumProblem(make, horizon=5), 5)
    return environments.play(lambda x, *_: 1 * (rng.random(len(x)) < 0.3), seeded(seed), 32, count)


@given(st.integers(0, 99), st.booleans())
def test_ridges_solve_their_penalised_least_squares(seed, discrete):
    generator = seeded(seed)
    features, targets = (
        torch.randn(60, 4, generator=generator),
        torch.randn(60, generator=generator),
    )
    moved, actions = torch.arange(60) % 5 > 0, torch.randint(3, (60,), generator=generator)
    if discrete:
        fitted, terms = ridge.DiscreteRidge(features, moved, actions, 3), torch.eye(3)[actions].T
        readout = terms
    else:
        terms = torch.stack([actions - 1.0, (actions - 1.0) ** 2])
        fitted = ridge.QuadraticRidge(features, moved, terms)
        readout = torch.cat([torch.ones(1, 60), terms])
    weight, bias = fitted.layer(fitted.fit(targets))

    design = torch.cat([fitted.features, *(fitted.features * term[:, None] for term in terms)], 1)
    spreads = [1.0 if discrete else float(term[moved].var(correction=0)) for term in terms]
    own = [ridge._ADVANTAGE_PENALTY * spread for spread in spreads for _ in range(5)]
    penalties = [ridge._VALUE_PENALTY] * 5 + own
    gram = design[moved].T @ design[moved] + fitted.unit * torch.tensor(penalties).diag()
    direct = design @ torch.linalg.solve(gram, design[moved].T @ targets[moved])
    found = ((features @ weight.T + bias).T * readout).sum(0)
    torch.testing.assert_close(found, direct, atol=1e-4, rtol=0)


class RisingDice(Dice):
    def move(self, action):
        reward, over = super().move(action)
        return reward * (1 + self.t), over


@pytest.mark.parametrize(("make", "varies"), [(Dice, False), (RisingDice, True)])
def test_counts_pool_time_steps_only_if_they_are_alike(make, varies):
    counts = Counts(6, 2, timed=True)
    counts.add(random_episodes(make, 3000))
    assert counts.vary_with_time() == varies
    value = 0.0
    for t in reversed(range(5)):
        value = np.maximum(np.arange(1, 7) * (1 + varies * t), value).mean()
    assert CountedModel(counts, 5, 1.0).value == pytest.approx(value, rel=0.02)


def test_the_replay_is_bounded_and_keeps_whole_episodes(monkeypatch):
    monkeypatch.setattr(replay, "_ROWS", 200)
    store = replay.Replay()
    for seed in range(8):
        new = random_episodes(Dice, 20, seed)
        held = store.add(new, seeded(seed))
        assert len(held) <= 200 and torch.equal(held.x[-len(new) :], new.x)
        assert torch.equal(held.t[held.moves] + 1, held.t[held.moves + 1])
    assert len(held) > 190


@given(st.lists(st.lists(st.floats(-9, 9), min_size=1, max_size=5), min_size=1, max_size=4))
def test_an_entry_merges_batches_of_returns(batches):
    entry, returns = Entry(0, {}), np.concatenate(batches)
    for batch in batches:
        entry.record(*[torch.tensor(batch, dtype=torch.float64)] * 2)
    expected = (len(returns), returns.mean(), returns.var() * len(returns))
    assert (entry.count, entry.mean, entry.squares) == pytest.approx(expected, abs=1e-9)


def test_one_lucky_episode_earns_a_retest_but_not_the_lead():
    contest = Contest()
    for returns in ([0.0, 20.0] * 50, [13.0]):
        contest.enter({}, *[torch.tensor(returns)] * 2)
    assert (contest.leader.number, contest.contender.number) == (0, 1)


@pytest.mark.parametrize(("loss", "leader"), [(1.0, 1), (4.0, 0)])
def test_a_newer_policy_leads_unless_it_is_clearly_worse(loss, leader):
    contest, returns = Contest(), torch.tensor([0.0, 20.0] * 100)
    contest.enter({}, returns, returns)
    contest.enter({}, returns - loss, returns - loss)
    assert contest.leader.number == leader


def test_a_collapsed_policy_never_displaces_a_barely_tried_one():
    contest = Contest()
    for returns in ([500.0], [9.0, 10.0] * 100):
        contest.enter({}, *[torch.tensor(returns)] * 2)
    assert contest.leader.number == 0
