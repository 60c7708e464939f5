"""What the theorems ask of SimPG and DynPG with sampled gradients. It is far too much to run."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy import ndarray as Array

from dynpg_torch.problems.tabular import TabularMDP
from dynpg_torch.theory.constants import mismatch
from dynpg_torch.theory.schedules import least_weight, require_criterion, reward_bound


@dataclass(frozen=True)
class SampledSchedule:
    """Each stage's step size, step count and batch size, as floats, in the order trained."""

    step_sizes: Array
    steps: Array
    batch_sizes: Array

    @property
    def trajectories(self) -> float:
        """All sampled trajectories."""
        return float(self.steps @ self.batch_sizes)


def sampled_simpg_schedule(
    mdp: TabularMDP, epsilon: float, delta: float, c: float | None = None, mu: Any = None
) -> SampledSchedule:
    """Theorem 4.30, for a mu-averaged gap below `epsilon` with probability 1 - `delta`.

    `c` is as in `simpg_steps`, and the same caveat holds.
    """
    horizon, reward = require_criterion(mdp, "Theorem 4.30", finite=True), reward_bound(mdp)
    _check(mdp, epsilon, delta, mu)
    c = c or 1 / mdp.actions
    root = 21 * mdp.states * horizon**5 * reward * (mismatch(mdp, mu) / c) ** 2 / (epsilon * delta)
    steps = np.ceil([root**2])
    batches = np.ceil(10 * max(reward, 1) ** 2 * steps**3 / (c * delta) ** 2)
    return SampledSchedule(1 / (5 * horizon**2 * reward * np.sqrt(steps)), steps, batches)


def sampled_dynpg_schedule(
    mdp: TabularMDP, epsilon: float, delta: float, mu: Any = None
) -> SampledSchedule:
    """Theorem 4.36, for a gap below `epsilon` in every state with probability 1 - `delta`."""
    horizon = require_criterion(mdp, "Theorem 4.36", finite=True)
    least, reach = _check(mdp, epsilon, delta, mu), reward_bound(mdp) * np.arange(1.0, horizon + 1)
    steps = np.ceil((12 * reach * (horizon * mdp.actions) ** 2 / (least * delta * epsilon)) ** 2)
    batches = np.ceil(5 * steps**3 * (horizon * mdp.actions / delta) ** 2)
    return SampledSchedule(1 / (2 * reach * np.sqrt(steps)), steps, batches)


def _check(mdp: TabularMDP, epsilon: float, delta: float, mu: Any) -> float:
    if not (epsilon > 0 and 0 < delta < 1):
        raise ValueError("Give an epsilon above 0 and a delta between 0 and 1.")
    return least_weight(mdp, mu)
