"""Episodes as flat columns, and sums along them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Visits:
    """Episodes laid end to end, a row per observation, so row i + 1 is what row i led to.

    An episode's last row holds its final observation; its action and reward are 0.

    Attributes:
        x: Packed observations [n, ...].
        t: Time steps [n].
        mask: Legal actions, bool [n, A]; [n, 0] for Box actions.
        action: Raw actions: indices [n], or floats [n, m].
        reward: float64 [n].
        last: Whether the row is an episode's last, bool [n].
        terminal: Whether no reward can follow the row, bool [n].
        cut: Whether the step budget broke the episode off at the row, bool [n].
    """

    x: Tensor
    t: Tensor
    mask: Tensor
    action: Tensor
    reward: Tensor
    last: Tensor
    terminal: Tensor
    cut: Tensor

    @classmethod
    def joined(cls, parts: Sequence["Visits"]) -> "Visits":
        """The episodes of all `parts`, in order."""
        return cls(*map(torch.cat, zip(*(p.columns().values() for p in parts), strict=True)))

    def __len__(self) -> int:
        return len(self.t)

    def columns(self) -> dict[str, Any]:
        """The constructor's arguments."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Visits":
        """The same with `function` applied to each column."""
        return Visits(*map(function, self.columns().values()))

    def episodes(self, kept: Tensor) -> "Visits":
        """Only the episodes that bool `kept` [episodes] marks."""
        rows = kept[self.episode].nonzero()[:, 0]
        return self.mapped(lambda column: column[rows])

    @cached_property
    def episode(self) -> Tensor:
        """Each row's episode [n], from 0."""
        return (self.t == 0).cumsum(0) - 1

    @cached_property
    def moves(self) -> Tensor:
        """The indices of the rows where an action was taken."""
        return (~self.last).nonzero()[:, 0]

    @property
    def lengths(self) -> Tensor:
        """Each episode's number of steps [episodes]."""
        return self.t[self.last]

    @cached_property
    def legal(self) -> Tensor | None:
        """`mask`, or None where it forbids nothing."""
        return None if bool(self.mask.all()) else self.mask

    def totals(self, rows: Tensor) -> Tensor:
        """The sum of `rows` [n] over each episode [episodes]."""
        return rows.new_zeros(len(self.lengths)).index_add_(0, self.episode, rows)

    def tails(self, discount: float) -> Tensor:
        """The value [episodes] of each final state, if reward kept its late rate for ever."""
        lengths = self.lengths
        late = self.totals(self.reward * (self.t >= (lengths // 2)[self.episode]))
        rates = late / (lengths - lengths // 2).clamp_min(1)
        return rates * ~self.terminal[self.last] / (1 - discount)

    def to_go(self, horizon: int | None, discount: float) -> Tensor:
        """The discounted return [n] from each row. Without a horizon it includes the `tails`."""
        rewards = self.reward.clone()
        if horizon is None:
            rewards[self.last] = self.tails(discount)
        return running_sums(rewards, discount * (~self.last).double(), int(self.t.max()) + 1)


def running_sums(terms: Tensor, carry: Tensor, span: int) -> Tensor:
    """Solve y[i] = terms[i] + carry[i] * y[i + 1], looking at least `span` rows ahead.

    Each pass doubles how far the sums reach, so there is no loop over time.
    """
    sums, carry, reach = terms.clone(), carry.clone(), 1
    while reach < min(span, len(sums)):
        sums[:-reach] += carry[:-reach] * sums[reach:]
        carry[:-reach] = carry[:-reach] * carry[reach:]
        reach *= 2
    return sums
