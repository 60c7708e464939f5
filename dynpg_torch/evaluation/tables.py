"""The exact values of many runs' tables at once, for their curves."""

from functools import cached_property

import numpy as np
from numpy import ndarray as Array
from scipy import special

from dynpg_torch import exact
from dynpg_torch.estimators.tabular import Sampler
from dynpg_torch.kernels.replay import stack_values, stationary_values

_SMALL = 64  # states up to which a run's chain is solved as a dense matrix


class TableValues:
    """Values from the problem's initial distribution, with an entropy bonus of that weight."""

    def __init__(self, sampler: Sampler, entropy: float = 0.0) -> None:
        self.sampler, self.mdp, self.entropy = sampler, sampler.mdp, entropy
        rewards = sampler.listed(np.stack([m.rewards for m in self.mdp.dynamics[::-1]]))
        self.model = (sampler.moves, sampler.chances, rewards.ravel(), float(self.mdp.discount))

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
            values = np.zeros((len(tables), mdp.states))
            if self.entropy:
                values += self.entropy * sampler.state_sums(special.entr(tables[:, 0], dtype=float))
            stationary_values(*self.model, np.ascontiguousarray(tables[:, 0]), values)
        else:
            each = (sampler.table(table, 0.0) for table in tables)
            values = np.stack([exact.regularised_values(mdp, p, self.entropy)[1][0] for p in each])
        return (values * mdp.initial).sum(1)

    def of_stacks(self, tables: Array) -> Array:
        """The values [N, S] of playing `tables` [N, T, M] from the last one down to the first."""
        values = np.tile(np.append(self.mdp.terminal_rewards, 0), (len(tables), 1))
        stack_values(*self.model, np.ascontiguousarray(tables), values)
        return values[:, :-1]
