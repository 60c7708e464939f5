"""torchmetrics Metrics for the quantities in the convergence theorems.

Each pools the observations of all ranks, and gives NaN while it cannot tell.
"""

import math
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from dynpg_torch.diagnostics.observations import (
    Observations,
    fit_along_path,
    noise_constants,
    summarise,
)
from dynpg_torch.diagnostics.result import GradientDomination


class _Recorder(Metric):
    """Keeps one short row of numbers for each update."""

    is_differentiable = False
    full_state_update = True
    width: int
    rows: list[Tensor]

    def __init__(self, level: float | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if level is not None and not math.isfinite(level):
            raise ValueError(f"level must be a finite number, or None to fit it; got {level}.")
        self.level = level
        self.add_state("rows", default=[], dist_reduce_fx="cat")
        self.set_dtype(torch.float64)  # a rank with no rows sends an empty tensor of this type

    def _table(self) -> np.ndarray:
        rows = dim_zero_cat(self.rows).cpu().numpy() if len(self.rows) else np.empty(0)
        return rows.reshape(-1, self.width)

    def _scalar(self, value: float | None) -> Tensor:
        value = math.nan if value is None else value
        return torch.tensor(value, dtype=torch.float64, device=self.device)


class _GradientRecorder(_Recorder):
    width = len(Observations._fields)

    def update(self, loss: Tensor | float, gradient: Tensor, batches: float = math.inf) -> None:
        """Record one point of the run.

        Args:
            loss: The losses [k] of k minibatches at the same parameters, or the exact loss.
            gradient: Their flat gradients [k, d]. One gradient [d] is taken to be exact, so pass
                at least two if they are noisy.
            batches: The number of minibatches in an epoch, if the k are distinct ones from it.
        """
        self.rows.append(summarise(len(self.rows), loss, gradient, batches))

    def latest(self) -> dict[str, float]:
        """Return this rank's last loss, unbiased squared gradient norm and gradient variance."""
        row = dict(zip(Observations._fields, self.rows[-1].tolist(), strict=True))
        return {"loss": row["loss"], "squared_gradient": row["square"], "noise": row["noise"]}


class DominationFit(_GradientRecorder):
    """Fits ``norm(grad f) = c * (f - level) ** beta`` to the end of a training path.

    It sees only the directions that the path takes; `estimate_gradient_domination` looks for the
    worst one.

    Args:
        level: The loss at the minimum, or None to fit it.
    """

    def compute(self) -> dict[str, Tensor]:
        """Return ``beta``, ``beta_low``, ``beta_high``, ``constant`` and ``level``."""
        fit = fit_along_path(Observations.from_rows(self._table()), self.level)
        low, high = fit.interval or (None, None)
        values = {"beta": fit.beta, "beta_low": low, "beta_high": high}
        values |= {"constant": fit.constant, "level": fit.level}
        return {name: self._scalar(value) for name, value in values.items()}

    def observations(self) -> Observations:
        """Return what has been recorded. All ranks must call this together."""
        with self.sync_context(dist_sync_fn=self.dist_sync_fn, should_sync=self._to_sync):
            return Observations.from_rows(self._table())

    def estimate(self) -> GradientDomination:
        """Return the whole fit, or the reason for none. All ranks must call this together."""
        return fit_along_path(self.observations(), self.level)


class NoiseConstants(_GradientRecorder):
    """Fits ``E norm(g)^2 = A (f - level) + B norm(grad f)^2 + C`` for minibatch gradients g.

    This is the (ABC) condition with A, C >= 0 and B >= 1, as tight as the data allow. Where
    beta = 1/2 the first two terms are proportional, and only their sum is determined.

    Args:
        level: The loss at the minimum. None uses the least loss seen.
    """

    def compute(self) -> dict[str, Tensor]:
        """Return ``A``, ``B`` and ``C``."""
        constants = noise_constants(Observations.from_rows(self._table()), self.level)
        return {name: self._scalar(value) for name, value in constants.items()}


class ConvergenceRate(_Recorder):
    """Measures r in ``f - level ~ n ** -r`` over the last nine tenths of the steps.

    Args:
        level: The loss at the minimum, or None to fit it.
    """

    width = 2

    def update(self, step: Tensor | int, loss: Tensor | float) -> None:
        """Record losses at steps n >= 1. The two broadcast, so several runs can be averaged."""
        pair = [torch.as_tensor(x, dtype=torch.float64, device=self.device) for x in (step, loss)]
        self.rows.append(torch.stack(torch.broadcast_tensors(*pair), dim=-1).detach().flatten())

    def compute(self) -> Tensor:
        """Return r."""
        steps, losses = self._table().T
        recent = (steps >= max(steps.max(initial=0) / 10, 1)) & np.isfinite(losses)
        if len(np.unique(steps[recent])) < 4:
            return self._scalar(None)
        times, losses = np.log(steps[recent]), losses[recent]
        bins = np.digitize(times, np.linspace(times.min(), times.max(), 21)[1:-1])
        means = [(times[bins == b].mean(), losses[bins == b].mean()) for b in np.unique(bins)]
        times, losses = np.array(means).T
        if self.level is None:
            return self._scalar(_rate_to_unknown_level(times - times[0], losses))
        if (losses <= self.level).any():
            return self._scalar(None)
        return self._scalar(-np.polyfit(times, np.log(losses - self.level), 1)[0])


def _rate_to_unknown_level(times: np.ndarray, losses: np.ndarray) -> float | None:
    if np.ptp(losses) == 0:
        return None

    def unexplained(rate: float) -> float:
        return 1 - np.corrcoef(np.exp(-rate * times), losses)[0, 1]

    best = minimize_scalar(unexplained, bounds=(0.01, 10))
    return best.x if best.fun < 0.01 and 0.02 < best.x < 9.9 else None


class LocalSmoothness(Metric):
    """The largest ``norm(grad f(x) - grad f(y)) / norm(x - y)`` seen: a lower bound on L."""

    is_differentiable = False
    full_state_update = False
    largest: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("largest", torch.tensor(-1.0, dtype=torch.float64), dist_reduce_fx="max")

    def update(self, move: Tensor, gradient_change: Tensor) -> None:
        """Record x - y [d], and the change [d] in the gradient of one and the same minibatch."""
        ratio = (gradient_change.norm().double() / move.norm()).detach()
        if ratio.isfinite():
            self.largest = torch.maximum(self.largest, ratio.to(self.largest.device))

    def compute(self) -> Tensor:
        """Return the largest ratio."""
        return self.largest.where(self.largest >= 0, math.nan)
