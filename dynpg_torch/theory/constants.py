"""The constants of a problem that the theorems' rates depend on."""

import math
from typing import Any

import numpy as np
from numpy import ndarray as Array

from dynpg_torch import exact
from dynpg_torch.exact.regularised import optimal_q
from dynpg_torch.problems.tabular import TabularMDP
from dynpg_torch.theory.schedules import reward_bound


def effective_horizon(mdp: TabularMDP) -> float:
    """H, or 1 / (1 - discount) if that is less: how many steps' errors add up in a value."""
    return min(mdp.horizon or math.inf, 1 / (1 - mdp.discount) if mdp.discount < 1 else math.inf)


def tie_tolerance(mdp: TabularMDP, values: Array) -> Array:
    """How far rounding alone can part the Q of two tied actions, in states with these values.

    It follows each state's own value, so that one huge penalty blurs nothing else. A value near
    0 may be a difference of larger ones, so a smallish reward is its floor.
    """
    sizes, rewards = np.abs(values), np.abs(mdp.at(0).rewards)
    paid = rewards[(rewards > 0) & (rewards < math.inf)]
    typical = np.quantile(paid, 0.25, method="lower") if paid.size else math.inf
    floor = min(sizes.max(), typical) or 1e-100
    unit = exact.rounding(max(step.transitions.widest for step in mdp.dynamics), np.ones(1))
    return 4 * unit * effective_horizon(mdp) * np.maximum(sizes, floor)


def _shortfalls(mdp: TabularMDP) -> Array:
    """V* - Q*, [S, A] or [H, S, A]: exactly 0 for optimal actions, inf for illegal ones."""
    if mdp.horizon is None:
        solution = exact.solve(mdp, 1e-16 * reward_bound(mdp))
        q, error = solution.q_values, solution.error_bound
    else:
        q, error = optimal_q(mdp), 0.0
    best = q.max(-1, keepdims=True)
    return np.where(best - q > tie_tolerance(mdp, best) + error, best - q, 0.0)


def uniform_optimal_policy(mdp: TabularMDP) -> Array:
    """Probabilities [S, A] or [H, S, A], uniform over each state's optimal actions."""
    optimal = _shortfalls(mdp) == 0
    return optimal / optimal.sum(-1, keepdims=True)


def action_gap(mdp: TabularMDP) -> float:
    """The least that a suboptimal action loses in Q*; infinite if every policy is optimal."""
    shortfalls = _shortfalls(mdp)
    return float(shortfalls.min(where=shortfalls > 0, initial=math.inf))


def mismatch(mdp: TabularMDP, mu: Any = None, policy: Any = None) -> float:
    """D = max d(s) / mu(s), where d is a policy's normalised occupancy from `mu`.

    With a horizon, d is the mean over the time steps. `mu` is uniform by default, and `policy`
    (a `Policy` or a table) is the one that `solve` finds.
    """
    start = mdp.distribution(mu, "mu")
    visits = exact.occupancy(mdp, exact.solve(mdp).policy if policy is None else policy, start)
    shares = visits.mean(0) if mdp.horizon else (1 - mdp.discount) * visits
    return largest_ratio(shares, start)


def largest_ratio(above: Array, below: Array) -> float:
    """The greatest `above / below` where `above` is positive."""
    with np.errstate(divide="ignore"):
        return float((above[above > 0] / below[above > 0]).max())
