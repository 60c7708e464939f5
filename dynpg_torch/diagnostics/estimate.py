"""Estimate the gradient-domination exponent of a loss near its minimum."""

import math
from dataclasses import replace

import torch

from dynpg_torch.diagnostics.chord import estimate_from_chord
from dynpg_torch.diagnostics.isolation import untouched
from dynpg_torch.diagnostics.objective import (
    CannotTell,
    LossFn,
    Objective,
    Params,
    random_direction,
    trainable,
    typical_size,
)
from dynpg_torch.diagnostics.result import GradientDomination
from dynpg_torch.diagnostics.worst_direction import estimate_from_flows
from dynpg_torch.runtime.seeds import seeded


def estimate_gradient_domination(
    loss_fn: LossFn,
    params: Params,
    level: float | None = None,
    *,
    max_evaluations: int | None = None,
    seed: int = 0,
) -> GradientDomination:
    """Measure beta and c in ``norm(grad f) >= c * (f - level) ** beta``.

    The estimate is for the minimum that descent reaches from the current parameters, in its
    flattest direction. Parameters, gradients, buffers and random generators end as they began.

    Args:
        loss_fn: Returns the scalar loss to minimise. It may be random (minibatches, dropout), in
            which case the estimate is for its mean.
        params: The module, tensor or tensors that the loss depends on.
        level: The loss at the minimum, if known. It is checked against the fitted one.
        max_evaluations: About how many gradients may be computed. The default is 20,000 up to
            100,000 parameters, and falls to 2,000 from a million on.
        seed: Seeds the directions that are probed.

    Returns:
        The estimate. If it cannot tell, its `beta` is None and its `reason` says why.
    """
    tensors = trainable(params)
    if level is not None and not math.isfinite(level := float(level)):
        raise ValueError(f"level must be a finite number, or None to fit it; got {level}.")
    if max_evaluations is None:
        max_evaluations = min(max(2 * 10**9 // sum(p.numel() for p in tensors), 2_000), 20_000)
    if max_evaluations < 100:
        raise ValueError(f"max_evaluations must be at least 100, got {max_evaluations}.")

    with untouched(tensors) as journal:
        objective = Objective(loss_fn, tensors)
        user_eps = objective.eps
        with journal:
            is_finite = objective(objective.start).finite
        try:
            if not is_finite:
                raise CannotTell("the loss or its gradient is not finite at these parameters.")
            result, level_error = _measure(objective, max_evaluations, seeded(seed))
        except CannotTell as reason:
            return GradientDomination(reason=str(reason))

    if level is None:
        return result
    assert result.level is not None
    if abs(result.level - level) > level_error + 100 * user_eps * abs(level):
        return GradientDomination(
            reason=f"descent levels off at {result.level:.8g}, not at the given level "
            f"{level:.8g}. Leave the level out to measure that minimum."
        )
    return replace(result, level=level)


def _measure(
    objective: Objective, budget: int, generator: torch.Generator
) -> tuple[GradientDomination, float]:
    # Look for noise beside the start, where the gradient and any noise that scales with it live.
    start = objective.start
    beside = objective(start + 0.01 * typical_size(start) * random_direction(start, generator))
    if not beside.finite:
        beside = objective(start)
    for _ in range(10):
        again = objective(beside.x)
        rounding = 100 * objective.eps
        moved = (again.gradient - beside.gradient).norm() > rounding * beside.norm
        if moved or abs(again.loss - beside.loss) > rounding * abs(beside.loss):
            return estimate_from_chord(objective, budget, generator)
    objective.widen(beside)
    return estimate_from_flows(objective, budget, generator)
