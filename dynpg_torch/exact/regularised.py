"""Values and the optimum when each step also pays `entropy` times the policy's entropy."""

import math

import numpy as np
import torch
from numpy import ndarray as Array
from scipy import special

from dynpg_torch.exact.bellman import expectation, q_values, rounding
from dynpg_torch.exact.chains import chain_of, solve_chain
from dynpg_torch.exact.solver import Solution
from dynpg_torch.policies import Table, make_policy
from dynpg_torch.policies.tables import NEVER
from dynpg_torch.problems.tabular import TabularMDP


def soft_maximum(q: Array, entropy: float) -> Array:
    """The most [...] that any policy gets from `q` [..., A], its entropy bonus included."""
    best = torch.from_numpy(q).amax(-1).numpy()
    if not entropy:
        return best
    return best + entropy * special.logsumexp((q - best[..., None]) / entropy, -1)


def regularised_values(
    mdp: TabularMDP, probabilities: Array, entropy: float = 0.0
) -> tuple[Array, Array]:
    """A policy's Q and values at every time step.

    Args:
        mdp: The problem.
        probabilities: [H, S, A] with a horizon, [1, S, A] without; 0 for illegal actions.
        entropy: The weight of the entropy bonus. Q leaves out that of its own step.

    Returns:
        Q in the shape of `probabilities`, and values [H, S] or [1, S].
    """
    q, values = np.empty(probabilities.shape), np.zeros(probabilities.shape[:2])
    if entropy:
        values += entropy * special.entr(probabilities).sum(-1)
    if mdp.horizon is None:
        table = probabilities[0]
        rewards = values[0] + expectation(table, mdp.at(0).rewards)
        # A deterministic policy's chain has a fraction of the entries.
        table = table.argmax(1) if np.count_nonzero(table) == mdp.states else table
        values[0] = solve_chain(chain_of(mdp, table), mdp.discount, rewards)
        return q_values(mdp, values[0])[None], values
    later = mdp.terminal_rewards
    for t in reversed(range(mdp.horizon)):
        q[t] = q_values(mdp, later, t)
        values[t] += expectation(probabilities[t], q[t])
        later = values[t]
    return q, values


def optimal_q(mdp: TabularMDP, entropy: float = 0.0) -> Array:
    """Optimal Q [H, S, A] at every step of a finite horizon."""
    assert mdp.horizon is not None
    q, values = np.empty((mdp.horizon, mdp.states, mdp.actions)), mdp.terminal_rewards
    for t in reversed(range(mdp.horizon)):
        q[t] = q_values(mdp, values, t)
        values = soft_maximum(q[t], entropy)
    return q


def solve_regularised(mdp: TabularMDP, entropy: float) -> Solution:
    """The entropy-regularised optimum, to rounding error. Its policy is softmax(Q / entropy)."""
    if not 0 < entropy < math.inf:
        raise ValueError(f"entropy is {entropy!r}; give a number above 0, or use solve.")
    if mdp.horizon is None:
        q, error = _soft_policy_iteration(mdp, entropy)
    else:
        q = optimal_q(mdp, entropy)
        widest = max(step.transitions.widest for step in mdp.dynamics)
        error = mdp.horizon * rounding(widest, soft_maximum(q, entropy))
    values = soft_maximum(q, entropy)
    network = Table(mdp.states, mdp.actions, mdp.horizon).requires_grad_(False)
    logits = torch.from_numpy((q - values[..., None]) / entropy).clamp_min(NEVER)
    network.logits.copy_(logits.view_as(network.logits))
    later = mdp.terminal_rewards if mdp.horizon == 1 else values[min(1, len(values) - 1)]
    value = float(mdp.initial @ values[0])
    return Solution(values[0], make_policy(mdp, network), error, value, mdp, later)


def _soft_policy_iteration(mdp: TabularMDP, entropy: float) -> tuple[Array, float]:
    q, calm = mdp.at(0).rewards[None], 0
    # This is Newton's method: one step more after the values settle makes the policy exact too.
    while calm < 2:
        probabilities = special.softmax((q - q.max(-1, keepdims=True)) / entropy, -1)
        q, values = regularised_values(mdp, probabilities, entropy)
        residual = float(np.abs(soft_maximum(q, entropy) - values).max())
        noise = rounding(mdp.at(0).transitions.widest + mdp.actions, np.abs(values) + entropy)
        calm += residual <= 16 * noise / (1 - mdp.discount)
    return q, (residual + noise) / (1 - mdp.discount)
