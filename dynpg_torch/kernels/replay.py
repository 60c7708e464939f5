"""Backups over listed moves, for many runs that each hold their own sample of the model.

`chances` weigh the outcomes and `rewards` are the rows' means, -inf where illegal. Values have one
entry more than there are states: successor -1, the episode's end, reads that 0.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from dynpg_torch.kernels.compile import inner_kernel, kernel
from dynpg_torch.kernels.rollouts import Moves, first_row

GREEDY, PROJECTED, NATURAL = range(3)
_CRITIC_SWEEPS = 4
_FLOOR = 1e-12  # of the best action's probability: the least for any other, so it can come back
_ACCURACY = 1e-6


class Plan(NamedTuple):
    """How policies are trained on a sample.

    Attributes:
        update: `GREEDY` solves one stage a pass. `PROJECTED` and `NATURAL` step all tables at once.
        discount: The problem's.
        finite: Whether a pass covers all time steps, starting from `terminal`.
        terminal: [S + 1].
        leaks: Whether episodes can end.
        passes: The most passes.
        tolerance: The loss to stop at: 0 for a share of the values' size, -1 never to stop early.
    """

    update: int
    discount: float
    finite: bool
    terminal: Array
    leaks: bool
    passes: int
    tolerance: float


@inner_kernel
def _back_up(
    moves: Moves, chances: Array, rewards: Array, k: int, discount: float, values: Array, q: Array
) -> None:
    row, starts, successors = first_row(moves, k), moves.starts, moves.successors
    for m in range(len(q)):
        total = 0.0
        for outcome in range(np.uint64(starts[row + m]), np.uint64(starts[row + m + 1])):
            total += chances[outcome] * values[successors[outcome]]
        q[m] = rewards[row + m] + discount * total


@inner_kernel
def _average(firsts: Array, table: Array, q: Array, values: Array) -> None:
    for s in range(len(firsts) - 1):
        total = 0.0
        for m in range(np.uint64(firsts[s]), np.uint64(firsts[s + 1])):
            total += table[m] * q[m] if table[m] else 0.0
        values[s] = total


@kernel
def stack_values(
    moves: Moves, chances: Array, rewards: Array, discount: float, tables: Array, values: Array
) -> None:
    """Take `values` [N, S + 1] from the horizon back to time 0, under `tables` [N, H, M]."""
    q = np.empty(tables.shape[2])
    for run in range(len(tables)):
        for k in range(tables.shape[1]):
            _back_up(moves, chances, rewards, k, discount, values[run], q)
            _average(moves.firsts, tables[run, k], q, values[run])


@kernel
def stationary_values(
    moves: Moves, chances: Array, rewards: Array, discount: float, tables: Array, values: Array
) -> None:
    """Solve for the `values` [N, S] of `tables` [N, M]. They come in as a bonus for each state."""
    firsts, starts, successors = moves.firsts, moves.starts, moves.successors
    states = len(firsts) - 1
    system = np.empty((states, states + 1))  # successor -1, the episode's end, lands in the last
    for run in range(len(tables)):
        table, value = tables[run], values[run]
        system.fill(0.0)
        for s in range(states):
            system[s, s], total = 1.0, value[s]
            for m in range(np.uint64(firsts[s]), np.uint64(firsts[s + 1])):
                total += table[m] * rewards[m]
                for outcome in range(np.uint64(starts[m]), np.uint64(starts[m + 1])):
                    system[s, successors[outcome]] -= discount * table[m] * chances[outcome]
            system[s, states] = total
        # The matrix is diagonally dominant, so elimination needs no pivots.
        for s in range(states):
            for below in range(s + 1, states):
                factor = system[below, s] / system[s, s]
                for column in range(np.uint64(s + 1), np.uint64(states + 1 if factor else 0)):
                    system[below, column] -= factor * system[s, column]
        for s in range(states - 1, -1, -1):
            total = system[s, states]
            for column in range(s + 1, states):
                total -= system[s, column] * value[column]
            value[s] = total / system[s, s]


@inner_kernel
def _project(table: Array, q: Array, low: int, high: int, rate: float, top: float) -> None:
    """Add `rate * q` to a state's probabilities, and take the nearest that sum to 1 (Michelot)."""
    level, kept = -1.0, 0
    for m in range(low, high):
        table[m] += rate * (q[m] - top)
    while True:
        total, count = 0.0, 0
        for m in range(low, high):
            if table[m] > level:
                total, count = total + table[m], count + 1
        if count == kept:
            break
        level, kept = max(level, (total - 1) / count), count
    for m in range(low, high):
        table[m] = max(table[m] - level, 0.0)


@inner_kernel
def _improve(
    firsts: Array, update: int, rate: float, table: Array, q: Array, values: Array
) -> tuple[float, float, float]:
    """Step `table` [M] and move `values` back one step.

    Returns:
        The most that a state's policy lost, and the range of the optimal Bellman residual.
    """
    lost, least, most = 0.0, np.inf, -np.inf
    for s in range(len(firsts) - 1):
        low, high = firsts[s], firsts[s + 1]
        best, top, mean = low, -np.inf, 0.0
        for m in range(low, high):
            best = m if q[m] > top else best
            top = max(top, q[m])
            mean += table[m] * q[m] if table[m] else 0.0
        least, most = min(least, top - values[s]), max(most, top - values[s])
        if update == GREEDY:
            values[s] = top
            for m in range(low, high):
                table[m] = m == best
            continue
        values[s], lost = mean, max(lost, top - mean)
        if update == PROJECTED:
            _project(table, q, low, high, rate, top)
            continue
        total, floor = 0.0, _FLOOR * table[best]
        for m in range(low, high):
            if table[m]:
                table[m] = max(table[m] * np.exp(rate * (q[m] - top)), floor)
            total += table[m]
        for m in range(low, high):
            table[m] /= total
    return lost, least, most


@inner_kernel
def _sizes(q: Array, values: Array) -> tuple[float, float]:
    """The range of `q` [M], and a size for errors that neither an offset nor a penalty inflates."""
    least, most, largest = np.inf, -np.inf, 0.0
    for entry in q:
        least, most = min(least, entry if entry > -np.inf else np.inf), max(most, entry)
    for value in values:
        largest = max(largest, abs(value))
    return most - least, min(most - least, largest)


@kernel
def train_runs(
    start: int,
    stop: int,
    moves: Moves,
    plan: Plan,
    chosen: Array,
    chances: Array,
    rewards: Array,
    tables: Array,
    values: Array,
    q: Array,
    report: Array,
) -> None:
    """Train the runs `chosen[start:stop]` on their samples.

    Args:
        start: First entry of `chosen`.
        stop: One past the last.
        moves: The model's structure.
        plan: How to train.
        chosen: The runs [n].
        chances: [n, outcomes].
        rewards: [n, rows].
        tables: Probabilities [N, T, M], updated. Without a horizon, pass i trains table i mod T.
        values: [N, S + 1], updated.
        q: Receives Q [n, M] at time 0.
        report: Receives [n, 2]: the number of passes, and the size for errors.
    """
    firsts, discount, count = moves.firsts, plan.discount, tables.shape[1]
    for i in range(start, stop):
        own, value, rate = tables[chosen[i]], values[chosen[i]], 1e-300
        for done in range(plan.passes):
            if plan.finite:
                loss = 0.0
                for s in range(len(value)):
                    value[s] = plan.terminal[s]
                for k in range(count):
                    _back_up(moves, chances[i], rewards[i], k, discount, value, q[i])
                    loss += _improve(firsts, plan.update, rate, own[k], q[i], value)[0]
            else:
                table = own[done % count]
                for _ in range(0 if plan.update == GREEDY else _CRITIC_SWEEPS):
                    _back_up(moves, chances[i], rewards[i], 0, discount, value, q[i])
                    _average(firsts, table, q[i], value)
                _back_up(moves, chances[i], rewards[i], 0, discount, value, q[i])
                lost, least, most = _improve(firsts, plan.update, rate, table, q[i], value)
                if plan.leaks:
                    least, most = min(least, 0.0), max(most, 0.0)
                loss = (lost + discount * (most - least)) / (1 - discount)
            spread, size = _sizes(q[i], value)
            report[i, 0], report[i, 1] = done + 1, size
            rate = 4.0 ** min(done, 30) / max(spread, 1e-200)
            steps = count if plan.finite else 1 / (1 - discount)
            floor = steps * (
                100 * _FLOOR * spread * (plan.update == NATURAL) + 4e-15 * abs(value[0])
            )
            if plan.tolerance >= 0 and loss <= max(plan.tolerance or _ACCURACY * size, floor):
                break
