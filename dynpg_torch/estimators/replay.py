"""A bounded store of episodes."""

from typing import Any

import torch

from dynpg_torch.estimators.visits import Visits

_ROWS, _BYTES = 65_536, 1 << 27


class Replay:
    """Keeps up to 65,536 observations, or 128 MiB of them, besides the newest episodes.

    Episodes leave at random, not oldest first: a critic that has forgotten every early failure
    lets the policy collapse.
    """

    def __init__(self) -> None:
        self.visits: Visits | None = None

    def add(self, new: Visits, generator: torch.Generator) -> Visits:
        """Store `new`, and return all that is held."""
        if self.visits is None:
            self.visits = new
            return new
        old = self.visits
        room = min(_ROWS, _BYTES // (old.x[0].nbytes + old.mask[0].nbytes)) - len(new)
        if len(old) > room:
            order = torch.randperm(len(old.lengths), generator=generator)
            fits = (old.lengths[order] + 1).cumsum(0) <= room
            old = old.episodes(fits[order.argsort()])
        self.visits = Visits.joined([old, new])
        return self.visits

    def state_dict(self) -> dict[str, Any]:
        """The stored columns."""
        return {} if self.visits is None else self.visits.columns()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up stored columns."""
        self.visits = Visits(**state).mapped(torch.Tensor.cpu) if state else None
