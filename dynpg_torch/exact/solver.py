"""Optimal values and policies, with a bound on their error."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy import ndarray as Array
from torch import Tensor

from dynpg_torch.exact.bellman import back_up, rounding
from dynpg_torch.exact.discounted import optimal_values
from dynpg_torch.policies import Policy, Table, TableStack, make_policy
from dynpg_torch.policies.tables import NEVER
from dynpg_torch.problems.tabular import TabularMDP


@dataclass(frozen=True)
class Solution:
    """The answer of `solve`.

    Attributes:
        values: Optimal values [S] at time 0, float64.
        q_values: Optimal Q [S, A] at time 0, -inf for illegal actions.
        policy: A deterministic optimal policy.
        error_bound: No value or Q is further than this from the truth, and the policy loses no
            more than this from any state.
        value: The optimal value from the problem's initial distribution.
    """

    values: Array
    q_values: Array
    policy: Policy
    error_bound: float
    value: float


def backward_induction(mdp: TabularMDP, stack: TableStack | None = None) -> tuple[Array, float]:
    """Optimal Q [S, A] at time 0 of a finite-horizon problem, and its rounding error.

    Each step's best actions are pushed on `stack`, if one is given.
    """
    assert mdp.horizon is not None
    values, q, error = mdp.terminal_rewards, np.empty((mdp.states, mdp.actions)), 0.0
    for t in reversed(range(mdp.horizon)):
        _, values, actions = back_up(mdp, values, t, q)
        error = mdp.discount * error + rounding(mdp.at(t).transitions.widest, values)
        if stack is not None:
            stack.push(actions[None])
    return q, error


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
    network: Table | TableStack
    if mdp.horizon is None:
        q, values, actions, error = optimal_values(mdp, tol)
        network = Table(mdp.states, mdp.actions).requires_grad_(False)
        make_greedy(network.logits, actions)
    else:
        network = TableStack(mdp.states, mdp.actions, mdp.horizon, greedy=True)
        q, error = backward_induction(mdp, network)
        values = q.max(1)
    return Solution(values, q, make_policy(mdp, network), error, float(mdp.initial @ values))


def make_greedy(logits: Tensor, actions: Array) -> None:
    """Set logits [S, A] to take `actions` [S] with probability 1."""
    logits.fill_(NEVER).scatter_(1, torch.from_numpy(actions)[:, None].to(logits.device), 0.0)
