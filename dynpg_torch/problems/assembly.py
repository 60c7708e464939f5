"""Checking one time step of a model and assembling its `Dynamics`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy import ndarray as Array
from scipy import sparse

from dynpg_torch.problems.dynamics import (
    DenseTransitions,
    Dynamics,
    SparseTransitions,
    Transitions,
)
from dynpg_torch.problems.layouts import Matrix, as_matrix, per_move

# Wide enough for float32 and for tables printed to six digits. Rows are then rescaled.
SUM_TOLERANCE = 1e-5
_SPARSE_BELOW = 0.25


@dataclass(frozen=True)
class Names:
    """How errors refer to states and actions."""

    states: Sequence[Any]
    actions: Sequence[Any]
    t: int | None = None

    def state(self, index: int) -> str:
        """Such as "state 3 at time 2"."""
        return f"state {self.states[index]!r}{self._when}"

    def move(self, row: int) -> str:
        """Such as "state 3, action 1", for row `s * A + a`."""
        state, action = divmod(int(row), len(self.actions))
        return f"state {self.states[state]!r}, action {self.actions[action]!r}{self._when}"

    @property
    def _when(self) -> str:
        return "" if self.t is None else f" at time {self.t}"


@dataclass(frozen=True)
class Checked:
    """Transitions with unit rows, and what each row [S * A] summed to as it was given."""

    transitions: Transitions
    sums: Array


def row_sums(starts: Array, entries: Array) -> Array:
    """The sum of each CSR row's entries."""
    sums, filled = np.zeros(len(starts) - 1), starts[1:] > starts[:-1]
    if len(entries):
        sums[filled] = np.add.reduceat(entries, starts[:-1][filled])
    return sums


def check_matrix(matrix: Matrix, terminated: Any, layout: str, names: Names) -> Checked:
    """Check a matrix [S * A, S] that this call may overwrite, and store it dense or sparse."""
    if isinstance(matrix, np.ndarray):
        if terminated is None and np.count_nonzero(matrix) > _SPARSE_BELOW * matrix.size:
            _check_signs(matrix.ravel(), np.arange(len(matrix) + 1) * matrix.shape[1], names)
            sums = matrix.sum(1)
            matrix /= np.where(sums > 0, sums, 1)[:, None]
            return Checked(DenseTransitions(matrix), sums)
        matrix = sparse.csr_array(matrix)
    matrix.eliminate_zeros()
    starts, successors = matrix.indptr, matrix.indices
    if terminated is not None:
        if getattr(terminated, "shape", None) == (len(names.states),):
            terminated = terminated[successors]
        elif (moves := per_move(terminated, len(names.states), len(names.actions))) is not None:
            terminated = np.repeat(moves.ravel(), np.diff(starts))
        else:
            terminated = _per_outcome(terminated, starts, successors, layout, "terminated", names)
        terminated = terminated.astype(bool)
    return check_outcomes(starts, successors, matrix.data, terminated, names)


def check_outcomes(
    starts: Array, successors: Array, probabilities: Array, terminated: Array | None, names: Names
) -> Checked:
    """Check outcomes listed in CSR form. `probabilities` is rescaled in place."""
    _check_signs(probabilities, starts, names)
    sums = row_sums(starts, probabilities)
    off = (np.abs(sums - 1) > 4 * np.finfo(float).eps) & (sums > 0)
    if off.any():
        probabilities /= np.repeat(np.where(off, sums, 1), np.diff(starts))
    states = len(names.states)
    return Checked(SparseTransitions(starts, successors, probabilities, states, terminated), sums)


def _check_signs(entries: Array, starts: Array, names: Names) -> None:
    if len(entries) and not (entries.min() >= 0 and entries.max() < np.inf):
        first = np.flatnonzero(~((entries >= 0) & (entries < np.inf)))[0]
        row = int(np.searchsorted(starts, first, side="right")) - 1
        raise ValueError(
            f"A transition probability of {names.move(row)} is {entries[first]}; each must be "
            "from 0 to 1."
        )


def _per_outcome(
    data: Any, starts: Array, successors: Array, layout: str, name: str, names: Names
) -> Array:
    states, actions = len(names.states), len(names.actions)
    shape = (len(data), *data[0].shape) if isinstance(data, list) else data.shape
    cubes = {(states, actions, states): "SAS", (actions, states, states): "ASS"}
    if shape not in (*cubes, (states * actions, states)):
        raise ValueError(
            f"{name} has shape {shape}, but the model has {states} states and {actions} actions. "
            "Give it as (S,), as (S, A), or per transition in the transitions' own shape."
        )
    matrix, _ = as_matrix(data, cubes.get(shape, layout) if states != actions else layout, name)
    return np.asarray(matrix[np.repeat(np.arange(len(starts) - 1), np.diff(starts)), successors])


def with_rewards(
    checked: Checked, rewards: Any, mask: Array | None, layout: str, names: Names
) -> Dynamics:
    """Join transitions with rewards in any of the accepted shapes."""
    means = per_move(rewards, len(names.states), len(names.actions))
    if means is not None:
        return _finish(checked, np.array(means, np.float64, order="C"), None, mask, names)
    listed = checked.transitions.listed
    payouts = _per_outcome(rewards, listed.starts, listed.successors, layout, "rewards", names)
    # A row with no outcomes can still be marked illegal by -inf rewards.
    empty = checked.sums == 0
    if empty.any():
        banned = as_matrix(rewards, layout, "rewards")[0].sum(1) == -np.inf
        allowed = ~(empty & banned).reshape(len(names.states), -1)
        mask = allowed if mask is None else mask & allowed
    return with_payouts(checked, payouts, mask, names)


def with_payouts(checked: Checked, payouts: Array, mask: Array | None, names: Names) -> Dynamics:
    """Join transitions with a reward for each listed outcome."""
    listed = checked.transitions.listed
    with np.errstate(invalid="ignore"):
        means = row_sums(listed.starts, listed.probabilities * payouts)
    return _finish(checked, means.reshape(len(names.states), -1), payouts, mask, names)


def _finish(
    checked: Checked, rewards: Array, payouts: Array | None, mask: Array | None, names: Names
) -> Dynamics:
    if mask is not None:
        rewards[~mask] = -np.inf
    flat = rewards.ravel()
    if (bad := np.flatnonzero(~(flat < np.inf))).size:
        raise ValueError(
            f"The reward of {names.move(bad[0])} is {flat[bad[0]]}; give a finite number, or -inf "
            "for an illegal action."
        )
    legal = rewards > -np.inf
    if (bad := np.flatnonzero(legal.ravel() & (np.abs(checked.sums - 1) > SUM_TOLERANCE))).size:
        total = checked.sums[bad[0]]
        way_out = "Rescale them" if total else "Mark the action illegal by a mask or a -inf reward"
        raise ValueError(
            f"The transition probabilities of {names.move(bad[0])} sum to {total:.8g}, not 1. "
            f"{way_out}."
        )
    if not legal.all() and (bad := np.flatnonzero(~legal.any(1))).size:
        raise ValueError(
            f"Every action is illegal in {names.state(bad[0])}. If the episode ends there, give "
            "it one action that stays put and pays 0."
        )
    rewards.flags.writeable = False
    return Dynamics(checked.transitions, rewards, payouts)
