"""QuantEcon's `DiscreteDP` arguments as a transition matrix and rewards."""

from typing import Any

import numpy as np
from scipy import sparse

from dynpg_torch.problems.layouts import plain
from dynpg_torch.problems.models import require_moves


def from_pairs(
    transitions: Any, rewards: Any, s_indices: Any, a_indices: Any
) -> tuple[sparse.csr_array, np.ndarray]:
    """Transitions (S*A, S) and rewards (S, A) from those of L feasible state-action pairs.

    Args:
        transitions: (L, S), dense or sparse.
        rewards: (L,).
        s_indices: (L,), each pair's state, in any order.
        a_indices: (L,), each pair's action. A pair that is not listed is illegal.
    """
    if s_indices is None or a_indices is None:
        raise ValueError("The state-action-pairs form needs both s_indices and a_indices.")
    matrix, rewards = plain(transitions, "Q"), plain(rewards, "R")
    state, action = plain(s_indices, "s_indices"), plain(a_indices, "a_indices")
    shape: Any = getattr(matrix, "shape", ())
    if len(shape) != 2 or 0 in shape or {x.shape for x in (rewards, state, action)} != {shape[:1]}:
        raise ValueError(
            f"For L state-action pairs, Q must be (L, S) and R, s_indices and a_indices (L,); got "
            f"{shape}, {rewards.shape}, {state.shape} and {action.shape}."
        )
    whole = state.dtype.kind in "iu" and action.dtype.kind in "iu"
    if not whole or min(state.min(), action.min()) < 0 or state.max() >= shape[1]:
        raise ValueError(
            f"s_indices must be integers from 0 to {shape[1] - 1}, and a_indices integers from 0."
        )
    states, actions = shape[1], int(action.max()) + 1
    require_moves(states, actions)
    rows = state.astype(np.int64) * actions + action.astype(np.int64)
    if (counts := np.bincount(rows)).max() > 1:
        twice = divmod(int(counts.argmax()), actions)
        raise ValueError(f"State {twice[0]}, action {twice[1]} is listed twice among the pairs.")
    table = np.full(states * actions, -np.inf)
    table[rows] = rewards
    entries = sparse.coo_array(matrix)
    placed = (entries.data, (rows[entries.row], entries.col))
    return sparse.csr_array(placed, shape=(len(table), states)), table.reshape(states, actions)
