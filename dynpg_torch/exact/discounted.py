"""Policy iteration for discounted problems, with the evaluation step that suits the chain.

Each round backs up once, which gives the error bound, and then evaluates the greedy policy
roughly. It starts with plain sweeps, which are best where the chain mixes fast. Where they stall
it moves to Gauss-Seidel sweeps, which carry values across the whole state space at once, and
where those stall, to a linear solve.
"""

import numpy as np
from numpy import ndarray as Array

from dynpg_torch.exact.bellman import back_up, expectation, greedy_bound, residual_range
from dynpg_torch.exact.chains import chain_of, solve_chain
from dynpg_torch.kernels.sparse import sweep
from dynpg_torch.problems.dynamics import SparseTransitions
from dynpg_torch.problems.tabular import TabularMDP

_PLAIN_SWEEPS = 30
_SEIDEL_SWEEPS = 3
_SEIDEL_ROUNDS = 60
_SMALL = 200  # states; a linear solve is then cheaper than any number of sweeps


def optimal_values(mdp: TabularMDP, tol: float) -> tuple[Array, Array, Array, float]:
    """Optimal Q [S, A], values [S] and actions [S], and a bound on the error of each."""
    model, discount = mdp.at(0), mdp.discount
    transitions, scale = model.transitions, discount / (1 - discount)
    # The first backup, from zero, needs no transitions.
    values, q = np.zeros(mdp.states), model.rewards.copy()
    actions = q.argmax(1)
    best = expectation(actions, q)
    seidel = _SEIDEL_ROUNDS if isinstance(transitions, SparseTransitions) else 0
    mixing, solved, gained = True, False, np.inf

    while True:
        bound, floor = greedy_bound(mdp, values, best, best)
        if bound <= max(tol, 2 * floor) or (solved and gained <= floor):
            break
        if mdp.states > _SMALL and mixing:
            enough = max(tol, floor) / 4 if bound < 1e5 * tol else bound / 300
            values, mixing = _plain_sweeps(mdp, actions, best, enough / scale)
            if not mixing and seidel:
                values = _pessimistic(mdp, values, q)
        elif mdp.states > _SMALL and seidel:
            values, seidel = _seidel_sweeps(mdp, actions, best), seidel - 1
        else:
            rewards, before = expectation(actions, model.rewards), values
            values = solve_chain(chain_of(mdp, actions), discount, rewards)
            # Policy iteration ends when rounding alone decides between actions.
            gained, solved = float((values - before).max()) if solved else np.inf, True
        _, best, actions = back_up(mdp, values, 0, q)

    # The optimum lies between best + scale * low and best + scale * high.
    shift = scale * sum(residual_range(best - values, transitions.leaks)) / 2
    if not transitions.leaks:
        q += shift
        best += shift
    return q, best, actions, bound


def _plain_sweeps(
    mdp: TabularMDP, actions: Array, values: Array, enough: float
) -> tuple[Array, bool]:
    """Sweep until the residual's range is `enough`; also say whether it was shrinking fast."""
    chain, rewards = chain_of(mdp, actions), expectation(actions, mdp.at(0).rewards)
    spans = []
    for _ in range(_PLAIN_SWEEPS // 2):
        before = chain.step_chain(rewards, mdp.discount, values)
        values = chain.step_chain(rewards, mdp.discount, before)
        low, high = residual_range(values - before, mdp.at(0).transitions.leaks)
        spans.append(high - low)
        if spans[-1] <= enough:
            return values, True
        if len(spans) > 3 and spans[-1] > 0.6 * spans[-4]:
            return values, False
    return values, True


def _pessimistic(mdp: TabularMDP, values: Array, q: Array) -> Array:
    """Values shifted to lie below the optimum. Gauss-Seidel spreads good news fastest."""
    _, best, _ = back_up(mdp, values, 0, q)
    low, _ = residual_range(best - values, mdp.at(0).transitions.leaks)
    return values + low / (1 - mdp.discount)


def _seidel_sweeps(mdp: TabularMDP, actions: Array, values: Array) -> Array:
    model = mdp.at(0)
    for _ in range(_SEIDEL_SWEEPS):
        sweep(*model.transitions.listed.csr, model.rewards, mdp.discount, values)
    return values
