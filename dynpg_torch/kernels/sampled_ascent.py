"""Stochastic gradient ascent on softmax tables, for many independent runs.

A step has two halves, so that ranks can add up their samples in between: `_tally` plays a batch of
episodes, and `_settle` turns the tally into a gradient and follows it. A tally [L, M + S] holds,
for each of the L tables being trained, each move's weighted returns and each state's weight.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from dynpg_torch.kernels.compile import inner_kernel, kernel
from dynpg_torch.kernels.rollouts import Moves, Walk, choose, first_row, play, split, uniform
from dynpg_torch.kernels.sparse import find

# Which steps of an episode are credited with their returns.
FIRST_STEP, EVERY_STEP, GEOMETRIC_STEP, EVERY_MOVE = range(4)
_BASELINE_RATE = 0.05
_TAYLOR = tuple(1 / math.factorial(n) for n in range(13, -1, -1))
_LARGEST_MOVE = 1e100  # keeps logits finite under any step size


class Rule(NamedTuple):
    """How a step is sampled and taken.

    Attributes:
        estimator: `EVERY_MOVE` starts `batch` episodes from each move, for the natural gradient.
            The others start `batch` episodes from `mu`.
        mu: Running sums [S] of the start distribution.
        tail: The value [S] of the state in which an episode's steps run out.
        length: The most steps in an episode.
        batch: Episodes a step.
        baseline: Subtract each state's running mean return.
        adaptive: Divide each state's step by the root of its summed squared gradients.
        limit: The most environment steps for one run.
        rank: This process.
        ranks: The number of processes.
    """

    estimator: int
    mu: Array
    tail: Array
    length: int
    batch: int
    baseline: bool
    adaptive: bool
    limit: int
    rank: int
    ranks: int


class Runs(NamedTuple):
    """The state of N runs. The L tables up to `walk.top` are being trained.

    Attributes:
        keys: Random streams [N].
        tables: Probabilities [N, T, M].
        logits: [N, L, M], -inf for illegal moves.
        memory: Each state's baseline, visits and summed squared gradients [N, L, S, 3].
        critic: Q [N, M] to use in place of episodes, or [N, 0].
        steps: Gradient steps [N].
        spent: Environment steps [N].
        halted: Bool [N], whether the run is out of environment steps.
        squares: The squared norm [N] of the last gradient.
    """

    keys: Array
    tables: Array
    logits: Array
    memory: Array
    critic: Array
    steps: Array
    spent: Array
    halted: Array
    squares: Array


@kernel
def _scratch(rule: Rule, runs: Runs) -> tuple[Array, Array, Array]:
    touched = np.empty(runs.memory.shape[1] * runs.memory.shape[2], np.int64)
    return touched, np.empty(rule.length, np.int64), np.empty(rule.length)


@inner_kernel
def _tally(
    moves: Moves, walk: Walk, rule: Rule, runs: Runs, run: int, sums: Array, scratch: tuple
) -> tuple[int, int]:
    """Returns the steps used, and the number of states touched or -1 if the budget ran out."""
    touched, taken, returns = scratch
    tables, key = runs.tables[run], split(runs.keys[run], runs.steps[run])
    count, states, live = len(moves.owners), len(rule.mu), len(sums)
    draws = rule.batch * (count if rule.estimator == EVERY_MOVE else 1)
    mine = range((rule.rank - run * draws) % rule.ranks, draws, rule.ranks)
    allowed = rule.limit - runs.spent[run]
    if rule.ranks > 1:
        allowed = allowed // draws * len(mine)
    used, found = 0, 0
    for draw in mine:
        stream = split(key, draw)
        aside, move, length, first, weight = split(stream, -1), -1, rule.length, 0, 1.0
        if rule.estimator == EVERY_MOVE:
            move = draw % count
            state, row = moves.owners[move], first_row(moves, walk.top) + move
            if moves.starts[row] == moves.starts[row + 1]:
                continue
        else:
            state = find(rule.mu, 0, states, uniform(aside, 0))
        if rule.estimator == GEOMETRIC_STEP:
            # `walk.discount` is the root of the problem's. Both times may be 0.
            log = np.log(walk.discount)
            first = int(np.log(1 - uniform(aside, 1)) / (2 * log))
            length = min(first + int(np.log(1 - uniform(aside, 2)) / log) + 1, length)
            weight = 1 / (1 - walk.discount**2)

        if runs.critic.shape[1]:
            if move < 0:
                low, high = moves.firsts[state], moves.firsts[state + 1]
                move = choose(tables, walk.top, low, high, uniform(aside, 1))
            steps, taken[0], returns[0] = 1, move, runs.critic[run, move]
        else:
            room = min(length, allowed - used)
            steps, ended = play(
                moves, walk, tables, rule.tail, state, move, room, stream, taken, returns
            )
            used += steps
            if steps < length and not ended:
                return used, -1

        for j in range(first, steps if rule.estimator == EVERY_STEP else min(first + 1, steps)):
            table, state = live - 1 - j * walk.stride, moves.owners[taken[j]]
            if not sums[table, count + state]:
                touched[found], found = table * states + state, found + 1
            sums[table, taken[j]] += weight * (returns[j] - runs.memory[run, table, state, 0])
            sums[table, count + state] += weight
            weight *= walk.discount
            if not weight:
                break
    return used, found


@kernel
def _exp(x: float) -> float:
    """exp of a number up to 0, to rounding error. Unlike the library's, it vectorises."""
    y = x if x > -708.0 else -708.0
    n = np.rint(y * 1.4426950408889634)
    r, total = y - n * 0.693147180369123816 - n * 1.90821492927058770e-10, 0.0
    for coefficient in _TAYLOR:
        total = total * r + coefficient
    power = np.int64((np.int32(n) + 1023) << 52).view(np.float64)
    return total * power if x > -708.0 else 0.0


@inner_kernel
def _softmax(logits: Array, probabilities: Array) -> None:
    top, total = -np.inf, 0.0
    for a in range(len(logits)):
        top = logits[a] if logits[a] > top else top
    for a in range(len(logits)):
        probabilities[a] = _exp(logits[a] - top)
        total += probabilities[a]
    for a in range(len(logits)):
        probabilities[a] *= 1 / total


@inner_kernel
def _settle(
    firsts: Array, top: int, rule: Rule, runs: Runs, run: int, sums: Array, rows: Array, rate: float
) -> None:
    """Step by `rate` and clear the tally. At a rate of 0, leave the gradient in the tally."""
    count, states, natural = runs.logits.shape[2], len(rule.mu), rule.estimator == EVERY_MOVE
    runs.steps[run] += 1
    runs.squares[run] = 0.0
    for row in rows:
        table, state = divmod(row, states)
        own = slice(firsts[state], firsts[state + 1])
        probabilities = runs.tables[run, top + 1 - len(sums) + table][own]
        logits, gradient = runs.logits[run, table][own], sums[table][own]
        memory, total, square = runs.memory[run, table, state], 0.0, 0.0
        for a in range(len(logits)):
            total += gradient[a] * (probabilities[a] if natural else 1.0)
        # A state's first returns only set its baseline: they may be far from 0.
        scale = 0.0 if rule.baseline and not memory[1] else 1 / rule.batch
        for a in range(len(logits)):
            share = (1.0 if logits[a] > -np.inf else 0.0) if natural else probabilities[a]
            gradient[a] = (gradient[a] - total * share) * scale
            square += gradient[a] * gradient[a]
        if rule.baseline:
            memory[1] += 1
            memory[0] += max(1 / memory[1], _BASELINE_RATE) * total / sums[table, count + state]
        memory[2] += square
        runs.squares[run] += square
        sums[table, count + state] = 0.0
        if rate:
            size = rate / np.sqrt(memory[2]) if rule.adaptive and square else rate
            size = min(size, _LARGEST_MOVE / np.sqrt(square))
            for a in range(len(logits)):
                logits[a] += size * gradient[a]
                gradient[a] = 0.0
            _softmax(logits, probabilities)


@kernel
def ascend_runs(
    start: int, stop: int, moves: Moves, walk: Walk, rule: Rule, runs: Runs, rates: Array
) -> None:
    """Take one step for each of `rates` in each run not halted."""
    scratch = _scratch(rule, runs)
    sums = np.zeros((runs.logits.shape[1], len(moves.owners) + len(rule.mu)))
    for run in range(start, stop):
        for i in range(0 if runs.halted[run] else len(rates)):
            used, found = _tally(moves, walk, rule, runs, run, sums, scratch)
            runs.spent[run] += used
            if found < 0:
                runs.halted[run] = True
                sums.fill(0.0)
                break
            rate = max(rates[i], 1e-300)
            _settle(moves.firsts, walk.top, rule, runs, run, sums, scratch[0][:found], rate)


@kernel
def tally_runs(
    moves: Moves, walk: Walk, rule: Rule, runs: Runs, sums: Array, counts: Array
) -> None:
    """This rank's tallies `sums` [N, L, M + S], and `counts` [N, 2]: steps used, and budget out."""
    scratch = _scratch(rule, runs)
    for run in range(len(sums)):
        if not runs.halted[run]:
            used, found = _tally(moves, walk, rule, runs, run, sums[run], scratch)
            counts[run, 0], counts[run, 1] = used, found < 0


@kernel
def settle_runs(firsts: Array, top: int, rule: Rule, runs: Runs, sums: Array, rate: float) -> None:
    """`_settle` the tallies [N, L, M + S] of the runs not halted."""
    count, states, rows = runs.logits.shape[2], len(rule.mu), _scratch(rule, runs)[0]
    for run in range(len(sums)):
        if not runs.halted[run]:
            found = 0
            for row in range(len(rows)):
                if sums[run, row // states, count + row % states]:
                    rows[found], found = row, found + 1
            _settle(firsts, top, rule, runs, run, sums[run], rows[:found], rate)


@kernel
def refresh_runs(firsts: Array, top: int, logits: Array, tables: Array, halted: Array) -> None:
    """Set the `tables` up to `top` to the softmax of `logits`, in the runs not halted."""
    live = logits.shape[1]
    for run in range(len(logits)):
        for table in range(0 if halted[run] else live):
            source, target = logits[run, table], tables[run, top + 1 - live + table]
            for s in range(len(firsts) - 1):
                _softmax(source[firsts[s] : firsts[s + 1]], target[firsts[s] : firsts[s + 1]])
