"""A tabular problem's replay, kept as counts of what each move led to."""

from typing import Any

import numpy as np
from numpy import ndarray as Array

from dynpg_torch.estimators.visits import Visits

# Caps one time step's evidence at this much a visit, so that one rare event proves nothing.
_EVIDENCE_CAP = 10.0


class Counts:
    """Sufficient statistics of all transitions seen. Their size is bounded by the model's.

    Args:
        states: S.
        actions: A.
        timed: Whether to keep the time steps apart.

    Attributes:
        keys: Sorted codes [k] of (t, state, action, successor), where successor S is the end.
        sums: For each key its count, total reward and total squared reward [3, k].
        starts: How many episodes began in each state [S].
        legal: The actions ever allowed in each state [S, A]; all False where it was never seen.
    """

    def __init__(self, states: int, actions: int, timed: bool) -> None:
        self.states, self.actions, self.timed = states, actions, timed
        self.keys, self.sums = np.zeros(0, np.int64), np.zeros((3, 0))
        self.starts, self.legal = np.zeros(states), np.zeros((states, actions), bool)

    def add(self, visits: Visits) -> None:
        """Count the transitions of some episodes."""
        x, t, moves = visits.x.numpy(), visits.t.numpy(), visits.moves.numpy()
        ended, rewards = visits.terminal.numpy(), visits.reward.numpy()[moves]
        np.add.at(self.starts, x[t == 0], 1)
        np.logical_or.at(self.legal, x[~ended], visits.mask.numpy()[~ended])
        pairs = (t[moves] * self.timed * self.states + x[moves]) * self.actions
        pairs += visits.action.numpy()[moves]
        keys = pairs * (self.states + 1) + np.where(ended, self.states, x)[moves + 1]
        sums = np.stack([np.ones(len(moves)), rewards, rewards**2])
        self.keys, self.sums = _merged(np.append(self.keys, keys), np.hstack([self.sums, sums]))

    def outcomes(self, t: int | None = None) -> tuple[Array, Array, Array]:
        """Moves (state * A + action) [k], successors [k] and `sums`, at time `t` or at any."""
        size = self.states * self.actions * (self.states + 1)
        if t is None:
            keys, sums = _merged(self.keys % size, self.sums)
        else:
            rows = slice(*self.keys.searchsorted([t * size, (t + 1) * size]))
            keys, sums = self.keys[rows] % size, self.sums[:, rows]
        return *np.divmod(keys, self.states + 1), sums

    def vary_with_time(self) -> bool:
        """Whether rewards or successors depend on the time step, beyond any doubt."""
        cells, successors = np.divmod(self.keys, self.states + 1)
        count = self.sums[0]
        # Any change in where moves lead shows in the mean of an arbitrary code of the successor.
        code = np.cos(2.4 * successors)
        coded = np.stack([count, count * code, count * code**2])
        return any(self._differ(*_merged(cells, sums)) for sums in (self.sums, coded))

    def _differ(self, cells: Array, sums: Array) -> bool:
        """An analysis of variance: do a move's time steps share one mean?"""
        move = np.unique(cells % (self.states * self.actions), return_inverse=True)[1]
        count, total, squares = (np.bincount(move, row) for row in sums)
        variance = squares / count - (total / count) ** 2
        noisy = variance > 1e-9 * squares / count
        spread = (sums[1] / sums[0] - (total / count)[move]) ** 2
        evidence = sums[0] * np.minimum(
            spread / np.where(noisy, variance, np.inf)[move], _EVIDENCE_CAP
        )
        freedom = (np.bincount(move) - 1) @ noisy
        return bool(evidence.sum() > 1.1 * freedom + 20 * freedom**0.5 + 100)

    def state_dict(self) -> dict[str, Any]:
        """The counts."""
        return {name: getattr(self, name) for name in ("keys", "sums", "starts", "legal")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up stored counts."""
        vars(self).update(state)


def _merged(keys: Array, sums: Array) -> tuple[Array, Array]:
    distinct, places = np.unique(keys, return_inverse=True)
    return distinct, np.stack([np.bincount(places, row, len(distinct)) for row in sums])
