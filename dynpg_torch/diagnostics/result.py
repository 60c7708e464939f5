"""What a gradient-domination diagnostic reports."""

from dataclasses import dataclass, field

import numpy as np

from dynpg_torch.optim import best_step_exponent, convergence_rate


@dataclass(frozen=True)
class GradientDomination:
    """Evidence that ``norm(grad f) >= constant * (f - level) ** beta`` near a minimum.

    When the evidence supports no exponent, `reason` says why and every number is None.

    Attributes:
        beta: The exponent: 1/2 at a quadratic minimum, and nearer 1 the flatter it is.
        interval: The exponents that fit: a 95% interval, widened by the slope's drift.
        constant: c.
        level: The loss at the minimum, as given or as fitted.
        region: The least and the greatest gap ``f - level`` between which the fit was seen to hold.
        gaps: The measured gaps [n].
        gradient_norms: The gradient norms [n] at those gaps.
        reason: Why there is no estimate.
    """

    beta: float | None = None
    interval: tuple[float, float] | None = None
    constant: float | None = None
    level: float | None = None
    region: tuple[float, float] | None = None
    gaps: np.ndarray = field(default_factory=lambda: np.empty(0), repr=False, compare=False)
    gradient_norms: np.ndarray = field(
        default_factory=lambda: np.empty(0), repr=False, compare=False
    )
    reason: str | None = None

    @property
    def step_exponent(self) -> float | None:
        """The q for which steps ``lr * n ** -q`` give SGD and heavy ball their best rate."""
        return None if self.beta is None else best_step_exponent(_within_theorems(self.beta))

    @property
    def rate(self) -> float | None:
        """The r such that, with those steps, the gap falls almost as fast as ``n ** -r``."""
        return None if self.beta is None else convergence_rate(_within_theorems(self.beta))

    def __str__(self) -> str:
        if self.interval is None or self.region is None:
            return f"No estimate: {self.reason}"
        return (
            f"beta = {self.beta:.3f} ({self.interval[0]:.3f} to {self.interval[1]:.3f}), "
            f"c = {self.constant:.3g}, level = {self.level:.6g}, "
            f"for gaps from {self.region[0]:.1e} to {self.region[1]:.1e}.\n"
            f"Steps falling like n^-{self.step_exponent:.2f} give a gap near n^-{self.rate:.2f}."
        )


def _within_theorems(beta: float) -> float:
    # Domination with a smaller exponent implies it with 1/2, near the minimum.
    return min(max(beta, 0.5), 1.0)
