"""Optimal values and policies, with a bound on their error."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from numpy import ndarray as Array
from torch import Tensor

from dynpg_torch.exact.bellman import back_up, q_values, rounding
from dynpg_torch.exact.discounted import optimal_values
from dynpg_torch.exact.held import held_chain, most_rise
from dynpg_torch.policies import Policy, Table, TableStack, make_policy
from dynpg_torch.policies.tables import NEVER
from dynpg_torch.problems.tabular import TabularMDP

_LARGE = 100_000  # transitions; below this, a backup costs less than deciding what to skip


@dataclass(frozen=True)
class Solution:
    """The answer of `solve`.

    Attributes:
        values: Optimal values [S] at time 0, float64.
        policy: A deterministic optimal policy.
        error_bound: No value or Q is further than this from the truth, and the policy loses no
            more than this from any state.
        value: The optimal value from the problem's initial distribution.
    """

    values: Array
    policy: Policy
    error_bound: float
    value: float
    _mdp: TabularMDP = field(repr=False)
    _next_values: Array = field(repr=False)

    @cached_property
    def q_values(self) -> Array:
        """Optimal Q [S, A] at time 0, -inf for illegal actions."""
        return q_values(self._mdp, self._next_values)


def backward_induction(mdp: TabularMDP) -> Solution:
    """Solve a problem with a horizon, exactly but for rounding."""
    if mdp.horizon is None:
        raise ValueError("Backward induction needs a horizon. Use dp.solve.")
    stack = TableStack(mdp.states, mdp.actions, mdp.horizon, greedy=True)
    values, q, error = mdp.terminal_rewards, np.empty((mdp.states, mdp.actions)), 0.0
    large = len(mdp.dynamics) == 1 and mdp.at(0).transitions.size > _LARGE
    chain, later, actions = held_chain(mdp) if large else None, values, np.empty(0, np.int64)
    for done, t in enumerate(reversed(range(mdp.horizon))):
        before, later = later, values
        # Once the values rise evenly most actions need no look. Until then, try now and then.
        if chain is not None and (chain.skipped or done % 6 == 3):
            chain.switch(actions)
            values, actions = chain.improve(later, q, most_rise(mdp, before, later))
        else:
            _, values, actions = back_up(mdp, later, t, q)
        error = mdp.discount * error + rounding(mdp.at(t).transitions.widest, values)
        stack.push(actions[None])
    return Solution(values, make_policy(mdp, stack), error, mdp.start_value(values), mdp, later)


def solve(mdp: TabularMDP, tol: float = 1e-8) -> Solution:
    """Solve a tabular problem by dynamic programming.

    Args:
        mdp: The problem.
        tol: The error wanted. `error_bound` exceeds it only where float64 cannot resolve it.
    """
    if not isinstance(mdp, TabularMDP):
        raise ValueError(
            f"solve needs a TabularMDP, not {type(mdp).__name__}. Without a model, train dp.DynPG."
        )
    if not tol > 0:
        raise ValueError(f"tol is {tol!r}; give a number above 0.")
    if mdp.horizon is not None:
        return backward_induction(mdp)
    values, actions, error = optimal_values(mdp, tol)
    table = Table(mdp.states, mdp.actions).requires_grad_(False)
    make_greedy(table.logits, actions)
    return Solution(values, make_policy(mdp, table), error, mdp.start_value(values), mdp, values)


def make_greedy(logits: Tensor, actions: Array) -> None:
    """Set logits [S, A] to take `actions` [S] with probability 1."""
    logits.fill_(NEVER).scatter_(1, torch.from_numpy(actions)[:, None].to(logits.device), 0.0)
