import random

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import dynpg_torch as dp


class Walk(dp.Simulator):
    horizon = 3
    observation_space, action_space = Box(-np.inf, np.inf, (2,)), Discrete(2)

    def reset(self, n, generator):
        return torch.zeros(n, 2)

    def step(self, state, action, t, generator):
        state += torch.randn(state.shape, generator=generator)
        return state, state[:, 0] * action, action == 1


def broken(**methods):
    return type("Broken", (Walk,), methods)()


def spoiled(change):
    return broken(step=lambda self, *arguments: change(*Walk.step(self, *arguments)))


def test_a_sound_simulator_passes_even_if_it_writes_in_place():
    assert dp.check_simulator(Walk()) > 0


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        (broken(horizon=None), "needs a horizon"),
        (broken(stop_action=2), "stop_action is 2"),
        (broken(stop_action=1, action_space=Discrete(3)), "one of two"),
        (broken(reset=lambda self, n, g: np.zeros((n, 2))), "reset.*ndarray"),
        (broken(reset=lambda self, n, g: torch.zeros(2, n)), r"reset.*shape \[2, 7\]"),
        (broken(reset=lambda self, n, g: torch.zeros(n, 3)), "observation_space"),
        (broken(observe=lambda self, s, t: s[0]), "one observation for each"),
        (broken(observe=lambda self, s, t: s / 0), "NaN"),
        (broken(action_mask=lambda self, s, t: torch.ones(len(s), 2)), "action_mask.*dtype"),
        (broken(action_mask=lambda self, s, t: s > 0), "no legal action"),
        (broken(sample_states=lambda self, n, t, g: torch.zeros(n)), "sample_states.*shape"),
        (spoiled(lambda s, r, e: (s, r)), "three tensors"),
        (spoiled(lambda s, r, e: (s, r[:, None], e)), r"reward of shape \[7, 1\]"),
        (spoiled(lambda s, r, e: (s, r, e.float())), "terminated of dtype"),
        (spoiled(lambda s, r, e: (s.double(), r, e)), "float64"),
        (spoiled(lambda s, r, e: (s, r * torch.nan, e)), "reward that is NaN"),
        (spoiled(lambda s, r, e: (s * torch.nan, r, e)), "state that holds NaN"),
        (spoiled(lambda s, r, e: (s, r + torch.rand(1), e)), "torch's global"),
        (spoiled(lambda s, r, e: (s, r + np.random.rand(), e)), "NumPy's global"),
        (spoiled(lambda s, r, e: (s, r + random.random(), e)), "Python's global"),
    ],
)
def test_mistakes_are_explained_before_training(problem, message):
    with pytest.raises(ValueError, match=message):
        dp.DynPG(problem)


def test_hidden_state_is_found():
    own = np.random.default_rng(0)
    with pytest.raises(ValueError, match="two results"):
        dp.check_simulator(spoiled(lambda s, r, e: (s, r + own.random(), e)))


def test_the_signature_tells_parameters_apart():
    problems = [dp.catalogue.MaxCall(strike=strike) for strike in (100, 100, 101)]
    for problem in problems:
        dp.check_simulator(problem)
    assert problems[0].signature() == problems[1].signature() != problems[2].signature()
