"""The step sizes and step counts of DynPG and DynNPG with exact gradients."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy import ndarray as Array

from dynpg_torch.problems.tabular import TabularMDP


@dataclass(frozen=True)
class Schedule:
    """Each stage's step size, step count and allowed error, in the order they are trained."""

    step_sizes: Array
    steps: list[int]
    errors: Array

    @property
    def total(self) -> int:
        """All gradient steps."""
        return sum(self.steps)


def reward_bound(mdp: TabularMDP) -> float:
    """The theorems' R.

    With a horizon they assume rewards in [0, R], so R is the width of the rewards' range, taken
    to include 0. Without one R bounds |reward|.
    """
    low, high = mdp.reward_range
    if mdp.horizon is None:
        return max(high, -low) or 1.0
    ends = mdp.terminal_rewards
    return float(max(high, 0) - min(low, 0) + max(ends.max(), 0) - min(ends.min(), 0)) or 1.0


def least_weight(mdp: TabularMDP, mu: Any = None) -> float:
    """The least entry of the training distribution `mu` [S], which must be above 0."""
    least = float(mdp.distribution(mu, "mu").min())
    if not least:
        raise ValueError("The theorems need a mu that is above 0 in every state.")
    return least


def require_criterion(mdp: TabularMDP, what: str, finite: bool) -> int:
    """Check that `mdp` has a horizon if `finite`, and none otherwise. Returns it, or 0."""
    if finite != (mdp.horizon is not None):
        wanted = "a horizon" if finite else "a discount and no horizon"
        raise ValueError(f"{what} is for a problem with {wanted}, not {mdp!r}.")
    return mdp.horizon or 0


def dynpg_schedule(
    mdp: TabularMDP, epsilon: float, mu: Any = None, natural: bool = False, stationary: bool = True
) -> Schedule:
    """What brings DynPG within `epsilon` of the optimum in every state, from a uniform start.

    Args:
        mdp: With a horizon, Theorem 4.24 applies; without, Theorems 5.18 and 5.24.
        epsilon: The error allowed.
        mu: The distribution [S] that stages train on; uniform by default.
        natural: For DynNPG, with the steps of Theorem 5.27.
        stationary: Without a horizon, bound the last policy's error. Otherwise bound only that
            of the stack's value (Theorem 5.22).
    """
    if not 0 < epsilon < math.inf:
        raise ValueError(f"epsilon is {epsilon!r}; give a number above 0.")
    reward, discount = reward_bound(mdp), mdp.discount
    if mdp.horizon is not None:
        reach = reward * np.arange(1.0, mdp.horizon + 1)
        errors = np.full(mdp.horizon, epsilon / mdp.horizon)
    else:
        errors = _discounted_errors(reward, discount, epsilon, stationary)
        reach = reward * (1 - discount ** np.arange(1.0, len(errors) + 1)) / (1 - discount)
    if natural:
        sizes, counts = math.log(max(mdp.actions, 2)) / reach, 3 * reach / errors
    else:
        sizes = 1 / (2 * reach)
        counts = 4 * reach * mdp.actions**2 / least_weight(mdp, mu) / errors
    # The factor keeps a count that is whole but for rounding from going up by one.
    return Schedule(sizes, [math.ceil(count * (1 - 1e-14)) for count in counts], errors)


def _discounted_errors(reward: float, discount: float, epsilon: float, stationary: bool) -> Array:
    share = epsilon * (1 - discount) / 6 if stationary else epsilon / 2
    needed = math.log(share * (1 - discount) / reward) / math.log(discount) if discount else 1
    h = np.arange(max(math.ceil(needed), 1))
    cost, weight = 1 - discount ** (h + 1.0), discount ** h[::-1]
    errors = share * np.sqrt(cost / weight) / np.sqrt(cost * weight).sum()
    return np.append(errors, share * (1 - discount)) if stationary else errors
