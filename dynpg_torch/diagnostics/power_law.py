"""Fit a straight line to log(gradient norm) against log(loss - level)."""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

FEWEST_POINTS = 6


@dataclass(frozen=True)
class PowerLaw:
    """``norm = constant * (height + offset) ** slope``.

    Attributes:
        slope: The exponent.
        constant: The factor in front.
        offset: How far the fitted level lies below the zero of the heights.
        error: Half the width of a 95% interval for the slope, from the scatter.
        drift: How far the slope of the lower half lies from that of the upper half.
    """

    slope: float
    constant: float
    offset: float
    error: float
    drift: float

    @property
    def spread(self) -> float:
        """How far the true slope may lie from `slope`."""
        return self.error + self.drift


def fit_power_law(heights: np.ndarray, norms: np.ndarray, fit_level: bool) -> PowerLaw:
    """Fit by least squares on log-log axes.

    Args:
        heights: Losses [n] above a reference: the level if it is known, else the least of them.
            At least `FEWEST_POINTS`, not all equal.
        norms: Positive gradient norms [n].
        fit_level: Whether to fit how far the level lies below the reference.
    """
    y = np.log(norms)
    offset = _best_offset(heights, y) if fit_level else 0.0
    x = np.log(heights + offset)
    slope = float(_slopes(x, y))
    intercept = y.mean() - slope * x.mean()
    residuals = y - slope * x - intercept

    # The slope is only as sure as the part of x that the other unknowns cannot imitate.
    others = np.stack([np.ones_like(x), offset / (heights + offset)][: 1 + fit_level], axis=1)
    own = x - others @ np.linalg.lstsq(others, x)[0]
    freedom = len(x) - 2 - fit_level
    variance = max(
        residuals @ residuals / freedom, (own * residuals) @ (own * residuals) / (own @ own)
    )
    error = stdtrit(freedom, 0.975) * np.sqrt(variance / (own @ own))

    order = np.argsort(x)
    middle = np.searchsorted(x[order], (x.min() + x.max()) / 2).clip(2, len(x) - 3)
    lower, upper = (_slopes(x[half], y[half]) for half in (order[: middle + 1], order[middle:]))
    constant = float(np.exp(min(intercept, 700)))
    return PowerLaw(slope, constant, offset, float(error), float(abs(upper - lower)))


def _slopes(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Least-squares slopes of y [n] on each row of x [..., n]."""
    centred = x - x.mean(-1, keepdims=True)
    return centred @ (y - y.mean()) / np.maximum((centred**2).sum(-1), np.finfo(float).tiny)


def _best_offset(heights: np.ndarray, y: np.ndarray) -> float:
    low, high = np.log(heights[heights > 0].min() / 1e6), np.log(heights.max() * 10)
    for _ in range(4):
        grid = np.linspace(low, high, 33)
        x = np.log(heights + np.exp(grid)[:, None])
        best = int((y - _slopes(x, y)[:, None] * x).var(-1).argmin())
        low, high = grid[max(best - 1, 0)], grid[min(best + 1, 32)]
    return float(np.exp(grid[best]))


def dominated_region(
    gaps: np.ndarray, norms: np.ndarray, beta: float, fitted_up_to: float
) -> tuple[float, tuple[float, float]]:
    """Extend a fit upwards for as long as the points [n] stay above its line, or nearly so.

    Returns:
        The largest constant that holds at every point of the region, and the region's gaps.
    """
    ratios = norms / gaps**beta
    below = ratios < 0.9 * ratios[gaps <= fitted_up_to].min()
    inside = gaps < gaps[below].min(initial=np.inf)
    return float(ratios[inside].min()), (float(gaps.min()), float(gaps[inside].max()))
