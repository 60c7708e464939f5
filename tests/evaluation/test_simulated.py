import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import dynpg_torch as dp
from dynpg_torch.policies import make_network, make_policy


class Salary(dp.Simulator):
    """Pays a billion plus standard normal noise, and notes its largest batch."""

    horizon, largest = 1, 0
    observation_space, action_space = Box(-np.inf, np.inf, ()), Discrete(2)

    def reset(self, n, generator):
        self.largest = max(self.largest, n)
        return torch.randn(n, generator=generator, dtype=torch.float64)

    def step(self, state, action, t, generator):
        return state, 1e9 + state, torch.zeros(len(state), dtype=torch.bool)


def untrained(problem, kind="mlp"):
    return make_policy(problem, make_network(problem, kind, [2]))


def test_many_episodes_run_in_blocks_with_an_exact_standard_error():
    problem = Salary()
    result = dp.evaluate(problem, untrained(problem), episodes=250_000)
    assert (result.episodes, result.gap) == (250_000, None) and problem.largest < 50_000
    assert result.stderr == pytest.approx(1 / 500, rel=0.01)
    assert abs(result.value - 1e9) < 4 * result.stderr


@pytest.mark.parametrize("criterion", [{"horizon": 4}, {"discount": 0.6}])
@pytest.mark.parametrize("deterministic", [True, False])
def test_samples_agree_with_the_model(random_mdp, criterion, deterministic):
    mdp = random_mdp(masked=True, **criterion)
    policy = untrained(mdp, "tabular")
    sampled = dp.evaluate(mdp, policy, deterministic, episodes=10_000)
    assert abs(sampled.value - dp.evaluate(mdp, policy, deterministic).value) < 4 * sampled.stderr


def test_the_seed_fixes_the_samples():
    problem = Salary()
    values = [dp.evaluate(problem, untrained(problem), episodes=9, seed=s).value for s in (1, 1, 2)]
    assert values[0] == values[1] != values[2]


def test_mistakes_are_refused():
    with pytest.raises(ValueError, match="other spaces"):
        dp.evaluate(dp.catalogue.MaxCall(), untrained(Salary()))
    with pytest.raises(ValueError, match="episodes"):
        dp.evaluate(Salary(), untrained(Salary()), episodes=1)
