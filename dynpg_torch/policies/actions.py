"""From a network's outputs to actions.

Learners work with *raw* actions: an index from 0, or a Gaussian draw before it is squashed into
the bounds. `to_space` turns those into the problem's own actions.
"""

import math
from typing import Any

import torch
from torch import Tensor, distributions
from torch.nn.functional import softplus

from dynpg_torch.policies.part import Part


class DiscreteActions(Part):
    """A softmax over `n` actions, numbered from `start`. Outputs are logits [rows, n]."""

    def __init__(self, n: int, start: int = 0) -> None:
        super().__init__()
        self.n, self.start = n, start

    def distribution(self, outputs: Tensor) -> distributions.Distribution:
        """The distribution of actions. `probs[..., i]` is that of action `start + i`."""
        if self.start:
            return _ShiftedCategorical(outputs, self.start)
        return distributions.Categorical(logits=outputs)

    def greedy(self, outputs: Tensor) -> Tensor:
        """The likeliest raw actions [rows]."""
        return outputs.argmax(-1)

    def sample(self, outputs: Tensor, generator: torch.Generator | None) -> Tensor:
        """Raw actions [rows], drawn with one uniform number a row."""
        cumulative = outputs.softmax(-1, dtype=torch.float64).cumsum(-1)
        uniform = torch.rand(len(outputs), 1, generator=generator, dtype=torch.float64)
        return (cumulative <= uniform.to(outputs.device) * cumulative[:, -1:]).sum(-1)

    def log_prob(self, outputs: Tensor, raw: Tensor) -> Tensor:
        """The log-probability [rows] of raw actions [rows]."""
        return outputs.log_softmax(-1).gather(-1, raw[..., None]).squeeze(-1)

    def entropy(self, outputs: Tensor) -> Tensor:
        """The entropy [rows], finite and with finite gradients under any mask."""
        log = outputs.log_softmax(-1)
        return -(log.exp() * log.masked_fill(log == -math.inf, 0)).sum(-1)

    def to_space(self, raw: Tensor) -> Tensor:
        """The problem's own actions [rows]."""
        return raw + self.start if self.start else raw


class GaussianActions(Part):
    """A diagonal Gaussian, squashed into the bounds `low`, `high` (float64, the action's shape).

    Outputs are [rows, 2n]: n means, then n log standard deviations. A side is squashed only
    where it is finite: by tanh between two bounds, by softplus against one.
    """

    low: Tensor
    high: Tensor

    def __init__(self, low: Tensor, high: Tensor, dtype: str = "float32") -> None:
        super().__init__()
        self.register_buffer("low", low)
        self.register_buffer("high", high)
        self.dtype = dtype
        self.n = low.numel()

    def _apply(self, fn: Any, recurse: bool = True) -> "GaussianActions":
        # Bounds follow the device only: rounded to half precision they would move.
        device = fn(self.low).device
        self.low, self.high = self.low.to(device), self.high.to(device)
        return self

    def distribution(self, outputs: Tensor) -> distributions.Distribution:
        """The distribution of actions in the problem's own space."""
        mean, log_std = (x.reshape(x.shape[:-1] + self.low.shape) for x in outputs.chunk(2, -1))
        normal = distributions.Independent(
            distributions.Normal(mean, log_std.exp()), self.low.dim()
        )
        return _Squashed(normal, [_Squash(self.low.to(mean), self.high.to(mean))])

    def greedy(self, outputs: Tensor) -> Tensor:
        """The mean raw actions [rows, n]."""
        return outputs[..., : self.n]

    def sample(self, outputs: Tensor, generator: torch.Generator | None) -> Tensor:
        """Raw actions [rows, n], differentiable in `outputs`."""
        mean, log_std = outputs.chunk(2, -1)
        return mean + log_std.exp() * torch.randn(mean.shape, generator=generator).to(mean)

    def log_prob(self, outputs: Tensor, raw: Tensor) -> Tensor:
        """The log-density [rows] of raw actions [rows, n]."""
        mean, log_std = outputs.chunk(2, -1)
        squares = ((raw - mean) / log_std.exp()).square()
        return -(squares / 2 + log_std + math.log(2 * math.pi) / 2).sum(-1)

    def entropy(self, outputs: Tensor) -> Tensor:
        """The entropy [rows] of the raw actions."""
        return (outputs[..., self.n :] + math.log(2 * math.pi * math.e) / 2).sum(-1)

    def to_space(self, raw: Tensor) -> Tensor:
        """The problem's own actions [rows, *shape], inside the bounds."""
        raw = raw.to(getattr(torch, self.dtype)).reshape(*raw.shape[:-1], *self.low.shape)
        return _Squash(self.low.to(raw), self.high.to(raw))._call(raw)

    def to_raw(self, actions: Tensor) -> Tensor:
        """The raw actions [rows, n] that give flat actions [rows, n]."""
        return _Squash(self.low.flatten().to(actions), self.high.flatten().to(actions))._inverse(
            actions
        )


class _ShiftedCategorical(distributions.Categorical):
    def __init__(self, logits: Tensor, start: int) -> None:
        super().__init__(logits=logits, validate_args=False)
        self.start = start

    @property
    def mode(self) -> Tensor:
        return super().mode + self.start

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return super().sample(sample_shape) + self.start

    def log_prob(self, value: Tensor) -> Tensor:
        return super().log_prob(value - self.start)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return super().enumerate_support(expand) + self.start


class _Squashed(distributions.TransformedDistribution):
    @property
    def mode(self) -> Tensor:
        """The action that `Policy.act` takes: the squashed mean."""
        return self.transforms[0](self.base_dist.mean)


class _Squash(distributions.Transform):
    domain = codomain = distributions.constraints.real
    bijective = True

    def __init__(self, low: Tensor, high: Tensor) -> None:
        super().__init__()
        self.low, self.high = low, high
        below, above = low > -math.inf, high < math.inf
        self.both, self.one = below & above, below ^ above
        # Infinite bounds are replaced, as a NaN in an unused branch still poisons gradients.
        low, high = low.where(below, 0), high.where(above, 0)
        self.centre, self.radius = low / 2 + high / 2, (high / 2 - low / 2).where(self.both, 1)
        self.edge, self.side = low + high, below.to(low) * 2 - 1

    def _select(self, both: Tensor, one: Tensor, neither: Tensor) -> Tensor:
        return torch.where(self.both, both, torch.where(self.one, one, neither))

    def _call(self, x: Tensor) -> Tensor:
        y = self._select(
            self.centre + self.radius * x.tanh(), self.edge + self.side * softplus(self.side * x), x
        )
        return torch.minimum(torch.maximum(y, self.low), self.high)

    def _inverse(self, y: Tensor) -> Tensor:
        eps = torch.finfo(y.dtype).eps
        inside = ((y - self.centre) / self.radius).clamp(eps - 1, 1 - eps)
        distance = (self.side * (y - self.edge)).clamp_min(eps)
        beyond = distance + (-(-distance).expm1()).log()
        return self._select(inside.atanh(), self.side * beyond, y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        tanh = self.radius.log() + 2 * (math.log(2) - x - softplus(-2 * x))
        return self._select(tanh, -softplus(-self.side * x), torch.zeros_like(x))


Actions = DiscreteActions | GaussianActions


def actions_of(space: Any) -> Actions:
    """The action head for a Gymnasium space."""
    kinds = {kind.__name__ for kind in type(space).__mro__}
    if "Discrete" in kinds:
        return DiscreteActions(int(space.n), int(space.start))
    if "Box" in kinds and space.dtype.kind == "f":
        low, high = (torch.tensor(x, dtype=torch.float64) for x in (space.low, space.high))
        return GaussianActions(low, high, space.dtype.name)
    raise ValueError(
        f"The action space {space!r} is not supported. Use Discrete, or a Box of floats."
    )
