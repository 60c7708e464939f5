"""Gradient domination of a noisy loss, from the slope along the flattest chord of its minimum.

The slope along a fixed line is linear in the gradient, so averaging it has no noise bias. Along
the flattest line it grows like |t| ** (p - 1), and beta = (p - 1) / p.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from scipy.special import chdtri
from torch import Tensor

from dynpg_torch.diagnostics.objective import CannotTell, Objective, random_direction
from dynpg_torch.diagnostics.result import GradientDomination

_STATIONS = np.array([-1, -0.85, -0.7, -0.55, -0.4, -0.2, 0.2, 0.4, 0.55, 0.7, 0.85, 1])
_CLEAR = 100  # the slope wanted at the chord's ends, in standard errors
_MISALIGNMENT = 0.015  # allowance in beta for a chord that misses the valley floor
_ADVICE = " Pass a loss with less noise (larger batches, eval mode), or raise max_evaluations."


def estimate_from_chord(
    objective: Objective, budget: int, generator: torch.Generator
) -> tuple[GradientDomination, float]:
    """Shrink a chord round the minimum as far as the noise allows, and fit the slope along it.

    Returns:
        The estimate, and how far its level may be off.
    """
    repeats = max(budget // 50, 10)
    centre, half = _shortest_clear_chord(objective, max(budget // 200, 10), repeats, generator)
    length = half.norm().item()
    axis = half / length
    rows = [_measure(objective, centre + t * half, axis, repeats) for t in _STATIONS]
    slopes, errors, across, losses, loss_errors = np.array(rows).T
    end_slope = (slopes[-1] - slopes[0]) / 2
    if end_slope < 10 * max(errors[0], errors[-1]):
        raise CannotTell("the gradient is at the noise floor in some direction." + _ADVICE)
    if across.max() > 0.3 * end_slope:
        raise CannotTell("no straight valley leads into a minimum above the noise floor." + _ADVICE)

    errors = np.hypot(errors, 0.003 * end_slope)
    powers = 1 / (1 - np.linspace(0.2, 0.97, 386))
    misfits, shifts, factors = _fit(slopes, errors, powers, _signed_power)
    best = int(misfits.argmin())
    freedom = len(_STATIONS) - 3
    if misfits[best] > chdtri(freedom, 1e-4) or _is_quadratic_inside(slopes, errors, misfits[best]):
        raise CannotTell("the exponent has not settled above the noise floor." + _ADVICE)
    power, shift, factor = float(powers[best]), shifts[best], factors[best]
    fitting = 1 - 1 / powers[misfits <= misfits[best] + 4 * max(misfits[best] / freedom, 1)]
    interval = (float(fitting[0] - _MISALIGNMENT), min(float(fitting[-1] + _MISALIGNMENT), 1.0))
    if interval[1] - interval[0] > 0.2 or best in (0, len(powers) - 1):
        raise CannotTell("too many exponents fit above the noise floor." + _ADVICE)

    beta = 1 - 1 / power
    gaps = factor * length * np.abs(_STATIONS - shift) ** power / power
    constant = float(factor * (power / (factor * length)) ** beta)
    inner = np.argsort(gaps)[:4]
    level = float((losses - gaps)[inner].mean())
    clear = np.abs(slopes) > 3 * errors
    gaps, norms = gaps[clear], np.abs(slopes[clear])
    region = (float(gaps.min()), float(gaps.max()))
    result = GradientDomination(beta, interval, constant, level, region, gaps, norms)
    return result, float(3 * loss_errors[inner].max() + 0.05 * region[1])


def _shortest_clear_chord(
    objective: Objective, steps: int, repeats: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """The chord's centre [d], and the vector [d] from there to one end."""
    centre = objective.start
    half = random_direction(centre, generator)
    half *= max(centre.norm().item(), 1.0) / half.norm()
    slope = math.inf
    for rung in range(10):
        # A fresh tilt lets a direction that has become the flattest take over.
        tilt = random_direction(centre, generator)
        shorter = half + 0.3 * half.norm() / tilt.norm() * tilt
        shorter *= half.norm() / shorter.norm() * (0.5 if rung else 1.0)
        *chord, new_slope, noise = _relax(objective, centre, shorter, steps * (1 if rung else 3))
        wanted = _CLEAR * noise / math.sqrt(repeats)
        if new_slope < -wanted / 4:
            raise CannotTell("the loss curves downwards, so this is a saddle and not a minimum.")
        if new_slope < wanted:
            if rung == 0:
                centre, half = chord
            else:  # between the last two lengths, on log-log axes
                fall = math.log(slope / max(new_slope, slope / 4096))
                share = min(max(math.log(slope / wanted) / fall, 0), 1) if fall > 0 else 0
                centre, half = chord[0], chord[1] * 2 ** (1 - share)
            break
        (centre, half), slope = chord, new_slope
    return _relax(objective, centre, half, 6 * steps)[:2]


def _relax(
    objective: Objective, centre: Tensor, half: Tensor, steps: int
) -> tuple[Tensor, Tensor, float, float]:
    """Move and turn a chord of fixed length to lower the loss at its ends, by averaged SGD.

    Returns:
        The new centre and half, the outward slope at the ends, and the noise of one such slope.
    """
    length = half.norm().item()
    chord = torch.stack([centre, half])
    mean, move = torch.zeros_like(chord), torch.zeros_like(chord)
    square, slopes = 0.0, []
    for step in range(steps):
        ahead, behind = objective(chord[0] + chord[1]), objective(chord[0] - chord[1])
        if not (ahead.finite and behind.finite):
            raise CannotTell("the loss is not finite round this point.")
        pull = torch.stack([ahead.gradient + behind.gradient, ahead.gradient - behind.gradient]) / 2
        slope = pull[1].dot(chord[1]).item() / length
        pull[1] -= slope / length * chord[1]
        # Dividing by a running size makes the step independent of the scale of the loss.
        square += (pull.square().sum().item() - square) / min(step + 1, 10)
        size = 0.1 * length * 0.03 ** (step / steps) / math.sqrt(square + 1e-300)
        chord += move.mul_(0.7).sub_(pull, alpha=size)
        chord[1] *= length / chord[1].norm()
        if step >= steps // 2:
            slopes.append(slope)
            mean += (chord - mean) / len(slopes)
    noise = float(np.diff(slopes).std())  # the differences undo the averaging of the two ends
    return mean[0], mean[1] * (length / mean[1].norm()), float(np.mean(slopes)), noise


def _measure(objective: Objective, x: Tensor, axis: Tensor, repeats: int) -> tuple[float, ...]:
    """The mean slope along `axis` and its error, the gradient across it, and the loss likewise."""
    total, squares, samples = torch.zeros_like(x), 0.0, np.empty((repeats, 2))
    for row in samples:
        point = objective(x)
        total += point.gradient
        squares += point.norm**2
        row[:] = point.gradient.dot(axis).item(), point.loss
    if not np.isfinite(samples).all():
        raise CannotTell("the loss is not finite round this point.")
    (slope, loss), (error, loss_error) = samples.mean(0), samples.std(0, ddof=1) / repeats**0.5
    noise_free_square = (total.dot(total).item() - squares) / (repeats * (repeats - 1))
    across = math.sqrt(max(noise_free_square - slope**2 + error**2, 0))
    return slope, error, across, loss, loss_error


def _signed_power(t: np.ndarray, power: np.ndarray) -> np.ndarray:
    return np.sign(t) * np.abs(t) ** (power - 1)


def _fit(
    slopes: np.ndarray, errors: np.ndarray, shapes: np.ndarray, curve: Callable
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fit ``factor * curve(t - shift, shape)``; return chi-square, shift and factor per shape."""
    data, rows = slopes / errors, np.arange(len(shapes))
    shift = np.zeros(len(shapes))
    for reach in (0.3, 0.03, 0.003):
        shifts = shift[:, None] + np.linspace(-reach, reach, 21)
        curves = curve(_STATIONS - shifts[..., None], shapes[:, None, None]) / errors
        factors = curves @ data / (curves**2).sum(-1)
        misfits = ((data - factors[..., None] * curves) ** 2).sum(-1)
        best = misfits.argmin(-1)
        shift = shifts[rows, best]
    return misfits[rows, best], shift, factors[rows, best]


def _is_quadratic_inside(slopes: np.ndarray, errors: np.ndarray, power_misfit: float) -> bool:
    """Whether x^2 + x^4 explains the slopes as well as a power between the two does."""
    shares = np.linspace(0, 1, 101)
    misfits = _fit(slopes, errors, shares, lambda t, share: (1 - share) * t + share * t**3)[0]
    share = shares[misfits.argmin()]
    is_mixed = share > 0.1 and misfits.min() + 9 < min(misfits[0], misfits[-1])
    return bool(is_mixed and misfits.min() < power_misfit)
