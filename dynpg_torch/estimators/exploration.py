"""Ways to act while episodes are played."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy import ndarray as Array

from dynpg_torch.estimators.acting import following
from dynpg_torch.policies import DiscreteActions, GaussianActions, Policy
from dynpg_torch.runtime.seeds import draw_seed

# The chance a step of starting a random run, and its longest length, are drawn for each episode
# on a log scale, as no one setting suits both balancing and swinging up.
_CHANCES = (0.04, 0.6)
_HOLDS = (1.0, 8.0)
_NOISES = (0.05, 0.7)
# Noise on a raw action far past this would be lost in the squashing.
_RESPONSIVE = 2.0
_BLIND_SHARE = 0.4


@dataclass
class _Habit:
    chance: float
    hold: float
    noise: float
    far: bool
    action: Array | int = 0
    left: int = 0


class Wandering:
    """Follows a policy, but now and then holds a random action for a few steps.

    Held actions go further than independent ones, which mostly cancel out.

    Args:
        policy: The policy to follow.
        generator: Seeds the noise.
        lost: No reward has told actions apart yet, so runs may be much longer.
        blind: Take random actions only.
    """

    def __init__(
        self,
        policy: Policy,
        generator: torch.Generator,
        lost: bool = False,
        blind: bool = False,
    ) -> None:
        self.greedy, self.head = following(policy), policy.actions
        self.rng = np.random.default_rng(draw_seed(generator))
        self.lost, self.blind = lost, blind
        self.habits: dict[int, _Habit] = {}
        if isinstance(self.head, GaussianActions):
            bounded = (self.head.high - self.head.low).isfinite().flatten().numpy()
            self.reach = np.where(bounded, _RESPONSIVE, np.inf)

    def __call__(self, x: Array, t: list[int], mask: Array | None, numbers: list[int]) -> Array:
        """Raw actions for the running episodes."""
        raw = self.greedy(x, t, mask, numbers)
        for row, number in enumerate(numbers):
            if not t[row]:
                self.habits[number] = self._habit(self.lost, self.blind)
            legal = None if mask is None else mask[row]
            raw[row] = self._wander(self.habits[number], raw[row], legal)
        return raw

    def _habit(self, lost: bool, blind: bool) -> _Habit:
        holds = (_HOLDS[1], _HOLDS[1] ** 2) if lost else _HOLDS
        low, high = np.log([_CHANCES, holds, _NOISES]).T
        chance, hold, noise = np.exp(low + (high - low) * self.rng.random(3))
        return _Habit(1.0 if blind else chance, hold, noise, lost)

    def _wander(self, habit: _Habit, greedy: Array, legal: Array | None) -> Array | int:
        if legal is not None and not legal[habit.action]:
            habit.left = 0
        if not habit.left and self.rng.random() < habit.chance:
            draw = self.rng.random()
            habit.left = int(
                1 + draw * habit.hold if habit.far else min(1 / (1 - draw), habit.hold)
            )
            habit.action = self._random(greedy, legal)
        if habit.left:
            habit.left -= 1
            return habit.action
        return self._near(greedy, habit.noise) if greedy.ndim else greedy

    def _near(self, greedy: Array, noise: float) -> Array:
        return greedy.clip(-self.reach, self.reach) + noise * self.rng.standard_normal(len(greedy))

    def _random(self, greedy: Array, legal: Array | None) -> Array | int:
        if isinstance(self.head, DiscreteActions):
            choices = range(self.head.n) if legal is None else legal.nonzero()[0]
            return int(choices[self.rng.integers(len(choices))])
        # Without two bounds to draw between, look round the policy's action, in proportion to it.
        centre = np.where(self.reach < np.inf, 0, greedy)
        return centre + (1.2 + abs(centre) / 2) * self.rng.standard_normal(len(greedy))


class Deviating(Wandering):
    """Rolls in by wandering, takes a random action within `times`, and then follows the policy.

    Args:
        policy: The policy to follow.
        generator: Seeds the noise.
        times: The first random action's time is drawn from these, on a log scale, as late ones
            are often not reached.
        chance: The chance of another random action at each later step within `times`.

    Attributes:
        deviations: The episode and the time of each of those random actions.
    """

    def __init__(
        self, policy: Policy, generator: torch.Generator, times: range, chance: float
    ) -> None:
        super().__init__(policy, generator)
        self.times, self.chance = times, chance
        self.turns: dict[int, int] = {}
        self.deviations: list[tuple[int, int]] = []

    def __call__(self, x: Array, t: list[int], mask: Array | None, numbers: list[int]) -> Array:
        """Raw actions for the running episodes."""
        raw, rng = self.greedy(x, t, mask, numbers), self.rng
        for row, (number, now) in enumerate(zip(numbers, t, strict=True)):
            if not now:
                self.turns[number] = self.times[int((len(self.times) + 1) ** rng.random()) - 1]
                # Where most actions end an episode, only long runs of one action get far.
                blind = rng.random() < _BLIND_SHARE
                self.habits[number] = self._habit(blind and rng.random() < 0.5, blind)
            legal, turn = None if mask is None else mask[row], self.turns[number]
            if now < turn:
                raw[row] = self._wander(self.habits[number], raw[row], legal)
            elif now == turn or (now in self.times and rng.random() < self.chance):
                self.deviations.append((number, now))
                if raw.ndim > 1 and rng.random() < 0.5:
                    raw[row] = self._near(raw[row], _NOISES[1])
                else:
                    raw[row] = self._random(raw[row], legal)
        return raw


class Curious:
    """Takes the action with the best optimistic Q, which fades as the action is tried.

    Without the fading, a move that leads nowhere would be repeated until the next round.

    Args:
        q: Optimistic Q [T, S, A], with T = 1 if it does not depend on time.
        tried: How often each move had been made when `q` was computed, [1 or T, S, A].
        prize: The reward that `q` credits each move with having won once.
        generator: Seeds the breaking of ties.
    """

    def __init__(self, q: Array, tried: Array, prize: float, generator: torch.Generator) -> None:
        self.q, self.before, self.now, self.prize = q, tried + 1, tried + 1, prize
        self.rng = np.random.default_rng(draw_seed(generator))

    def __call__(self, x: Array, t: list[int], mask: Array | None, numbers: list[int]) -> Array:
        """Actions for the running episodes."""
        times = np.array(t)
        step = times % len(self.now)
        now = self.now[step, x]
        faded = 1 / self.before[step, x] - 1 / now
        scores = self.q[times % len(self.q), x] - self.prize * (
            faded + 1e-9 * self.rng.random(now.shape)
        )
        # A move never made comes first, even one that no mask had allowed before.
        scores = np.where(
            now == 1, np.finfo(float).max * self.rng.uniform(0.5, 1, now.shape), scores
        )
        actions = (scores if mask is None else np.where(mask, scores, -np.inf)).argmax(1)
        self.now[step, x, actions] += 1
        return actions
