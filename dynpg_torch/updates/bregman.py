"""Separable Bregman divergences on the simplex, each given by a convex function v of one entry."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dynpg_torch.policies.tables import NEVER

_BISECTIONS = 54  # one for each bit of a float64
_GRID = 2**16


class Divergence:
    """The divergence of sum_a v(p_a). A subclass gives v' and its inverse."""

    def slope(self, p: Tensor) -> Tensor:
        """v'(p), entry by entry."""
        raise NotImplementedError

    def inverse(self, slope: Tensor) -> Tensor:
        """The p at which v' is `slope`, or 0 where `slope` is below v'(0)."""
        raise NotImplementedError

    def to_dual(self, logits: Tensor) -> Tensor:
        """v' of the probabilities of `logits` [n, A], up to a constant in each row."""
        return self.slope(logits.softmax(-1))

    def to_logits(self, dual: Tensor) -> Tensor:
        """Logits [n, A] of the p that maximises <dual, p> - sum v(p). `dual` has row maxima 0."""
        one = dual.new_ones(1)
        p = (dual == 0).to(dual.dtype)
        # Late in a run nearly every row holds only its best actions, and needs no search.
        rows = ((dual < 0) & (self.inverse(self.slope(one) + dual) > 0)).any(-1)
        if rows.any():
            p[rows] = self._probabilities(dual[rows])
        return p.log().clamp_min(NEVER)

    def _probabilities(self, dual: Tensor) -> Tensor:
        # Bisect on the largest probability, which is well scaled whatever v is.
        top = torch.ones_like(dual[:, :1])
        for bit in range(1, _BISECTIONS):
            lower = top - 0.5**bit
            total = self.inverse(self.slope(lower) + dual).sum(-1, keepdim=True)
            top = torch.where(total >= 1, lower, top)
        return self.inverse(self.slope(top) + dual)


class KL(Divergence):
    """v(x) = x log x. Its mirror step is the natural gradient's."""

    def to_dual(self, logits: Tensor) -> Tensor:
        """The logits themselves, with row maxima 0."""
        return logits - logits.amax(-1, keepdim=True)

    def to_logits(self, dual: Tensor) -> Tensor:
        """`dual`, floored where the probability is already exactly 0."""
        return dual.clamp_min(NEVER)


class Power(Divergence):
    """v(x) = weight * |x|^p, for p above 1. It gives bad actions probability exactly 0."""

    def __init__(self, p: float = 3.0, weight: float = 1.0) -> None:
        if not (1 < p <= 32 and 0 < weight < math.inf):
            raise ValueError(f"The divergence's exponent is {p}; give one above 1, up to 32.")
        self.p, self.weight = p, weight

    def slope(self, p: Tensor) -> Tensor:
        """v'(p), entry by entry."""
        return self.weight * self.p * p ** (self.p - 1)

    def inverse(self, slope: Tensor) -> Tensor:
        """The p at which v' is `slope`, or 0 where `slope` is negative."""
        return (slope.clamp_min(0) / (self.weight * self.p)) ** (1 / (self.p - 1))


class Euclidean(Power):
    """v(x) = x^2. Its mirror step is projected gradient ascent on the probabilities."""

    def __init__(self) -> None:
        super().__init__(2.0)

    def _probabilities(self, dual: Tensor) -> Tensor:
        point = dual / 2
        sums = point.sort(-1, descending=True).values.cumsum(-1)
        counts = torch.arange(1, point.shape[1] + 1, device=point.device)
        return (point - ((sums - 1) / counts).amax(-1, keepdim=True)).clamp_min(0)


class Tsallis(Power):
    """The negative Tsallis entropy, v(x) = x^q / (q - 1), for q above 1."""

    def __init__(self, q: float = 1.5) -> None:
        super().__init__(q, 1 / (q - 1) if q > 1 else 1.0)


class Separable(Divergence):
    """The divergence of your own strictly convex `v`, a torch function on (0, 1].

    Its slope comes from autograd, and is tabulated once so that it can be inverted.
    """

    def __init__(self, v: Callable[[Tensor], Tensor]) -> None:
        grid = np.union1d(np.linspace(0, 1, _GRID + 1)[1:], np.geomspace(1e-18, 0.5, _GRID))
        with torch.enable_grad():
            x = torch.tensor(grid, requires_grad=True)
            try:
                slopes = torch.autograd.grad(v(x).sum(), x)[0].numpy()
            except (RuntimeError, TypeError, ValueError, AttributeError) as error:
                raise ValueError(
                    f"The divergence must be a torch function of a tensor, but it failed: {error}"
                ) from error
        if not (np.isfinite(slopes).all() and (np.diff(slopes[:: _GRID // 64]) >= 0).all()) or (
            slopes[-1] <= slopes[0]
        ):
            raise ValueError("The divergence's function must be strictly convex on (0, 1].")
        self._slopes, first = np.unique(np.maximum.accumulate(slopes), return_index=True)
        self._grid = np.append(0.0, grid[first[1:]])

    def slope(self, p: Tensor) -> Tensor:
        """v'(p), entry by entry."""
        return _interpolate(p, self._grid, self._slopes)

    def inverse(self, slope: Tensor) -> Tensor:
        """The p at which v' is `slope`, or 0 where `slope` is below v'(0)."""
        return _interpolate(slope, self._slopes, self._grid)


def _interpolate(x: Tensor, known: np.ndarray, values: np.ndarray) -> Tensor:
    return torch.from_numpy(np.interp(x.cpu().numpy(), known, values)).to(x)


_NAMED: dict[str, Any] = {"kl": KL, "euclidean": Euclidean, "tsallis": Tsallis, "power": Power}


def make_divergence(given: Any = None) -> Divergence:
    """The divergence that a `divergence=` setting stands for. None is KL."""
    if isinstance(given, Divergence):
        return given
    if callable(given):
        return Separable(given)
    name, _, exponent = str("kl" if given is None else given).lower().partition(":")
    if name in _NAMED and not exponent:
        return _NAMED[name]()
    if name in ("tsallis", "power") and exponent.replace(".", "", 1).isdecimal():
        return _NAMED[name](float(exponent))
    raise ValueError(
        f'divergence is {given!r}; give "kl", "euclidean", "tsallis", "power", one of the last two '
        'with its exponent ("power:4"), or a convex function such as `lambda x: x.cosh()`.'
    )
