from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dynpg_torch as dp
from dynpg_torch import exact
from dynpg_torch.estimators.choices import choices_for, usual_width
from dynpg_torch.estimators.rollin import actions_steer, roll_in, step_seed
from dynpg_torch.estimators.rollouts import Future, Shortcut, action_values
from dynpg_torch.estimators.trajectories import advantages_along, walk
from dynpg_torch.policies import Table, make_network, make_policy
from dynpg_torch.problems.stepper import Stepper, View
from dynpg_torch.runtime.seeds import seeded


def random_table(mdp):
    table = Table(mdp.states, mdp.actions)
    table.logits.normal_(generator=seeded(1))
    return table


def driven(problem):
    stepper = Stepper(problem)
    return stepper, choices_for(stepper.head, usual_width(stepper.head), stepper.head.n)


def test_rollouts_give_the_exact_advantages_in_the_mean(random_mdp):
    ending = np.arange(5) == 4
    mdp = random_mdp(horizon=6, discount=0.9, terminated=ending)
    table, n = random_table(mdp), 20_000
    rest = random_mdp(horizon=5, discount=0.9, terminated=ending)
    wanted = exact.q_values(mdp, exact.policy_values(rest, make_policy(mdp, table), True), 0)[2]
    state, actions = torch.full((n,), 2), torch.arange(3)[:, None].expand(3, n)
    q, whole = action_values(Stepper(mdp), state, actions, 0, Future([table] * 5), 0, seeded(2))
    differences = q[1:] - q[0]
    error = differences.mean(1).numpy() - (wanted[1:] - wanted[0])
    assert not whole and (abs(error) < 4 * differences.std(1).numpy() / n**0.5).all()


def test_branches_share_their_noise():
    problem = dp.catalogue.LostSales(2, horizon=9)
    network, state = make_network(problem, "mlp"), torch.full((50, 2), 6.0)
    actions = torch.tensor([3, 3, 4])[:, None].expand(3, 50)
    q, _ = action_values(Stepper(problem), state, actions, 0, Future([network] * 8), 0, seeded(0))
    assert torch.equal(q[0], q[1]) and not torch.equal(q[0], q[2]) and q[0].std() > 1


def test_a_stopping_problem_keeps_its_paths_and_needs_no_rollouts():
    put = dp.catalogue.BermudanPut()
    (stepper, choices), network = driven(put), make_network(put, "mlp")
    path = list(islice(roll_in(stepper, choices, None, 1.0, 4000, seed=5), 42))
    assert len(path[40].unique()) > 3900
    assert float(path[40].log().std()) == pytest.approx(0.2 * (41 / 50) ** 0.5, rel=0.05)

    stepper.steps, values = 0, torch.rand(4000, dtype=torch.float64, generator=seeded(0))
    actions, future = torch.arange(2)[:, None].expand(2, 4000), Future([network] * 9)
    shortcut = Shortcut(path[41], values)
    q, whole = action_values(
        stepper, path[40], actions, 40, future, step_seed(5, 40), seeded(0), shortcut
    )
    assert whole and stepper.steps == 8000 and torch.allclose(q[0], put.discount * values)


@pytest.mark.parametrize(
    ("problem", "steers"),
    [(dp.catalogue.MaxCall(), False), (dp.catalogue.LostSales(horizon=4), True)],
)
def test_stopping_is_told_from_steering(problem, steers):
    assert actions_steer(*driven(problem), make_network(problem, "mlp"), seeded(0)) == steers


@given(st.integers(0, 1000), st.integers(2, 9))
def test_candidates_are_legal(seed, count):
    problem, generator = dp.catalogue.LostSales(max_order=8), seeded(seed)
    mask = torch.rand(20, 9, generator=generator) < 0.2
    mask[:, seed % 9] = True
    choices = choices_for(Stepper(problem).head, torch.ones(9), count)
    picks = choices.candidates(
        make_network(problem, "mlp"), View(torch.ones(20, 2), mask), generator
    )
    assert picks.shape == (count, 20) and mask.gather(1, picks.T).all()


def test_returns_along_episodes_match_the_exact_value(random_mdp):
    mdp = random_mdp(horizon=5, discount=0.8, terminated=np.arange(5) == 1)
    table, n = random_table(mdp), 20_000
    steps = list(walk(Stepper(mdp), lambda t: table, mdp.reset(n, seeded(0)), range(5), 1))
    baseline = torch.rand(sum(len(s.rows) for s in steps), generator=seeded(2)).double()
    last = torch.zeros(len(steps[-1].rows))
    returns = (advantages_along(steps, baseline, last, 0.8, 1.0) + baseline)[:n]
    wanted = dp.evaluate(mdp, make_policy(mdp, table), deterministic=False).value
    assert float(returns.mean()) == pytest.approx(wanted, abs=4 * float(returns.std()) / n**0.5)
