"""The exact values of many runs' tables at once, for their curves."""

from functools import cached_property

import numpy as np
from numpy import ndarray as Array
from scipy import sparse, special

from dynpg_torch import exact
from dynpg_torch.estimators.tabular import Sampler
from dynpg_torch.kernels.replay import stack_values

_SMALL = 64  # states up to which all runs' chains are solved together, as dense matrices
_RUNS_AT_ONCE = 256


class TableValues:
    """Values from the problem's initial distribution, with an entropy bonus of that weight."""

    def __init__(self, sampler: Sampler, entropy: float = 0.0) -> None:
        self.sampler, self.mdp, self.entropy = sampler, sampler.mdp, entropy
        self.rewards = sampler.listed(np.stack([m.rewards for m in self.mdp.dynamics[::-1]]))

    @cached_property
    def optimum(self) -> float:
        """The best value."""
        if self.entropy:
            return exact.solve_regularised(self.mdp, self.entropy).value
        return exact.solve(self.mdp).value

    def __call__(self, tables: Array) -> Array:
        """The values [N] of probabilities [N, H, M], last time step first, or [N, 1, M]."""
        mdp, sampler = self.mdp, self.sampler
        if mdp.horizon is not None:
            values = self.of_stacks(tables)
        elif mdp.states <= _SMALL:
            blocks = np.array_split(tables[:, 0], -(-len(tables) // _RUNS_AT_ONCE))
            values = np.concatenate([self._solve(block) for block in blocks])
        else:
            each = (sampler.table(table, 0.0) for table in tables)
            values = np.stack([exact.regularised_values(mdp, p, self.entropy)[1][0] for p in each])
        return (values * mdp.initial).sum(1)

    def of_stacks(self, tables: Array) -> Array:
        """The values [N, S] of playing `tables` [N, T, M] from the last one down to the first."""
        values = np.tile(np.append(self.mdp.terminal_rewards, 0), (len(tables), 1))
        model = (self.sampler.moves, self.sampler.chances, self.rewards.ravel())
        stack_values(*model, float(self.mdp.discount), np.ascontiguousarray(tables), values)
        return values[:, :-1]

    @cached_property
    def _mixer(self) -> sparse.csr_array:
        """Maps probabilities [M] to the rows [S * (S + 1)] of (-discount * chain | rewards)."""
        moves, states = self.sampler.moves, self.mdp.states
        every = np.arange(len(moves.owners))
        move, going = every.repeat(np.diff(moves.starts)), moves.successors >= 0
        column = np.append(moves.successors[going], np.full(len(every), states))
        weights = np.append(-self.mdp.discount * self.sampler.chances[going], self.rewards[0])
        move = np.append(move[going], every)
        entries = (weights, (moves.owners[move] * (states + 1) + column, move))
        return sparse.csr_array(entries, (states * (states + 1), len(every)))

    def _solve(self, tables: Array) -> Array:
        states = self.mdp.states
        mixed = (self._mixer @ tables.T).T.reshape(len(tables), states, states + 1)
        if self.entropy:
            mixed[..., -1] += self.entropy * self.sampler.state_sums(special.entr(tables))
        return np.linalg.solve(np.eye(states) + mixed[..., :-1], mixed[..., -1:])[..., 0]
