"""Policy iteration for discounted problems, with the evaluation step that suits the chain.

Each round backs up once, which gives the error bound, and then evaluates the greedy policy
roughly. It starts with plain sweeps, which are best where the chain mixes fast. Where they stall
it moves to Gauss-Seidel sweeps, which carry values across the whole state space at once, and
where those stall, to a linear solve.
"""

import numpy as np
from numpy import ndarray as Array

from dynpg_torch.exact.bellman import expectation, greedy_bound, residual_range
from dynpg_torch.exact.chains import chain_of, solve_chain
from dynpg_torch.exact.held import Held, held_chain, most_rise
from dynpg_torch.kernels.sparse import sweep
from dynpg_torch.problems.dynamics import SparseTransitions
from dynpg_torch.problems.tabular import TabularMDP

_PLAIN_SWEEPS = 40
_SEIDEL_SWEEPS = 400
_SMALL = 200  # states; a linear solve is then cheaper than any number of sweeps


def optimal_values(mdp: TabularMDP, tol: float) -> tuple[Array, Array, float]:
    """Optimal values [S] and actions [S], and a bound on the error of each."""
    model, discount = mdp.at(0), mdp.discount
    transitions, scale = model.transitions, discount / (1 - discount)
    # The first backup, from zero, needs no transitions.
    values, ceiling = np.zeros(mdp.states), model.rewards.copy()
    actions = ceiling.argmax(1)
    best = expectation(actions, ceiling)
    chain = held_chain(mdp) if mdp.states > _SMALL else None
    seidel = chain is not None and isinstance(transitions, SparseTransitions)
    solved, gained, switched = False, np.inf, 1.0

    while True:
        bound, floor = greedy_bound(mdp, values, best, best)
        if bound <= max(tol, 2 * floor) or (solved and gained <= floor):
            break
        needed, before, held = max(tol, floor) / scale, values, actions
        if chain is not None:
            # A policy that is still changing is not worth evaluating well.
            enough = max(needed, bound / scale * switched / 20)
            chain.switch(actions)
            values, mixing = _plain_sweeps(chain, best, enough)
            chain = chain if mixing else None
        elif seidel:
            # From below the optimum, good news spreads in a single sweep.
            low, _ = residual_range(best - values, transitions.leaks)
            values, seidel = _seidel_sweeps(mdp, best + scale * low, needed / 2), False
        else:
            rewards = expectation(actions, model.rewards)
            values = solve_chain(chain_of(mdp, actions), discount, rewards)
            # Policy iteration ends when rounding alone decides between actions.
            gained, solved = float((values - before).max()) if solved else np.inf, True
        if chain is None:
            best, actions = transitions.back_up(model.rewards, discount, values, ceiling)
        else:
            best, actions = chain.improve(values, ceiling, most_rise(mdp, before, values))
        switched = np.count_nonzero(actions != held) / mdp.states

    # The optimum lies between best + scale * low and best + scale * high. Where episodes end,
    # that range holds 0, and staying there keeps the value of a final state exact.
    if not transitions.leaks:
        best += scale * sum(residual_range(best - values, False)) / 2
    return best, actions, bound


def _plain_sweeps(chain: Held, values: Array, enough: float) -> tuple[Array, bool]:
    """Sweep until the residual's range is `enough`; also say whether it was shrinking fast."""
    spans = []
    for _ in range(_PLAIN_SWEEPS // 2):
        before = chain.step(values)
        values = chain.step(before)
        low, high = residual_range(values - before, chain.model.transitions.leaks)
        spans.append(high - low)
        if spans[-1] <= enough:
            return values, True
        if len(spans) > 3 and spans[-1] > 0.6 * spans[-4]:
            return values, False
    return values, True


def _seidel_sweeps(mdp: TabularMDP, values: Array, enough: float) -> Array:
    """Sweep in place until no value moves by more than `enough`, or patience runs out."""
    model = mdp.at(0)
    arguments = (*model.transitions.listed.csr, model.rewards, mdp.discount, values)
    moved, upward = [0.0, 0.0], False
    for count in range(_SEIDEL_SWEEPS):
        # Keep to a direction that does much more than the other, but try both now and then.
        if count % 8 < 2 or moved[upward] < 3 * moved[not upward]:
            upward = not upward
        moved[upward], largest = sweep(*arguments, upward)
        if largest <= enough:
            break
    return values
