"""The rates of homotopic policy mirror descent (Li, Zhao and Lan 2022), with the KL divergence.

Their gap is V* - V averaged over the optimal policy's stationary distribution.
"""

import math

from dynpg_torch.problems.tabular import TabularMDP
from dynpg_torch.theory.constants import action_gap
from dynpg_torch.theory.schedules import require_criterion


def _cost_range(mdp: TabularMDP) -> float:
    """C, with rewards turned into costs in [0, C]. An ended episode pays 0."""
    require_criterion(mdp, "HPMD's theory", finite=False)
    low, high = mdp.reward_range
    if mdp.at(0).transitions.leaks:
        low, high = min(low, 0), max(high, 0)
    return high - low or 1.0


def hpmd_bound(mdp: TabularMDP, k: int, initial_gap: float | None = None) -> float:
    """The gap after `k` steps of the exponential schedule, from a uniform start.

    `initial_gap` defaults to the most that it can be.
    """
    most = _cost_range(mdp) / (1 - mdp.discount)
    start = most if initial_gap is None else initial_gap
    return mdp.discount**k * (start + 4 * math.log(mdp.actions) / (1 - mdp.discount))


def hpmd_steps(mdp: TabularMDP, epsilon: float) -> int:
    """The steps that bring `hpmd_bound` down to `epsilon`."""
    return _steps(mdp.discount, epsilon / hpmd_bound(mdp, 0))


def hpmd_local_rate(mdp: TabularMDP, k: int) -> float:
    """exp(-action_gap * discount^(-2k - 1) / 2): the order of the gap once `k` is large."""
    require_criterion(mdp, "HPMD's theory", finite=False)
    shrunk = mdp.discount ** (2 * k + 1)
    return math.exp(-action_gap(mdp) / 2 / shrunk) if shrunk else 0.0


def sampled_hpmd_bound(mdp: TabularMDP, k: int) -> float:
    """The expected gap after `k` steps on the rollouts of `sampled_hpmd_rollouts`."""
    top = 6 * math.sqrt(math.log(mdp.actions)) + _cost_range(mdp)
    discount = mdp.discount or 1e-8
    return discount ** (k / 2) * top / ((1 - discount) * (1 - discount**0.5) * discount)


def sampled_hpmd_steps(mdp: TabularMDP, epsilon: float) -> int:
    """The steps that bring `sampled_hpmd_bound` down to `epsilon`."""
    return _steps((mdp.discount or 1e-8) ** 0.5, epsilon / sampled_hpmd_bound(mdp, 0))


def sampled_hpmd_rollouts(mdp: TabularMDP, k: int) -> tuple[int, int]:
    """The length, and the number for each state and action, of iteration `k`'s rollouts.

    They keep Q's bias below discount^(3(k+1)/4) and its mean squared error below discount^(k+1).
    """
    reach, discount = _cost_range(mdp) / (1 - mdp.discount), mdp.discount or 1e-8
    length = 3 * (k + 1) / 4 - math.log(2 * reach) / math.log(discount)
    count = 2 * reach**2 * (1 + math.log(2 * mdp.states * mdp.actions)) / discount ** (k + 1)
    return max(math.ceil(length), 1), math.ceil(count)


def _steps(rate: float, share: float) -> int:
    return max(math.ceil(math.log(share) / math.log(rate)), 1) if rate else 1
