"""The four parts of discounted DynPG's error (Proposition 5.8), and Lemma 5.7."""

from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
from numpy import ndarray as Array

from dynpg_torch import exact
from dynpg_torch.policies import Policy
from dynpg_torch.problems.tabular import TabularMDP
from dynpg_torch.theory.schedules import require_criterion, reward_bound


@dataclass(frozen=True)
class ErrorTerms:
    """Bounds that add up to one on the newest policy's loss, when it is used at every step.

    Attributes:
        approximation: What the policy class cannot express. It is 0 for a table. For a network it
            cannot be computed, so it is 0 here and `optimisation` holds it.
        truncation: The rewards beyond the stages trained.
        optimisation: The stages' shortfalls from their best actions, discounted and summed.
        stationarity: The price of using one policy in place of the stack.
    """

    approximation: float
    truncation: float
    optimisation: float
    stationarity: float

    @property
    def total(self) -> float:
        """The bound on V* - V in every state."""
        return sum(astuple(self))


def residual_bound(mdp: TabularMDP, values: Array, backed_up: Array) -> float:
    """Lemma 5.7: how far `values` [S] can be from a policy's own, given its backup of them."""
    return float(np.abs(backed_up - values).max()) / (1 - mdp.discount)


def error_terms(
    mdp: TabularMDP, stages: int, shortfall: float, values: Array, backed_up: Array
) -> ErrorTerms:
    """The terms for the policy trained on top of `stages` others.

    Args:
        mdp: A discounted problem.
        stages: H, the number of stages before this policy.
        shortfall: Their errors, discounted and summed.
        values: Their values [S].
        backed_up: The values [S] with this policy in front.
    """
    truncation = mdp.discount**stages * reward_bound(mdp) / (1 - mdp.discount)
    return ErrorTerms(0.0, truncation, shortfall, residual_bound(mdp, values, backed_up))


def error_decomposition(mdp: TabularMDP, stack: Any, deterministic: bool = False) -> ErrorTerms:
    """The terms for a finished run's `stack`, or for probabilities [stages, S, A], newest first."""
    require_criterion(mdp, "Proposition 5.8", finite=False)
    stages = (stack.horizon or 0) if isinstance(stack, Policy) else len(stack)
    if not stages:
        raise ValueError("Give the run's `stack`, which holds every stage's policy.")
    values, shortfall = np.zeros(mdp.states), 0.0
    for t in reversed(range(stages)):
        if isinstance(stack, Policy):
            table = exact.policy_table(mdp, stack, t, deterministic)
        else:
            table = stack[t]
        q, best, _ = exact.back_up(mdp, values)
        achieved = exact.expectation(table, q)
        if t:
            values, shortfall = achieved, mdp.discount * shortfall + float((best - achieved).max())
    return error_terms(mdp, stages - 1, shortfall, values, achieved)
