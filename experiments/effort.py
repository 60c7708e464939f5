"""How many of the published DynPG's steps a given gap takes."""

from collections.abc import Callable
from typing import Any

import numpy as np

import dynpg_torch as dp
from experiments.training import fit


def dynpg_steps(mdp: Any, target: float, measure: Callable[[np.ndarray], float]) -> int:
    """The steps at the largest `epsilon`, found to 2%, whose policy meets `target`.

    DynPG fixes its step counts in advance, and the theorem's are far more than a gap needs. So
    they are scaled down together, by asking for a larger `epsilon`.

    Args:
        mdp: The problem.
        target: The gap to meet.
        measure: Turns the gaps [S] of the stochastic policy into one number.
    """
    optimum = dp.solve(mdp).values

    def steps_if_met(epsilon: float) -> int | None:
        model = fit(dp.DynPG(mdp, preset="paper", epsilon=epsilon))
        gap = measure(optimum - dp.exact.policy_values(mdp, model.policy))
        return model.gradient_steps if gap <= target else None

    met = missed = 4096 * target
    while (steps := steps_if_met(met)) is None:
        met, missed = met / 2, met
    while missed > 1.02 * met:
        middle = (met * missed) ** 0.5
        if (fewer := steps_if_met(middle)) is None:
            missed = middle
        else:
            met, steps = middle, fewer
    return steps
