"""Noise-free summaries of minibatch gradients, and the domination fit along a training path."""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor

from dynpg_torch.diagnostics.power_law import (
    FEWEST_POINTS,
    PowerLaw,
    dominated_region,
    fit_power_law,
)
from dynpg_torch.diagnostics.result import GradientDomination

_CLEAR = 4  # standard errors by which a pooled gap and squared norm must exceed 0
_POOLING_BIAS = 0.015  # allowance in beta for closing a pool when its mean happens to be high


class Observations(NamedTuple):
    """One entry for each point at which k minibatches were evaluated.

    Attributes:
        step: The point's place in the run.
        loss: The mean loss.
        loss_variance: The variance of that mean.
        resolution: The rounding error of the loss.
        square: An unbiased estimate of the squared norm of the full gradient. It can be negative.
        noise: The total variance of one minibatch gradient.
        draws: k.
    """

    step: np.ndarray
    loss: np.ndarray
    loss_variance: np.ndarray
    resolution: np.ndarray
    square: np.ndarray
    noise: np.ndarray
    draws: np.ndarray

    @classmethod
    def from_rows(cls, rows: np.ndarray) -> "Observations":
        """Keep the finite rows of `summarise`, and put similar points next to each other."""
        seen = cls(*rows[np.isfinite(rows).all(1)].T)
        # Sorting by a noisy loss would sort the noise too.
        order = np.argsort(seen.step if seen.loss_variance.any() else -seen.loss, kind="stable")
        return cls(*(column[order] for column in seen))


def summarise(step: int, loss: Tensor | float, gradient: Tensor, batches: float) -> Tensor:
    """Reduce losses [k] and gradients [k, d] at one point to a row of `Observations`.

    The squared norm of the mean gradient is too large by the variance of that mean, which is
    estimated from the spread and taken off. It is smaller when the k minibatches are drawn
    without replacement from `batches` of them.
    """
    gradients = torch.atleast_2d(gradient.detach())
    gradients = gradients.to(torch.promote_types(gradient.dtype, torch.float32))
    eps = max(torch.finfo(x.dtype).eps for x in (loss, gradient) if isinstance(x, Tensor))
    losses = torch.as_tensor(loss, dtype=torch.float64).detach().reshape(-1)
    draws = len(gradients)
    if gradients.ndim != 2 or len(losses) not in (1, draws) or batches < draws:
        raise ValueError(
            "Pass one loss and a flat gradient [d], or losses [k] and gradients [k, d] from k "
            f"minibatches with k <= batches; got {list(losses.shape)} and {list(gradient.shape)}."
        )
    mean, mean_loss = gradients.new_full((draws,), 1 / draws) @ gradients, losses.mean().item()
    spread = sum(row.dot(row).item() for row in gradients - mean) / max(draws - 1, 1)
    share = 1 / draws - 1 / batches
    loss_variance = losses.var().item() * share if len(losses) > 1 else 0.0
    square = mean.dot(mean).item() - spread * share
    noise = spread * (1 - 1 / batches)
    row = [step, mean_loss, loss_variance, eps * abs(mean_loss), square, noise, draws]
    return torch.tensor(row, dtype=torch.float64, device=gradient.device)


def fit_along_path(seen: Observations, level: float | None) -> GradientDomination:
    """Fit the power law to the lowest points of a path that stand clear of the noise."""
    if len(seen.loss) < FEWEST_POINTS:
        return GradientDomination(reason=f"fewer than {FEWEST_POINTS} points have been measured.")
    error = np.sqrt(_smooth(seen.loss_variance)) * 10 + 100 * seen.resolution
    if level is not None and (seen.loss + error < level).any():
        return GradientDomination(reason=f"the loss falls below the given level {level:.8g}.")
    losses, norms = _pool(seen, _floor(seen) if level is None else level)
    if len(losses) < FEWEST_POINTS:
        return GradientDomination(reason="too few points stand above the noise floor.")

    reference = losses.min() if level is None else level
    heights = losses - reference
    lowest, highest = np.sort(heights)[FEWEST_POINTS - 1], heights.max()
    allowance = _POOLING_BIAS if seen.noise.any() else 0.002
    fits: list[tuple[float, PowerLaw, float]] = []
    for top in np.unique(np.geomspace(lowest, highest, 4)) if lowest > 0 else []:
        window = heights <= top * (1 + 1e-9)
        law = fit_power_law(heights[window], norms[window], fit_level=level is None)
        spread = law.error + law.drift / 2 + allowance
        is_wide = top + law.offset > 10 * (heights.min() + law.offset)
        # A longer window must agree with those nearer the minimum.
        agrees = all(abs(law.slope - near.slope) < spread + its for its, near, _ in fits)
        # Without noise, any spread is a slope that is still moving.
        is_sharp = spread < (0.1 if seen.noise.any() else 0.02)
        if is_wide and agrees and is_sharp and 0.4 < law.slope < 1 + spread:
            fits.append((spread, law, top + law.offset))
    if not fits:
        return GradientDomination(
            reason="no exponent from 1/2 to 1 fits the path while its gap falls tenfold."
        )
    spread, law, top = min(fits, key=lambda fit: fit[0])
    gaps, beta = heights + law.offset, min(law.slope, 1.0)
    constant, region = dominated_region(gaps, norms, beta, top)
    interval = (law.slope - spread, min(law.slope + spread, 1.0))
    level = float(reference - law.offset)
    return GradientDomination(beta, interval, constant, level, region, gaps, norms)


def noise_constants(seen: Observations, level: float | None) -> dict[str, float]:
    """Fit the gradient variance by ``A gap + (B - 1) square + C``; NaN from too few points."""
    rows = np.stack([seen.loss, seen.square, seen.noise], axis=1)[seen.draws > 1]
    if len(rows) < 9:
        return dict.fromkeys("ABC", math.nan)
    # One point's squared norm and noise share their error; averages over neighbours hardly do.
    blocks = np.array_split(rows, math.isqrt(len(rows)))
    loss, square, noise = np.array([block.mean(0) for block in blocks]).T
    gap = loss - (loss.min() if level is None else level)
    terms = np.stack([gap, square, np.ones_like(gap)], axis=1).clip(min=0)
    constants, expected = np.zeros(3), noise + noise.mean()
    for _ in range(4 if noise.any() else 0):  # the scatter of a variance grows with its size
        constants = nnls(terms / expected[:, None], noise / expected)[0]
        expected = terms @ constants + 1e-9 * noise.mean()
    return dict(zip("ABC", (constants + [0, 1, 0]).tolist(), strict=True))


def _smooth(values: np.ndarray) -> np.ndarray:
    return np.convolve(np.pad(values, 2, mode="edge"), np.full(5, 0.2), mode="valid")


def _floor(seen: Observations) -> float:
    """A first guess at an unknown level."""
    if seen.loss_variance.any():
        return float(seen.loss[-math.ceil(len(seen.loss) / 10) :].mean())
    return float(seen.loss.min())


def _pool(seen: Observations, floor: float) -> tuple[np.ndarray, np.ndarray]:
    """Average neighbours until their gap and gradient are clear; return losses and norms."""
    noise = _smooth(seen.noise) / seen.draws
    columns = seen.loss, _smooth(seen.loss_variance), seen.square, seen.square**2, noise
    pooled = []
    count, sums = 0, np.zeros(len(columns))
    for row, resolution in zip(np.stack(columns, axis=1), seen.resolution, strict=True):
        count, sums = count + 1, sums + row
        loss, loss_variance, square, fourth, variance = (sums / count).tolist()
        scatter = 4 * variance * (abs(square) + variance)  # as if all noise lay in one direction
        if count >= 5:
            scatter = min(scatter, (fourth - square**2) * count / (count - 1))
        gap_is_clear = loss - floor > _CLEAR * math.sqrt(loss_variance / count) + 100 * resolution
        if gap_is_clear and square > _CLEAR * math.sqrt(max(scatter, 0) / count):
            pooled.append((loss, math.sqrt(square)))
            count, sums = 0, np.zeros(len(columns))
    losses, norms = np.array(pooled).reshape(-1, 2).T
    return losses, norms
