"""Deciding from noisy episodes which of the policies tried so far is best."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from torch import Tensor

from dynpg_torch.evaluation.moments import merged_moments

# Policies whose weights are kept, and the newest ones whose spread stands in for unknown noise.
_KEPT, _RECENT = 6, 4
_WELL_TRIED = 100


@dataclass
class Entry:
    """One policy and its episodes.

    Attributes:
        number: Its place in the order of entry.
        weights: Its `state_dict`.
        count: Episodes played.
        mean: Their mean discounted return.
        squares: The sum of their squared distances from `mean`.
        plain: Their mean undiscounted return.
    """

    number: int
    weights: dict[str, Tensor]
    count: int = 0
    mean: float = 0.0
    squares: float = 0.0
    plain: float = 0.0

    def record(self, returns: Tensor, plain: Tensor) -> None:
        """Add episodes' discounted and undiscounted returns [n]."""
        if n := len(returns):
            moments = merged_moments(self.count, self.mean, self.squares, returns)
            self.count, self.mean, self.squares = moments
            self.plain += (float(plain.mean()) - self.plain) * n / self.count


class Contest:
    """Ranks policies by their mean return less its standard error, so luck alone does not lead.

    Attributes:
        entries: The policies still in the running.
        recent: The mean and variance of the newest policies' first returns.
        entered: How many policies there have been.
    """

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.recent: list[list[float]] = []
        self.entered = 0

    def enter(self, weights: dict[str, Tensor], returns: Tensor, plain: Tensor) -> None:
        """Add a policy with its first episodes [n], and drop the least promising."""
        entry = Entry(self.entered, {name: value.clone() for name, value in weights.items()})
        entry.record(returns, plain)
        self.recent = [*self.recent, [entry.mean, entry.squares / entry.count]][-_RECENT:]
        self.entries.append(entry)
        self.entered += 1
        if len(self.entries) > _KEPT:
            leader = self.leader
            dropped = min((e for e in self.entries if e is not leader), key=self._hope)
            self.entries = [e for e in self.entries if e is not dropped]

    def error(self, entry: Entry) -> float:
        """The standard error of an entry's mean. One episode's worth of its noise is assumed."""
        means, variances = np.array(self.recent).T
        return math.sqrt(entry.squares + means.var() + variances.mean()) / entry.count

    def _hope(self, entry: Entry) -> tuple[float, int]:
        return entry.mean + self.error(entry), entry.number

    @property
    def leader(self) -> Entry:
        """The policy with the best assured return, or a newer, well tried one that is level.

        The best of several noisy means is flattered, and a newer policy has learned from more.
        """
        best = max(self.entries, key=lambda e: (e.mean - self.error(e), e.number))
        level = [e for e in self.entries if e.count >= _WELL_TRIED and self._is_level(e, best)]
        return max([best, *level], key=lambda e: e.number)

    def _is_level(self, entry: Entry, best: Entry) -> bool:
        # Doubt about a barely tried best must not let a policy that is known to be poor through.
        error = self.error(entry)
        return best.mean - entry.mean <= 2 * math.hypot(error, min(self.error(best), 2 * error))

    @property
    def contender(self) -> Entry:
        """The leader or its most hopeful rival, whichever is less well known."""
        leader = self.leader
        rival = max(self.entries, key=lambda e: (e is not leader, self._hope(e)))
        threat = self._hope(rival)[0] > leader.mean - self.error(leader) / 2
        return rival if threat and rival.count <= leader.count else leader

    def state_dict(self) -> dict[str, Any]:
        """Everything, as plain values and tensors."""
        entries = [asdict(entry) for entry in self.entries]
        return {"entries": entries, "recent": list(self.recent), "entered": self.entered}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up a `state_dict`."""
        self.entries = [Entry(**entry) for entry in state["entries"]]
        self.recent, self.entered = state["recent"], state["entered"]
