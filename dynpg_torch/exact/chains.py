"""Solving (I - discount * P) x = b for the Markov chain P of one policy."""

import numpy as np
from numpy import ndarray as Array
from scipy import sparse
from scipy.sparse import linalg

from dynpg_torch.exact.bellman import rounding
from dynpg_torch.problems.dynamics import Transitions
from dynpg_torch.problems.tabular import TabularMDP

_DENSE_UP_TO = 200  # states for which a dense factorisation beats any iteration
_KRYLOV_STEPS = 300


def chain_of(mdp: TabularMDP, table: Array, t: int = 0) -> Transitions:
    """The transitions [S, S] at time `t` under probabilities [S, A] or actions [S]."""
    transitions = mdp.at(t).transitions
    if table.ndim == 2:
        return transitions.mix(table)
    return transitions.take(np.arange(mdp.states) * mdp.actions + table)


def solve_chain(chain: Transitions, discount: float, b: Array, transposed: bool = False) -> Array:
    """The x [S] with x = b + discount * P x, or with P's transpose, to rounding error."""
    matrix, states = chain.matrix.T if transposed else chain.matrix, len(b)
    if states <= _DENSE_UP_TO or not sparse.issparse(matrix):
        dense = matrix if isinstance(matrix, np.ndarray) else matrix.toarray()
        return np.linalg.solve(np.eye(states) - discount * dense, b)

    # Chains that mix fast need few Krylov steps, and those that mix slowly are local in
    # structure, so that their LU factors stay sparse.
    system = linalg.LinearOperator(matrix.shape, lambda x: x - discount * (matrix @ x), dtype=float)
    x = np.zeros(states)
    for _ in range(4):
        residual = b - system @ x
        size = np.abs(residual).max()
        if size <= 4 * rounding(chain.widest, x):
            return x
        with np.errstate(all="ignore"):
            step, status = linalg.bicgstab(
                system, residual / size, rtol=1e-9, maxiter=_KRYLOV_STEPS
            )
            if status < 0:  # a breakdown, common when b has few non-zero entries
                step, status = linalg.lgmres(system, residual / size, rtol=1e-9, maxiter=20)
        if status or not np.isfinite(step).all():
            break
        x += size * step
    return linalg.spsolve((sparse.eye_array(states) - discount * matrix.copy()).tocsc(), b)
