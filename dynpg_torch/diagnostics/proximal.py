"""Implicit gradient steps, solved by L-BFGS with a memory that outlives each solve."""

import math

import torch
from torch import Tensor

from dynpg_torch.diagnostics.objective import Objective, Point

_TOLERANCE = 0.03
_MOST_ITERATIONS = 400


class ProximalSolver:
    """Minimises ``f(x) + damping * |x - anchor|^2 / 2`` for one anchor after another.

    torch's L-BFGS will not do: it forgets its curvature pairs when the damping changes, and its
    line search needs loss differences, which round to nothing long before the gradient does.
    """

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        size = len(objective.start)
        capacity = min(2 * size, 200, max(5, 200_000 // size))
        self._steps = objective.start.new_zeros(capacity, size)
        self._changes = torch.zeros_like(self._steps)  # of f's own gradient, along each step
        self._step_step = objective.start.new_zeros(capacity, capacity)
        self._step_change = torch.zeros_like(self._step_step)
        self._rows: list[int] = []  # oldest first
        # Plain gradient steps for as long as they suffice: they keep the symmetries that the flow
        # keeps, whereas L-BFGS grows rounding errors until they break them.
        self._plain = True

    def solve(self, anchor: Point, damping: float, slack: float, stop_at: int) -> Point | None:
        """Take one implicit step of length 1 / damping, or return None if no step descends.

        Args:
            anchor: Where the step starts.
            damping: The weight of the distance from the anchor.
            slack: A rise of the loss that may be put down to rounding.
            stop_at: The objective's evaluation count at which to give up.
        """
        point, residual = anchor, anchor.gradient
        rounding = damping * self._objective.eps * anchor.x.norm()
        for iteration in range(_MOST_ITERATIONS):
            if iteration == 4:
                self._plain = False
            direction = self._direction(residual, damping)
            found = self._search(point, direction, point.x - anchor.x, damping, slack)
            if found is None:
                if not self._rows:
                    return None
                self._rows.clear()
                continue
            self._remember(found.x - point.x, found.gradient - point.gradient)
            point = found
            residual = point.gradient.add(point.x - anchor.x, alpha=damping)
            solved = residual.norm() <= _TOLERANCE * max(point.norm, 0.01 * anchor.norm) + rounding
            escaped = point.norm > 1e6 * anchor.norm
            if solved or escaped or self._objective.evaluations >= stop_at:
                break
        return point

    def _remember(self, step: Tensor, change: Tensor) -> None:
        full = len(self._rows) == len(self._steps)
        row = self._rows.pop(0) if full else len(self._rows)
        self._rows.append(row)
        length = step.norm()
        self._steps[row], self._changes[row] = step / length, change / length
        self._step_step[:, row] = self._steps @ self._steps[row]
        self._step_change[:, row] = self._steps @ self._changes[row]

    def _direction(self, residual: Tensor, damping: float) -> Tensor:
        """The two-loop recursion, written as two triangular solves."""
        products = self._step_change + damping * self._step_step
        rows = torch.tensor(self._rows, dtype=torch.long, device=residual.device)
        rows = rows[products.diagonal()[rows] > 0.01 * damping]
        if len(rows) == 0:
            return residual / -damping
        if self._plain:
            return residual / -products[rows[-1], rows[-1]]
        upper = products[rows][:, rows].triu()

        def scattered(weights: Tensor) -> Tensor:
            return products.new_zeros(len(products)).index_put((rows,), weights)

        def solved(matrix: Tensor, right: Tensor, is_upper: bool) -> Tensor:
            return torch.linalg.solve_triangular(matrix, right[:, None], upper=is_upper)[:, 0]

        first = solved(upper, (self._steps @ residual)[rows], True)
        weights = scattered(first)
        newest = self._changes[rows[-1]].add(self._steps[rows[-1]], alpha=damping)
        rest = residual - weights @ self._changes - (damping * weights) @ self._steps
        rest *= upper[-1, -1] / newest.dot(newest)
        along = (self._changes @ rest + damping * (self._steps @ rest))[rows]
        second = solved(upper.T, upper.diagonal() * first - along, False)
        return -(rest + scattered(second) @ self._steps)

    def _search(
        self, start: Point, direction: Tensor, moved: Tensor, damping: float, slack: float
    ) -> Point | None:
        """Find a point along `direction` where the damped slope has clearly shrunk."""
        pull = damping * moved.dot(direction).item()
        stiffness = damping * direction.dot(direction).item()
        initial = start.gradient.dot(direction).item() + pull
        if not initial < 0:
            return None
        low, low_slope, high, high_slope, t = 0.0, initial, math.inf, math.nan, 1.0
        for _ in range(25):
            point = self._objective(start.x.add(direction, alpha=t))
            slope = point.gradient.dot(direction).item() + pull + t * stiffness
            rise = point.loss - start.loss + t * pull + t * t * stiffness / 2
            descended = point.finite and rise <= slack
            if descended and abs(slope) <= -0.7 * initial and not point.x.equal(start.x):
                return point
            if descended and slope < 0:
                low, low_slope = t, slope
            else:
                high, high_slope = t, slope
            if high < math.inf:
                share = low_slope / (low_slope - high_slope) if high_slope > 0 else 0.3
                t = low + min(max(share, 0.1), 0.9) * (high - low)
            else:
                t *= min(initial / (initial - slope), 20) if slope > initial else 4
        return None
