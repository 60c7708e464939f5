"""The chain of the policy that a solver holds, kept up to date as a few actions switch."""

import numpy as np
from numpy import ndarray as Array

from dynpg_torch.exact.bellman import residual_range, rounding
from dynpg_torch.kernels import sparse as loops
from dynpg_torch.kernels.compile import spread
from dynpg_torch.problems.dynamics import DenseTransitions
from dynpg_torch.problems.tabular import TabularMDP


class DenseHeld:
    """One row [S] a state, with its reward.

    Attributes:
        actions: The actions [S] that are held.
        skipped: Whether the last `improve` could skip most actions.
    """

    skipped = False

    def __init__(self, mdp: TabularMDP) -> None:
        self.model, self.discount = mdp.at(0), mdp.discount
        self.actions, self.rewards = np.full(mdp.states, -1), np.empty(mdp.states)
        self.matrix = np.empty((mdp.states, mdp.states))

    def switch(self, actions: Array) -> None:
        """Hold `actions` [S], copying only the rows that change."""
        changed = np.flatnonzero(actions != self.actions)
        rows = changed * self.model.rewards.shape[1] + actions[changed]
        self.matrix[changed] = self.model.transitions.matrix[rows]
        self.rewards[changed], self.actions = self.model.rewards.ravel()[rows], actions

    def step(self, values: Array) -> Array:
        """The held policy's backup [S] of `values` [S]."""
        return self.rewards + self.discount * (self.matrix @ values)

    def improve(self, values: Array, ceiling: Array, rise: float) -> tuple[Array, Array]:
        """The optimal backup [S] and its actions [S], given that Q <= `ceiling + rise` [S, A].

        Actions that cannot beat the held one are skipped. `ceiling` becomes the new bound.
        """
        model, held = self.model, self.step(values)
        ceiling += rise
        ceiling[np.arange(len(held)), self.actions] = held
        rows = np.flatnonzero(ceiling > held[:, None])
        self.skipped = 4 * len(rows) <= ceiling.size
        if not self.skipped:
            return model.transitions.back_up(model.rewards, self.discount, values, ceiling)
        later = model.transitions.matrix[rows] @ values
        ceiling.ravel()[rows] = model.rewards.ravel()[rows] + self.discount * later
        return ceiling.max(1), ceiling.argmax(1)


class SparseHeld:
    """`DenseHeld`'s methods. Each state has room for the longest of its rows."""

    skipped = False

    def __init__(self, mdp: TabularMDP) -> None:
        self.model, self.discount = mdp.at(0), mdp.discount
        self.actions, self.rewards = np.full(mdp.states, -1), np.empty(mdp.states)
        self.csr = self.model.transitions.listed.csr
        starts = loops.room_for_rows(self.csr[0], mdp.actions)
        room = (np.empty(starts[-1], self.csr[1].dtype), np.empty(starts[-1]))
        self.chain = (starts[:-1], starts[:-1].copy(), *room, self.rewards)
        self.work = int(starts[-1])

    def switch(self, actions: Array) -> None:
        """Hold `actions` [S], copying only the rows that change."""
        arguments = (*self.csr, self.model.rewards, self.actions, actions, *self.chain)
        spread(loops.switch_rows, len(actions), self.work, *arguments)
        self.actions = actions

    def step(self, values: Array) -> Array:
        """The held policy's backup [S] of `values` [S]."""
        out = np.empty(len(values))
        spread(loops.step_chain, len(out), self.work, *self.chain, self.discount, values, out)
        return out

    def improve(self, values: Array, ceiling: Array, rise: float) -> tuple[Array, Array]:
        """The optimal backup [S] and its actions [S], given that Q <= `ceiling + rise` [S, A]."""
        model, best, choice = self.model, self.step(values), self.actions.copy()
        # Short rows stream from memory faster than they can be picked out, unless few are needed.
        sample = slice(None, None, 1 + len(best) // 500)
        needed = (ceiling[sample] + rise > best[sample, None]).mean() - 1 / ceiling.shape[1]
        self.skipped = bool(needed <= 0.15)
        if not self.skipped:
            return model.transitions.back_up(model.rewards, self.discount, values, ceiling)
        arguments = (*self.csr, model.rewards, self.discount, values, ceiling, rise, best, choice)
        spread(loops.improve, len(best), ceiling.size, *arguments)
        return best, choice


Held = DenseHeld | SparseHeld


def most_rise(mdp: TabularMDP, before: Array, after: Array) -> float:
    """The most that any Q rose when the next values went from `before` [S] to `after` [S]."""
    transitions = mdp.at(0).transitions
    rise = mdp.discount * residual_range(after - before, transitions.leaks)[1]
    return rise + rounding(transitions.widest, before) + rounding(transitions.widest, after)


def held_chain(mdp: TabularMDP) -> Held:
    """A chain that holds no actions yet."""
    return (DenseHeld if isinstance(mdp.at(0).transitions, DenseTransitions) else SparseHeld)(mdp)
