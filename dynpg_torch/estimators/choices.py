"""Which actions to take while exploring, and which to compare in a stage's states."""

import torch
from torch import Tensor, nn

from dynpg_torch.policies import DiscreteActions, GaussianActions
from dynpg_torch.policies.actions import Actions
from dynpg_torch.problems.stepper import View, outputs_of

_MOST_PROBES, _MOST_LEAPS = 8, 9
# Continuous paths that do not stray still move by this share of an impulse. Otherwise the next
# stage would not know the states that this one's probes lead to.
_DITHER = 0.3


def _legal(picks: Tensor, mask: Tensor | None, generator: torch.Generator) -> Tensor:
    """Indices [n], with the illegal ones redrawn."""
    if mask is None:
        return picks
    rows = (~mask.gather(1, picks[:, None])).nonzero()[:, 0]
    scores = torch.rand(len(rows), mask.shape[1], generator=generator) + mask[rows]
    return picks.index_put((rows,), scores.argmax(1))


class DiscreteChoices:
    """Discrete actions, of which `count` are compared in each state."""

    def __init__(self, head: DiscreteActions, count: int) -> None:
        self.head, self.count = head, min(count, head.n)

    def impulses(self, n: int, generator: torch.Generator) -> Tensor:
        """Random action indices [n]."""
        return torch.randint(self.head.n, (n,), generator=generator)

    def explore(
        self,
        network: nn.Module | None,
        view: View,
        impulses: Tensor,
        straying: Tensor,
        generator: torch.Generator,
    ) -> Tensor:
        """Actions [n]: the impulses where `straying`, and the network's elsewhere."""
        picks = _legal(impulses, view.mask, generator)
        if network is not None:
            picks = picks.where(straying, self.head.greedy(outputs_of(network, view)))
        return self.head.to_space(picks)

    def others(self, actions: Tensor, view: View, generator: torch.Generator) -> Tensor:
        """Actions [n] to try where `actions` ended the episode."""
        following = (actions - self.head.start + 1) % self.head.n
        return self.head.to_space(_legal(following, view.mask, generator))

    def candidates(self, network: nn.Module, view: View, generator: torch.Generator) -> Tensor:
        """Actions [K, n]: all, or the network's favourites and some at random.

        An illegal action's place is taken by a repeat of a legal one.
        """
        n, size = len(view.x), self.head.n
        if self.count == size:
            picks = torch.arange(size)[:, None].expand(size, n)
        else:
            favourites = min(self.count - 1, max(self.count // 2, 4))
            logits = outputs_of(network, view)
            # Ties are broken at random, or an untrained network would favour the first few.
            logits = logits + 1e-6 * torch.rand(logits.shape, generator=generator)
            drawn = torch.randint(size, (self.count - favourites, n), generator=generator)
            picks = torch.cat([logits.topk(favourites).indices.T, drawn])
        if view.mask is not None:
            picks = torch.stack([_legal(row, view.mask, generator) for row in picks])
        return self.head.to_space(picks)


class ContinuousChoices:
    """Continuous actions. Exploration moves them by about `width` [m], and probes by `spread`."""

    def __init__(self, head: GaussianActions, width: Tensor, spread: Tensor) -> None:
        self.head, self.width, self.spread = head, width, spread
        self.low, self.high = head.low.flatten(), head.high.flatten()
        self.pairs = min(head.n, _MOST_PROBES)
        self.count = 1 + 2 * self.pairs

    def impulses(self, n: int, generator: torch.Generator) -> Tensor:
        """Random moves [n, m]."""
        return self.width * torch.randn(n, self.head.n, generator=generator)

    def _centres(self, network: nn.Module | None, view: View) -> Tensor:
        head = self.head
        outputs = torch.zeros(len(view.x), head.n) if network is None else outputs_of(network, view)
        return head.to_space(head.greedy(outputs)).reshape(len(view.x), -1)

    def _in_space(self, actions: Tensor) -> Tensor:
        actions = actions.clamp(self.low, self.high).to(getattr(torch, self.head.dtype))
        return actions.reshape(*actions.shape[:-1], *self.head.low.shape)

    def explore(
        self,
        network: nn.Module | None,
        view: View,
        impulses: Tensor,
        straying: Tensor,
        generator: torch.Generator,
    ) -> Tensor:
        """The network's actions [n, ...], moved by the impulses: in full where `straying`."""
        moves = impulses * torch.where(straying, 1.0, _DITHER)[:, None]
        return self._in_space(self._centres(network, view) + moves)

    def others(self, actions: Tensor, view: View, generator: torch.Generator) -> Tensor:
        """Actions [n, ...] to try where `actions` ended the episode."""
        moves = self.impulses(len(actions), generator)
        return self._in_space(actions.reshape(moves.shape) + moves)

    def candidates(self, network: nn.Module, view: View, generator: torch.Generator) -> Tensor:
        """Actions [1 + 2P, n, ...]: the network's, P orthogonal probes and their mirror images."""
        centres = self._centres(network, view).clamp(
            self.low + self.spread, self.high - self.spread
        )
        normals = torch.randn(centres.shape, generator=generator)
        normals /= normals.norm(dim=1, keepdim=True).clamp_min(1e-30)
        # Columns of a random reflection are orthonormal, and cost no factorisation.
        first = torch.randint(self.head.n, (len(centres),), generator=generator)
        axes = torch.eye(self.head.n)[(first + torch.arange(self.pairs)[:, None]) % self.head.n]
        probes = (axes - 2 * (axes * normals).sum(2, keepdim=True) * normals) * self.spread
        return self._in_space(torch.cat([centres[None], centres + probes, centres - probes]))


class Leaps(ContinuousChoices):
    """Far-off actions: the network's own with one entry set to a level across its whole range.

    Args:
        near: The stage's local choices.
        seen: Some of the policy's actions [n, m]. An unbounded range reaches a little past them.
        generator: Picks the leaps, if there are too many to try.
    """

    def __init__(self, near: ContinuousChoices, seen: Tensor, generator: torch.Generator) -> None:
        super().__init__(near.head, near.width, near.spread)
        low = self.low.where(self.low.isfinite(), seen.amin(0) - 2 * self.width)
        high = self.high.where(self.high.isfinite(), seen.amax(0) + 2 * self.width)
        shares = torch.linspace(0, 1, 5 if self.head.n == 1 else 3, dtype=low.dtype)
        levels = low.lerp(high, shares[:, None]).flatten()
        picked = torch.randperm(len(levels), generator=generator)[:_MOST_LEAPS]
        self.levels, self.axes, self.count = levels[picked], picked % self.head.n, 1 + len(picked)

    def candidates(self, network: nn.Module, view: View, generator: torch.Generator) -> Tensor:
        """Actions [1 + L, n, ...]: the network's, then each leap."""
        actions = self._centres(network, view).repeat(self.count, 1, 1)
        actions[torch.arange(1, self.count), :, self.axes] = self.levels[:, None].to(actions)
        return self._in_space(actions)


Choices = DiscreteChoices | ContinuousChoices


def usual_width(head: Actions, unbounded: float = 1.0) -> Tensor:
    """A first guess [m] at how far a continuous action must move to matter."""
    if isinstance(head, DiscreteActions):
        return torch.ones(head.n)
    quarter = ((head.high - head.low).flatten() / 4).float().clamp_min(1e-30)
    return quarter.where(quarter.isfinite(), unbounded)


def choices_for(head: Actions, width: Tensor, count: int, probe: float = 0.5) -> Choices:
    """`count` discrete actions a state, or continuous probes of `probe` times `width`."""
    if isinstance(head, DiscreteActions):
        return DiscreteChoices(head, count)
    return ContinuousChoices(head, width, width * probe)
