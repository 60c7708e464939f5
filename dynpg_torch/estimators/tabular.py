"""A `TabularMDP` as the sampling kernels see it, and Monte Carlo Q from it."""

import numpy as np
from numpy import ndarray as Array

from dynpg_torch.kernels.compile import spread
from dynpg_torch.kernels.rollouts import Moves, Walk, sum_returns
from dynpg_torch.kernels.sparse import accumulate_rows
from dynpg_torch.problems.dynamics import Dynamics
from dynpg_torch.problems.tabular import TabularMDP
from dynpg_torch.runtime.memory import require_memory

STEP_WORK = 20  # one simulated step costs about as much as this many multiply-adds


class Sampler:
    """Lists a model's M legal moves, so that illegal actions cost neither time nor memory.

    Attributes:
        cells: Each move's place `s * A + a` in a table [S, A].
        legal: Bool [K, M], whether a move is legal with k steps left after it. K is 1 unless the
            model varies with time.
        chances: Each outcome's probability.
        moves: The model for the kernels.
    """

    def __init__(self, mdp: TabularMDP) -> None:
        self.mdp, models = mdp, mdp.dynamics[::-1]
        require_memory(
            40 * sum(model.transitions.size for model in models),
            "Sampling from this model",
            'Use gradient="exact"',
        )
        legal = np.stack([model.rewards.ravel() > -np.inf for model in models])
        self.cells = np.flatnonzero(legal.any(0))
        self.legal = legal[:, self.cells]
        parts = zip(*map(self._outcomes, models, self.legal), strict=True)
        widths, successors, self.chances, payouts = map(np.concatenate, parts)
        starts, owners = np.append(0, widths.cumsum()), self.cells // mdp.actions
        noise = np.zeros(legal.shape[1]) if mdp.reward_noise is None else mdp.reward_noise.ravel()
        self.moves = Moves(
            firsts=owners.searchsorted(np.arange(mdp.states + 1)),
            owners=owners,
            noise=noise[self.cells],
            starts=starts,
            successors=successors.astype(np.int32),
            cumulative=accumulate_rows(starts, self.chances),
            payouts=payouts,
        )

    def _outcomes(self, model: Dynamics, legal: Array) -> tuple[Array, Array, Array, Array]:
        listed = model.transitions.listed
        widths = np.diff(listed.starts)
        kept = np.repeat(model.rewards.ravel() > -np.inf, widths)
        payouts = np.repeat(model.rewards, widths) if model.payouts is None else model.payouts
        successors = listed.successors
        if listed.terminated is not None:
            successors = np.where(listed.terminated, -1, successors)
        columns = (column[kept] for column in (successors, listed.probabilities, payouts))
        return widths[self.cells] * legal, *columns  # type: ignore[return-value]

    def listed(self, table: Array) -> Array:
        """The entries [..., M] of a table [..., S, A] that belong to moves."""
        return np.ascontiguousarray(table.reshape(*table.shape[:-2], -1)[..., self.cells])

    def table(self, listed: Array, fill: float) -> Array:
        """A table [..., S, A] from one number a move [..., M], with `fill` elsewhere."""
        table = np.full((*listed.shape[:-1], self.mdp.states * self.mdp.actions), fill, float)
        table[..., self.cells] = listed
        return table.reshape(*listed.shape[:-1], self.mdp.states, self.mdp.actions)

    def state_sums(self, listed: Array) -> Array:
        """Each state's sum [..., S] of one number a move [..., M]."""
        return np.add.reduceat(listed, self.moves.firsts[:-1], -1)

    def q(self, probabilities: Array, rollouts: int, length: int, seed: int) -> tuple[Array, int]:
        """Monte Carlo Q of a stationary policy [S, A], from `rollouts` of `length` steps a move.

        Returns:
            The mean returns [S, A], with -inf for illegal actions, and the steps taken.
        """
        walk, tables = Walk(0, 0, float(self.mdp.discount), 0.0), self.listed(probabilities[None])
        sums, steps = self.sum_returns(
            walk, tables, np.zeros(self.mdp.states), length, rollouts, np.uint64(seed)
        )
        return self.table(sums / max(rollouts, 1), -np.inf), steps

    def sum_returns(
        self, walk: Walk, tables: Array, tail: Array, length: int, episodes: int, key: np.uint64
    ) -> tuple[Array, int]:
        """The summed returns [M] of `episodes` from each move, and the steps taken."""
        sums = np.zeros(len(self.cells))
        arguments = (self.moves, walk, tables, tail, length, episodes, key, sums)
        work = STEP_WORK * len(sums) * episodes * length
        return sums, sum(spread(sum_returns, len(sums), work, *arguments))
