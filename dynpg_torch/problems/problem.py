"""What every problem has: spaces, and a horizon, a discount or both."""

import math
from numbers import Integral, Real
from typing import Any


class Problem:
    """The base of `Simulator`, `TabularMDP` and `GymnasiumProblem`.

    Attributes:
        horizon: The number of decisions in an episode, or None for no limit.
        discount: The weight of the next step's reward, in [0, 1].
        observation_space: A Gymnasium space.
        action_space: A Gymnasium space.
    """

    horizon: int | None = None
    discount: float = 1.0
    observation_space: Any
    action_space: Any

    def signature(self) -> dict[str, Any]:
        """Plain values that tell this problem from others, for checking a checkpoint."""
        return {
            "horizon": None if self.horizon is None else int(self.horizon),
            "discount": float(self.discount),
            "observation space": str(self.observation_space),
            "action space": str(self.action_space),
        }


def episode_length(problem: Problem, negligible: float = 1e-6) -> int:
    """The horizon, or else the steps after which the discount is below `negligible`."""
    if problem.horizon is not None:
        return int(problem.horizon)
    return math.ceil(math.log(negligible) / math.log(problem.discount)) if problem.discount else 1


def check_criterion(horizon: Any, discount: Any) -> tuple[int | None, float]:
    """Check that a horizon and a discount give a finite value, and return them as plain numbers."""
    if horizon is not None and (
        isinstance(horizon, bool) or not isinstance(horizon, Integral) or int(horizon) < 1
    ):
        raise ValueError(f"horizon is {horizon!r}; give a whole number of steps, at least 1.")
    if not isinstance(discount, Real) or not 0 <= float(discount) <= 1:
        raise ValueError(f"discount is {discount!r}; give a number from 0 to 1.")
    if horizon is None and discount == 1:
        raise ValueError("The problem needs a horizon, a discount below 1, or both.")
    return None if horizon is None else int(horizon), float(discount)
