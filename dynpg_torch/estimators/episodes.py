"""Playing episodes in copies of a Gymnasium environment."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from numpy import ndarray as Array

from dynpg_torch.estimators.visits import Visits
from dynpg_torch.policies import DiscreteActions
from dynpg_torch.policies.actions import actions_of
from dynpg_torch.policies.observations import observations_of
from dynpg_torch.problems.environment import GymnasiumProblem, time_limits
from dynpg_torch.problems.exchange import (
    action_converter,
    checked_reset,
    checked_reward,
    packed_row,
)
from dynpg_torch.runtime.seeds import draw_seed

# From packed observations [n, ...], time steps, masks [n, A] or None, and episode numbers, to
# raw actions.
Behaviour = Callable[[Array, list[int], Array | None, list[int]], Array]
MOST_COPIES = 32


@dataclass
class _Episode:
    env: gym.Env
    number: int
    x: list[Any] = field(default_factory=list)
    masks: list[Array] = field(default_factory=list)
    actions: list[Any] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    terminal: bool = False
    running: bool = True


class Environments:
    """Copies of an environment, stepped side by side under one call to the policy.

    Gymnasium's vector environments step every copy on every call and reset them unasked. Here
    only running episodes are stepped, so a cap on steps is met exactly, no dummy transition is
    made, and nothing is left half played between calls.

    Args:
        problem: The environment.
        length: The steps after which an episode is ended, in place of its time limit.
    """

    def __init__(self, problem: GymnasiumProblem, length: int) -> None:
        self.problem, self.length = problem, length
        self.observations = observations_of(problem.observation_space)
        self.head = actions_of(problem.action_space)
        self._discrete = isinstance(self.head, DiscreteActions)
        self._all_legal = np.ones(self.head.n * self._discrete, bool)
        self._to_space = action_converter(self.head)
        self._copies: list[gym.Env] = []
        self._mask_methods: dict[int, Callable[[], Any]] = {}
        self._limits: list[tuple[Any, int]] = []
        self._most = MOST_COPIES

    def close(self) -> None:
        """Close the copies. New ones are made when needed."""
        for wrapper, limit in self._limits:
            wrapper._max_episode_steps = limit
        for env in self._copies:
            env.close()
        self._copies, self._mask_methods, self._limits = [], {}, []

    def play(
        self,
        behaviour: Behaviour,
        generator: torch.Generator,
        copies: int,
        episodes: int = 1,
        steps: float = 0,
        budget: float = math.inf,
    ) -> Visits:
        """Start episodes until there are `episodes` of them and `steps` steps, and finish them all.

        Args:
            behaviour: Chooses the actions.
            generator: Seeds each reset.
            copies: How many episodes may run at once.
            episodes: The fewest to start.
            steps: The fewest steps to take.
            budget: The most steps to take. It breaks off the episodes still running.
        """
        idle, seed = self._open(copies), draw_seed(generator)
        played: list[_Episode] = []
        running: list[_Episode] = []
        taken = 0
        while True:
            while idle and (len(played) < episodes or taken + len(running) < steps):
                if played and taken + len(running) >= budget:
                    break
                played.append(_Episode(idle.pop(), len(played)))
                running.append(played[-1])
                # Environments built on NumPy's older generator take no seed past 32 bits.
                self._see(played[-1], *checked_reset(played[-1].env, (seed + len(played)) % 2**31))
            if len(running) > budget - taken:
                del running[int(budget - taken) :]
            if not running:
                return self._visits(played)
            self._step(running, behaviour)
            taken += len(running)
            idle += [episode.env for episode in running if not episode.running]
            running = [episode for episode in running if episode.running]

    def _open(self, count: int) -> list[gym.Env]:
        while len(self._copies) < min(count, self._most):
            env = self.problem.make()
            if any(env.unwrapped is other.unwrapped for other in self._copies):
                self._most = len(self._copies)  # the function hands out one and the same object
                break
            for wrapper in time_limits(env):
                self._limits.append((wrapper, wrapper._max_episode_steps))
                wrapper._max_episode_steps = self.length
            if self._discrete and env.has_wrapper_attr("action_masks"):
                self._mask_methods[id(env)] = env.get_wrapper_attr("action_masks")
            self._copies.append(env)
        return self._copies[:count]

    def _step(self, running: list[_Episode], behaviour: Behaviour) -> None:
        masked = any(episode.masks[-1] is not self._all_legal for episode in running)
        raw = behaviour(
            np.array([episode.x[-1] for episode in running]),
            [len(episode.actions) for episode in running],
            np.array([episode.masks[-1] for episode in running]) if masked else None,
            [episode.number for episode in running],
        )
        for episode, chosen, action in zip(running, raw, self._to_space(raw), strict=True):
            result = episode.env.step(action)
            if len(result) != 5:
                raise ValueError("step must return (obs, reward, terminated, truncated, info).")
            obs, reward, terminated, truncated, info = result
            episode.actions.append(chosen)
            episode.rewards.append(checked_reward(reward))
            early = len(episode.actions) < self.length
            episode.running = early and not (terminated or truncated)
            # Within a horizon, nothing is earned after the environment stops, whatever the cause.
            episode.terminal = bool(terminated or (truncated and early and self.problem.horizon))
            self._see(episode, obs, info)

    def _see(self, episode: _Episode, obs: Any, info: dict[str, Any]) -> None:
        try:
            episode.x.append(packed_row(self.observations, obs))
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise ValueError(
                f"The environment gave the observation {obs!r:.80}, which does not fit its space "
                f"{self.problem.observation_space}: {error}."
            ) from error
        given = info.get("action_mask") if self._discrete else None
        if episode.terminal:
            given = None
        elif given is None and id(episode.env) in self._mask_methods:
            given = self._mask_methods[id(episode.env)]()
        mask = self._all_legal if given is None else np.array(given, bool)
        if mask.shape != self._all_legal.shape:
            raise ValueError(f"The action mask has shape {mask.shape}; give ({self.head.n},).")
        if given is not None and not mask.any():
            if episode.running:
                raise ValueError(
                    f"The action mask leaves no legal action at {obs!r:.80}. End the episode there."
                )
            mask = self._all_legal
        episode.masks.append(mask)

    def _visits(self, played: list[_Episode]) -> Visits:
        blank = np.int64(0) if self._discrete else np.zeros(self.head.n, np.float32)
        sizes = np.array([len(episode.x) for episode in played])
        ends = sizes.cumsum() - 1
        last, terminal, cut = np.zeros((3, ends[-1] + 1), bool)
        last[ends] = True
        terminal[ends] = [episode.terminal for episode in played]
        cut[ends] = [episode.running for episode in played]
        columns = (
            [row for episode in played for row in episode.x],
            np.arange(len(last)) - np.repeat(ends + 1 - sizes, sizes),
            [mask for episode in played for mask in episode.masks],
            [action for episode in played for action in (*episode.actions, blank)],
            [reward for episode in played for reward in (*episode.rewards, 0.0)],
            *(last, terminal, cut),
        )
        return Visits(*(torch.from_numpy(np.array(column)) for column in columns))
