"""How a critic's outputs [c, n] stand for Q, for the rows of one replay."""

import math

import torch
from torch import Tensor

from dynpg_torch.estimators.ridge import DiscreteRidge, QuadraticRidge
from dynpg_torch.estimators.visits import Visits
from dynpg_torch.policies import GaussianActions

# An action this near the best, as a share of its range, still counts as the policy's own.
_NEAR = 0.1


class DiscreteReadout:
    """Output i is the Q of action i.

    Attributes:
        level: What a constant added to Q adds to each output [c, 1].
    """

    def __init__(self, visits: Visits) -> None:
        self.visits, self.count = visits, visits.mask.shape[1]
        self.illegal = None if visits.legal is None else ~visits.legal.T
        self.level = torch.ones(self.count, 1)

    def ridge(self, features: Tensor) -> DiscreteRidge:
        """The regression of these outputs on `features` [n, k]."""
        return DiscreteRidge(features, ~self.visits.last, self.visits.action, self.count)

    def taken(self, outputs: Tensor, rows: Tensor | slice) -> Tensor:
        """Q [r] of the actions taken at `rows` [r], from their outputs [c, r]."""
        return outputs.gather(0, self.visits.action[rows][None])[0]

    def legal(self, outputs: Tensor) -> Tensor:
        """Q [A, n], with -inf for illegal actions."""
        return outputs if self.illegal is None else outputs.masked_fill(self.illegal, -math.inf)

    def best(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The best Q [n], and whether the action taken was the best [n]."""
        values = self.legal(outputs).amax(0)
        return values, self.taken(outputs, slice(None)) >= values


class QuadraticReadout:
    """Q = c + sum of (b u + a u^2), where u is the centred action over half the range tried.

    The outputs are c, then each coordinate's b, then each one's a.

    Attributes:
        level: What a constant added to Q adds to each output [c, 1].
    """

    def __init__(self, visits: Visits, head: GaussianActions) -> None:
        self.visits = visits
        actions = head.to_space(visits.action).reshape(len(visits), -1).T.double()
        low, high = torch.aminmax(actions[:, visits.moves], dim=1, keepdim=True)
        self.centre = actions[:, visits.moves].mean(1, keepdim=True)
        self.radius = ((high - low) / 2).clamp_min(1e-30)
        self.ends = [((end - self.centre) / self.radius).float() for end in (low, high)]
        self.scaled = ((actions - self.centre) / self.radius).float().clamp(*self.ends)
        self.terms = torch.cat([self.scaled, self.scaled.square()])
        self.level = torch.eye(1 + len(self.terms), 1)

    def ridge(self, features: Tensor) -> QuadraticRidge:
        """The regression of these outputs on `features` [n, k]."""
        return QuadraticRidge(features, ~self.visits.last, self.terms)

    def taken(self, outputs: Tensor, rows: Tensor | slice) -> Tensor:
        """Q [r] of the actions taken at `rows` [r], from their outputs [c, r]."""
        return outputs[0] + (outputs[1:] * self.terms[:, rows]).sum(0)

    def peaks(self, outputs: Tensor) -> Tensor:
        """The best scaled actions [m, n]. A parabola that opens upwards peaks at a bound."""
        slope, bend = outputs[1:].chunk(2)
        return (slope / (-2 * bend).clamp_min(1e-20)).clamp(*self.ends)

    def best(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The best Q [n], and whether the action taken was near the best [n]."""
        (slope, bend), peaks = outputs[1:].chunk(2), self.peaks(outputs)
        values = outputs[0] + ((slope + bend * peaks) * peaks).sum(0)
        return values, (peaks - self.scaled).abs().mean(0) < 2 * _NEAR


Readout = DiscreteReadout | QuadraticReadout
