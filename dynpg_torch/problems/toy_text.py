"""Reading the transition table `P` of a Gymnasium environment."""

from contextlib import closing
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.spaces import Discrete

from dynpg_torch.problems.models import Outcomes

# Wrappers that leave observations, actions and rewards as `P` lists them.
_HARMLESS = (
    wrappers.TimeLimit,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
    wrappers.RecordVideo,
    wrappers.RenderCollection,
    wrappers.HumanRendering,
)
_WAY_OUT = "Use dp.GymnasiumProblem, which learns through reset and step."


class NoModel(ValueError):
    """The environment has no table that describes it truly."""


def read_environment(
    env_or_id: Any, options: dict[str, Any]
) -> tuple[Outcomes, int | None, dict[str, Any]]:
    """An environment's outcomes, its time limit, and further arguments for `TabularMDP`."""
    if not isinstance(env_or_id, str):
        if options or not isinstance(env_or_id, gym.Env):
            raise ValueError("Give an environment, or an id with options for gymnasium.make.")
        return _read(env_or_id)
    try:
        env = gym.make(env_or_id, **options)
    except gym.error.Error as error:
        raise ValueError(f"Gymnasium cannot make {env_or_id!r}: {error}") from error
    with closing(env):
        return _read(env)


def _read(env: Any) -> tuple[Outcomes, int | None, dict[str, Any]]:
    limits = []
    while isinstance(env, gym.Wrapper):
        if type(env) not in _HARMLESS:
            raise NoModel(f"P does not show what the wrapper {type(env).__name__} does. {_WAY_OUT}")
        if isinstance(env, wrappers.TimeLimit):
            limits.append(env._max_episode_steps)
        env = env.env
    spaces = env.observation_space, env.action_space
    if not hasattr(env, "P") or not all(isinstance(space, Discrete) for space in spaces):
        raise NoModel(f"{type(env).__name__} has no transition table P. {_WAY_OUT}")
    if getattr(env, "fickle_passenger", False):
        raise NoModel(f"P leaves out Taxi's fickle_passenger. {_WAY_OUT}")

    states, actions = (range(int(s.start), int(s.start + s.n)) for s in spaces)
    rows = [
        (s - states.start, a - actions.start, successor - states.start, chance, reward, ended)
        for s in states
        for a, outcomes in _items(env.P[s])
        for chance, successor, reward, ended in outcomes
    ]
    details = {"initial": _initial(env, states), "state_names": states, "action_names": actions}
    return Outcomes(*map(np.array, zip(*rows, strict=True))), min(limits, default=None), details


def _items(moves: Any) -> Any:
    return moves.items() if hasattr(moves, "items") else enumerate(moves)


def _initial(env: Any, states: range) -> Any:
    if hasattr(env, "initial_state_distrib"):
        return env.initial_state_distrib
    starts = {int(env.reset(seed=seed)[0]) for seed in range(256)}
    if len(starts) > 1:
        raise NoModel(
            f"{type(env).__name__} starts at random but has no initial_state_distrib. Set that "
            f"attribute to the {len(states)} probabilities. Or: {_WAY_OUT}"
        )
    return starts.pop()
