"""Follow the gradient flow down to its minimum, measuring as it goes.

The flow leaves steep directions behind, so it ends in the flattest one: the direction that sets
beta. Implicit steps of growing length cross each decade of the gradient norm in a few steps.
"""

import math
from collections import deque
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from dynpg_torch.diagnostics.objective import Objective, Point, random_direction
from dynpg_torch.diagnostics.power_law import FEWEST_POINTS, PowerLaw, fit_power_law
from dynpg_torch.diagnostics.proximal import ProximalSolver

_SHRINK = 0.3  # the aim for each step's gradient norm, as a share of the last
_WINDOW = 9  # points in the final fit
_DEEP, _DEEPEST = 1e-13, 1e-40  # falls of the gradient norm at which the flow may, and must, stop

Ending = Literal["deep", "rounding", "stalled", "unbounded", "budget"]


@dataclass(frozen=True)
class Flow:
    """A descent path.

    Attributes:
        end: Its last point.
        ending: Why it stopped.
        heights: The loss at each point [n], above that at the last.
        norms: The gradient norm at each point [n].
        law: The power law of its last points, if they follow one.
    """

    end: Point
    ending: Ending
    heights: np.ndarray
    norms: np.ndarray
    law: PowerLaw | None

    @property
    def gaps(self) -> np.ndarray:
        """The loss at each point [n] above the flow's limit."""
        return self.heights + (self.law.offset if self.law else 0.0)

    @property
    def fitted_up_to(self) -> float:
        """The greatest gap that the law was fitted on."""
        return float(self.gaps[-_WINDOW:][0])


def follow_flow(
    objective: Objective,
    start: Point,
    scale: float,
    budget: int,
    generator: torch.Generator,
    lowest: float = -math.inf,
) -> Flow:
    """Descend from `start` until the power law has settled, or nothing more can be resolved.

    Args:
        objective: A deterministic loss.
        start: The first point.
        scale: A rough guess at the distance to the minimum.
        budget: The most evaluations to spend.
        generator: The source of the rounding probes.
        lowest: A loss below which there is no point in going on.
    """
    stop_at = objective.evaluations + budget
    solver = ProximalSolver(objective)
    jitter = 1 + 4 * objective.eps * random_direction(start.x, generator)
    recent = deque([start], maxlen=4)
    drops: list[float] = []
    norms = [start.norm]
    damping = start.norm / (0.05 * scale)
    ending: Ending = "rounding"

    while (point := recent[-1]).norm > 100 * _rounding_noise(objective, point, jitter):
        size = max(abs(start.loss), abs(point.loss))
        found = solver.solve(point, damping, 1e3 * objective.eps * size, stop_at)
        if objective.evaluations >= stop_at:
            ending = "budget"
            break
        if found is None or not (drop := _drop(objective, point, found, size)) > 0:
            ending = "stalled"
            break
        recent.append(found)
        drops.append(drop)
        norms.append(found.norm)

        travelled, depth = (found.x - start.x).norm(), found.norm / max(norms)
        if travelled > 1e12 * scale or found.norm > 1e100 or found.loss < lowest:
            ending = "unbounded"
            break
        arrived = depth < _DEEP and (found.x - point.x).norm() < 2e-3 * travelled
        law = _settled_law(drops, norms) if arrived else None
        if depth < _DEEPEST or (law and law.drift < 0.003):
            ending = "deep"
            break
        # On a quadratic, a step shrinks the gradient by damping / (damping + curvature).
        curvature_share = point.norm / max(found.norm, 1e-3 * point.norm) - 1
        damping *= max(curvature_share * _SHRINK / (1 - _SHRINK), 0.2)

    end = recent[-1]
    law = _settled_law(drops, norms) if ending in ("deep", "rounding", "stalled") else None
    if law is None and ending in ("rounding", "stalled"):
        # Rounding can spoil the last points before it is noticed.
        for spoilt in range(1, len(recent)):
            if law := _settled_law(drops[:-spoilt], norms[:-spoilt]):
                drops, norms, end = drops[:-spoilt], norms[:-spoilt], recent[-1 - spoilt]
                break
    if law and law.slope > 0.55 and _is_quadratic_between(objective, recent[0], recent[-1]):
        law = None  # a spread of tiny curvatures imitates a flat minimum until the least is reached
    return Flow(end, ending, _heights(drops), np.array(norms), law)


def _rounding_noise(objective: Objective, point: Point, jitter: torch.Tensor) -> float:
    return (objective(point.x * jitter).gradient - point.gradient).norm().item() + 1e-150


def _drop(objective: Objective, upper: Point, lower: Point, size: float) -> float:
    """The fall of the loss over a step, from the gradients once the losses have too few digits."""
    difference = upper.loss - lower.loss
    if difference > math.sqrt(objective.eps) * size:
        return difference
    back = upper.x - lower.x
    middle = objective((upper.x + lower.x) / 2)
    least, between, most = (p.gradient.dot(back).item() for p in (lower, middle, upper))
    simpson = (least + 4 * between + most) / 6
    return simpson if min(least, most) / 2 <= simpson <= 2 * max(least, most) else difference


def _heights(drops: list[float]) -> np.ndarray:
    return np.cumsum([0.0, *reversed(drops)])[::-1]


def _settled_law(drops: list[float], norms: list[float]) -> PowerLaw | None:
    heights, last_norms = _heights(drops)[-_WINDOW:], np.array(norms[-_WINDOW:])
    if len(heights) < FEWEST_POINTS or not 0 < 30 * last_norms[-1] < last_norms[0]:
        return None
    law = fit_power_law(heights, last_norms, fit_level=True)
    straight = law.error < 0.02 and law.drift < 0.03
    return law if straight and 100 * law.offset < heights[0] else None


def _is_quadratic_between(objective: Objective, first: Point, last: Point) -> bool:
    middle = objective((first.x + last.x) / 2)
    return bool((middle.gradient - (first.gradient + last.gradient) / 2).norm() < 0.01 * first.norm)
