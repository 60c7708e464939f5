"""Episodes on a tabular model.

A random stream is a 64-bit key (SplitMix64), and each episode derives its own. So a result depends
on neither the number of runs nor how the work is split.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from dynpg_torch.kernels.compile import inner_kernel, kernel
from dynpg_torch.kernels.sparse import find

_BLOCK = 16
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Moves(NamedTuple):
    """A model over its M moves: the pairs (state, action) that are legal at some time.

    Row `k * M + m` is move m with k steps left after it, or just row m if the model does not vary
    with time. A move that is illegal at that time has no outcomes.

    Attributes:
        firsts: [S + 1], where each state's moves begin.
        owners: Each move's state [M].
        noise: The standard deviation of each move's reward [M].
        starts: [rows + 1], where each row's outcomes begin.
        successors: Each outcome's next state, or -1 if it ends the episode.
        cumulative: Running sums of each row's probabilities.
        payouts: Each outcome's reward.
    """

    firsts: Array
    owners: Array
    noise: Array
    starts: Array
    successors: Array
    cumulative: Array
    payouts: Array


class Walk(NamedTuple):
    """How an episode is played and scored.

    Attributes:
        top: The table that takes the first action. Table k acts with k steps left after it.
        stride: 1 to go down the tables, 0 to stay with one.
        discount: The weight of the next step's reward.
        entropy: The weight of -log(probability of the action taken), added to each reward.
    """

    top: int
    stride: int
    discount: float
    entropy: float


@kernel
def split(key: np.uint64, index: int) -> np.uint64:
    """The key of stream number `index` below `key`."""
    x = key + _GOLDEN * np.uint64(index + 1)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@kernel
def uniform(key: np.uint64, index: int) -> float:
    """Number `index` of the stream `key`, in [0, 1)."""
    return np.int64(split(key, index) >> np.uint64(11)) * 2.0**-53


@kernel
def normal(key: np.uint64, index: int) -> float:
    """A standard normal variable, from numbers `index` and `index + 1` of the stream `key`."""
    radius = np.sqrt(-2 * np.log(1 - uniform(key, index)))
    return radius * np.cos(2 * np.pi * uniform(key, index + 1))


@inner_kernel
def first_row(moves: Moves, k: int) -> int:
    """The row of move 0 with `k` steps left after it."""
    count = len(moves.owners)
    return k * count if len(moves.starts) > count + 1 else 0


@inner_kernel
def choose(tables: Array, k: int, low: int, high: int, chance: float) -> int:
    """The move among the probabilities `tables[k, low:high]` on which a uniform number falls."""
    move = low
    while move + _BLOCK < high:  # a block's sum vectorises, where a running one cannot
        block, total = tables[k][move : move + _BLOCK], 0.0
        for a in range(_BLOCK):
            total += block[a]
        if total > chance:
            break
        move, chance = move + _BLOCK, chance - total
    for m in range(np.uint64(move), np.uint64(min(move + _BLOCK, high) - 1)):
        chance -= tables[k, m]
        move += chance >= 0
    while move > low and tables[k, move] == 0:  # rounding can overshoot the last legal move
        move -= 1
    return move


@inner_kernel
def play(
    moves: Moves,
    walk: Walk,
    tables: Array,
    tail: Array,
    state: int,
    move: int,
    length: int,
    key: np.uint64,
    taken: Array,
    returns: Array,
) -> tuple[int, bool]:
    """Play one episode of at most `length` steps.

    Args:
        moves: The model.
        walk: How to play.
        tables: Probabilities [T, M].
        tail: The value [S] of the state in which the steps run out.
        state: The first state.
        move: The first move, or -1 to draw it.
        length: The most steps to take.
        key: The episode's stream.
        taken: Receives the moves.
        returns: Receives the discounted return from each step on.

    Returns:
        The number of steps, and whether the model ended the episode.
    """
    firsts, owners, noise, starts, successors, cumulative, payouts = moves
    rows, steps = first_row(moves, 1), 0
    while steps < length and state >= 0:
        k = walk.top - steps * walk.stride
        if steps or move < 0:
            move = choose(tables, k, firsts[state], firsts[state + 1], uniform(key, 4 * steps))
        outcome, stop = starts[k * rows + move], starts[k * rows + move + 1]
        if stop > outcome + 1:
            outcome = find(cumulative, outcome, stop, uniform(key, 4 * steps + 1))
        reward = payouts[outcome]
        if noise[move]:
            reward += noise[move] * normal(key, 4 * steps + 2)
        if walk.entropy:
            reward -= walk.entropy * np.log(max(tables[k, move], 1e-300))
        taken[steps], returns[steps] = move, reward
        state, steps = int(successors[outcome]), steps + 1
    total = tail[state] if state >= 0 else 0.0
    for step in range(steps - 1, -1, -1):
        total = returns[step] + walk.discount * total
        returns[step] = total
    return steps, state < 0


@kernel
def sum_returns(
    start: int,
    stop: int,
    moves: Moves,
    walk: Walk,
    tables: Array,
    tail: Array,
    length: int,
    episodes: int,
    key: np.uint64,
    sums: Array,
) -> int:
    """Add to `sums` [M] the returns of `episodes` from each legal move; return the steps taken."""
    taken, returns = np.empty(length, np.int64), np.empty(length)
    starts, used = moves.starts[first_row(moves, walk.top) :], 0
    for move in range(start, stop):
        for i in range(episodes if starts[move + 1] > starts[move] else 0):
            stream, state = split(split(key, move), i), moves.owners[move]
            used += play(moves, walk, tables, tail, state, move, length, stream, taken, returns)[0]
            sums[move] += returns[0]
    return used
