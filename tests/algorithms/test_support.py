"""Each cell of the manual's support table learns, or is refused."""

import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import dynpg_torch as dp

PAGE = (Path(__file__).parents[2] / "docs/algorithms/index.md").read_text("utf-8")
ROWS = re.findall(r"^\| (\w+) \| (horizon|discount) \| (.+) \|$", PAGE, re.M)
KINDS = ("exact", "sampled", "simulator", "gymnasium")
CELLS = [
    (name, criterion, kind, answer)
    for name, criterion, answers in ROWS
    for kind, answer in zip(KINDS, answers.split(" | "), strict=True)
]
CRITERIA = {"horizon": {"horizon": 4}, "discount": {"discount": 0.8}}

# Action 0 cashes in and restarts, and action 1 climbs to where cashing in pays most.
MOVES = np.array([[[1, 0, 0], [0.1, 0.9, 0]], *[[[1, 0, 0], [0.1, 0, 0.9]]] * 2])
REWARDS = np.array([[0.1, 0], [0.2, 0], [3, 0]])


class Hidden(dp.Simulator):
    def __init__(self, mdp):
        self.horizon, self.discount = mdp.horizon, mdp.discount
        self.observation_space, self.action_space = mdp.observation_space, mdp.action_space
        self.mdp = mdp

    def reset(self, n, generator):
        return self.mdp.reset(n, generator)

    def step(self, state, action, t, generator):
        return self.mdp.step(state, action, t, generator)


class Climb(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(3), gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(3))
        return self.state, {}

    def step(self, action):
        reward = REWARDS[self.state, action]
        self.state = int(MOVES[self.state, action].cumsum().searchsorted(self.np_random.random()))
        return self.state, reward, False, False, {}


def build(name, criterion, kind, policy):
    mdp = dp.TabularMDP(MOVES, REWARDS, **CRITERIA[criterion])
    problem, budget = mdp, 200_000
    if kind == "simulator":
        problem = Hidden(mdp)
    elif kind == "gymnasium":
        problem = dp.GymnasiumProblem(
            lambda: gym.wrappers.TimeLimit(Climb(), 20), **CRITERIA[criterion]
        )
        budget = 6_000
    options = {} if kind == "exact" else {"gradient": "sampled", "max_env_steps": budget}
    if not name.startswith("Dyn") and (kind == "simulator" or (kind, policy) == ("sampled", "mlp")):
        options["steps"] = {"NPG": 15, "HPMD": 8}.get(name, 100)  # the defaults take longer
    return mdp, getattr(dp, name)(problem, policy, **options)


def test_the_table_is_whole():
    assert len(CELLS) == 7 * 2 * 4
    assert {cell[-1] for cell in CELLS} == {"yes", "no"}


@pytest.mark.parametrize("policy", ["tabular", "mlp"])
@pytest.mark.parametrize("cell", [c[:3] for c in CELLS if c[3] == "yes"], ids="-".join)
def test_a_supported_cell_learns(cell, policy, fit):
    mdp, model = build(*cell, policy)
    # Always cashing in, as the rewards alone suggest, loses over 50%.
    assert dp.evaluate(mdp, fit(model).policy).gap < 0.02 * dp.solve(mdp).value


@pytest.mark.parametrize("cell", [c[:3] for c in CELLS if c[3] == "no"], ids="-".join)
def test_an_unsupported_cell_names_another_algorithm(cell):
    with pytest.raises(ValueError, match=rf"{cell[0]}.* use (Dyn|Sim|PG)"):
        build(*cell, None)


@pytest.mark.parametrize("kind", ["simulator", "gymnasium"])
def test_exact_gradients_need_a_model(kind):
    problem = build("DynAC", "horizon", kind, None)[1].problem
    with pytest.raises(ValueError, match='use gradient="sampled"'):
        dp.DynAC(problem, gradient="exact")
