"""Loops over a CSR matrix `(starts, columns, weights)`, whose row `s * A + a` is a move.

Indices are unsigned, which spares Numba a wrap-around check on every load.
"""

import numpy as np
from numpy import ndarray as Array

from dynpg_torch.kernels.compile import inner_kernel, kernel


@kernel
def back_up(
    start: int,
    stop: int,
    starts: Array,
    columns: Array,
    weights: Array,
    rewards: Array,
    discount: float,
    values: Array,
    q: Array,
    best: Array,
    choice: Array,
) -> None:
    """Fill `q` [S, A] with one Bellman step from `values`, and `best`, `choice` [S] from it."""
    actions = rewards.shape[1]
    for s in range(start, stop):
        top, argmax = -np.inf, 0
        for a in range(actions):
            row = np.uint64(s * actions + a)
            total = 0.0
            for k in range(starts[row], starts[row + np.uint64(1)]):
                total += weights[k] * values[columns[k]]
            total = rewards[s, a] + discount * total
            q[s, a] = total
            argmax = a if total > top else argmax
            top = max(top, total)
        best[s], choice[s] = top, argmax


@kernel
def improve(
    start: int,
    stop: int,
    starts: Array,
    columns: Array,
    weights: Array,
    rewards: Array,
    discount: float,
    values: Array,
    ceiling: Array,
    rise: float,
    best: Array,
    choice: Array,
) -> None:
    """`back_up` from Q `best` [S] of the actions `choice` [S], and Q <= `ceiling + rise` [S, A]."""
    actions = rewards.shape[1]
    for s in range(start, stop):
        held, top = choice[s], best[s]
        ceiling[s, held] = -np.inf
        own = top
        for a in range(actions):
            ceiling[s, a] += rise
            if ceiling[s, a] > top:
                row, total = np.uint64(s * actions + a), 0.0
                for k in range(starts[row], starts[row + np.uint64(1)]):
                    total += weights[k] * values[columns[k]]
                ceiling[s, a] = rewards[s, a] + discount * total
                if ceiling[s, a] > top:
                    top, choice[s] = ceiling[s, a], a
        ceiling[s, held], best[s] = own, top


@kernel
def room_for_rows(starts: Array, actions: int) -> Array:
    """The `starts` [S + 1] of a matrix with room for each state's longest row."""
    room = np.zeros((len(starts) - 1) // actions + 1, starts.dtype)
    for s in range(len(room) - 1):
        longest = starts[0]
        for row in range(s * actions, (s + 1) * actions):
            longest = max(longest, starts[row + 1] - starts[row])
        room[s + 1] = room[s] + longest
    return room


@kernel
def switch_rows(
    start: int,
    stop: int,
    starts: Array,
    columns: Array,
    weights: Array,
    rewards: Array,
    old: Array,
    new: Array,
    new_starts: Array,
    new_ends: Array,
    new_columns: Array,
    new_weights: Array,
    new_rewards: Array,
) -> None:
    """Where actions `new` [S] differ from `old`, copy their rows into the chain `new_*`."""
    for s in range(start, stop):
        if new[s] != old[s]:
            row, to = s * rewards.shape[1] + new[s], np.uint64(new_starts[s])
            for k in range(starts[row], starts[row + 1]):
                new_columns[to], new_weights[to] = columns[k], weights[k]
                to += np.uint64(1)
            new_ends[s], new_rewards[s] = to, rewards[s, new[s]]


@kernel
def step_chain(
    start: int,
    stop: int,
    starts: Array,
    ends: Array,
    columns: Array,
    weights: Array,
    rewards: Array,
    discount: float,
    values: Array,
    out: Array,
) -> None:
    """Fill `out` [S] with `rewards + discount * P @ values`, for P [S, S]."""
    for s in range(np.uint64(start), np.uint64(stop)):
        total = 0.0
        for k in range(starts[s], ends[s]):
            total += weights[k] * values[columns[k]]
        out[s] = rewards[s] + discount * total


@kernel
def sweep(
    starts: Array,
    columns: Array,
    weights: Array,
    rewards: Array,
    discount: float,
    values: Array,
    upward: bool,
) -> tuple[float, float]:
    """One Gauss-Seidel pass over `values` [S], in place; returns the total and largest change."""
    states, actions = rewards.shape
    moved, largest = 0.0, 0.0
    for i in range(states):
        s = np.uint64(i if upward else states - 1 - i)
        top = -np.inf
        for a in range(actions):
            row = s * np.uint64(actions) + np.uint64(a)
            total, stay = 0.0, 0.0
            for k in range(starts[row], starts[row + np.uint64(1)]):
                if columns[k] == s:
                    stay += weights[k]
                else:
                    total += weights[k] * values[columns[k]]
            total = rewards[s, a] + discount * total
            # Solving for the self-loop settles an absorbing state in one visit.
            top = max(top, total / (1.0 - discount * stay) if stay else total)
        moved += abs(top - values[s])
        largest = max(largest, abs(top - values[s]))
        values[s] = top
    return moved, largest


@kernel
def starts_of_rows(starts: Array, rows: Array) -> Array:
    """The `starts` [n + 1] of the matrix made of the rows `rows` [n]."""
    new_starts = np.zeros(len(rows) + 1, starts.dtype)
    for i in range(len(rows)):
        new_starts[i + 1] = new_starts[i] + starts[rows[i] + 1] - starts[rows[i]]
    return new_starts


@kernel
def copy_rows(
    start: int,
    stop: int,
    starts: Array,
    columns: Array,
    weights: Array,
    rows: Array,
    new_starts: Array,
    new_columns: Array,
    new_weights: Array,
) -> None:
    """Copy the rows `rows` into the matrix `new_*`, whose `new_starts` is given."""
    for i in range(start, stop):
        to = np.uint64(new_starts[i])
        for k in range(starts[rows[i]], starts[rows[i] + 1]):
            new_columns[to], new_weights[to] = columns[k], weights[k]
            to += np.uint64(1)


@inner_kernel
def find(cumulative: Array, low: int, high: int, chance: float) -> int:
    """The entry of `cumulative[low:high]` on which a uniform number falls."""
    high -= 1
    target = chance * cumulative[high]
    while low < high:
        middle = (low + high) >> 1
        if cumulative[middle] > target:
            high = middle
        else:
            low = middle + 1
    return low


@kernel
def draw_entries(starts: Array, cumulative: Array, rows: Array, uniforms: Array) -> Array:
    """For each row [n], the entry that its uniform number [n] falls on."""
    entries = np.empty(len(rows), np.int64)
    for i in range(len(rows)):
        low, high = np.int64(starts[rows[i]]), np.int64(starts[rows[i] + 1])
        entries[i] = find(cumulative, low, high, uniforms[i])
    return entries


@kernel
def accumulate_rows(starts: Array, weights: Array) -> Array:
    """Running sums of `weights` that restart at each row."""
    cumulative = np.empty(len(weights))
    for row in range(len(starts) - 1):
        total = 0.0
        for k in range(starts[row], starts[row + 1]):
            total += weights[k]
            cumulative[k] = total
    return cumulative
