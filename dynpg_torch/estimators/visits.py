"""Episodes as flat columns, and sums along them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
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

    @cached_property
    def clock(self) -> Tensor:
        """`t` [n], with the latest final rows held back a step, as a network has no time H."""
        return self.t - (self.last & (self.t == self.t.max().clamp_min(1))).long()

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

    def late_rates(self) -> Tensor:
        """The mean reward [episodes] over the second half of each episode."""
        lengths = self.lengths
        late = self.totals(self.reward * (self.t >= (lengths // 2)[self.episode]))
        return late / (lengths - lengths // 2).clamp_min(1)

    def to_go(self, discount: float, tails: Tensor | None = None) -> Tensor:
        """The discounted return [n] from each row.

        Args:
            discount: The weight of the next step's reward.
            tails: The value [episodes] of each final state, unless it is terminal; 0 by default.
        """
        rewards = self.reward.clone()
        if tails is not None:
            rewards[self.last] = tails * ~self.terminal[self.last]
        return running_sums(rewards, discount * (~self.last).double(), int(self.t.max()) + 1)

    def returns(self, horizon: int | None, discount: float) -> Tensor:
        """Discounted returns [episodes]. With no horizon, reward goes on at its late rate."""
        tails = None if horizon else self.late_rates() / (1 - discount)
        return self.to_go(discount, tails)[self.t == 0]

    def bandit(self, rows: Tensor, rewards: Tensor) -> "Visits":
        """The moves at `rows` [r] as episodes of one step, which pay `rewards` [r] and end."""
        pairs = self.mapped(lambda column: column[rows.repeat_interleave(2)])
        last = torch.arange(len(pairs)) % 2 == 1
        paid = rewards.repeat_interleave(2) * ~last
        return replace(pairs, t=last.long(), reward=paid, last=last, terminal=last)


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
