"""The gradient-domination inequalities of softmax tables, in their corrected forms.

A gap is the optimum minus the policy's value, both averaged over `mu` (uniform by default).
"""

import math
from typing import Any

import numpy as np
from numpy import ndarray as Array

from dynpg_torch import exact
from dynpg_torch.exact.regularised import optimal_q, solve_regularised
from dynpg_torch.problems.tabular import TabularMDP
from dynpg_torch.theory.constants import action_gap, largest_ratio, mismatch
from dynpg_torch.theory.schedules import least_weight, require_criterion, reward_bound


def _least_best(probabilities: Array, q: Array) -> float:
    return float(np.take_along_axis(probabilities, q.argmax(-1)[..., None], -1).min())


def stage_domination(probabilities: Array, q: Array) -> float:
    """The c in |gradient| >= c * gap on a DynPG stage's bandit `q` [S, A] (Lemmas 4.19, 5.14)."""
    return _least_best(probabilities, q) / math.sqrt(len(q))


def pg_domination(mdp: TabularMDP, probabilities: Array, mu: Any = None) -> float:
    """The c in |gradient| >= c * gap for PG at `probabilities` [S, A] (Lemma 3.19(ii))."""
    require_criterion(mdp, "Lemma 3.19", finite=False)
    q = exact.solve(mdp).q_values
    return (1 - mdp.discount) * stage_domination(probabilities, q) / mismatch(mdp, mu, q.argmax(1))


def simpg_domination(mdp: TabularMDP, probabilities: Array, mu: Any = None) -> float:
    """The c in |gradient| >= c * gap for SimPG at `probabilities` [H, S, A] (Lemma 4.11).

    The mismatch is taken over (time, state) pairs, against this policy's own visits.
    """
    horizon = require_criterion(mdp, "Lemma 4.11", finite=True)
    q, start = optimal_q(mdp), mdp.distribution(mu, "mu")
    best, own = (exact.occupancy(mdp, table, start) for table in (q.argmax(-1), probabilities))
    return _least_best(probabilities, q) / (
        math.sqrt(horizon * mdp.states) * largest_ratio(best, own)
    )


def entropy_domination(
    mdp: TabularMDP, probabilities: Array, entropy: float, mu: Any = None
) -> float:
    """The c in |gradient|^2 >= c * gap for entropy-regularised PG (section 6.7)."""
    require_criterion(mdp, "Section 6.7", finite=False)
    least = probabilities[mdp.at(0).rewards > -np.inf].min()
    spread = mdp.states * mismatch(mdp, mu, solve_regularised(mdp, entropy).policy)
    return float(2 * entropy * (1 - mdp.discount) * least_weight(mdp, mu) * least**2 / spread)


def pg_local_domination(mdp: TabularMDP, share: float, mu: Any = None) -> tuple[float, float]:
    """Lemma 6.22, given unique best actions.

    Returns:
        The gap within which every best action has probability `share` or more, and the c in
        |gradient| >= c * gap there.
    """
    radius = least_weight(mdp, mu) * action_gap(mdp) * (1 - share)
    return radius, pg_domination(mdp, np.full((mdp.states, mdp.actions), share), mu)


def stage_local_domination(q: Array, share: float, mu: Array) -> tuple[float, float]:
    """Lemma 6.26: the same as `pg_local_domination`, for a stage's bandit `q` [S, A]."""
    second, first = np.sort(q, 1)[:, -2:].T
    return float(mu.min() * (first - second).min() * (1 - share)), share / math.sqrt(len(q))


def entropy_radius(mdp: TabularMDP, entropy: float, share: float, mu: Any = None) -> float:
    """Lemma 6.24: the regularised gap within which no probability is far from its optimum.

    None differs by more than `share` times the optimum's least probability. Rewards must be
    at least 0.
    """
    require_criterion(mdp, "Lemma 6.24", finite=False)
    least = math.exp(-reward_bound(mdp) / ((1 - mdp.discount) * entropy)) / mdp.actions
    return 2 * entropy * least_weight(mdp, mu) * (share * least) ** 2
