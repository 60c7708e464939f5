"""Exact values and occupancies of a given policy."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy import ndarray as Array

from dynpg_torch.exact.bellman import expectation, q_values
from dynpg_torch.exact.chains import chain_of, solve_chain
from dynpg_torch.policies import DiscreteActions, Policy, TableStack
from dynpg_torch.problems.assembly import SUM_TOLERANCE, Names
from dynpg_torch.problems.tabular import TabularMDP

_ROWS_AT_ONCE = 65_536


@torch.no_grad()
def policy_table(mdp: TabularMDP, policy: Policy, t: int = 0, deterministic: bool = False) -> Array:
    """A policy at time `t`: probabilities [S, A], or actions [S] if `deterministic`."""
    network, legal = policy.network, None if mdp.legal is None else mdp.at(t).rewards > -np.inf
    if isinstance(network, TableStack) and network.greedy and legal is None is policy.legal:
        actions = network.tables[t, :, 0].astype(np.int64)
        return actions if deterministic else np.eye(mdp.actions)[actions]
    states = torch.arange(mdp.states, device=policy.device).split(_ROWS_AT_ONCE)
    logits = torch.cat([policy.outputs(x, t) for x in states]).cpu().double()
    if legal is not None:
        logits = logits.masked_fill(torch.from_numpy(~legal), -np.inf)
    return logits.numpy().argmax(1) if deterministic else logits.softmax(1).numpy()


def tables_over_time(mdp: TabularMDP, policy: Any, deterministic: bool) -> Callable[[int], Array]:
    """The policy's table as a function of time, checked against the model."""
    if isinstance(policy, Policy):
        head = policy.actions
        fits = policy.observations.states == mdp.states and isinstance(head, DiscreteActions)
        if not fits or head.n != mdp.actions:
            raise ValueError(f"This policy was made for other spaces than those of {mdp!r}.")
        check_horizon(policy.horizon, mdp.horizon)
        if policy.horizon is None and len(mdp.dynamics) == 1:
            table = policy_table(mdp, policy, 0, deterministic)
            return lambda t: table
        return lambda t: policy_table(mdp, policy, t, deterministic)

    array = np.asarray(policy)
    row = (mdp.states,) if array.dtype.kind in "iu" else (mdp.states, mdp.actions)
    if array.dtype.kind not in "iuf" or array.shape not in (row, (mdp.horizon, *row)):
        raise ValueError(
            "Give a Policy, integer actions [S] or probabilities [S, A]; the last two may have "
            "a first axis for time."
        )
    if len(row) == 1 and not 0 <= array.min() <= array.max() < mdp.actions:
        raise ValueError(f"The policy's actions must be from 0 to {mdp.actions - 1}.")
    if len(row) == 2 and not (array.min() >= 0 and abs(array.sum(-1) - 1).max() <= SUM_TOLERANCE):
        raise ValueError("The policy's probabilities must sum to 1 in every state.")
    array = array.astype(np.int64 if len(row) == 1 else np.float64, copy=False)
    return lambda t: array[t] if array.ndim > len(row) else array


def check_horizon(policy: int | None, problem: int | None) -> None:
    """Refuse a time-dependent policy that runs out before its problem does."""
    if policy is not None and (problem is None or problem > policy):
        raise ValueError(
            f"The policy acts for {policy} steps, but the problem's horizon is {problem}. "
            f"Give the problem horizon={policy}."
        )


def _legal_means(mdp: TabularMDP, table: Array, q: Array) -> Array:
    means = expectation(table, q)
    if means.min() == -np.inf:
        state = Names(mdp.state_names, mdp.action_names).state(int(means.argmin()))
        raise ValueError(f"The policy takes an illegal action in {state}.")
    return means


def policy_values(mdp: TabularMDP, policy: Any, deterministic: bool = False) -> Array:
    """The values [S] at time 0 of a `Policy`, or of a table with or without a time axis."""
    table = tables_over_time(mdp, policy, deterministic)
    if mdp.horizon is None:
        rewards = _legal_means(mdp, table(0), mdp.at(0).rewards)
        return solve_chain(chain_of(mdp, table(0)), mdp.discount, rewards)
    values = mdp.terminal_rewards
    for t in reversed(range(mdp.horizon)):
        values = _legal_means(mdp, table(t), q_values(mdp, values, t))
    return values


def occupancy(
    mdp: TabularMDP, policy: Any, initial: Any = None, deterministic: bool = False
) -> Array:
    """Discounted visits to each state, from `initial` or else the problem's own start.

    Returns:
        [H, S] with a horizon, where row t is discount^t P(state at t); otherwise their sum over
        all t, [S]. Neither is normalised.
    """
    table = tables_over_time(mdp, policy, deterministic)
    start = mdp.initial if initial is None else mdp.distribution(initial, "initial")
    if mdp.horizon is None:
        return solve_chain(chain_of(mdp, table(0)), mdp.discount, start, transposed=True)
    visits = [start]
    for t in range(mdp.horizon - 1):
        visits.append(mdp.discount * (visits[-1] @ chain_of(mdp, table(t), t).matrix))
    return np.stack(visits)
