"""The Bellman operators, and what their residuals certify."""

import numpy as np
from numpy import ndarray as Array

from dynpg_torch.problems.tabular import TabularMDP

_EPS = float(np.finfo(np.float64).eps)


def back_up(
    mdp: TabularMDP, values: Array, t: int = 0, out: Array | None = None
) -> tuple[Array, Array, Array]:
    """One optimal step at time `t`, from the values [S] of time `t + 1`.

    Returns:
        Q [S, A] with -inf for illegal actions (written to `out` if given), its row maxima [S],
        and the actions [S] that reach them.
    """
    model = mdp.at(t)
    q = np.empty((mdp.states, mdp.actions)) if out is None else out
    return q, *model.transitions.back_up(model.rewards, mdp.discount, values, q)


def q_values(mdp: TabularMDP, values: Array, t: int = 0) -> Array:
    """Q [S, A] at time `t` from the values [S] of time `t + 1`; -inf for illegal actions."""
    return back_up(mdp, values, t)[0]


def expectation(table: Array, q: Array) -> Array:
    """The mean [S] of `q` [S, A] under probabilities [S, A] or actions [S]."""
    if table.ndim == 1:
        return q[np.arange(len(q)), table]
    return np.einsum("sa,sa->s", table, np.where(table > 0, q, 0))


def rounding(widest: int, values: Array) -> float:
    """The rounding error allowed for one backup to `values`, of `widest` terms a row.

    It grows with the root of the row length, as errors of mixed sign do.
    """
    return _EPS * (2 + widest**0.5) * max(float(values.max()), -float(values.min()))


def residual_range(change: Array, leaks: bool) -> tuple[float, float]:
    """The least and greatest entry of `change` [S].

    Where episodes can end, the ending counts as one more state, whose value never changes.
    """
    low, high = float(change.min()), float(change.max())
    return (min(low, 0.0), max(high, 0.0)) if leaks else (low, high)


def greedy_bound(
    mdp: TabularMDP, values: Array, best: Array, achieved: Array
) -> tuple[float, float]:
    """Bound the loss of a stationary policy pi in a discounted problem (MacQueen's bounds).

    Args:
        mdp: The problem.
        values: Any V [S].
        best: T* V [S].
        achieved: T_pi V [S].

    Returns:
        A bound on V* - V_pi in every state, and the part of it that is rounding error.
    """
    transitions, discount = mdp.at(0).transitions, mdp.discount
    low, high = residual_range(best - values, transitions.leaks)
    regret = 0.0
    if achieved is not best:
        regret = float((best - achieved).max())
        low = residual_range(achieved - values, transitions.leaks)[0]
    floor = rounding(transitions.widest, best) / (1 - discount)
    return max(regret + discount / (1 - discount) * (high - low), 0.0) + floor, floor
