"""The statistics of many steps from each move, drawn at once.

The counts of a move's outcomes are multinomial, and the mean and scatter of its noise are normal
and chi-squared. Drawing those has the law of taking the steps one by one, at a cost that does not
grow with their number.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from dynpg_torch.kernels.compile import inner_kernel, kernel
from dynpg_torch.kernels.rollouts import Moves, normal, split, uniform

_SMALL_MEAN = 24.0  # of a binomial, up to which its distribution function is walked
_FEWEST_MOVES = 4  # James and Stein: shrinking fewer means towards their own mean gains nothing
_LEAST_WEIGHT = 0.01  # above 0, so that shrunk moves keep their order


class Statistics(NamedTuple):
    """What N runs have seen.

    Attributes:
        counts: How often each outcome came up [N, outcomes].
        means: Each row's mean reward [N, rows].
        scatter: Its summed squared deviations from that mean [N, rows].
    """

    counts: Array
    means: Array
    scatter: Array


@kernel
def gamma(key: np.uint64, shape: float) -> float:
    """A gamma variable of scale 1 (Marsaglia and Tsang 2000)."""
    boost = 1.0
    if shape < 1:
        boost, shape = (1 - uniform(key, -1)) ** (1 / shape), shape + 1
    d, index = shape - 1 / 3, 0
    while True:
        z, chance = normal(key, index), 1 - uniform(key, index + 2)
        v = (1 + z / np.sqrt(9 * d)) ** 3
        if v > 0 and (
            chance < 1 - 0.0331 * z**4 or np.log(chance) < z * z / 2 + d * (1 - v + np.log(v))
        ):
            return boost * d * v
        index += 3


@kernel
def binomial(key: np.uint64, n: int, p: float) -> int:
    """How many of `n` uniform numbers fall below `p`.

    Drawing the one whose rank is `n * p` settles all on one side of it, and leaves a binomial
    whose mean is about the root of this one's.
    """
    found, sign, index = 0, 1, 0
    while True:
        if p > 0.5:
            found, sign, p = found + sign * n, -sign, 1 - p
        if n * p <= _SMALL_MEAN:
            break
        rank = int(n * p)
        below = gamma(split(key, index), float(rank))
        place = below / (below + gamma(split(key, index + 1), float(n + 1 - rank)))
        if place <= p:
            found, n, p = found + sign * rank, n - rank, (p - place) / (1 - place)
        else:
            n, p = rank - 1, p / place
        index += 2
    left, mass, count = uniform(key, index), np.exp(n * np.log1p(-p)), 0
    while left >= mass > 0 and count < n:
        left -= mass
        mass *= (n - count) / (count + 1) * p / (1 - p)
        count += 1
    return found + sign * count


@inner_kernel
def _draw_row(
    moves: Moves, row: int, draws: int, seen: int, key: np.uint64, stats: Statistics, run: int
) -> None:
    low, noise = moves.starts[row], moves.noise[row % len(moves.noise)]
    mean, scatter = stats.means[run, row], stats.scatter[run, row]
    for outcome in range(moves.starts[row + 1] - 1, low - 1, -1):
        stream, count = split(key, outcome), draws
        if outcome > low:
            share = 1 - moves.cumulative[outcome - 1] / moves.cumulative[outcome]
            count = binomial(split(stream, 0), draws, share)
        if not count:
            continue
        reward = moves.payouts[outcome]
        if noise:
            reward += noise * normal(stream, 1) / np.sqrt(count)
            if count > 1:
                scatter += 2 * noise**2 * gamma(split(stream, 3), (count - 1) / 2)
        weight = count / (seen + count)
        scatter += (reward - mean) ** 2 * seen * weight
        mean += (reward - mean) * weight
        stats.counts[run, outcome] += count
        seen, draws = seen + count, draws - count
        if not draws:
            break
    stats.means[run, row], stats.scatter[run, row] = mean, scatter


@kernel
def draw_runs(
    start: int,
    stop: int,
    moves: Moves,
    chosen: Array,
    seen: Array,
    draws: Array,
    key: np.uint64,
    stats: Statistics,
) -> None:
    """Add `draws` [rows] steps to the `seen` [rows] of each run in `chosen[start:stop]`."""
    for i in range(start, stop):
        own = split(key, chosen[i])
        for row in range(len(draws)):
            if draws[row]:
                _draw_row(moves, row, draws[row], seen[row], own, stats, chosen[i])


@inner_kernel
def _shrink(means: Array, scatter: Array, seen: Array) -> None:
    """Pull a state's noisy means together, by as much of their spread as noise could explain."""
    members, freedom, centre, noise, inverse, spread = 0, 0, 0.0, 0.0, 0.0, 0.0
    for m in range(len(means)):
        if scatter[m] or seen[m] == 1:
            members, freedom = members + 1, freedom + seen[m] - 1
            centre, noise, inverse = centre + means[m], noise + scatter[m], inverse + 1 / seen[m]
    if members < _FEWEST_MOVES or not noise:
        return
    centre /= members
    for m in range(len(means)):
        if scatter[m] or seen[m] == 1:
            spread += (means[m] - centre) ** 2
    # Two standard errors of the ratio of variances on top: the best of many arms magnifies a slip.
    margin = 1 + 2 * np.sqrt(2 / (members - 1) + 2 / freedom)
    explained = margin * (members - 3) * noise / freedom * inverse / members
    weight = max(1 - explained / max(spread, explained), _LEAST_WEIGHT)
    for m in range(len(means)):
        if scatter[m] or seen[m] == 1:
            means[m] = centre + weight * (means[m] - centre)


@kernel
def estimate_runs(
    moves: Moves,
    chosen: Array,
    seen: Array,
    stats: Statistics,
    shrink: bool,
    reach: float,
    chances: Array,
    rewards: Array,
) -> None:
    """Fill `chances` [n, outcomes] and `rewards` [n, rows] for the runs `chosen` [n].

    A move not yet tried ends the episode, and pays the worst reward `reach` times.
    """
    starts, firsts, count = moves.starts, moves.firsts, len(moves.owners)
    for i, run in enumerate(chosen):
        worst = min(stats.means[run].min(), 0.0)
        for row in range(len(seen)):
            for outcome in range(starts[row], starts[row + 1]):
                chances[i, outcome] = stats.counts[run, outcome] / max(seen[row], 1)
            untried = worst * reach if starts[row + 1] > starts[row] else -np.inf
            rewards[i, row] = stats.means[run, row] if seen[row] else untried
        for first in range(0, len(seen) if shrink else 0, count):
            for s in range(len(firsts) - 1):
                own = slice(first + firsts[s], first + firsts[s + 1])
                _shrink(rewards[i][own], stats.scatter[run][own], seen[own])
